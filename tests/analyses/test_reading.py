"""Traces of one prompt: what they explain, what and why, and trying them on other prompts."""

import random

import numpy as np
import pandas as pd
import pytest
import torch

import sparse_circuits as sc
import tiny
from by_hand import PLACE, logits_by_hand, traced
from sparse_circuits.analyses.given import align
from sparse_circuits.analyses.search import draws
from sparse_circuits.analyses.traces import JUDGING, switched

IOI = "When Mary and John went to the store, John gave a drink to"
SHORT = " Mary went to the store"


def mask(trace, edges=None):
    """The trace's attention edges, and with no twin those to BOS."""
    live = np.zeros(trace.patterns.shape, bool)
    live[..., 0] = not trace.has_twin
    live[*(trace.edges if edges is None else edges)[PLACE].to_numpy(int).T] = True
    return live


def log_probs(model, trace, live, seen=None):
    return logits_by_hand(model, trace.task.pairs[0], live, trace.ablation, seen).log_softmax(-1)


def explained_by_hand(model, trace, live):
    none = mask(trace, trace.edges[:0])
    whole, *parts = (log_probs(model, trace, each) for each in (none | True, live, none))
    kept, lost = (float(whole.exp() @ (whole - part)) for part in parts)
    return 1 - kept / lost


@pytest.fixture(autouse=True)
def _small_divergences(monkeypatch, request):
    """A tiny random model's attention moves its prediction only a little."""
    if "sparse_gpt2" not in request.fixturenames:
        monkeypatch.setattr("sparse_circuits.analyses.traces.LEAST_DIVERGENCE", 1e-6)


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_one_prompts_numbers_equal_plain_hooks(family, gate):
    model = tiny.load(family, gate)
    trace = sc.trace(model, SHORT)
    live, top = mask(trace), int(model.logits(model.encode(SHORT))[0, -1].argmax())
    assert trace.explained == pytest.approx(explained_by_hand(model, trace, live), abs=2e-3)
    assert trace.explained >= 0.9 - 1e-4
    assert log_probs(model, trace, live).argmax() == top
    assert (trace.edges["key"] > 0).all()
    few = sc.trace(model, SHORT, edges=trace.edges[trace.edges["query"].isin([2, 5])])
    assert few.explained == pytest.approx(explained_by_hand(model, trace, mask(few)), abs=2e-3)
    rest = ~live | mask(trace, trace.edges[:0])
    assert trace.without == pytest.approx(float(log_probs(model, trace, rest)[top].exp()), rel=1e-3)


def links_by_hand(model, trace):
    def observed(edges):
        probs = log_probs(model, trace, mask(trace, edges), seen := {}).exp()
        rows = list(trace.edges.itertuples())
        weights = [seen[e.layer][0][e.head, e.query, e.key] for e in rows]
        return probs, weights, [seen[e.layer][1][e.head, e.key] for e in rows]

    _, weights, values = observed(trace.edges)
    links, without = {}, []
    for source in trace.edges.index:
        probs, new_weights, new_values = observed(trace.edges.drop(source))
        without.append(probs)
        for target in trace.edges.index[trace.edges["layer"] > trace.edges["layer"][source]]:
            w, v = weights[target], values[target]
            why = abs(new_weights[target] - w) / w if w else new_weights[target].sign()
            what = (new_values[target] - v).norm() / v.norm() * (w != 0)
            for kind, change, least in (("why", why, 0.3), ("what", what, 0.4)):
                if change > least:
                    links[source, target, kind] = float(change)
    return links, torch.stack(without)


@pytest.mark.parametrize("has_twin", [False, True])
@pytest.mark.parametrize(("family", "gate"), [("gpt2", "budget"), ("llama", None)])
def test_links_equal_plain_hooks(family, gate, has_twin):
    model = tiny.load(family, gate)
    trace = traced(model)[1] if has_twin else sc.trace(model, SHORT)
    trace = sc.trace(model, trace.task, edges=trace.edges.head(25), force=True)
    links, without = links_by_hand(model, trace)
    found = trace.links.set_index(["source", "target", "kind"])["change"].to_dict()
    assert found == pytest.approx(links, rel=2e-3)
    if not has_twin:
        assert links
        top = model.logits(model.encode(SHORT))[0, -1].argmax()
        assert trace.edges["without"].tolist() == pytest.approx(without[:, top].tolist(), rel=1e-3)


