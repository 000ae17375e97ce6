"""Hot code on other devices than the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.recorders import CircuitRecorder
from sparse_circuits.core import attribution, replay
from sparse_circuits.core.attention import soft_gradients
from sparse_circuits.core.circuit_edges import MaskedRun
from sparse_circuits.core.sites import Tape
from sparse_circuits.models.adapter import Adapter
from sparse_circuits.models.families import describe
from sparse_circuits.models.sampling import sample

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
    recorder = CircuitRecorder(tiny.load(), task)
    recorder.network = network
    ids = torch.tensor([task.pairs[0].clean], device="meta")
    network.hidden(ids, {"projections": (projections := Tape()), "z": (z := Tape())})
    recording = replay.Recording(network, ids[0], [each.at(0) for each in projections.values()])
    masks = np.eye(12, dtype=bool).reshape(12, 3, 4)
    edges = recorder.edges(task.pairs)
    scores = attribution.eap_ig(edges, 2)
    run = MaskedRun(edges, scores.detach())
    loss = run.states(soft_gradients()).sum()
    outputs = [
        replay.replay(recording, z.stack()[:, 0], np.ones((3, ids.shape[1], 4), bool), masks),
        scores,
        MaskedRun(edges, scores).states(),
        run.gradient(loss),
        sample(network, ids, torch.zeros(20, len(ids), 1), 1.0)[1],
    ]
    assert all(output.is_meta for output in outputs)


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
