"""Rising curves: the explained-effect figure, the cumulative-mass figure, and faithfulness."""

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
from ..analyses.links import Mass
from ..analyses.parts import GainCurve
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

# The sparse curve is the lighter one and carries dots, so the two differ without colour.
DOTTED: dict[str, Any] = {"marker": "o", "markersize": 5.5, "markevery": 0.09}
POINTS_PER_INCH = 72
CHARACTER_WIDTH = 0.6  # of an average character, as a share of the font's size
OVERHANG = 0.02  # the share of a panel's height by which a label may rise above it
LABEL_HEIGHT = 42  # of the three lines that label a ratio, in points


def draw_curve(
    curve: Curve, ax: Axes, colour: str = BLUE, label: str | None = None, **line: Any
) -> None:
    is_log = curve.is_log
    shown = curve.x > 0 if is_log else np.full(len(curve.x), True)
    label = as_label(label or curve.model)
    sns.lineplot(x=curve.x[shown], y=curve.mean[shown], ax=ax, color=colour, label=label, **line)
    # A very wide band runs out of the frame, so that it does not squash the curve.
    band, frame = curve.band[:, shown], ax.dataLim.frozen()
    ax.fill_between(curve.x[shown], *band, color=colour, alpha=0.2, linewidth=0)
    ax.dataLim.intervaly = frame.intervaly
    reach = np.clip(
        np.nan_to_num([band.min(), band.max()]), curve.mean.min() - 0.3, curve.mean.max() + 0.3
    )
    ax.update_datalim([(curve.x[-1], y) for y in reach], updatex=False)
    if is_log:
        log_x(ax)
    if isinstance(curve, FaithfulnessCurve):
        ax.set(xlabel="Circuit Edges Kept (log scale)", ylabel="Faithfulness")
    elif isinstance(curve, GainCurve):
        unit = curve.unit.title()
        kept = f"{unit} Kept (log scale)" if is_log else f"Number of {unit} Kept"
        ax.set(xlabel=kept, ylabel="Explained Effect")
    else:
        ax.set(xlabel="Sorted Index" + " (log scale)" * is_log, ylabel="Mean Cumulative Mass")
    if ax.dataLim.height < 2.5:
        ax.set_yticks(np.linspace(0, 1, 6))
    else:
        ax.yaxis.set_major_locator(AutoLocator())
    ax.margins(x=0.01)
    ax.legend(loc="lower right", frameon=False)
    sns.despine(ax=ax)


def _clear_place(ax: Axes, segment: Line2D, width: float, height: float) -> tuple[float, float]:
    """The lower left corner of a box beside `segment` that the fewest curves cross.

    Lengths are shares of the axes. The places are tried in order of preference.
    """
    to_axes = (ax.transData + ax.transAxes.inverted()).transform
    (left, level), (right, _) = np.sort(to_axes(segment.get_xydata()), axis=0)
    below, above = level - height, level + 0.02
    places = [
        (right + 0.02, below),
        ((left + right - width) / 2, below),
        (left - width, above),
        (left - width, below),
        (1 - width, below),
        (1 - width, below - height / 2),
        (1 - width, below - height),
    ]
    curves = [to_axes(line.get_xydata()).T for line in ax.lines if line is not segment]

    def clashes(place: tuple[float, float]) -> tuple[bool, int]:
        x, y = place
        across = np.linspace(x, x + width, 50)
        heights = np.array([np.interp(across, *curve) for curve in curves]) - y
        return x < 0 or x > 1 - width or y + height > 1 + OVERHANG, int(
            ((heights > 0) & (heights < height - 0.03)).sum()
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
    draw_curve(result.dense, ax, colours[0], labels[0], linewidth=2)
    draw_curve(result.sparse, ax, colours[1], labels[1], linewidth=2, **DOTTED)
    ax.set_title(as_label(result.title))


def draw_comparison(result: Comparison[Any], ax: Axes, *style: Any) -> None:
    _draw_pair(result, ax, *style)
    _join(result, ax)


def draw_mass(mass: Mass, ax: Axes) -> None:
    draw_curve(mass.edges, ax)


def explained_effect_figure(results: Sequence[Comparison[Any]], rows: int = 1) -> Figure:
    """A panel for each task. A second pair of models takes green and pink."""
    if len(results) % validated(Count, rows, "rows"):
        raise InputError(f"{len(results)} panels do not fill {rows} rows. Give other rows=.")
    count = len(results) // rows
    is_narrow = count > 2
    least = 4.0 if any(result.dense.is_log for result in results) else 3.5  # to fit "100,000"
    axes = panels(count, least if is_narrow else 4.6, 3.7, rows, sharey="row")
    for result, ax in zip(distinct(results), axes, strict=True):
        is_first_pair = result.dense.model == results[0].dense.model
        _draw_pair(result, ax, (BLUE, TAN) if is_first_pair else (GREEN, PINK))
    for above, ax in zip(axes, axes[count:], strict=False):
        if is_narrow and above.get_legend_handles_labels()[1] == ax.get_legend_handles_labels()[1]:
            ax.legend().remove()  # it would cover much of the panel, and the one above serves
    for result, ax in zip(results, axes, strict=True):  # once the shared range is known
        _join(result, ax)
    return figure_of(axes[0])


def masses_figure(masses: Sequence[Mass], threshold: float = 0.9) -> Figure:
    """From the dense model's mass, the sparse model's, and perhaps a control's."""
    if len(masses) not in (2, 3):
        raise InputError("Give one mass alone, or a list: dense, sparse, and perhaps a control.")
    results, control = masses[0].against(masses[1], threshold), next(iter(masses[2:]), None)
    axes = panels(2, 4.6, 3.7, sharey=True)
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
