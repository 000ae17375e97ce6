"""Every result can be drawn and shown, and users' text stays text."""

import io
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.controls import with_threshold
from sparse_circuits.analyses.curves import Comparison, Curve
from sparse_circuits.notebook.prose import as_html
from sparse_circuits.support.atomic import staged
from sparse_circuits.support.tables import write_table

AWKWARD = r"$\nosuch{$ <b>"


def results():
    dense, sparse = (
        replace(tiny.load("gpt2", gate), name=f"{AWKWARD}{gate}") for gate in (None, "budget")
    )
    task = replace(tiny.task(dense), name=AWKWARD, title=AWKWARD)
    comparison, graph = sc.compare(dense, sparse, task, force=True), sc.attribute_edges(dense, task)
    mass = sc.mediation(dense, [f"It cost {AWKWARD}"])
    yield from [comparison, comparison.dense, comparison.dense.heads(), comparison.dense.scores]
    yield from [
        sc.patch_heads(dense, task),
        mass,
        mass.heads,
        mass.links[0],
        graph,
        graph.top(30),
        graph.top(0),
    ]
    yield from [
        sc.evaluate_circuit(dense, task, graph.top(5), force=True),
        sc.faithfulness_curve(dense, task, graph, force=True),
    ]
    yield from [
        sc.head_statistics(dense),
        sc.relation_scores(dense, "copy-names"),
        sc.salient_tokens(dense, (0, 0)),
    ]
    yield from [sc.trace(dense, replace(task[0], metric="kl")), sc.trace(dense, task, force=True)]
    yield from [sc.patch_layers(dense, task), sc.patch_heads(sparse, task, by_position=True)]
    yield from [sc.head_patterns(sparse, task, heads) for heads in ([(0, 0)], [(0, 0), (1, 1)])]
    yield sc.skills(sparse, dense, ["ioi", "agreement"], n=2)
    yield sc.measure(dense, ["Some text"])


def test_every_result_draws_and_has_a_short_summary():
    for result in results():
        figure = sc.plot(result)
        figure.savefig(io.BytesIO(), dpi=30)
        marks = (
            ax.lines or ax.collections or ax.patches or ax.images or ax.texts or ax.tables
            for ax in figure.axes
        )
        assert any(marks) or len(result) == 0  # an empty circuit has only its title
        assert isinstance(result, pd.DataFrame) or len(repr(result)) < 300
        plt.close(figure)


def test_a_comparison_is_drawn_from_its_numbers():
    result = sc.compare(tiny.load(), tiny.load(gate="budget"), tiny.task(tiny.load()), force=True)
    figure, ax = plt.subplots()
    assert sc.plot(result, ax) is figure
    dense, sparse, segment = ax.lines
    assert dense.get_ydata().tolist() == result.dense.mean.tolist()
    assert dense.get_marker() != sparse.get_marker()
    assert sorted(segment.get_xdata()) == sorted(result.counts)
    assert ax.texts[0].get_text() == f"{result.ratio:.1f}x"
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Number of Heads Kept", "Explained Effect")
    with pytest.raises(sc.InputError, match="Cannot plot"):
        sc.plot("text")


def test_a_grid_of_log_curves_has_room_for_its_labels():
    x = np.geomspace(1, 130_000, 30).round()
    values = np.linspace(0, 1, 30)[None]

    def result(*names):
        return Comparison(
            "", *(Curve(n, "circuit edges", x, values, np.arange(1), 1) for n in names)
        )

    figure = sc.plot([result("a", "b")] * 7 + [result("c", "d")], rows=2)
    figure.draw_without_rendering()
    assert [bool(ax.get_legend()) for ax in figure.axes] == [True] * 4 + [False] * 3 + [True]
    boxes = {t.get_text(): t.get_window_extent() for t in figure.axes[0].get_xticklabels()}
    assert boxes["10,000"].x1 < boxes["100,000"].x0


def test_text_stays_text_in_csv_and_html(tmp_path):
    write_table(
        tmp_path / "a.csv", pd.DataFrame({"name": ["=1+1", "@x", "fine"], "value": [-1, 2, 3]})
    )
    assert (tmp_path / "a.csv").read_text() == "name,value\n'=1+1,-1\n'@x,2\nfine,3\n"
    assert "&lt;b&gt;" in as_html(AWKWARD)


def test_a_failed_write_loses_nothing(tmp_path):
    def fail():
        with staged(tmp_path) as scratch:
            (scratch / "file").write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_wide_band_does_not_squash_the_curve():
    values = np.array([[0, 9, 1], [0, -8, 1.0]] * 10)
    figure = sc.plot(Curve("m", "heads", np.arange(3), values, np.arange(20), 20))
    figure.draw_without_rendering()
    assert figure.axes[0].get_ylim() == pytest.approx((-0.3, 1.3), abs=0.1)


def test_a_closed_head_says_so():
    figure = sc.plot(sc.head_patterns(with_threshold(tiny.load(), 2.0), "The key", [(0, 0)]))
    assert "Closed" in figure.axes[0].texts[0].get_text()


def test_maps_side_by_side_share_a_scale():
    effects = sc.patch_heads(tiny.load(), tiny.task(tiny.load()))
    first, second, _ = sc.plot([effects, replace(effects, values=effects.values / 9)]).axes
    assert first.collections[0].get_clim() == second.collections[0].get_clim()


def test_one_head_on_two_prompts_has_two_panels():
    results = [sc.head_patterns(tiny.load(), text, [(0, 0)]) for text in (" to a", " the old gate")]
    for result, ax in zip(results, sc.plot(results).axes, strict=False):
        assert [label.get_text() for label in ax.get_xticklabels()] == result.tokens
        assert ax.collections[0].get_array().shape == result.values[0].shape


def test_two_relation_tables_have_a_row_each():
    tables = [sc.relation_scores(tiny.load(family), "copy-names") for family in ("gpt2", "llama")]
    titles = [ax.get_title() for ax in sc.plot(tables).axes if ax.get_title()]
    assert titles == ["gpt2 copy-names"] * 2 + ["llama copy-names"] * 2


def made_up_comparison(prompts):
    """Return two noisy curves over 144 heads."""
    x, rng, curves = np.arange(145), np.random.default_rng(0), []
    for name, scale in (("dense", 30), ("sparse", 18)):
        values = 1 - np.exp(-x / (scale * rng.lognormal(0, 0.6, (prompts, 1))))
        curves.append(Curve(name, "heads", x, values / values[:, -1:], np.arange(prompts), prompts))
    return Comparison("IOI", *curves)


@pytest.mark.parametrize("count", [0, 4])
def test_a_ratio_has_its_interval_beside_it(count):
    result = made_up_comparison(24)
    figure = sc.plot([result] * count or result)
    figure.draw_without_rendering()
    (low, high), (dense, sparse) = result.interval, result.counts
    expected = [f"{dense / sparse:.1f}x", f"95%: {low:.2f} to {high:.2f}", f"{dense} / {sparse}"]
    for ax in figure.axes:
        assert [text.get_text() for text in ax.texts] == expected
        for text in ax.texts:
            assert all(ax.bbox.contains(*corner) for corner in text.get_window_extent().corners())


def test_a_ratio_of_too_few_prompts_says_that_it_has_no_interval():
    assert sc.plot(made_up_comparison(5)).axes[0].texts[1].get_text() == "no interval"
