"""Traces of one prompt: what they explain, what and why, and trying them on other prompts."""

import itertools
import random
import re

import numpy as np
import pandas as pd
import pytest
import torch

import sparse_circuits as sc
import tiny
from by_hand import PLACE, ByHand, mask, traced
from sparse_circuits.analyses.given import align
from sparse_circuits.analyses.traces import switched
from sparse_circuits.core.attention import ungrouped
from sparse_circuits.core.goal import JUDGING
from sparse_circuits.core.search import Search, draws

IOI = "When Mary and John went to the store, John gave a drink to"
SHORT = " Mary went to the store"


@pytest.fixture(autouse=True)
def _small_divergences(monkeypatch, request):
    """A tiny random model's attention moves its prediction only a little."""
    if "sparse_gpt2" not in request.fixturenames:
        monkeypatch.setattr("sparse_circuits.analyses.tracer.LEAST_DIVERGENCE", 1e-7)


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_one_prompts_numbers_equal_plain_hooks(family, gate, monkeypatch):
    monkeypatch.setattr("sparse_circuits.analyses.tracer.LEAST_LOSS", 0.02)
    model = tiny.load(family, gate)
    trace = sc.trace(model, SHORT, vary=None if gate else ["went", "the"])
    by_hand, live = ByHand.of(model, trace), mask(trace)
    whole = by_hand.log_probs()
    top = int(whole.argmax())
    torch.testing.assert_close(by_hand.log_probs(live | True), whole)
    assert trace.explained == pytest.approx(by_hand.explained(live), abs=2e-3)
    assert trace.divergence == pytest.approx(by_hand.divergence(live), rel=1e-2, abs=1e-6)
    assert trace.explained >= 0.9 - 1e-4
    assert by_hand.log_probs(live).argmax() == top
    assert trace.without == pytest.approx(float(by_hand.log_probs(~live)[top].exp()), rel=1e-3)
    assert gate or ((trace.edges["key"] > 0) & (trace.edges["query"] >= 2)).all()

    few = sc.trace(model, SHORT, edges=trace.edges[trace.edges["query"].isin([2, 5])])
    assert few.varied == trace.varied
    assert few.explained == pytest.approx(by_hand.explained(mask(few)), abs=2e-3)

    places = itertools.product(range(tiny.LAYERS), range(trace.varied[0], len(trace.tokens)))
    each = {place: float(by_hand.log_probs(mlp=place)[top].exp()) for place in places}
    steps = {place: p for place, p in each.items() if p < 0.98 * trace.probability}
    assert steps
    found = trace.mlps.set_index(["layer", "position"])["without"].to_dict()
    assert found == pytest.approx(steps, rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen2"])
def test_moving_the_value_biases_changes_no_number(family):
    """These are the families that have value biases."""
    models = [
        sc.load_model(tiny.hf_model(family), tokenizer=tiny.tokenizer(), dtype="float64")
        for _ in "ab"
    ]
    for block in models[1].network.blocks:
        values, out = block.per_head(lambda linear: linear.bias.data)[2], block.maps["out"]
        moved = ungrouped(values, tiny.HEADS).flatten() @ block.w_out.flatten(0, 1)
        out.bias = torch.nn.Parameter(moved + (0 if out.bias is None else out.bias), False)
        values.zero_()
    ids = models[0].encode(SHORT)
    torch.testing.assert_close(*(model.logits(ids) for model in models))

    places = pd.DataFrame(np.ndindex(3, 4, 6, 6), columns=PLACE).query("key <= query")
    options = {"edges": places.sample(60, random_state=0), "force": True}
    twin = sc.load_task(
        [{"clean": SHORT, "corrupt": " John went to the store"}], models[0], metric="kl"
    )
    for prompt, more in ((SHORT, {}), (twin, {}), (twin, {"ablation": "zero"})):
        first, second = (sc.trace(model, prompt, **options, **more) for model in models)
        for name in ("explained", "divergence", "stability", "without"):
            assert getattr(first, name) == pytest.approx(getattr(second, name), abs=1e-5)
        pd.testing.assert_frame_equal(first.edges, second.edges, atol=1e-5)
        pd.testing.assert_frame_equal(first.links, second.links, atol=1e-4)


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_with_nothing_live_no_varied_token_but_the_last_matters(family, gate):
    def with_nothing(prompt):
        trace = sc.trace(tiny.load(family, gate), prompt, edges=pd.DataFrame(columns=PLACE))
        return trace.top.query("run == 'trace'")["probability"].tolist()

    assert with_nothing(SHORT) == pytest.approx(with_nothing(" John gave a drink store"), rel=1e-6)
    assert with_nothing(SHORT) != pytest.approx(with_nothing(" Mary went to the park"), rel=1e-6)


def test_a_tolerance_bounds_the_divergence():
    model = tiny.load()
    rough = sc.trace(model, SHORT, threshold=0.5, tolerance=None)
    close = sc.trace(model, SHORT, threshold=0.5, tolerance=rough.divergence / 10)
    assert close.divergence <= rough.divergence / 10
    assert len(close) > len(rough)


def links_by_hand(by_hand, trace):
    def observed(edges):
        log_probs, seen = by_hand.run(by_hand.ids, mask(trace, edges))
        rows = list(trace.edges.itertuples())
        weights = [seen[e.layer][0][e.head, e.query, e.key] for e in rows]
        return log_probs.exp(), weights, [seen[e.layer][1][e.head, e.key] for e in rows]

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


@pytest.mark.parametrize(
    ("family", "gate", "has_twin"),
    [
        *((family, [None, "budget"][n % 2], False) for n, family in enumerate(tiny.EVERY_FAMILY)),
        ("gpt2", "budget", False),
        ("gpt2", "budget", True),
        ("llama", None, True),
    ],
)
def test_links_equal_plain_hooks(family, gate, has_twin):
    model = tiny.load(family, gate)
    prompt = traced(model)[1].task if has_twin else SHORT
    first = sc.trace(model, prompt, force=True)
    trace = sc.trace(model, prompt, edges=first.edges.head(25), force=True)
    by_hand = ByHand.of(model, trace)
    links, without = links_by_hand(by_hand, trace)
    found = trace.links.set_index(["source", "target", "kind"])["change"].to_dict()
    assert found == pytest.approx(links, rel=2e-3)
    if not has_twin:
        assert links or family != "gpt2"
        top = model.logits(model.encode(SHORT))[0, -1].argmax()
        assert trace.edges["without"].tolist() == pytest.approx(without[:, top].tolist(), rel=1e-3)
        rest = by_hand.explained(mask(trace, trace.edges[1:]))
        assert trace.edges["cost"][0] == pytest.approx(trace.explained - rest, abs=2e-3)


def test_stability_is_the_worst_of_eight_draws_that_the_search_never_saw(monkeypatch):
    model, used = tiny.load(gate="budget"), []

    def recorded(*given, **options):
        used.extend(found := draws(*given, **options))
        return found

    monkeypatch.setattr("sparse_circuits.core.search.draws", recorded)
    trace, each = sc.trace(model, SHORT), []
    judging, by_hand = draws(np.random.default_rng([0, JUDGING]), 2), ByHand.of(model, trace)
    assert used
    assert not set(used) & set(judging)
    assert [share for share, _ in judging] == [0.1, 0.3, 0.5, 0.7] * 2
    for share, seed in judging:
        live = mask(trace)
        rng = torch.Generator().manual_seed(seed)
        live[:, :, 1:] |= (torch.rand(live[:, :, 1:].shape, generator=rng) < share).numpy()
        each.append(by_hand.explained(live))
    assert trace.stability == pytest.approx(min(each), abs=2e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_direct_shares_are_those_of_a_frozen_run(family, monkeypatch):
    monkeypatch.setattr("sparse_circuits.analyses.tracer.LEAST_LOSS", -9.0)  # every MLP is a step
    model = tiny.load(family)
    trace, run = sc.trace(model, SHORT), sc.run(model, SHORT)
    by_hand, others = ByHand.of(model, trace), [sc.run(model, r) for r in trace.question.references]
    scales = [sc.patch(site, source=run) for site in run.sites if site.endswith("output_scale")]
    scales.append(sc.patch("final_scale", source=run))
    rows = model.network.unembedding[: model.vocab]
    direction = rows[run.logits[-1].argmax()] - rows.mean(0)

    def share(*edits):
        lost = run.states - sc.run(model, SHORT, [*scales, *edits]).states
        return float(lost[-1] @ direction / (run.states[-1] @ direction))

    def only(site, layer):
        """Hold all that the layers write, but for one."""
        places = itertools.product(["attention", "mlp"], range(tiny.LAYERS))
        return [sc.patch(*place, source=run) for place in places if place != (site, layer)]

    def mean(site, layer):
        return torch.stack([other[site, layer][-1] for other in others]).mean(0)

    steps = trace.mlps[trace.mlps["position"] == len(trace.tokens) - 1]
    assert trace.mlp_share == pytest.approx(steps["direct"].sum())
    for step in steps.itertuples():
        change = mean("mlp", step.layer) - run["mlp", step.layer][-1]
        averaged = sc.steer("mlp", step.layer, pos=-1, vector=change)
        assert step.direct == pytest.approx(share(*only("mlp", step.layer), averaged), abs=1e-4)
        change = mean("neurons", step.layer) - run["neurons", step.layer][-1]
        change *= torch.arange(len(change)) == step.neurons[0].number
        averaged = sc.steer("neurons", step.layer, pos=-1, vector=change)
        expected = share(*only("mlp", step.layer), averaged)
        assert step.neurons[0].direct == pytest.approx(expected, abs=1e-4)

    _, seen = by_hand.run(by_hand.ids)
    for edge in trace.strongest(6).itertuples():
        weights, values = seen[edge.layer]
        message = weights[edge[2:5]] * values[edge.head, edge.key]
        change = by_hand.means[edge.layer][edge[2:5]] - message
        averaged = sc.steer("z", edge.layer, edge.head, edge.query, vector=change)
        expected = share(*only("attention", edge.layer), averaged)
        assert edge.direct == pytest.approx(expected, abs=1e-4)
        assert edge.weight == pytest.approx(float(run["pattern"][edge[1:5]]), abs=1e-5)


def test_an_answer_is_explained_by_its_log_probability():
    model, _ = tiny.planted()
    trace = sc.trace(model, SHORT, answer="Mary")
    assert sorted(trace.heads) == [(0, 1), (2, 3)]
    assert set(trace.edges["key_token"]) == {" Mary"}
    by_hand, mary = ByHand.of(model, trace), model.encode(" Mary")[1]
    half = sc.trace(model, SHORT, answer="Mary", edges=trace.edges[:1])
    none = mask(trace, trace.edges[:0])
    low, part, high = (float(by_hand.log_probs(x)[mary]) for x in (none, mask(half), ~none))
    assert half.explained == pytest.approx((part - low) / (high - low), abs=1e-3)
    assert half.divergence == pytest.approx(high - part, abs=1e-4)
    with pytest.raises(sc.InputError, match="nothing to explain"):
        sc.trace(model, SHORT, answer="John")


def confident():
    """The planted model, with logits so large that the name outweighs the rest of the words."""
    model, _ = tiny.planted()
    model._hf.lm_head.weight.data *= 30
    return model


def test_a_prediction_that_does_not_depend_on_the_varied_text_says_so(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(Search, "run", lambda _: pytest.fail("It searched."))
    traces = sc.trace(confident(), [SHORT, " Mary went to a store"], vary="store")
    idle = traces[0]
    assert (len(idle), idle.depends, len(idle.links), len(idle.mlps)) == (0, False, 0, 0)
    for text in (repr(idle), idle.describe(), sc.plot(idle).axes[0].get_title()):
        assert "does not depend on 'store'" in text
    assert np.isnan(traces.sizes).all()


def test_a_last_token_that_acts_by_its_embedding_needs_no_attention(monkeypatch):
    monkeypatch.undo()
    hf = tiny.hf_model("gpt2")
    for layer in hf.transformer.h:
        layer.attn.c_proj.weight.data.zero_()
    trace = sc.trace(sc.load_model(hf, tokenizer=tiny.tokenizer()), SHORT)
    assert (len(trace), trace.depends, trace.needs_attention) == (0, True, False)
    assert "Attention is not needed" in trace.describe()
    assert set(trace.mlps["position"]) == {5}


def test_references_replace_runs_by_consecutive_ordinary_tokens():
    model, text = tiny.load(), " key dog gate door store park book drink Mary John Paul Kate"
    ordinary = model.encode(text, bos=False)
    nothing = {"edges": pd.DataFrame(columns=PLACE), "texts": [text + tiny.END]}
    trace = sc.trace(model, SHORT, vary=["Mary went", -1], **nothing)
    references = np.array(trace.question.references)
    assert (trace.varied, references.shape) == ([1, 2, 5], (32, 6))
    assert (references[:, [0, 3, 4]] == np.array(model.encode(SHORT))[[0, 3, 4]]).all()
    following = dict(zip(ordinary, np.roll(ordinary, -1), strict=True))
    assert references[:, 2].tolist() == [following[token] for token in references[:, 1]]
    other = sc.trace(model, SHORT, vary=[1, 2, 5], seed=1, **nothing)
    assert other.question.references != trace.question.references


def test_an_answer_of_several_tokens_gets_a_trace_for_each():
    model = confident()
    traces = sc.trace(model, " Mary went to", answer="the Mary and Mary", vary="Mary")
    assert [trace.prediction for trace in traces[1::2]] == [" Mary", " Mary"]
    assert traces[1].tokens == model.labels(model.encode(" Mary went to the"))
    # The answer's own "Mary" is replaced like the prompt's, so both are read.
    references = np.array(traces[3].question.references)
    assert traces[3].varied == [1, 5]
    assert (references[:, 1] == references[:, 5]).all()
    assert set(traces[3].edges["key"]) == {1, 5}


CHAT = [{"role": "user", "content": " Mary went to the user"}]


def test_a_chats_template_is_not_varied_and_is_folded_away():
    model = tiny.chat_model()
    trace = sc.trace(model, CHAT)
    assert trace.tokens == sc.run(model, CHAT).tokens
    assert "".join(trace.tokens[at] for at in trace.varied) == CHAT[0]["content"]
    live = mask(trace)
    assert trace.explained == pytest.approx(ByHand.of(model, trace).explained(live), abs=2e-3)

    one = sc.trace(model, CHAT, vary="user", edges=trace.edges[:1])  # the template has it too
    assert "".join(one.tokens[at] for at in one.varied).strip() == "user"
    assert one.varied[-1] == trace.varied[-1]
    assert "…" in [label.get_text() for label in sc.plot(one).axes[0].get_xticklabels()]
    by_ids = sc.trace(model, model.prompt_ids(CHAT), vary=one.varied, edges=trace.edges[:1])
    assert by_ids.explained == one.explained
    with pytest.raises(sc.InputError, match="never varied"):
        sc.trace(model, CHAT, vary=1)


def test_a_story_goes_upwards_and_names_only_real_links():
    trace = sc.trace(tiny.load(gate="budget"), SHORT)
    lines = [line for line in trace.describe(9).splitlines() if line.startswith("In head")]
    told = trace.strongest(9).sort_values(["layer", "query", "head"], kind="stable")
    assert [line.split()[2] for line in lines] == [
        f"{e.layer}.{e.head}," for e in told.itertuples()
    ]
    assert trace.edges["direct"].abs().idxmax() in told.index
    assert "depends on" in " ".join(lines)
    for line in lines:
        layer, head = map(int, re.findall(r"\d+", line)[:2])
        targets = trace.edges.index[(trace.edges["layer"] == layer) & (trace.edges["head"] == head)]
        sources = trace.edges.loc[trace.links[trace.links["target"].isin(targets)]["source"]]
        real = {f"{source.layer}.{source.head}" for source in sources.itertuples()}
        assert set(re.findall(r"(\d+\.\d+) at", line)) <= real


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("", {}, "empty"),
        ([SHORT, ""], {}, "empty"),
        ([], {}, "empty"),
        (3, {}, "Give a prompt"),
        (SHORT, {"wrong_answer": "John"}, "needs an answer"),
        (SHORT, {"answer": "Mary went", "wrong_answer": "John"}, "2 tokens"),
        ([SHORT], {"answer": "Mary"}, "one typed prompt"),
        (SHORT, {"vary": "John"}, "not in the prompt"),
        (" to Mary to", {"vary": "to"}, r"2 times.*\[1\] and \[3\]"),
        (SHORT, {"vary": 0}, "never varied"),
        (SHORT, {"vary": []}, "must name some"),
        (SHORT, {"vary": 9}, "no position 9"),
        (SHORT, {"texts": [" to to to"]}, "Give texts="),
        (SHORT, {"tolerance": 0}, "tolerance=0"),
        (
            SHORT,
            {
                "corrupt": " John went to the store",
                "answer": "Mary",
                "wrong_answer": "John",
                "vary": 1,
            },
            "Leave vary=",
        ),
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


def test_each_given_set_has_its_own_entry_in_the_cache(tmp_path, monkeypatch):
    model = tiny.load()
    found = sc.trace(model, SHORT, cache=tmp_path)
    # The last two are long and differ only in the middle, which the repr of a table leaves out.
    padding = pd.concat([found.edges[:1]] * 50)
    middles = (pd.concat([padding, found.edges[at : at + 1], padding]) for at in (1, 2))
    sets = [found.edges[:0], found.edges[:1], *middles]
    expected = [sc.trace(model, SHORT, edges=edges) for edges in sets]
    assert len({trace.explained for trace in [found, *expected]}) == 5

    for _ in ("computed", "read"):
        for edges, fresh in zip(sets, expected, strict=True):
            cached = sc.trace(model, SHORT, edges=edges, cache=tmp_path)
            pd.testing.assert_frame_equal(cached.edges, fresh.edges)
            assert cached.explained == fresh.explained
        monkeypatch.setattr("sparse_circuits.analyses.traces.Tracer", None)  # nothing may run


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
    by_hand, rest = ByHand.of(model, trace), mask(trace, trace.edges[1:])
    assert after.explained == pytest.approx(by_hand.explained(rest), abs=2e-3)
    whole = by_hand.log_probs(~mask(trace, trace.edges[:1])).exp()[: model.vocab].topk(5).values
    shown = after.top[after.top["run"] == "whole"]
    assert shown["probability"].tolist() == pytest.approx(whole.tolist(), rel=1e-3)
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
    assert "and says “Mary" in trace.describe()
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
