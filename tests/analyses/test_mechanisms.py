"""Roles, mechanisms and edits over a task, against plain hooks and a planted circuit."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import sparse_circuits as sc
import tiny
from by_hand import ByHand

NAMES = [("Mary", "John"), ("John", "Mary")]
LEADS = ["", " the", " the old", " the old dog", " a key", " a gate near"]
ENDS = [" went to", " gave a drink to"]
ROWS = [
    {"clean": f"{lead} {a}{end}", "corrupt": f"{lead} {b}{end}", "answer": a, "wrong_answer": b}
    for lead in LEADS
    for a, b in NAMES
    for end in ENDS
]


@pytest.fixture(scope="module")
def planted():
    """The planted model, a task of mixed lengths, and the mechanism of its first four pairs."""
    model, _ = tiny.planted()
    task = sc.load_task(ROWS, model)
    return model, task, sc.trace(model, task[:4]).mechanism()


def test_every_position_has_a_role():
    roles = tiny.task(tiny.load()).roles
    assert roles[0] == [
        *("start", "start+1", "answer", "answer+1", "changed 1", "changed 1+1"),
        *("other", "other", "other", "other", "changed 2", "changed 2+1", "other", "other", "last"),
    ]
    swapped = sc.load_task("ioi", tiny.load(), 6, corruption="subject swapped")
    for own in swapped.roles:
        assert [own.count(role) for role in ("answer", "wrong answer", "changed")] == [1, 1, 1]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_task_names_its_own_roles(tmp_path, suffix):
    rows = [tiny.RECORDS[0] | {"roles": {"verb": "gave", "thing": "a drink"}}]
    path, frame = tmp_path / f"task{suffix}", pd.DataFrame(rows)
    {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path),
    }[suffix]()
    assert sc.load_task(path, tiny.load()).roles[0][11:] == ["verb", "thing", "thing", "last"]


def test_a_template_names_its_own_roles_and_a_bad_name_is_refused():
    model = tiny.load()
    for bos in (True, False):
        task = sc.load_task("greater-than", model, 3, bos=bos)
        for pair, roles in zip(task.pairs, task.roles, strict=True):
            assert roles.index("start year") == pair.first_difference
    for roles, message in (({"giver": "John"}, "2 times"), ("giver", "Write them as")):
        with pytest.raises(sc.InputError, match=message):
            sc.load_task([tiny.RECORDS[0] | {"roles": roles}], model)


@pytest.mark.parametrize("suffix", [".csv", ".json", ".parquet"])
def test_a_tasks_prompts_may_be_chats_or_ids(tmp_path, suffix):
    model, path = tiny.chat_model(), tmp_path / f"task{suffix}"
    chats = [[{"role": "user", "content": f" {name} went"}] for name in ("Mary", "John")]
    ids, answers = (
        [model.prompt_ids(chat) for chat in chats],
        {"answer": " Mary", "wrong_answer": " John"},
    )
    frame = pd.DataFrame([{"clean": chats[0], "corrupt": chats[1]} | answers])
    {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".json": lambda: frame.to_json(path, orient="records"),
        ".parquet": lambda: frame.to_parquet(path),
    }[suffix]()
    (pair,) = sc.load_task(path, model).pairs
    assert [list(pair.clean), list(pair.corrupt)] == ids
    assert sc.load_task([{"clean": ids[0], "corrupt": ids[1]} | answers], model).pairs == (pair,)


def test_one_place_is_one_column_wherever_it_stands(planted):
    model, task, _ = planted
    effects = sc.patch_layers(model, task)
    assert effects.values.shape == (len(task), tiny.LAYERS, task.length)
    at_answer = [v[0, r.index("answer")] for v, r in zip(effects.values, task.roles, strict=True)]
    first_layer = effects.by_role().loc[0]
    assert first_layer["answer"] == pytest.approx(np.mean(at_answer))
    assert first_layer[abs(first_layer) > 1e-6].index.tolist() == ["answer"]
    labels = [label.get_text() for label in sc.plot(effects).axes[0].get_xticklabels()]
    assert [label.split(" “")[0] for label in labels] == first_layer.index.tolist()
    heads = sc.patch_heads(model, task[::5], by_position=True).by_role()["last"]
    assert heads[abs(heads) > 1e-6].index.tolist() == ["0.1", "2.3"]


def test_a_planted_circuit_comes_back_as_exactly_its_steps(planted):
    model, task, mechanism = planted
    assert mechanism.steps[["layer", "head", "reader", "read", "share"]].to_numpy().tolist() == [
        [0, 1, "last", "answer", 1.0],
        [2, 3, "last", "answer", 1.0],
    ]
    assert mechanism.steps["effect"].tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    test = mechanism.test(model, task[4:])
    assert (test.explained, test.without, test.live) == pytest.approx((1, 0, 2), abs=1e-3)
    assert test.interval == pytest.approx((1, 1), abs=1e-3)
    assert test.missed.empty
    half = replace(mechanism, steps=mechanism.steps[:1]).test(model, task[4:8])
    assert half.missed[["layer", "head"]].to_numpy().tolist() == [[2, 3]]
    assert np.isnan(half.interval).all()
    assert "explains 100% (100% to 100%) on 20 other" in sc.plot(test).axes[0].get_title()


@pytest.mark.parametrize(("family", "gate"), [("gpt2", "budget"), ("qwen3", None)])
def test_a_mechanisms_test_equals_plain_hooks_in_another_model(planted, family, gate):
    model, task, mechanism = tiny.load(family, gate), tiny.task(tiny.load()), planted[2]
    steps = [(0, 1, "other", "other"), (1, 2, "last", "other"), (2, 0, "last", "start+1")]
    steps += [(1, head, "last", "changed 2") for head in range(4)]
    table = pd.DataFrame(steps, columns=["layer", "head", "reader", "read"])
    test, metrics = replace(mechanism, steps=table).test(model, task, force=True), []
    for pair, roles in zip(task.pairs, task.roles, strict=True):
        live, names = np.zeros((*model.shape, len(roles), len(roles)), bool), np.array(roles)
        for layer, head, reader, read in steps:
            live[layer, head] |= (names == reader)[:, None] & (names == read)
        by_hand = ByHand(model, pair.clean, [pair.corrupt], pair.first_difference)
        metrics.append(
            [by_hand.logit_diff(pair, x) for x in (live & False, live, ~live, live | True)]
        )
    none, alone, without, whole = np.mean(metrics, 0)
    assert test.explained == pytest.approx((alone - none) / (whole - none), abs=1e-4)
    assert test.without == pytest.approx((without - none) / (whole - none), abs=1e-4)


def test_a_saved_mechanism_knows_its_prompts_and_its_model(planted, tmp_path):
    model, task, mechanism = planted
    mechanism.save(path := tmp_path / "mechanism.json")
    loaded = sc.load_mechanism(path)
    pd.testing.assert_frame_equal(loaded.to_frame(), mechanism.to_frame())
    with pytest.raises(sc.InputError, match="found on 2 of these 4"):
        loaded.test(model, task[2:6])
    shallow = sc.load_model(tiny.hf_model("gpt2", num_hidden_layers=2), tokenizer=tiny.tokenizer())
    with pytest.raises(sc.InputError, match="3 layers of 4 heads"):
        loaded.test(shallow, task[4:])
    with pytest.raises(sc.InputError, match="has the role 'answer'"):
        loaded.test(model, tiny.task(model)[2])
    with pytest.raises(sc.InputError, match="needs traces of pairs"):
        sc.trace(model, [" Mary went to", " John went to"]).mechanism()
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record, sort_keys=True))
    assert list(sc.load_mechanism(path).roles) == list(mechanism.roles) != sorted(mechanism.roles)
    for change, message in (({"version": 2}, "Upgrade"), ({"shape": [1, 1]}, "fits neither")):
        path.write_text(json.dumps(record | change))
        with pytest.raises(sc.InputError, match=message):
            sc.load_mechanism(path)


def test_traces_are_tried_in_another_model_prompt_by_prompt(planted):
    model, task, _ = planted
    traces = sc.trace(model, task[3:6])
    other = tiny.planted()[0]
    other._hf.lm_head.weight.data *= 2
    again = sc.trace(other, task[3:6], edges=traces)
    assert again.to_frame()["explained"].tolist() == pytest.approx([1] * 3, abs=1e-3)
    with pytest.raises(sc.InputError, match="3 traces, and there are 2"):
        sc.trace(other, task[:2], edges=traces)


@pytest.mark.parametrize("metric", ["logit-diff", "kl"])
@pytest.mark.parametrize(
    ("family", "gate"), [("gpt2", "budget"), ("qwen3", "budget"), ("gemma2", None)]
)
def test_edits_over_a_task_equal_a_run_of_each_prompt(family, gate, metric):
    """The edits of `sc.run` are themselves tested against plain hooks."""
    model = tiny.load(family, gate)
    task = sc.load_task([*tiny.RECORDS, *ROWS[4:8]], model, metric=metric)
    twins, vector = [sc.run(model, pair.corrupt) for pair in task.pairs], torch.arange(32.0) / 9
    mean = torch.cat([twin["mlp", 1][1:] for twin in twins]).mean(0)
    edits = [
        sc.patch("k", 1, 2, pos=["last", "start+1"], source="corrupt"),
        sc.patch("z", (2, 1), pos="last", source="corrupt"),
        sc.patch("mlp", 1, source="mean"),
        sc.ablate("pattern", 0, [0, 3], pos="last", key="start+1"),
        sc.steer("resid", 2, pos=-2, vector=vector),
    ]
    has_all = [index for index, roles in enumerate(task.roles) if "start+1" in roles]
    scores = sc.score_task(model, replace(task, pairs=tuple(task.pairs[n] for n in has_all)), edits)
    assert len({len(task.pairs[index].clean) for index in has_all}) > 2
    for row, index in enumerate(has_all):
        pair, twin = task.pairs[index], twins[index]
        own = [
            sc.patch("k", 1, 2, pos=[-1, 1], source=twin),
            sc.patch("z", 2, 1, pos=-1, source=twin),
            sc.edit("mlp", 1, pos=range(1, len(pair.clean)), function=lambda _: mean),
            sc.ablate("pattern", 0, [0, 3], pos=-1, key=1),
            edits[-1],
        ]
        plain = sc.run(model, pair.clean).logits[-1].log_softmax(-1)
        for ids, found in ((pair.clean, scores.clean), (pair.corrupt, scores.corrupt)):
            ours = sc.run(model, ids, own).logits[-1].log_softmax(-1)
            expected = plain.exp() @ (ours - plain)
            if metric == "logit-diff":
                expected = ours[pair.answers[0]] - ours[pair.wrong_answers[0]]
            assert found[row] == pytest.approx(float(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t: sc.score_task(m, t, sc.ablate("z", pos="lats")), "Did you mean 'last'"),
        (lambda m, t: sc.score_task(m, t, sc.patch("pattern", source="mean")), "no mean over"),
        (lambda m, t: sc.run(m, " to", sc.ablate("z", pos="last")), "needs a task"),
        (lambda m, t: m.generate(" to", edits=sc.patch("z", source="corrupt")), "needs a task"),
    ],
)
def test_roles_and_sources_that_do_not_exist_are_refused(call, message):
    with pytest.raises(sc.InputError, match=message):
        call(tiny.load(), tiny.task(tiny.load()))
