"""Circuit edges against a graph that is written out one node at a time."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.core.attention import Layout
from sparse_circuits.core.sites import Sites
from sparse_circuits.core.sweep import geometric
from sparse_circuits.core.wiring import Wiring
from sparse_circuits.support import runtime

CASES = [(family, gate) for family in tiny.FAMILIES for gate in (None, "budget")]


def run_graph(model, pair, embedded, change, held=None):
    """The metric and every source's output. `change(destination, outputs)` adds to an input.

    Runs that share the dict `held` keep the first one's gates.
    """
    held = {} if held is None else held
    network, layout = model.network, Layout.causal(len(pair.clean), model.device)
    outputs, resid, rotation = {"input": embedded}, embedded, network.rotations(layout.keys)[0]
    for layer, block in enumerate(network.blocks):
        mid, written = resid + block.maps["out"](torch.zeros_like(resid)), {}
        for head in range(tiny.HEADS):
            name = f"a{layer}.h{head}"
            q, k, v = (
                block.project(resid + change(f"{name}<{x}>", outputs), rotation) for x in "qkv"
            )
            inputs = q._replace(k=k.k, key_term=k.key_term, v=v.v)
            hold = Sites({"open": [lambda _, now, n=name: held.setdefault(n, now)]}, layer)
            z = block.attend(inputs, layout, hold)
            written[name] = z[:, :, head] @ block.w_out[head]
        mid = mid + sum(written.values())
        reads = (resid, outputs) if block.parallel else (mid, outputs | written)
        written[f"m{layer}"] = block.mlp(reads[0] + change(f"m{layer}", reads[1]))
        outputs, resid = outputs | written, mid + written[f"m{layer}"]
    logits = network.unembed(network.final_norm(resid + change("logits", outputs)))[0, -1]
    return (logits[pair.answers[0]] - logits[pair.wrong_answers[0]]).item(), outputs


def embeddings(model, pair):
    positions = torch.arange(len(pair.clean))
    return [
        model.network.embed(torch.tensor([ids]), positions) for ids in (pair.clean, pair.corrupt)
    ]


@pytest.mark.parametrize(("family", "gate"), CASES[:4] + CASES[5::2])
def test_scores_match_finite_differences(family, gate):
    model, step = tiny.load(family, gate), 1e-3
    task = tiny.task(model)[1:]
    for method, fractions in (("eap", [1]), ("eap-ig", [0, 0.5])):
        frame = sc.attribute_edges(model, task, method, steps=2).to_frame()
        kinds = frame["destination"].str[-2:].where(frame["destination"].str[0] != "m", "mlp")
        for source, destination, score in frame.groupby(kinds).nth(1).itertuples(index=False):
            grads = []
            for pair in task.pairs:
                clean, corrupt = embeddings(model, pair)
                first, second = (
                    run_graph(model, pair, e, lambda *_: 0)[1][source] for e in (clean, corrupt)
                )
                for fraction in fractions:
                    start, ends = corrupt + fraction * (clean - corrupt), []
                    held = {}  # a gate that tips makes a jump, not a grad
                    run_graph(model, pair, start, lambda *_: 0, held)
                    for nudge in (step * (first - second), step * (second - first)):
                        ends.append(
                            run_graph(
                                model,
                                pair,
                                start,
                                lambda d, _, n=nudge, at=destination: n * (d == at),
                                held,
                            )[0]
                        )
                    grads.append((ends[0] - ends[1]) / (2 * step))
            assert score == pytest.approx(np.mean(grads), abs=1e-3)
            assert abs(score) > 1e-2


@pytest.mark.parametrize(("family", "gate"), CASES)
def test_evaluation_matches_the_plain_graph(family, gate):
    model = tiny.load(family, gate)
    task = tiny.task(model)
    graph, scores = sc.attribute_edges(model, task, "eap"), sc.score_task(model, task)
    full, empty = (
        sc.evaluate_circuit(model, task, graph.top(n), force=True) for n in (len(graph), 0)
    )
    assert (full.metric, full.faithfulness) == pytest.approx((scores.clean.mean(), 1), abs=1e-5)
    assert (empty.metric, empty.faithfulness) == pytest.approx((scores.corrupt.mean(), 0), abs=1e-5)

    kept = graph.wiring.exists & (np.random.default_rng(0).random(graph.scores.shape) < 0.6)
    names, metrics = set(graph.wiring.names(kept)), []
    for pair in task.pairs:
        clean, corrupt = embeddings(model, pair)
        stored = run_graph(model, pair, corrupt, lambda *_: 0)[1]

        def change(destination, outputs, stored=stored):
            return sum(
                stored[s] - out for s, out in outputs.items() if f"{s}->{destination}" not in names
            )

        metrics.append(run_graph(model, pair, clean, change)[0])
    found = sc.evaluate_circuit(model, task, replace(graph.top(0), kept=kept), force=True)
    assert found.metric == pytest.approx(np.mean(metrics), abs=1e-5)


def test_scores_do_not_depend_on_the_batches(monkeypatch):
    model = tiny.load("qwen2", "budget")
    whole = sc.attribute_edges(model, tiny.task(model))
    monkeypatch.setattr(runtime, "batch_size", lambda *_: 1)
    np.testing.assert_allclose(
        sc.attribute_edges(model, tiny.task(model)).scores, whole.scores, atol=1e-5
    )


def test_the_graph_has_the_published_size():
    assert Wiring(12, 12, 768, parallel=False).exists.sum() == 32_491
    assert Wiring(12, 12, 768, parallel=True).exists.sum() == 32_491 - 144


@pytest.mark.parametrize("seed", range(5))
def test_dead_ends_are_dropped(seed):
    wiring = Wiring(3, 2, 8, parallel=bool(seed % 2))
    kept = wiring.exists & (np.random.default_rng(seed).random(wiring.exists.shape) < 0.25)
    links = {name: name.partition("<")[0].split("->") for name in wiring.names(kept)}
    for _ in wiring.sources:
        starts, ends = (
            {s for s, _ in links.values()} | {"logits"},
            {d for _, d in links.values()} | {"input"},
        )
        links = {name: (s, d) for name, (s, d) in links.items() if s in ends and d in starts}
    assert wiring.names(wiring.without_dead_ends(kept)) == list(links)


def test_the_smallest_circuit_and_mib_scores():
    model = tiny.load("gpt_neox")
    task = tiny.task(model)
    graph = sc.attribute_edges(model, task)

    def faithfulness(n, **options):
        return sc.evaluate_circuit(
            model, task, graph.top(int(n), **options), force=True
        ).faithfulness

    curve = sc.faithfulness_curve(model, task, graph, 0.8, force=True)
    n = curve.n[curve.x == curve.needed(0.8)][0]
    assert len(curve.circuit(0.8)) == curve.needed(0.8)
    assert faithfulness(n - 1) < 0.8 <= faithfulness(n)

    x = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100
    signed = np.array([faithfulness(share * len(graph), signed=True) for share in x])
    gaps = np.array([abs(1 - faithfulness(share * len(graph))) for share in x])
    scores = sc.mib_scores(model, task, graph, force=True)
    for found, y in ((scores.cpr, signed), (scores.cmd, gaps)):
        assert found == pytest.approx((np.diff(x) * (y[1:] + y[:-1]) / 2).sum())


def test_a_shared_ranking_gives_one_curve_by_either_call():
    dense, sparse = tiny.load(), tiny.load(gate="budget")
    task = tiny.task(dense)
    judged, fit_on = task[:2], task[2:]
    ours = sc.compare(
        dense, sparse, judged, over="circuit-edges", ranking="shared", fit_on=fit_on, force=True
    )
    theirs = sc.faithfulness_curve(
        dense, judged, sc.attribute_edges(dense, fit_on), grid=24, force=True
    )
    common, here, there = np.intersect1d(ours.dense.x, theirs.x, return_indices=True)
    assert len(common) > 10
    np.testing.assert_allclose(ours.dense.mean[here], theirs.mean[there], atol=1e-4)
    assert ours.counts[0] == pytest.approx(theirs.needed(0.9), rel=0.05)


@pytest.fixture
def stored(tmp_path):
    circuit = sc.attribute_edges(tiny.load(), tiny.task(tiny.load())).top(40)
    circuit.to_json(tmp_path / "circuit.json")
    return circuit, tmp_path / "circuit.json"


def test_a_circuit_survives_its_file_and_knows_its_architecture(stored):
    circuit, path = stored
    loaded = sc.load_circuit(path)
    assert len(loaded) == len(circuit) > 0
    assert (loaded.kept == circuit.kept).all()
    assert (loaded.scores == circuit.scores).all()
    with pytest.raises(sc.InputError, match="3 sequential layers"):
        sc.evaluate_circuit(tiny.load("gpt_neox"), tiny.task(tiny.load()), loaded)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"cfg": {}}, "lacks a field, cfg"),
        ({"edges": {"m2->m0": {"score": 1, "in_graph": True}}}, "no circuit edge"),
        (
            {"edges": {"m0->m2": {"score": 1, "in_graph": "false"}}},
            "in_graph=.false.. Input should be a valid boolean",
        ),
        ({"nodes": {"m0": {"neurons": [1]}}}, "single neurons"),
    ],
)
def test_a_wrong_circuit_file_is_refused(stored, changes, message):
    path = stored[1]
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(sc.InputError, match=message):
        sc.load_circuit(path)


@pytest.mark.parametrize("ranking", ["per-prompt", "shared"])
def test_compare_counts_circuit_edges(ranking, tmp_path):
    dense, sparse = tiny.load(), tiny.load(gate="budget")
    task, others = tiny.task(dense), sc.load_task("ioi", dense, 2)
    fit_on = others if ranking == "shared" else None
    options = {"over": "circuit-edges", "ranking": ranking, "fit_on": fit_on, "grid": 6}
    result = sc.compare(dense, sparse, task, cache=tmp_path, **options, force=True)
    curve, scores = result.sparse, sc.score_task(sparse, task)
    assert curve.x[np.argmax(curve.mean >= 0.9)] <= result.counts[1] <= curve.needed(lasting=True)
    assert curve.needed(lasting=True) == curve.x[np.flatnonzero(curve.mean < 0.9)[-1] + 1]
    assert curve.gains == pytest.approx(scores.clean - scores.corrupt, abs=1e-6)

    n = geometric(curve.x[-1], 6)[-2]
    circuits = [sc.attribute_edges(sparse, fit_on or task[i]).top(int(n)) for i in range(3)]
    metrics = [
        sc.evaluate_circuit(sparse, task[i], c, force=True).metric for i, c in enumerate(circuits)
    ]
    found = curve.values[:, curve.x == np.ceil(np.mean([len(c) for c in circuits]))][:, 0]
    assert found == pytest.approx(
        (metrics - scores.corrupt) / (scores.clean - scores.corrupt).mean()
    )


def test_a_loaded_circuit_is_ranked_by_all_its_scores(tmp_path):
    model, task = tiny.load(), tiny.task(tiny.load())
    graph = sc.attribute_edges(model, task)
    graph.top(0).to_json(tmp_path / "importances.json")
    loaded = sc.load_circuit(tmp_path / "importances.json")
    assert sc.mib_scores(model, task, loaded, force=True) == sc.mib_scores(
        model, task, graph, force=True
    )
    ours, theirs = (
        sc.faithfulness_curve(model, task, g, grid=5, force=True) for g in (graph, loaded)
    )
    assert (ours.x.tolist(), ours.mean.tolist()) == (theirs.x.tolist(), theirs.mean.tolist())


@pytest.mark.parametrize("family", tiny.GEMMAS)
def test_gemma_is_refused_by_name_where_heads_do_not_add_up(family):
    model = tiny.load(family)
    for analyse in (
        lambda: sc.attribute_edges(model, tiny.task(model)),
        lambda: sc.head_statistics(model),
    ):
        with pytest.raises(sc.InputError, match=family):
            analyse()
