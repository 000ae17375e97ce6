"""The one count of a curve, its interval, and which curves may be compared."""

from dataclasses import replace

import numpy as np
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.curves import Comparison, Curve
from sparse_circuits.core.counts import (
    FEWEST_PROMPTS,
    count,
    interval_of,
    weights,
    widening,
)


def curve_of(rows, unit="heads", x=None):
    values = np.array(rows, float)
    x = np.arange(values.shape[1]) if x is None else np.array(x)
    return Curve("m", unit, x, values, np.arange(len(rows)), len(rows))


@pytest.mark.parametrize("unit", ["heads", "circuit edges"])
def test_a_rising_curve_is_counted_where_it_first_reaches_the_threshold(unit):
    rng = np.random.default_rng(0)
    for _ in range(200):
        rising, threshold = np.append(np.sort(rng.random(40)), 1), rng.choice([0.01, 0.5, 0.9, 1])
        assert curve_of([rising], unit).needed(threshold) == np.argmax(rising >= threshold)


def test_a_touch_or_a_dip_moves_the_count_by_no_more_than_its_length():
    rng, steady = np.random.default_rng(0), np.minimum(np.arange(145) / 66, 1)
    assert curve_of([steady]).needed() == 60
    for _ in range(200):
        start, length, bumpy = rng.integers(1, 135), rng.integers(1, 6), steady.copy()
        bumpy[start : start + length] = rng.uniform(-1, 2)
        assert abs(curve_of([bumpy]).needed() - 60) <= length + 1


def test_the_lasting_count_and_edges_on_their_logarithmic_axis():
    wavy = curve_of([[0, 0.9, 1, 1, 0.8, 0.8, 1, 1]])
    assert (wavy.needed(), wavy.needed(lasting=True)) == (3, 6)
    x, values = [0, 9, 10, 999, 1000, 2000, 2001, 9000], [0, 0.8, 1, 1, 0.8, 0.8, 1, 1]
    assert curve_of([values], "circuit edges", x).needed() == 20  # the dip doubles x + 1
    with pytest.raises(sc.InputError, match=r"0\.9 means 90%"):
        wavy.needed(90)


def test_heads_are_a_measured_set_that_reaches_the_threshold():
    curve = sc.explained_effect(tiny.load(), tiny.task(tiny.load())[0])
    wavy = replace(curve, values=np.array([[0, 0, 1, 1, 0.5, 0.5, 0.5, 0.5, 1, 1, 1, 1, 1]]))
    assert wavy.mean[wavy.needed()] < 0.9
    assert len(wavy.heads()) == 8


def test_heads_that_all_prompts_keep_are_in_the_order_of_their_effects():
    model, task = tiny.load(), tiny.task(tiny.load())
    heads = sc.explained_effect(model, task, force=True).heads(1.0).query("share == 1")
    effects = abs(sc.patch_heads(model, task).values).mean(0)[heads["layer"], heads["head"]]
    assert len(effects) > 2
    assert effects.tolist() == sorted(effects, reverse=True)


def test_an_interval_joins_the_ends_of_both_counts_and_needs_enough_prompts():
    steps = [[k >= at for k in range(9)] for at in (2, 4, 6, 8)] * 5
    result = Comparison("t", curve_of(steps), curve_of(steps))
    ends = [count(result.dense.x, side, 0.9, False) for side in result.dense.band]
    assert ends[0] > ends[1]
    assert result.interval == pytest.approx((ends[1] / ends[0], ends[0] / ends[1]), rel=0.1)
    few = curve_of(steps[: FEWEST_PROMPTS - 1])
    assert np.isnan([*Comparison("t", few, few).interval, *few.band.flat]).all()


def test_the_interval_of_a_mean_is_students():
    assert widening(20) == pytest.approx(2.093 / 1.96 * (20 / 19) ** 0.5, rel=1e-3)
    samples = np.random.default_rng(0).standard_normal((20, 3000))
    low, high = interval_of(weights(20) @ samples)
    assert ((low < 0) & (high > 0)).mean() == pytest.approx(0.95, abs=0.015)


def test_curves_of_other_tasks_or_other_thresholds_are_not_compared():
    model, task = tiny.load(), tiny.task(tiny.load())
    first, other = (sc.explained_effect(model, part, force=True) for part in (task[:2], task[1:]))
    for second in (other, sc.explained_effect(model, replace(task[:2], metric="kl"))):
        with pytest.raises(sc.InputError, match="different prompts, metrics"):
            first.against(second, "t")
    assert first.against(first, "t", 0.5).counts[0] == first.needed(0.5)

    coarse = replace(curve_of([[0, 0.2, 0.89, 0.91, 1]], x=[0, 5, 50, 51, 99]), threshold=0.9)
    assert coarse.against(coarse, "t").counts == [51, 51]
    for read in (lambda: coarse.against(coarse, "t", 0.5), lambda: coarse.needed(0.5)):
        with pytest.raises(sc.InputError, match=r"again with threshold=0\.5"):
            read()
    assert coarse.needed(0.5, force=True) == 25


@pytest.mark.parametrize("over", ["heads", "circuit-edges"])
def test_a_shared_ranking_never_sees_the_judged_prompts(over):
    model, task = tiny.load(), tiny.task(tiny.load())
    options = {"over": over, "ranking": "shared", "grid": 4}
    with pytest.raises(sc.InputError, match="also judged"):
        sc.compare(model, model, task, fit_on=task, **options, force=True)
    whole, rest = (sc.compare(model, model, task[0], fit_on=t, **options) for t in (task, task[1:]))
    assert whole.dense.mean.tolist() == rest.dense.mean.tolist()


@pytest.mark.parametrize("over", ["heads", "attention-edges", "circuit-edges"])
def test_every_kind_of_part_takes_the_signed_and_the_random_ranking(over):
    model, task = tiny.planted()
    signed, first, again, other = (
        sc.compare(model, model, task, over=over, ranking=ranking, seed=seed).dense
        for ranking, seed in (("signed", 0), ("random", 0), ("random", 0), ("random", 1))
    )
    assert signed.needed() == (4 if over == "circuit-edges" else 2) < first.needed()
    assert first.mean.tolist() == again.mean.tolist() != other.mean.tolist()


def test_circuit_edges_take_each_method():
    model, task = tiny.load(), tiny.task(tiny.load())
    options = {"over": "circuit-edges", "method": "eap", "grid": 4}
    curve = sc.compare(model, model, task[0], **options).dense
    circuit = sc.attribute_edges(model, task[0], "eap").top(int(curve.n[-2]))
    assert curve.mean[-2] == pytest.approx(
        sc.evaluate_circuit(model, task[0], circuit).faithfulness
    )
    with pytest.raises(sc.InputError, match="needs other prompts"):
        sc.compare(model, model, task, **options | {"method": "learned"}, force=True)


def test_few_prompts_give_no_interval_and_no_verdict():
    model, task = tiny.planted()
    result = sc.compare(model, model, task[0])
    assert np.isnan(result.interval).all()
    assert (result.ratio, result.verdict) == (1, "open")
    assert "at least 20 prompts), on 1 prompt." in repr(result)


def test_masses_of_other_prompts_cannot_be_paired():
    first, second = (sc.mediation(tiny.load(), [row[0]]) for row in tiny.ROWS[:2])
    with pytest.raises(sc.InputError, match="different prompts"):
        first.against(second)
