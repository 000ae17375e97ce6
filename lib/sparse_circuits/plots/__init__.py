"""Drawing results. Nothing here touches a model."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import InputError
from ..results.curves import Comparison, Curve
from ..results.graph import Circuit, Evaluation, Graph, MibScores
from ..results.heads import Effects, Scores
from ..results.mass import Link, Mass
from ..results.quality import Quality
from . import curves, heads, wiring
from .style import draw_numbers, figure_of, panels, styled

# For each kind of result, most specific first: how to draw it, and in what size.
DRAWINGS: list[tuple[Any, Any, tuple[float, float]]] = [
    (Comparison, curves.draw_comparison, (5.2, 3.8)),
    (Curve, curves.draw_curve, (5.2, 3.8)),
    (Mass, curves.draw_mass, (5.2, 3.8)),
    (Effects, heads.draw_effects, (5.4, 4.2)),
    (Scores, heads.draw_scores, (5.2, 3.2)),
    (Link, wiring.draw_link, (9, 4.2)),
    (Circuit, wiring.draw_circuit, (10, 7)),
    (Graph, wiring.draw_scores, (6, 5)),
    (Quality | Evaluation | MibScores, draw_numbers, (4, 1.4)),
]
TABLES = {  # by a column that only that table has
    "output_space": (heads.draw_statistics, (6, 4)),
    "suppression": (heads.draw_relation, (5.4, 4.2)),
    "saliency": (heads.draw_saliency, (7, 6)),
    "share": (heads.draw_shares, (5.4, 4.2)),
}


@styled
def plot(result: Any, ax: Axes | None = None) -> Figure:
    """Draw any result, on `ax` or in a new figure."""
    found = [(draw, size) for kind, draw, size in DRAWINGS if isinstance(result, kind)]
    if isinstance(result, pd.DataFrame):
        found = [drawing for column, drawing in TABLES.items() if column in result]
    if not found:
        raise InputError(f"Cannot plot this {type(result).__name__}. Give an analysis's result.")
    draw, size = found[0]
    ax = ax or panels(1, *size)[0]
    draw(result, ax)
    return figure_of(ax)
