"""Every public call on a pretend GPU, which shows that each tensor is on the right device."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from pretend import CUDA, pretend_device
from sparse_circuits.train import data

TEXTS = [row[0] for row in tiny.ROWS]
PROMPT, RELATION = TEXTS[2], [("Mary", "John"), ("Sarah", "David")]
FORCE = {"force": True}


def _trace(model, **options):
    return sc.trace(model, PROMPT, vary="key", texts=TEXTS, threshold=0.5, **options, **FORCE)


def _tested_mechanism(model):
    rows = [
        {"clean": f"The {word} near the gate", "corrupt": "The dog near the gate"}
        for word in ("key", "book", "drink")
    ]
    task = sc.load_task(rows, model, metric="kl")
    traces = sc.trace(model, task[:2], threshold=0.5, **FORCE)
    return traces.mechanism().test(model, task[2], **FORCE)


def _edits(model):
    source, vector = sc.run(model, TEXTS[0]), torch.ones(tiny.WIDTH)
    return [
        sc.ablate("pattern", 0, 1, 3, 2),
        sc.patch("k", 1, pos=2, source=source),
        sc.steer("resid", 1, vector=vector),
        sc.edit("mlp", 0, function=lambda x: 2 * x),
    ]


def _by_role(source):
    return [sc.patch("z", 1, 2, pos="last", source=source)]


def _graph(model, task):
    return sc.attribute_edges(model, task)


CALLS = {
    "attribute_edges": lambda m, t: [
        sc.attribute_edges(m, t, method, updates=2).top(5) for method in ("eap", "learned")
    ],
    "compare": lambda m, t: [
        sc.compare(m, m, t, over=over, grid=3, **FORCE).to_frame()
        for over in ("heads", "attention-edges", "circuit-edges")
    ],
    "control": lambda m, t: [
        sc.run(sc.control(m, kind, level), PROMPT).top()
        for kind, level in {"threshold": 0.3, "random": 0.3, "noise": 0.02}.items()
        if not m.is_sparse
    ],
    "decoy": lambda m, t: sc.decoy(m, _trace(m)),
    "evaluate_circuit": lambda m, t: [
        sc.evaluate_circuit(m, t, circuit, **FORCE) for circuit in (_graph(m, t).top(9), [(0, 1)])
    ],
    "explained_effect": lambda m, t: [
        sc.explained_effect(m, t, ablation=ablation, **FORCE) for ablation in ("mean", "zero")
    ],
    "faithfulness_curve": lambda m, t: sc.faithfulness_curve(m, t, _graph(m, t), grid=3, **FORCE),
    "head_patterns": lambda m, t: sc.plot(sc.head_patterns(m, PROMPT, [(0, 1)])),
    "head_statistics": lambda m, t: sc.head_statistics(m, [(1, 1)]),
    "measure": lambda m, t: sc.measure(m, TEXTS, dense=m).summary(),
    "mediation": lambda m, t: sc.mediation(m, TEXTS),
    "mib_scores": lambda m, t: sc.mib_scores(m, t, _graph(m, t), **FORCE),
    "patch_heads": lambda m, t: [
        sc.patch_heads(m, t[2], by_position=True),
        sc.patch_heads(m, t, method="gradient"),
        sc.patch_heads(replace(m, precision="fast"), t, "denoise"),
    ],
    "patch_layers": lambda m, t: sc.patch_layers(m, t),
    "patch_paths": lambda m, t: [sc.patch_paths(m, t), sc.patch_paths(m, t, [(2, 0)], "k")],
    "profile_heads": lambda m, t: sc.profile_heads(m, TEXTS).examples((0, 0)),
    "relation_scores": lambda m, t: sc.relation_scores(m, RELATION, [(0, 0)]),
    "run": lambda m, t: [
        sc.run(m, PROMPT, _edits(m)).lens(),
        m.generate(PROMPT, 3, temperature=1.0, edits=_edits(m)[:1]),
        m.patterns(m.encode(PROMPT)),
    ],
    "salient_tokens": lambda m, t: sc.salient_tokens(m, (0, 0)),
    "score_task": lambda m, t: [
        sc.score_task(m, t, edits) for edits in ([], _by_role("corrupt"), _by_role("mean"))
    ],
    "skills": lambda m, t: sc.skills(m, m, ["ioi"], 2),
    "trace": lambda m, t: [
        _trace(m, rough=True),
        _tested_mechanism(m),
    ],
    "view": lambda m, t: sc.view(_trace(m), profiles=sc.profile_heads(m, TEXTS)),
}
# The calls above use these, or they touch no tensor. Training has tests of its own below.
OTHERS = {"ablate", "edit", "patch", "steer", "load_model", "load_task", "plot", "sparsify"}
OTHERS |= {"load_circuit", "load_mechanism", "InputError", "Study"}


@pytest.fixture(autouse=True)
def _on_it():
    with pretend_device():
        yield


@functools.cache
def loaded(family, gate=None, dtype="float32"):
    """As `tiny.load`, whose cache must not hand a pretend model to the tests on a real GPU."""
    return tiny.load.__wrapped__(family, gate, dtype, "cuda")


def test_the_pretend_device_refuses_what_cuda_refuses():
    there, here = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
    index = torch.tensor([0])
    for mixed in (
        lambda: there @ here,
        lambda: torch.cat([there, here]),
        lambda: here[index.to("cuda")],
        lambda: there.index_select(0, index),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match=r"device|both"):
            mixed()
    for converted in (there.numpy, there.T[0].numpy, lambda: np.asarray(2 * there)):
        with pytest.raises(TypeError):
            converted()
    assert (there[index] * torch.tensor(2.0)).device == here.to(there).device == CUDA
    assert there.cpu().numpy().sum() == 4
    assert here.is_cpu


def test_no_public_call_is_left_out():
    assert CALLS.keys() | OTHERS == set(sc.__all__) - {"__version__"}


@pytest.mark.parametrize(
    "kind", [("gpt2", "budget"), ("llama", None, "bfloat16")], ids=["sparse", "dense"]
)
@pytest.mark.parametrize("name", CALLS)
def test_each_call_keeps_its_tensors_on_one_device(name, kind):
    model = loaded(*kind)
    assert model.device == CUDA
    assert CALLS[name](model, tiny.task(model)) is not None


@pytest.mark.parametrize("gate", ["budget", "paper"])
def test_training_and_exporting(gate, tmp_path):
    options = {"steps": 2, "batch": 3, "context": 32, "gate": gate, "rehearse": ["ioi"]}
    sparse = sc.sparsify(loaded("gpt2"), tmp_path / "run", validation=TEXTS, **options)
    again = sc.load_model(tmp_path / "run", base=loaded("gpt2"))
    assert sparse.device == again.device == CUDA
    assert sparse.save_pretrained(tmp_path / "exported").is_dir()


def test_a_gpu_samples_the_same_text_in_fewer_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "TOKENS_AT_ONCE", 32)
    monkeypatch.setattr("sparse_circuits.train.precision.has_fast_bf16", lambda device: False)
    sampled, real = {"cpu": [], "cuda": []}, data.sample

    def sample(network, *arguments):
        ids, states = real(network, *arguments)
        sampled[network.device.type].append(ids.cpu())
        return ids, states

    monkeypatch.setattr(data, "sample", sample)
    for model in (loaded("gpt2"), tiny.load(dtype="float32")):
        options = {"steps": 2, "batch": 4, "context": 16, "passes": 1, "validation": TEXTS}
        sc.sparsify(model, tmp_path / model.device.type, **options)
    assert (len(sampled["cpu"]), len(sampled["cuda"])) == (4, 1)
    assert torch.equal(torch.cat(sampled["cpu"]), sampled["cuda"][0])