def test_stability_is_the_worst_of_eight_draws_that_the_search_never_saw(monkeypatch):
    model, used = tiny.load(gate="budget"), []

    def recorded(*given):
        used.extend(found := draws(*given))
        return found

    monkeypatch.setattr("sparse_circuits.analyses.search.draws", recorded)
    trace, each = sc.trace(model, SHORT), []
    judging = draws(np.random.default_rng([0, JUDGING]), 2)
    assert used
    assert not set(used) & set(judging)
    assert [share for share, _ in judging] == [0.1, 0.3, 0.5, 0.7] * 2
    for share, seed in judging:
        live = mask(trace)
        rng = torch.Generator().manual_seed(seed)
        live[:, :, 1:] |= (torch.rand(live[:, :, 1:].shape, generator=rng) < share).numpy()
        each.append(explained_by_hand(model, trace, live))
    assert trace.stability == pytest.approx(min(each), abs=2e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_direct_shares_are_those_of_a_frozen_run(family):
    model = tiny.load(family)
    trace, run = sc.trace(model, SHORT), sc.run(model, SHORT)
    scales = [sc.patch(site, source=run) for site in run.sites if site.endswith("output_scale")]
    scales.append(sc.patch("final_scale", source=run))
    rows = model.network.unembedding[: model.vocab]
    direction = rows[run.logits[-1].argmax()] - rows.mean(0)

    def share(*edits):
        lost = run.states - sc.run(model, SHORT, [*scales, *edits]).states
        return float(lost[-1] @ direction / (run.states[-1] @ direction))

    held = sc.patch("attention", source=run), sc.ablate("mlp")
    assert trace.mlp_share == pytest.approx(share(*held), abs=1e-4)
    for edge in trace.edges.head(6).itertuples():
        others = [layer for layer in range(model.shape[0]) if layer != edge.layer]
        held = sc.patch("mlp", source=run), sc.patch("attention", others, source=run)
        silent = sc.ablate("pattern", edge.layer, edge.head, edge.query, edge.key)
        assert edge.direct == pytest.approx(share(*held, silent), abs=1e-4)
        assert edge.weight == pytest.approx(float(run["pattern"][edge[1:5]]), abs=1e-5)


def test_an_answer_is_explained_by_its_log_probability():
    model, _ = tiny.planted()
    trace = sc.trace(model, SHORT, answer="Mary")
    assert sorted(trace.heads) == [(0, 1), (2, 3)]
    assert set(trace.edges["key_token"]) == {" Mary"}
    none, mary = mask(trace, trace.edges[:0]), model.encode(" Mary")[1]
    half = sc.trace(model, SHORT, answer="Mary", edges=trace.edges[:1])
    low, part, high = (log_probs(model, trace, x)[mary] for x in (none, mask(half), none | True))
    assert half.explained == pytest.approx(float((part - low) / (high - low)), abs=1e-3)
    with pytest.raises(sc.InputError, match="nothing to explain"):
        sc.trace(model, SHORT, answer="John")


def confident():
    """The planted model, with logits so large that the name outweighs the rest of the words."""
    model, _ = tiny.planted()
    model._hf.lm_head.weight.data *= 30
    return model


def test_a_prediction_that_needs_no_attention_is_counted_apart(monkeypatch):
    monkeypatch.undo()
    model = confident()
    traces = sc.trace(model, [" went to the", SHORT])
    idle = traces.each[0]
    assert (len(idle), idle.needs_attention, len(idle.links)) == (0, False, 0)
    assert "not needed" in repr(idle)
    assert "not needed" in idle.describe()
    assert np.isnan(traces.sizes).tolist() == [True, False]
    assert traces.against(traces)["prompts"] == 1
    assert "not needed" in sc.plot(idle).axes[0].get_title()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("", {}, "empty"),
        ([SHORT, ""], {}, "empty"),
        ([], {}, "empty"),
        (3, {}, "Give a prompt"),
        (SHORT, {"wrong_answer": "John"}, "needs an answer"),
        (SHORT, {"answer": "Mary went"}, "2 tokens"),
        ([SHORT], {"answer": "Mary"}, "one typed prompt"),
    ],
)
def test_a_prompt_that_cannot_be_traced_is_refused(given, options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.trace(tiny.load(), given, **options)


def test_a_cached_trace_is_the_same(tmp_path):
    model = tiny.load(gate="budget")
    fresh, again = (sc.trace(model, SHORT, cache=tmp_path) for _ in range(2))
    pd.testing.assert_frame_equal(fresh.edges, again.edges)
    pd.testing.assert_frame_equal(fresh.links, again.links)
    assert fresh.describe() == again.describe()


def test_only_links_that_no_chain_explains_are_direct():
    model, task = tiny.planted()
    trace = sc.trace(model, task[0])
    rows = [(0, 1, "why"), (1, 2, "what"), (2, 3, "why"), (0, 3, "why"), (0, 3, "what")]
    links = pd.DataFrame(rows, columns=["source", "target", "kind"])
    chain = type(trace)(
        **vars(trace) | {"edges": pd.DataFrame({"layer": range(4)}), "links": links}
    )
    assert chain.direct_links.index.tolist() == [0, 1, 2, 4]


def test_alignment_follows_insertions_and_leaves_swaps_in_place():
    rng = random.Random(0)
    for _ in range(100):
        old = [str(n) for n in range(rng.randint(3, 12))]
        new = list(old)
        for _ in range(rng.randint(0, 4)):
            new.insert(rng.randint(1, len(new) - 1), "new")
        assert {at: new[to] for at, to in align(old, new).items()} == dict(enumerate(old))
        assert {new[at] for at in align(new, old)} == set(old)
    old, new = (f"^ When {a} and {b} went , {b} gave to".split() for a, b in ("MJ", "JM"))
    assert align(old, new) == {at: at for at in range(len(old))}


def test_switching_off_runs_both_the_trace_and_the_whole_model_without_it():
    model = tiny.load(gate="budget")
    trace = sc.trace(model, SHORT)
    after = switched(model, trace, [0])
    assert after.edges["off"].tolist() == [True] + [False] * (len(trace) - 1)
    rest = mask(trace, trace.edges[1:])
    assert after.explained == pytest.approx(explained_by_hand(model, trace, rest), abs=2e-3)
    whole = sc.run(model, SHORT, sc.ablate("pattern", *trace.edges.loc[0, PLACE])).top(5)
    shown = after.top[after.top["run"] == "whole"]
    assert shown["probability"].tolist() == pytest.approx(whole["probability"].tolist(), rel=1e-3)
    assert switched(model, after, []).explained == pytest.approx(trace.explained, abs=1e-4)


def test_a_decoy_wins_only_where_attention_edges_can_make_it_win(monkeypatch):
    planted = confident()  # nothing but the two names is ever promoted
    row = sc.decoy(planted, sc.trace(planted, SHORT)).iloc[0]
    assert (row["size"], row["alone"], row["restored"]) == (2, False, False)
    prompt = " Mary and Mary and John went to"
    monkeypatch.setattr("sparse_circuits.analyses.decoys.RANKS", range(0, 1))
    row = sc.decoy(planted, sc.trace(planted, prompt)).iloc[0]
    assert (row["token"], row["alone"]) == (" Mary", True)


def test_the_sparse_model_tells_the_two_people_apart_and_its_trace_travels(sparse_gpt2):
    trace = sc.trace(sparse_gpt2, IOI)
    assert (trace.prediction, len(trace) <= 30, trace.stability >= 0.75) == (" Mary", True, True)
    movers = trace.edges[trace.edges["says"].str.startswith("Mary")]
    assert {(9, 9), (10, 0)} & set(zip(movers["layer"], movers["head"], strict=True))
    assert set(movers["key_token"]) == {" Mary"}
    assert set(trace.links.query("kind == 'why'")["target"]) & set(movers.index)
    assert trace.without < trace.probability / 2
    assert "It says “Mary" in trace.describe()
    for given in (trace, trace.edges):
        moved = sc.trace(sparse_gpt2, f"So when{IOI[4:]}", edges=given)
        assert sorted(moved.edges["query"]) == sorted(trace.edges["query"] + 1)
        assert moved.explained > 0.7
    by_hand = trace.edges.assign(query=trace.edges["query"] + 1, key=trace.edges["key"] + 1)
    again = sc.trace(sparse_gpt2, f"So when{IOI[4:]}", edges=by_hand)
    assert again.explained == pytest.approx(moved.explained, abs=1e-4)


def test_an_answer_does_not_change_the_prompts_tokens():
    model, _ = tiny.planted()
    trace = sc.trace(model, prompt=SHORT + " ", answer="Mary")
    assert trace.tokens == sc.run(model, SHORT + " ").tokens


def test_a_table_from_a_file_is_refused_on_a_shifted_prompt(tmp_path):
    model, _ = tiny.planted()
    trace = sc.trace(model, SHORT, answer="Mary")
    trace.edges.to_csv(tmp_path / "edges.csv")
    table = pd.read_csv(tmp_path / "edges.csv")
    assert sc.trace(model, SHORT, answer="Mary", edges=table).explained == trace.explained
    with pytest.raises(sc.InputError, match=r"where this prompt has.*Give the trace itself"):
        sc.trace(model, " the" + SHORT, answer="Mary", edges=table)
    with pytest.raises(sc.InputError, match=r"layer 1\.5"):
        sc.trace(model, SHORT, answer="Mary", edges=trace.edges.assign(layer=1.5))


def test_traces_are_a_sequence():
    model, task = tiny.planted()
    traces = sc.trace(model, task)
    assert (len(traces), list(traces), traces[-1]) == (4, traces.each, traces.each[3])
    assert traces[1:3].sizes.tolist() == [2, 2]


def test_a_decoy_needs_the_weights_that_were_traced():
    model, other = confident(), tiny.planted()[0]
    assert model.name == other.name
    with pytest.raises(sc.InputError, match="other weights"):
        sc.decoy(other, sc.trace(model, SHORT))
