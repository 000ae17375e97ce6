"""Drawing results. Nothing here touches a model."""

import inspect
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analyses.circuit import Circuit, Graph
from ..analyses.curves import Comparison, Curve
from ..analyses.faithfulness import Evaluation, MibScores
from ..analyses.mechanisms import Mechanism, MechanismTest
from ..analyses.mediation import Link, Mass
from ..analyses.patching import Effects
from ..analyses.patterns import Patterns
from ..analyses.quality import Quality
from ..analyses.scores import Scores
from ..analyses.trace_results import Trace, Traces
from ..support.checks import checked
from ..support.errors import InputError, check_choice
from .curves import draw_comparison, draw_curve, draw_mass, explained_effect_figure, masses_figure
from .graphs import draw_circuit, draw_graph, draw_link
from .maps import (
    draw_effects,
    draw_relation,
    draw_saliency,
    draw_scores,
    draw_shares,
    draw_skills,
    draw_statistics,
    effects_figure,
    head_statistics_figure,
    heads_figure,
    relation_figure,
)
from .mechanisms import draw_mechanism, mechanism_figure
from .style import captioned, draw_numbers, panels, styled
from .traces import draw_trace, sizes_figure, trace_figure

# These tables are keyed by the class of a result or, for a table, by a column that only it has.
# The first key that fits is taken.
PANELS: dict[Any, tuple[Any, tuple[float, float]]] = {  # how to draw one, and in what size
    Comparison: (draw_comparison, (5.2, 3.8)),
    Curve: (draw_curve, (5.2, 3.8)),
    Mass: (draw_mass, (5.2, 3.8)),
    Effects: (draw_effects, (5.4, 4.4)),
    Scores: (draw_scores, (5.2, 3.2)),
    Trace: (draw_trace, (6, 5)),
    Mechanism | MechanismTest: (draw_mechanism, (8, 5)),
    Link: (draw_link, (9, 4.2)),
    Circuit: (draw_circuit, (10, 7)),
    Graph: (draw_graph, (6, 5)),
    Quality | Evaluation | MibScores: (draw_numbers, (4, 1.4)),
    "output_space": (draw_statistics, (6, 4)),
    "suppression": (draw_relation, (5.4, 4.2)),
    "saliency": (draw_saliency, (7, 6)),
    "share": (draw_shares, (5.4, 4.2)),
    "skill": (draw_skills, (7, 4.6)),
}
FIGURES: dict[Any, Any] = {  # how to draw a list of them as a whole figure
    Comparison: explained_effect_figure,
    Mass: masses_figure,
    Effects: effects_figure,
    Trace: trace_figure,
    Mechanism | MechanismTest: mechanism_figure,
    Traces: sizes_figure,
    Patterns: heads_figure,
    "output_space": head_statistics_figure,
    "suppression": relation_figure,
}


WITH_LEGEND = Trace | Mechanism | MechanismTest  # even one of these gets a whole figure


def _find(drawings: dict[Any, Any], result: Any) -> Any:
    columns = result.columns if isinstance(result, pd.DataFrame) else ()
    kinds = (k for k in drawings if (k in columns if isinstance(k, str) else isinstance(result, k)))
    return drawings.get(next(kinds, None))


def _called(draw: Any, *results: Any, **options: Any) -> Any:
    for name in options:
        known = list(inspect.signature(draw).parameters)[len(results) :]
        check_choice("option for this plot", name, ["caption", *known])
    return draw(*results, **options)


@styled
@checked
def plot(result: Any, ax: Axes | None = None, *, caption: str = "", **options: Any) -> Figure:
    """Draw what an analysis returned, such as a trace, a curve, or the effects of heads.

    Args:
        result: What an analysis returned. A list of results of one kind makes a figure of panels.
        ax: Matplotlib axes to draw on. By default a new figure is made.
        caption: Text to put under the figure.
        **options: Those of that kind of plot, such as `rows` for a list of comparisons.

    Returns:
        The matplotlib figure.

    Example:
        >>> sc.plot(sc.patch_heads(model, task)).savefig("heads.png")
    """
    is_list = isinstance(result, list | tuple) and len(result) > 0
    results = list(result) if is_list else [result]
    panel, whole = _find(PANELS, results[0]), _find(FIGURES, results[0])
    if any((_find(PANELS, r), _find(FIGURES, r)) != (panel, whole) for r in results):
        raise InputError("These results are of different kinds. Plot each kind by itself.")
    if whole and ax is None and (is_list or not panel or isinstance(result, WITH_LEGEND)):
        return captioned(_called(whole, results, **options).axes[0], caption)
    if not panel or (is_list and ax):
        where = " on one given axes" if ax else ""
        raise InputError(f"Cannot plot this {type(result).__name__}{where}. Give a result.")
    draw, size = panel
    axes = [ax] if ax else panels(len(results), *size)
    for each, place in zip(results, axes, strict=True):
        _called(draw, each, place, **options)
    return captioned(axes[0], caption)
