"""Metrics and ablations, in every analysis, against their definitions."""

import math
import re

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.quality import GROUPS, SKILLS

BARE = [{"clean": clean, "corrupt": corrupt} for clean, corrupt, *_ in tiny.ROWS]
TWINNED = [  # each row, and one of the same length
    *tiny.RECORDS,
    *(row | {"corrupt": re.sub("gave|dog", "to", row["corrupt"])} for row in tiny.RECORDS),
]
HEADS = [(0, 1), (1, 0), (1, 3), (2, 2)]


def test_kl_needs_no_answers_and_is_measured_from_the_clean_run():
    model = tiny.load("llama", "budget")
    task = sc.load_task(BARE, model, metric="kl")
    scores, agree = sc.score_task(model, task), []
    for pair, found in zip(task.pairs, scores.corrupt, strict=True):
        clean, corrupt = model.logits([pair.clean, pair.corrupt])[:, -1].log_softmax(-1)
        assert found == pytest.approx(-(clean.exp() * (clean - corrupt)).sum().item())
        agree.append(clean.argmax() == corrupt.argmax())
    assert scores.clean.tolist() == [0, 0, 0]
    assert np.isnan(scores.accuracy)
    graph = sc.attribute_edges(model, task)
    full, empty = (sc.evaluate_circuit(model, task, graph.top(n)) for n in (len(graph), 0))
    assert (full.faithfulness, full.accuracy, full.error) == pytest.approx((1, 1, 0), abs=1e-6)
    assert (empty.faithfulness, empty.accuracy) == pytest.approx((0, np.mean(agree)), abs=1e-6)
    for direction in ("noise", "denoise"):
        fast, plain = (
            sc.patch_heads(model, task, direction, plain=p).values for p in (False, True)
        )
        np.testing.assert_allclose(fast, plain, atol=2e-5)


def test_kl_refuses_a_gradient_that_would_be_zero():
    task = sc.load_task(BARE, tiny.load(), metric="kl")
    with pytest.raises(sc.InputError, match="eap-ig"):
        sc.attribute_edges(tiny.load(), task, "eap")
    with pytest.raises(sc.InputError, match="exact patching"):
        sc.explained_effect(tiny.load(), task, ranking="gradient")


def test_log_sum_exp_is_the_log_odds_of_the_answers():
    model = tiny.load()
    task = sc.load_task("greater-than", model, 1, metric="log-sum-exp")
    chances, (pair,) = model.logits(task.pairs[0].clean)[0, -1].softmax(0), task.pairs
    odds = chances[list(pair.answers)].sum() / chances[list(pair.wrong_answers)].sum()
    assert sc.score_task(model, task).clean[0] == pytest.approx(odds.log().item())


def ablated_by_hand(task, ablation, kept, mlps=False):
    """Each prompt's metric with all heads but `kept` ablated, and perhaps the MLPs and input."""
    hf = tiny.hf_model("gpt2").double().requires_grad_(False)
    places = [layer.attn.c_proj for layer in hf.transformer.h]
    if mlps:  # each of these modules reads what one source writes
        places += [hf.transformer.drop, *(layer.mlp.dropout for layer in hf.transformer.h)]
    seen, now = {place: [] for place in places}, None

    def hook(place, args):
        x = args[0].clone()
        if now is None:
            seen[place].append(x[0, 1:])
            return None
        own = seen[place][now]
        alike = [y for y in seen[place] if len(y) == len(own)]
        options = {"corrupt": own, "mean": torch.cat(seen[place]).mean(0), "zero": 0}
        x[0, 1:] = options.get(ablation, torch.stack(alike).mean(0))
        for head in (h for layer, h in kept if place is places[layer]):
            x[..., 8 * head : 8 * head + 8] = args[0][..., 8 * head : 8 * head + 8]
        return x

    for place in places:
        place.register_forward_pre_hook(hook)
    for pair in task.pairs:
        hf(torch.tensor([pair.corrupt]))
    metrics = []
    for now, pair in enumerate(task.pairs):  # noqa: B007
        logits = hf(torch.tensor([pair.clean])).logits[0, -1]
        metrics.append((logits[pair.answers[0]] - logits[pair.wrong_answers[0]]).item())
    return np.array(metrics)


