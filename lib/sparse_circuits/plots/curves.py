"""Draw rising curves: explained effect, cumulative mass, and faithfulness."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator

from ..analyses.curves import Comparison, Curve, distinct
from ..analyses.faithfulness import FaithfulnessCurve
from ..analyses.mediation import Mass
from ..analyses.sweeps import GainCurve
from ..support.checks import Count, validated
from ..support.errors import InputError
from .style import (
    BLUE,
    GREEN,
    GREY,
    HALO,
    ORANGE,
    PINK,
    TAN,
    as_label,
    figure_of,
    log_x,
    panels,
)

PANEL_WIDTH, PANEL_HEIGHT = 4.6, 3.7  # in inches
NARROW_WIDTH = 3.5  # of each panel in a row of more than two
NARROW_LOG_WIDTH = 4.0  # the same with a log axis, which must fit the tick "100,000"
BAND_REACH = 0.3  # how far beyond its curve a band may stretch the y axis
TALL_AXIS = 2.5  # a y axis with this range gets automatic ticks, in place of ticks from 0 to 1

POINTS_PER_INCH = 72
CHARACTER_WIDTH = 0.6  # of an average character, as a share of the font's size
GAP = 0.02  # between a label and its segment, as a share of the panel
HEADROOM = 0.03  # the empty top of a label, which a curve may cross, as a share of the panel
OVERHANG = 0.02  # the share of a panel's height by which a label may rise above it
LABEL_HEIGHT = 42  # of the three lines that label a ratio, in points


def _axis_labels(curve: Curve) -> tuple[str, str]:
    """Return the labels of the x axis and the y axis for this kind of curve."""
    if isinstance(curve, FaithfulnessCurve):
        return "Circuit Edges Kept (log scale)", "Faithfulness"
    if isinstance(curve, GainCurve):
        unit = curve.unit.title()
        kept = f"{unit} Kept (log scale)" if curve.is_log else f"Number of {unit} Kept"
        return kept, "Explained Effect"
    index = "Sorted Index (log scale)" if curve.is_log else "Sorted Index"
    return index, "Mean Cumulative Mass"


def _draw_band(curve: Curve, shown: np.ndarray, ax: Axes, colour: str) -> None:
    """Shade the 95% band. A very wide one runs out of the frame, so as not to squash the curve."""
    band = curve.band[:, shown]  # [low or high, size]
    limits_before = ax.dataLim.frozen()
    ax.fill_between(curve.x[shown], *band, color=colour, alpha=0.2, linewidth=0)
    ax.dataLim.intervaly = limits_before.intervaly
    ends = np.nan_to_num([band.min(), band.max()])
    reach = np.clip(ends, curve.mean.min() - BAND_REACH, curve.mean.max() + BAND_REACH)
    ax.update_datalim([(curve.x[-1], y) for y in reach], updatex=False)


def draw_curve(
    curve: Curve, ax: Axes, colour: str = BLUE, label: str | None = None, **line: Any
) -> None:
    """Draw a curve's mean with its band. `line` holds Matplotlib's options for the line."""
    shown = curve.x > 0 if curve.is_log else np.full(len(curve.x), True)  # a log axis has no 0
    label = as_label(label or curve.model)
    sns.lineplot(x=curve.x[shown], y=curve.mean[shown], ax=ax, color=colour, label=label, **line)
    _draw_band(curve, shown, ax, colour)

    if curve.is_log:
        log_x(ax)
    xlabel, ylabel = _axis_labels(curve)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if ax.dataLim.height < TALL_AXIS:
        ax.set_yticks(np.linspace(0, 1, 6))
    else:
        ax.yaxis.set_major_locator(AutoLocator())
    ax.margins(x=0.01)
    ax.legend(loc="lower right", frameon=False)
    sns.despine(ax=ax)


def _clear_place(ax: Axes, segment: Line2D, width: float, height: float) -> tuple[float, float]:
    """Return the lower left corner of a box near `segment` that the fewest curves cross.

    All lengths are shares of the panel. Among equally clear places, the first listed one wins.
    """
    to_axes = (ax.transData + ax.transAxes.inverted()).transform
    (left, level), (right, _) = np.sort(to_axes(segment.get_xydata()), axis=0)
    below, above = level - height, level + GAP
    places = [
        (right + GAP, below),
        ((left + right - width) / 2, below),
        (left - width, above),
        (left - width, below),
        (1 - width, below),
        (1 - width, below - height / 2),
        (1 - width, below - height),
    ]
    curves = [to_axes(line.get_xydata()).T for line in ax.lines if line is not segment]

    def clashes(place: tuple[float, float]) -> tuple[bool, int]:
        """Return whether the box leaves the panel, and at how many points a curve is inside it."""
        x, y = place
        across = np.linspace(x, x + width, 50)
        heights = np.array([np.interp(across, *curve) for curve in curves]) - y
        return x < 0 or x > 1 - width or y + height > 1 + OVERHANG, int(
            ((heights > 0) & (heights < height - HEADROOM)).sum()
        )

    return min(places, key=clashes)


def _interval_text(result: Comparison[Any]) -> str:
    """Return the ratio's 95% interval as a short line, or say that it has none."""
    low, high = result.interval
    if np.isnan([low, high]).any():
        return "no interval"
    decimals = 2 if high < 10 else 1
    return f"95%: {low:.{decimals}f} to {high:.{decimals}f}"


