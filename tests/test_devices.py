"""Hot code on other devices than the CPU."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparse_circuits as sc
import tiny
from sparse_circuits import doctor
from sparse_circuits.cli import main
from sparse_circuits.methods import attribution, replay
from sparse_circuits.methods.edges import CircuitEdges, MaskedRun
from sparse_circuits.methods.experiment import Experiment
from sparse_circuits.model.adapter import Adapter
from sparse_circuits.model.families import describe
from sparse_circuits.model.gates import soft_gradients
from sparse_circuits.model.network import sample
from sparse_circuits.model.sites import Tape
from sparse_circuits.runtime import pick_device
from sparse_circuits.tables import read_texts
from sparse_circuits.train import data

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class OneDevice(TorchDispatchMode):
    """CUDA refuses a stray CPU tensor in a product, a gather or an embedding."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = args[:1] if operation is torch.ops.aten.index.Tensor else args  # indices may stray
        devices = {x.device for x in tree_leaves(given) if torch.is_tensor(x) and x.ndim}
        assert len(devices) < 2 or operation is torch.ops.aten.copy_.default, operation
        return operation(*args, **kwargs or {})


def test_a_stray_cpu_tensor_is_noticed():
    meta, index = torch.ones(2, 2, device="meta"), torch.zeros(2, 2, dtype=torch.long)
    for stray in (
        lambda: meta @ torch.ones(2, 2),
        lambda: meta.gather(0, index),
        lambda: torch.embedding(meta, index),
    ):
        with OneDevice(), pytest.raises(AssertionError):
            stray()


@pytest.fixture
def _one_device():
    with OneDevice():
        yield


@pytest.mark.usefixtures("_one_device")
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_hot_code_has_no_stray_cpu_tensor_and_never_waits_for_the_device(family, gated):
    """Meta tensors have no values, so reading one, or mixing in a CPU tensor, raises."""
    network = describe(tiny.hf_model(family).requires_grad_(False).to("meta"))
    if gated:
        network = network.with_gates(Adapter(network, "budget", 1.0, 2).gates)
    task = tiny.task(tiny.load())
    experiment = Experiment(tiny.load(), task)
    experiment.engine = network
    ids = torch.tensor([task.pairs[0].clean], device="meta")
    network.hidden(ids, {"projections": (projections := Tape()), "z": (z := Tape())})
    recorded = ids[0], [each.at(0) for each in projections.values()], z.stack()[:, 0]
    masks = np.eye(12, dtype=bool).reshape(12, 3, 4)
    edges = CircuitEdges(experiment, task.pairs)
    scores = attribution._score_batch(edges, torch.ones(2, device="meta"))
    run = MaskedRun(edges, scores.detach())
    loss = run.states(soft_gradients()).sum()
    outputs = [
        replay.replay(network, *recorded, np.ones((3, ids.shape[1], 4), bool), masks),
        scores,
        MaskedRun(edges, scores).states(),
        run.gradient(loss),
        sample(network, ids, 20, 1.0, torch.Generator())[1],
    ]
    assert all(output.is_meta for output in outputs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_works_in_mixed_precision(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("sparse_circuits.train.data.has_fast_bf16", lambda device: True)
    dense = tiny.load("llama", dtype=dtype)
    sparse = sc.sparsify(dense, tmp_path, steps=3, batch=2, recompute=True)
    assert sparse.card["quality"]["loss"] == pytest.approx(
        sparse.card["quality"]["dense_loss"], abs=0.3
    )
    assert sc.attribute_edges(sparse, tiny.task(dense)).scores.any()


@needs_cuda
@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cuda_gives_the_cpu_results(family, gate, dtype):
    cpu, cuda = (tiny.load(family, gate, dtype, device) for device in ("cpu", "cuda"))
    task = tiny.task(cpu)
    circuit = sc.attribute_edges(cpu, task).top(60)
    for analyse in (
        lambda model: sc.explained_effect(model, task, ablation="mean").values,
        lambda model: sc.patch_heads(model, replace(task, metric="prob-diff")).values,
        lambda model: sc.attribute_edges(model, task).scores,
        lambda model: sc.evaluate_circuit(model, task, circuit).metric,
        lambda model: sc.attribute_edges(model, task, "learned", updates=1).top(5).kept * 1.0,
        lambda model: sc.mediation(model, [tiny.ROWS[0][0]]).heads.values,
        lambda model: sc.head_statistics(model),
        lambda model: sc.measure(model).loss,
    ):
        np.testing.assert_allclose(analyse(cuda), analyse(cpu), atol=1e-3)


@needs_cuda
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_training_on_cuda_follows_the_cpu(tmp_path, dtype):
    options = {"steps": 5, "batch": 3, "rehearse": ["ioi"]}
    cpu, cuda = (
        sc.sparsify(tiny.load(dtype=dtype, device=d), tmp_path / d, **options).card["quality"]
        for d in ("cpu", "cuda")
    )
    assert cuda["density"] == pytest.approx(cpu["density"], rel=0.05)
    assert cuda["loss"] == pytest.approx(cpu["loss"], abs=0.02)


def test_bfloat16_weights_train_without_fast_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "has_fast_bf16", lambda device: False)
    for rank in (2, None):
        sparse = sc.sparsify(
            tiny.load(dtype="bfloat16"), tmp_path / str(rank), steps=2, batch=2, rank=rank
        )
        assert np.isfinite(sparse.card["quality"]["loss"])


def test_pythias_ungated_student_equals_its_exact_teacher(monkeypatch):
    monkeypatch.setattr(data, "has_fast_bf16", lambda device: True)
    model = sc.load_model("pythia-70m", device="cpu")
    ids = torch.tensor([model.encode(list(read_texts(None))[1])[:64]])
    network = data.working_copy(model)
    student = Adapter(network, "budget", 1e4, 2).attached(network)
    ours, theirs = (
        x.log_softmax(-1) for x in (student.unembed(student.hidden(ids)), model.logits(ids))
    )
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 5e-3


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_bfloat16_load_check_notices_missing_layers(monkeypatch, family, layers):
    def cut_short(hf):
        return replace(describe(hf), blocks=describe(hf).blocks[:layers])

    monkeypatch.setattr("sparse_circuits.model.load.describe", cut_short)
    assert not sc.load_model(
        tiny.hf_model(family), tokenizer=tiny.tokenizer(), dtype="bfloat16"
    ).is_fast


@pytest.mark.parametrize(
    ("asked", "given"), [("cuda", "cuda:1"), ("auto", "cuda:1"), ("cpu", "cpu")]
)
def test_each_process_takes_its_own_gpu_and_only_if_asked(monkeypatch, asked, given):
    selected = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: selected.append(str(device)))
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    assert str(pick_device(asked)) == given
    assert selected == [given] * (asked != "cpu")