@pytest.mark.parametrize("ablation", ["corrupt", "mean", "position-mean", "zero"])
def test_every_analysis_takes_every_ablation(ablation):
    model, every = tiny.load(), list(np.ndindex(3, 4))
    task, options = sc.load_task(TWINNED, model), {"ablation": ablation}
    clean = sc.score_task(model, task).clean
    effects = sc.patch_heads(model, task, **options).values[:, 0, 0]
    assert effects == pytest.approx(ablated_by_hand(task, ablation, every[1:]) - clean, abs=1e-5)
    found = sc.evaluate_circuit(model, task, HEADS, **options, force=True).metric
    assert found == pytest.approx(ablated_by_hand(task, ablation, HEADS).mean(), abs=1e-5)

    graph = sc.attribute_edges(model, task, **options)
    empty, full = (
        sc.evaluate_circuit(model, task, graph.top(n), **options, force=True)
        for n in (0, len(graph))
    )
    assert empty.metric == pytest.approx(ablated_by_hand(task, ablation, [], True).mean(), abs=1e-5)
    assert (empty.faithfulness, full.faithfulness) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("ablation", ["mean", "position-mean"])
@pytest.mark.parametrize("source", ["ioi", TWINNED], ids=["built in", "rows"])
def test_a_mean_is_the_same_in_any_company(source, ablation):
    model = tiny.load()
    many, one = (sc.load_task(source, model, n) for n in (6, 1))
    at = many.pairs.index(one.pairs[0])
    among, sliced, alone = (
        sc.patch_heads(model, task, ablation=ablation).values for task in (many, many[at], one)
    )
    np.testing.assert_allclose([sliced[0], alone[0]], [among[at]] * 2, atol=1e-9)


def test_a_reference_has_256_valid_prompts_whatever_the_seed():
    model = tiny.load()
    first, second = (sc.load_task("ioi", model, 2, seed).reference.pairs(model) for seed in (0, 1))
    assert first == second
    assert len({pair.clean for pair in first}) == 256
    rows = [*tiny.RECORDS, tiny.RECORDS[0] | {"corrupt": "Too short"}]
    reference = sc.load_task(rows, model, n=1, seed=1).reference.pairs(model)
    assert set(reference) == set(tiny.task(model).pairs)


def test_a_position_mean_of_one_prompt_is_refused():
    with pytest.raises(sc.InputError, match=r"Prompt 1 .* is alone"):
        sc.patch_heads(tiny.load(), tiny.task(tiny.load()), ablation="position-mean")


def test_another_corruption_keeps_the_clean_prompts(gpt2):
    for name, corruption in (("ioi", "subject swapped"), ("greater-than", "other event")):
        usual, other = (
            sc.load_task(name, gpt2, corruption=c).to_frame() for c in (None, corruption)
        )
        assert usual["clean"].equals(other["clean"])
        assert (usual["corrupt"] != other["corrupt"]).all()


def test_skills_are_scored_beside_the_dense_model(gpt2, sparse_gpt2):
    assert len(SKILLS) >= 14
    assert len(GROUPS["for_choosing"]) == len(GROUPS["held_back"]) >= 5
    table = sc.skills(sparse_gpt2, gpt2, ["greater-than", "pronoun"], n=4).set_index("skill")
    scores = sc.score_task(gpt2, sc.load_task("pronoun", gpt2, 4))
    assert table["rehearsed"].tolist() == [True, False]
    assert table.loc["pronoun", "dense_effect"] == (scores.clean - scores.corrupt).mean()
    assert table["kept"].equals(table["effect"] / table["dense_effect"])


def test_a_users_metric_is_not_judged_by_its_sign(recwarn):
    task = tiny.task(tiny.load(), metric=lambda x, row: x.log_softmax(0)[row["answer_ids"][0]])
    scores = sc.score_task(tiny.load(), task)
    assert (scores.clean < 0).all()
    assert math.isnan(scores.accuracy)
    assert not recwarn
