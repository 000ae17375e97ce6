"""Drawings with a value for each head, and the head-statistics figure."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..results.heads import Scores
from .style import BLUE, HALO, ORANGE, TAN, figure_of, panels, plain

STATISTICS: dict[str, Any] = {  # column: label, colour, line, the least top of the axis
    "input_skewness": ("Input Skewness", BLUE, {"linestyle": "-"}, 2.0),
    "output_space": ("Output Space Size", ORANGE, {"marker": "o", "markersize": 6}, 0.4),
}


def _head_map(values: Any, ax: Axes, title: str, label: str, **colours: Any) -> None:
    sns.heatmap(values, ax=ax, cbar_kws={"label": label}, **colours)
    ax.set(xlabel="head", ylabel="layer", title=plain(title))
    ax.tick_params(axis="y", rotation=0)


def draw_relation(frame: pd.DataFrame, ax: Axes, column: str = "score") -> None:
    title = f"{frame.attrs.get('model', '')} {frame.attrs.get('relation', '')}"
    table = frame.pivot_table(column, "layer", "head")
    _head_map(table, ax, title, column, cmap="Blues", vmin=0, vmax=1)


def draw_shares(frame: pd.DataFrame, ax: Axes) -> None:
    table = frame.pivot_table("share", "layer", "head")
    _head_map(table, ax, "", "share of prompts", cmap="Blues", vmin=0, vmax=1)


def draw_scores(scores: Scores, ax: Axes) -> None:
    frame = pd.DataFrame({"clean": scores.clean, "corrupt": scores.corrupt})
    sns.stripplot(frame, orient="h", palette=[BLUE, TAN], jitter=False, alpha=0.6, ax=ax)
    ax.axvline(0, color="0.6", linewidth=1)
    ax.set(xlabel="metric", title=plain(f"{scores.model}, {scores.task}"))


def draw_saliency(frame: pd.DataFrame, ax: Axes) -> None:
    pairs = zip(frame["token"], frame["targets"], strict=True)
    labels = [plain(f"{token!r} → {targets[0]!r}") for token, targets in pairs]
    ax.barh(np.arange(len(frame)), frame["saliency"], color=BLUE, tick_label=labels)
    ax.invert_yaxis()
    ax.set_xlabel("saliency")


def draw_statistics(frame: pd.DataFrame, ax: Axes) -> None:
    """Each layer's mean over heads, with a 95% bootstrap band."""
    twin = ax.twinx()
    for axis, (column, (label, colour, line, top)) in zip(
        (ax, twin), STATISTICS.items(), strict=True
    ):
        sns.lineplot(frame, x="layer", y=column, ax=axis, color=colour, seed=0, **line)
        low, high = axis.dataLim.intervaly
        top = max(top, 1.05 * high)
        axis.set_ylim(min(-0.09 * top, 1.05 * low), top)
        axis.set_ylabel(label, color=colour)
        axis.tick_params(axis="y", colors=colour)
        axis.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for name in ("global", "specific"):
        if name in frame.attrs:
            level = frame.attrs[name]
            twin.axhline(level, color="0.3", linestyle="--", linewidth=1, clip_on=False)
            twin.annotate(
                f"{name.title()} head",
                (0.98, level),
                (0, 3 if name == "global" else -12),
                xycoords=twin.get_yaxis_transform(),
                textcoords="offset points",
                ha="right",
                size=10,
                path_effects=HALO,
            )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_title(plain(frame.attrs.get("model", "")))


def head_statistics_figure(frames: Sequence[pd.DataFrame]) -> Figure:
    axes = panels(len(frames), 5.2 if frames[1:] else 7, 3.9)
    for frame, ax in zip(frames, axes, strict=True):
        draw_statistics(frame, ax)
    lines = [
        Line2D([], [], color=c, label=label, **line) for label, c, line, _ in STATISTICS.values()
    ]
    figure_of(axes[0]).legend(handles=lines, loc="outside upper center", ncols=2, frameon=False)
    return figure_of(axes[0])


def relation_figure(frames: Sequence[pd.DataFrame]) -> Figure:
    """A row for each table."""
    axes = panels(2, 5, 4, rows=len(frames))
    for (frame, column), ax in zip(
        itertools.product(frames, ("score", "suppression")), axes, strict=True
    ):
        draw_relation(frame, ax, column)
    return figure_of(axes[0])
