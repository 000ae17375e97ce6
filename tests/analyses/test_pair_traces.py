"""Traces and patching by position, against plain hooks on the transformers model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import sparse_circuits as sc
import tiny
from by_hand import PLACE, ByHand, traced
from sparse_circuits.analyses.tracer import AttentionEdgeRecorder
from sparse_circuits.cli import main

ANTONYM = 'The opposite of "large" is "', 'The opposite of "hot" is "', "small", "cold"


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_a_trace_explains_what_plain_hooks_say(family, gate):
    model = tiny.load(family, gate)
    for ablation in ("corrupt", "zero") if family == "gpt2" else ("corrupt",):
        pair, trace = traced(model, ablation=ablation)
        none = np.zeros((*model.shape, len(pair.clean), len(pair.clean)), bool)
        live = none.copy()
        live[*trace.edges[PLACE].to_numpy().T] = True
        by_hand = ByHand.of(model, trace)
        m_0, m, m_all = (by_hand.logit_diff(pair, x) for x in (none, live, ~none))
        assert trace.explained == pytest.approx((m - m_0) / (m_all - m_0), abs=1e-4)
        assert abs(trace.explained - 1) <= 0.1 + 1e-5
        assert len(trace) < np.tril(~none).sum()
        rest = by_hand.logit_diff(pair, ~live)
        assert trace.without == pytest.approx((rest - m_0) / (m_all - m_0), abs=1e-4)
        patterns = model.patterns(pair.clean)[0].numpy()
        assert (trace.edges["open"] == (patterns[*trace.edges[PLACE].to_numpy().T] != 0)).all()


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@torch.no_grad()
def test_keeping_a_heads_attention_edges_keeps_the_head(family, bos):
    model, ablation = tiny.load(family), "corrupt"
    row = tiny.RECORDS[0] | {"clean": " Mary went to", "corrupt": " John went to"}
    task, heads = sc.load_task([row], model, bos=bos), [(0, 1), (1, 0), (1, 3), (2, 2)]
    (messages,) = AttentionEdgeRecorder(model, task).parts(task.pairs)
    places = messages.places(np.arange(len(messages)))
    kept = np.flatnonzero([tuple(place[:2]) in heads for place in places])
    expected = sc.evaluate_circuit(model, task, heads, ablation=ablation, force=True).metric
    assert messages.metrics([kept])[0, 0] == pytest.approx(expected)
    assert messages.none == pytest.approx(
        sc.evaluate_circuit(model, task, [], ablation=ablation, force=True).metric
    )


def test_a_gated_head_is_kept_with_the_gates_that_neither_prompt_opens():
    model, heads = tiny.load("gpt2", "budget"), [(0, 1), (1, 0), (1, 3), (2, 2), (2, 0)]
    task = sc.load_task([tiny.swapped(tiny.RECORDS[0])], model)
    every = pd.DataFrame(np.ndindex(*model.shape, task.length, task.length), columns=PLACE)
    edges = every[[place in heads for place in zip(every["layer"], every["head"], strict=True)]]
    found = sc.trace(model, task, edges=edges).metrics["trace"]
    assert found == pytest.approx(sc.evaluate_circuit(model, task, heads, force=True).metric)


def test_a_planted_mechanism_is_read():
    model, task = tiny.planted()
    trace = sc.trace(model, task[0])
    assert sorted(trace.edges[PLACE].to_numpy().tolist()) == [[0, 1, 3, 1], [2, 3, 3, 1]]
    assert trace.edges["effect"].tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    assert set(trace.edges["key_token"]) == {" Mary"}
    assert sc.trace(model, task[0], edges=trace.edges[:1]).explained == pytest.approx(0.5, abs=0.05)
    result = sc.compare(model, model, task, over="attention-edges")
    assert (result.counts, result.lasting) == ([2, 2], False)
    traces = sc.trace(model, task)
    halves = replace(traces, each=[replace(each, edges=each.edges[:1]) for each in traces.each])
    assert traces.against(halves)["ratio"] == pytest.approx(2)
    assert traces.heads().to_numpy().tolist() == [[0, 1, 1], [2, 3, 1]]


def test_the_curve_over_attention_edges_ends_at_the_whole_effect(tmp_path):
    dense, sparse = tiny.load(), tiny.load(gate="budget")
    task = tiny.task(dense, metric="kl")
    result = sc.compare(dense, sparse, task, over="attention-edges", cache=tmp_path)
    for curve, model in zip(result.curves, (dense, sparse), strict=True):
        assert curve.gains == pytest.approx(sc.explained_effect(model, task).gains)
        needed = curve.needed(lasting=True)
        assert needed <= max(
            1.05 * curve.x[curve.x < needed][-1], curve.x[curve.x < needed][-1] + 1
        )


def test_the_antonym_takes_few_attention_edges(sparse_gpt2):
    trace = sc.trace(sparse_gpt2, *ANTONYM)
    assert len(trace) <= 12
    assert trace.stability >= 0.75


@pytest.mark.parametrize("answers", [("Mary", "John"), (None, None)])
def test_a_prompt_with_nothing_to_explain_gets_a_message(gpt2, answers):
    clean = tiny.ROWS[0][0]
    with pytest.raises(sc.InputError, match="nothing to explain"):
        sc.trace(gpt2, clean, clean.replace("went", "walked"), *answers)


def test_the_command_writes_a_picture_and_a_table_and_names_its_answers(tmp_path, capsys):
    model, _ = tiny.planted()
    model._hf.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    prompts = ["--clean", " Mary went to", "--corrupt", " John went to"]
    assert main(["trace", *[str(tmp_path / "model")] * 2, *prompts, "--out", str(tmp_path)]) == 0
    assert "No answer was given, so it is ' Mary'" in capsys.readouterr().err
    assert (tmp_path / "trace.png").exists()
    assert pd.read_csv(tmp_path / "trace.csv")["key_token"].tolist() == [" Mary"] * 4
    assert json.loads((tmp_path / "trace.json").read_text())["headline"]["traces"][0]["edges"] == 2


@pytest.mark.parametrize("direction", ["noise", "denoise"])
@pytest.mark.parametrize(
    ("family", "gate"), [("gpt2", "budget"), ("gpt_neox", None), ("llama", None)]
)
@torch.no_grad()
def test_patching_by_position_matches_transformer_lens(family, gate, direction):
    model = tiny.load(family, gate)
    task, bridge = tiny.task(model)[1:], model.to_transformer_lens()
    pair = task.pairs[1]
    base, other = torch.tensor([[pair.clean], [pair.corrupt]])[
        [0, 1] if direction == "noise" else [1, 0]
    ]
    _, cache = bridge.run_with_cache(other)

    def effect(name, *index):
        def patch(value, hook):
            value = value.clone()
            value[0, *index] = cache[name][0, *index]
            return value

        change = (bridge.run_with_hooks(base, fwd_hooks=[(name, patch)]) - bridge(base))[0, -1]
        return (change[pair.answers[0]] - change[pair.wrong_answers[0]]).item()

    length = len(pair.clean)
    for site, hook in {
        "resid": "hook_in",
        "attention": "attn.hook_out",
        "mlp": "mlp.hook_out",
    }.items():
        values = sc.patch_layers(model, task, site, direction).values[1]
        expected = [effect(f"blocks.{i}.{hook}", at) for i, at in np.ndindex(3, length)]
        np.testing.assert_allclose(values[:, :length].ravel(), expected, atol=2e-5)
        assert np.isnan(values[:, length:]).all()
    values = sc.patch_heads(model, task, direction, by_position=True).values[1]
    expected = [effect(f"blocks.{i}.attn.hook_z", at, h) for i, h, at in np.ndindex(3, 4, length)]
    np.testing.assert_allclose(values[..., :length].ravel(), expected, atol=2e-5)
    assert values.shape == (3, 4, task.length)
