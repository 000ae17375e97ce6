"""The learned ranking of circuit edges, and the masked run that it trains through."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses import learned
from sparse_circuits.analyses.recorders import CircuitRecorder
from sparse_circuits.core import learned as fitting
from sparse_circuits.core.attention import soft_gradients
from sparse_circuits.core.circuit_edges import MaskedRun
from sparse_circuits.models import kernels

PLANTED = {"input->a0.h1<v>", "a0.h1->logits", "input->a2.h3<v>", "a2.h3->logits"}


@torch.no_grad()
def circuit_edges(model, task, ablation="corrupt"):
    return CircuitRecorder(model, task, ablation).edges(task.pairs)


def wiring_of(model):
    return sc.attribute_edges(model, tiny.task(model), "eap").wiring


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("start", ["EAP-IG", "reversed"])
def test_a_planted_circuit_is_recovered(seed, start):
    model, task = tiny.planted()
    graph = sc.attribute_edges(model, task)
    if start == "EAP-IG":
        graph = sc.attribute_edges(model, task, "learned", updates=100, seed=seed)
    else:  # the planted circuit edges start behind twenty idle ones, so only learning finds them
        scores = graph.scores.copy()
        idle = np.flatnonzero(graph.wiring.exists & (scores == 0))
        scores.flat[idle[-20:]] = 1e3
        with torch.no_grad():
            start = replace(graph, scores=scores)
            graph = learned.learn_ranking(CircuitRecorder(model, task), start, 100, seed)
    assert set(graph.wiring.names(graph.top(4).kept)) == PLANTED


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("ablation", ["corrupt", "mean"])
@pytest.mark.parametrize("share", [0.1, 0.6])  # a CPU multiplies the first as a sparse matrix
def test_a_mask_of_zeros_and_ones_is_exactly_that_circuit(gate, ablation, share):
    model = tiny.load("llama", gate)
    task, empty = tiny.task(model), sc.attribute_edges(model, tiny.task(model), "eap").top(0)
    kept = empty.wiring.exists & (np.random.default_rng(0).random(empty.kept.shape) < share)
    kept[0], kept[:, -1] = True, True
    edges = circuit_edges(model, task, ablation)
    edges.forget_clean()
    states = MaskedRun(edges, torch.tensor(kept).double()).states(soft_gradients())
    expected = sc.evaluate_circuit(
        model, task, replace(empty, kept=kept), ablation=ablation, force=True
    )
    assert states.requires_grad
    assert edges.judge.score(states).mean().item() == pytest.approx(expected.metric, abs=1e-12)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3"])
@pytest.mark.parametrize("metric", ["logit-diff", "kl"])
@pytest.mark.parametrize("share", [0.1, 1])
def test_the_masks_gradient_matches_finite_differences(family, metric, share):
    model, rng = tiny.load(family), np.random.default_rng(0)
    edges, exists = circuit_edges(model, tiny.task(model, metric=metric)), wiring_of(model).exists
    kept = torch.tensor(exists * rng.random(exists.shape) * (rng.random(exists.shape) < share))
    run = MaskedRun(edges, kept)
    gradient = run.gradient(edges.judge.score(run.states()).sum())
    for _ in range(2):
        step = 1e-4 * torch.tensor(exists * rng.standard_normal(exists.shape))
        ends = [
            edges.judge.score(MaskedRun(edges, kept + s).states()).sum().item()
            for s in (step, -step)
        ]
        assert (gradient * step).sum().item() == pytest.approx((ends[0] - ends[1]) / 2, rel=0.02)


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"), reason="no oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_weights_give_the_plain_gradients(monkeypatch, family):
    model, found = tiny.load(family, "budget", "float32"), []
    task, kept = tiny.task(model), 0.5 * wiring_of(model).exists
    for pays in (False, True):
        monkeypatch.setattr(kernels, "onednn_pays", lambda *_, pays=pays: pays)
        edges = circuit_edges(model, task)
        found.append(
            [fitting.mask_gradient(edges, kept)[0], sc.attribute_edges(model, task).scores]
        )
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("metric", ["logit-diff", "kl"])
def test_learning_beats_its_start_on_other_prompts(metric):
    model = tiny.load(dtype="float32")
    task = sc.load_task("ioi", model, 96, metric=metric)
    start = sc.attribute_edges(model, task[32:])
    graph = sc.attribute_edges(model, task[32:], "learned", updates=100)
    errors = [
        np.mean(
            [
                sc.evaluate_circuit(model, task[:32], g.top(n), force=True).error
                for n in (40, 80, 120)
            ]
        )
        for g in (start, graph)
    ]
    assert errors[1] < 0.9 * errors[0]


def test_a_stopped_fit_resumes_to_the_same_scores(tmp_path, monkeypatch):
    model = tiny.load(gate="budget")
    task, real, calls = sc.load_task("ioi", model, 10), fitting.mask_gradient, []
    monkeypatch.setattr(learned, "SAVE_EVERY", 3)
    whole = sc.attribute_edges(model, task, "learned", updates=8)

    def stop_once(*args):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(fitting, "mask_gradient", stop_once)
    with pytest.raises(KeyboardInterrupt):
        sc.attribute_edges(model, task, "learned", updates=8, cache=tmp_path)
    for _ in range(2):
        resumed = sc.attribute_edges(model, task, "learned", updates=8, cache=tmp_path)
        assert len(calls) == 5 + 5
        np.testing.assert_array_equal(resumed.scores, whole.scores)
    other = sc.attribute_edges(model, task, "learned", updates=8, seed=1, cache=tmp_path)
    assert 0 < other.top(60).overlap(whole.top(60)) < 1 == whole.top(60).overlap(resumed.top(60))


def test_a_learned_graph_is_an_ordinary_one_that_knows_its_prompts(tmp_path):
    model = tiny.load()
    task = sc.load_task("ioi", model, 6)
    graph = sc.attribute_edges(model, task[2:], "learned", updates=2)
    graph.top(50).to_json(tmp_path / "circuit.json")
    assert (sc.load_circuit(tmp_path / "circuit.json").top(50).kept == graph.top(50).kept).all()
    assert np.isfinite(sc.mib_scores(model, task[:2], graph, force=True).cmd)
    with pytest.raises(sc.InputError, match=r"learned on 4 of these 6 prompts.*force=True"):
        sc.evaluate_circuit(model, task, graph.top(50), force=False)
    with pytest.raises(sc.InputError, match="updates"):
        sc.attribute_edges(model, task, "learned", updates=0)