def test_a_gpu_that_torch_has_no_kernels_for_is_refused_with_the_way_out(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)  # which needs no kernel
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(sc.InputError, match=r"no kernel image.*CUDA 12\.6"):
        pick_device("cuda")


def test_weights_are_read_straight_onto_the_device(folders, monkeypatch):
    real, places = transformers.AutoModelForCausalLM.from_pretrained, []
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda *args, **options: places.append(options["device_map"]) or real(*args, **options),
    )
    assert sc.load_model(folders[0], device="cpu").is_fast
    assert places == [torch.device("cpu")]


def test_the_olmo_recipe_fits_one_card_only_because_it_accumulates(capsys):
    def gibibytes(*flags):
        command = ["sparsify", "olmo-7b", "--out", "unused", "--recipe", "sparse-olmo-7b"]
        assert main([*command, "--dry-run", *flags]) == 0
        return float(re.search(r"needs about ([\d.]+) GiB", capsys.readouterr().out)[1])

    assert 26 < gibibytes() < 70 < gibibytes("--accumulate", "1")  # the weights alone take 26
    assert not os.path.exists("unused")


def test_free_memory_decides_neither_the_parts_of_an_attribution_nor_their_keys(
    tmp_path, monkeypatch
):
    model = tiny.load()
    task = sc.load_task("ioi", model, 23)
    for size in (3, 50):
        monkeypatch.setattr(CircuitEdges, "chunk", lambda *_, size=size: size)
        sc.attribute_edges(model, task, "eap", cache=tmp_path)
        assert len(list(tmp_path.iterdir())) == 2


def test_the_doctor_passes_on_a_bare_image():
    program = (
        "import sys; from sparse_circuits.cli import main;"
        "sys.modules |= dict.fromkeys(['papermill', 'transformer_lens']);"
        "from sparse_circuits import doctor; doctor.FAMILIES = {'gpt2': {}};"
        "sys.exit(main(['doctor', '--device', 'cpu']))"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    table = subprocess.check_output([sys.executable, "-c", program], env=offline, text=True)
    assert (table.count("ok (error"), table.count("skipped: no")) == (30, 2)
    assert "error 0e+00" not in table.splitlines()[1]  # float32 is not compared with itself


def test_the_doctor_notices_a_wrong_number_and_a_crash(monkeypatch, capsys):
    checks = {
        "wrong": doctor.Check("a number", lambda m, t: m._hf.dtype.itemsize**3),
        "crash": doctor.Check("another", lambda m, t: 1 / (m._hf.dtype.itemsize - 2)),
    }
    monkeypatch.setattr(doctor, "ON_ANY", {})
    monkeypatch.setattr(doctor, "ON_DENSE", checks)
    assert main(["doctor", "--device", "cpu"]) == 2
    _, wrong, crash = capsys.readouterr().out.splitlines()
    assert "FAILED (error 9e-01)" in wrong
    assert "FAILED: ZeroDivisionError" in crash


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_whole_doctor_passes(processes):
    table = subprocess.check_output(
        [*tiny.launcher(processes), "doctor", "--device", "cpu"], text=True
    )
    assert table.count("ok (error") == 32
