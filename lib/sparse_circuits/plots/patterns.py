"""Drawing attention patterns. A closed attention edge is left blank."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.figure import Figure

from ..results.traces import Patterns
from .style import figure_of, panels, plain

COLOURS: dict[str, Any] = {"cmap": "crest", "vmin": 0, "vmax": 1}


def _labelled_figure(results: Sequence[Patterns]) -> Figure:
    """One head of each result, side by side, each over its own tokens."""
    side = min(8, 1.8 + 0.2 * max(len(result.tokens) for result in results))
    axes = panels(len(results), side + 0.4, side)
    for result, ax in zip(results, axes, strict=True):
        pattern, tokens = result.values[0], result.tokens
        title = "{}, head {}.{}".format(result.model, *result.heads[0])
        labels = [plain(token) for token in tokens]
        options: dict[str, Any] = {"xticklabels": labels, "yticklabels": labels, "ax": ax}
        sns.heatmap(
            np.where(pattern == 0, np.nan, pattern), cbar=ax is axes[-1], **options, **COLOURS
        )
        ax.set(xlabel="key (the token read)", ylabel="query (the reader)", title=plain(title))
        ax.tick_params(labelsize=9, length=0)
        ax.plot(
            [0, len(tokens), 0, 0], [0, len(tokens), len(tokens), 0], color="0.8", lw=1, zorder=0
        )
        if not pattern.any():
            note = "Closed: this head reads\nnothing on this prompt."
            ax.text(0.5, 0.5, note, transform=ax.transAxes, ha="center", va="center", color="0.3")
    return figure_of(axes[0])


def heads_figure(results: Sequence[Patterns]) -> Figure:
    """One head of each model with its tokens, or many as a grid of small squares."""
    most = max(len(result.heads) for result in results)
    if most == 1:
        return _labelled_figure(results)
    rows = math.ceil(math.sqrt(most))
    columns = [math.ceil(len(result.heads) / rows) for result in results]
    widths = [max(count, 0.4 * rows) for count in columns]
    width = 5.2 * sum(widths) / rows / len(results) + 0.4
    axes = panels(len(results), width, 6, width_ratios=widths)
    for result, count, room, ax in zip(results, columns, widths, axes, strict=True):
        for number, (head, pattern) in enumerate(zip(result.heads, result.values, strict=True)):
            y, x = divmod(number, count)
            shown = np.where(pattern == 0, np.nan, pattern)
            image = ax.imshow(shown, extent=(x, x + 0.88, y + 0.88, y), **COLOURS)
            ax.plot(
                x + np.array([0, 0.88, 0, 0]),
                y + np.array([0, 0.88, 0.88, 0]),
                "0.8",
                lw=0.5,
                zorder=-1,
            )
            ax.text(x + 0.9, y, "{}.{}".format(*head), ha="right", va="top", size=8)
        ax.set(xlim=(-0.05, room), ylim=(rows, -0.05))
        ax.set_title(f"{plain(result.model)}\n{len(result.heads)} heads", loc="left")
        ax.set_axis_off()
    figure_of(ax).colorbar(image, ax=ax, shrink=0.5, label="attention weight")
    return figure_of(ax)