def _join(result: Comparison[Any], ax: Axes) -> None:
    """Draw the dashed segment between the curves, with the ratio, its interval and the counts."""
    ax.autoscale_view()
    dense, sparse = result.counts
    (segment,) = ax.plot(
        [sparse, dense], [result.threshold] * 2, "k--", marker="|", markersize=9, linewidth=1.4
    )
    lines = [  # the text, its height above the label's corner and its size, both in points
        (f"{result.ratio:.1f}x", 28, 15, "bold"),
        (_interval_text(result), 15, 9, "normal"),
        (f"{dense:,} / {sparse:,}", 3, 9, "normal"),
    ]
    width = max(CHARACTER_WIDTH * size * len(text) for text, _, size, _ in lines)
    label_pixels = np.array([width, LABEL_HEIGHT]) * ax.figure.dpi / POINTS_PER_INCH
    place = _clear_place(ax, segment, *(label_pixels / ax.bbox.size))
    for text, rise, size, weight in lines:
        ax.annotate(
            text,
            place,
            (0, rise),
            xycoords="axes fraction",
            textcoords="offset points",
            size=size,
            weight=weight,
            path_effects=HALO,
        )


def _draw_pair(
    result: Comparison[Any],
    ax: Axes,
    colours: tuple[str, str] = (BLUE, TAN),
    labels: tuple[str | None, str | None] = (None, None),
) -> None:
    """Draw the dense and the sparse curve. `colours` and `labels` give the dense one's first."""
    dense_colour, sparse_colour = colours
    dense_label, sparse_label = labels
    draw_curve(result.dense, ax, dense_colour, dense_label, linewidth=2)
    # The sparse curve is the lighter one and carries dots, so the two differ without colour.
    draw_curve(
        result.sparse,
        ax,
        sparse_colour,
        sparse_label,
        linewidth=2,
        marker="o",
        markersize=5.5,
        markevery=0.09,
    )
    ax.set_title(as_label(result.title))


def draw_comparison(result: Comparison[Any], ax: Axes, *style: Any) -> None:
    """Draw both curves and their ratio. `style` may give their colours, and then their labels."""
    _draw_pair(result, ax, *style)
    _join(result, ax)


def draw_mass(mass: Mass, ax: Axes) -> None:
    """Draw one model's cumulative mass over attention edges."""
    draw_curve(mass.edges, ax)


def explained_effect_figure(results: Sequence[Comparison[Any]], rows: int = 1) -> Figure:
    """Draw a panel for each comparison. A second pair of models takes green and pink."""
    if len(results) % validated(Count, rows, "rows"):
        raise InputError(f"{len(results)} panels do not fill {rows} rows. Give other rows=.")
    count = len(results) // rows
    is_narrow = count > 2
    width = PANEL_WIDTH
    if is_narrow:
        has_log_axis = any(result.dense.is_log for result in results)
        width = NARROW_LOG_WIDTH if has_log_axis else NARROW_WIDTH
    axes = panels(count, width, PANEL_HEIGHT, rows, sharey="row")
    for result, ax in zip(distinct(results), axes, strict=True):
        is_first_pair = result.dense.model == results[0].dense.model
        _draw_pair(result, ax, (BLUE, TAN) if is_first_pair else (GREEN, PINK))

    # A legend covers much of a narrow panel, so we drop one that repeats the legend above it.
    for above, ax in zip(axes, axes[count:], strict=False):
        _, names_above = above.get_legend_handles_labels()
        _, names = ax.get_legend_handles_labels()
        if is_narrow and names == names_above:
            ax.legend().remove()

    # The ratios come last, because their places depend on the range that a row shares.
    for result, ax in zip(results, axes, strict=True):
        _join(result, ax)
    return figure_of(axes[0])


def masses_figure(masses: Sequence[Mass], threshold: float = 0.9) -> Figure:
    """Draw cumulative mass over attention edges, and beside it over heads.

    `masses` holds the dense model's mass, the sparse model's, and perhaps a control's.
    """
    if len(masses) not in (2, 3):
        raise InputError("Give one mass alone, or a list: dense, sparse, and perhaps a control.")
    dense, sparse = masses[:2]
    control = masses[2] if len(masses) == 3 else None
    results = dense.against(sparse, threshold)
    axes = panels(2, PANEL_WIDTH, PANEL_HEIGHT, sharey=True)
    for result, ax, name in zip(results, axes, ("edges", "heads"), strict=True):
        if control and control.links:
            curve = getattr(control, name)
            ax.plot(curve.x, curve.mean, color=GREY, linewidth=1, label=as_label(control.model))
        ax.set_ylim(0, 1.04)
        labels = f"Non Sparse {result.dense.model}", result.sparse.model
        draw_comparison(result, ax, (BLUE, ORANGE), labels)
        ax.set_title("")
        ax.set_title(result.title, loc="left", weight="bold")
        ax.grid(alpha=0.25)
    axes[0].legend().remove()
    return figure_of(axes[0])
