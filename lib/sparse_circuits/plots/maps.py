"""Heat maps and bars: effects, attention patterns, and tables with a value for each head."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..analyses.nodes import Effects
from ..analyses.patterns import Patterns
from ..analyses.scores import Scores
from .style import BLUE, HALO, ORANGE, TAN, as_label, figure_of, panels

SHOWN_HEADS = 16  # in a map by position


def _table(effects: Effects) -> pd.DataFrame:
    """The mean over prompts. Positions are named by their token, where all prompts agree on it."""
    mean = np.nanmean(effects.values, 0)
    if not effects.tokens:
        return pd.DataFrame(mean).rename_axis(index="layer", columns="head")
    seen = pd.DataFrame(map(pd.Series, effects.tokens))
    names = [
        as_label(words[0]) if words.nunique(False) == 1 else f"#{at}" for at, words in seen.items()
    ]
    if effects.site != "heads":
        return pd.DataFrame(mean, columns=names).rename_axis(index="layer")[::-1]
    heads = ["{}.{}".format(*head) for head in np.ndindex(mean.shape[:2])]
    table = pd.DataFrame(mean.reshape(len(heads), -1), heads, names).rename_axis(index="head")
    return table.iloc[np.sort(np.argsort(-abs(table.to_numpy()).max(1))[:SHOWN_HEADS])[::-1]]


def draw_effects(effects: Effects, ax: Axes, limit: float = 0, has_bar: bool = True) -> None:
    table, scores = _table(effects), effects.scores
    limit = limit or abs(table).max(axis=None) or 1
    label = f"{'estimated ' * effects.is_estimate}change in the metric"
    colours = {"cmap": "vlag", "vmin": -limit, "vmax": limit, "cbar_kws": {"label": label}}
    ticks = {"xticklabels": True, "yticklabels": True} if effects.tokens else {}
    sns.heatmap(table, ax=ax, cbar=has_bar, **colours, **ticks)
    site = "" if effects.site == "heads" else f", {effects.site}"
    ax.set_title(as_label(f"{scores.model}, {scores.task}{site}"))
    ax.tick_params(axis="y", rotation=0)
    ax.tick_params(labelsize=10)


def effects_figure(results: Sequence[Effects]) -> Figure:
    axes = panels(len(results), 5.2, 4.6 if results[0].tokens else 4.2)
    limit = max(abs(_table(effects)).max(axis=None) for effects in results)
    for effects, ax in zip(results, axes, strict=True):
        draw_effects(effects, ax, limit, has_bar=ax is axes[-1])
    return figure_of(axes[0])


COLOURS: dict[str, Any] = {"cmap": "crest", "vmin": 0, "vmax": 1}


def _labelled_figure(results: Sequence[Patterns]) -> Figure:
    """One head of each result, side by side, each over its own tokens."""
    side = min(8, 1.8 + 0.2 * max(len(result.tokens) for result in results))
    axes = panels(len(results), side + 0.4, side)
    for result, ax in zip(results, axes, strict=True):
        pattern, tokens = result.values[0], result.tokens
        title = "{}, head {}.{}".format(result.model, *result.heads[0])
        labels = [as_label(token) for token in tokens]
        options: dict[str, Any] = {"xticklabels": labels, "yticklabels": labels, "ax": ax}
        sns.heatmap(
            np.where(pattern == 0, np.nan, pattern), cbar=ax is axes[-1], **options, **COLOURS
        )
        ax.set(xlabel="key (the token read)", ylabel="query (the reader)", title=as_label(title))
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
        ax.set_title(f"{as_label(result.model)}\n{len(result.heads)} heads", loc="left")
        ax.set_axis_off()
    figure_of(ax).colorbar(image, ax=ax, shrink=0.5, label="attention weight")
    return figure_of(ax)


STATISTICS: dict[str, Any] = {  # column: label, colour, line, the least top of the axis
    "input_skewness": ("Input Skewness", BLUE, {"linestyle": "-"}, 2.0),
    "output_space": ("Output Space Size", ORANGE, {"marker": "o", "markersize": 6}, 0.4),
}


def _head_map(values: Any, ax: Axes, title: str, label: str, **colours: Any) -> None:
    sns.heatmap(values, ax=ax, cbar_kws={"label": label}, **colours)
    ax.set(xlabel="head", ylabel="layer", title=as_label(title))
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
    ax.set(xlabel="metric", title=as_label(f"{scores.model}, {scores.task}"))


def draw_saliency(frame: pd.DataFrame, ax: Axes) -> None:
    pairs = zip(frame["token"], frame["targets"], strict=True)
    labels = [as_label(f"{token!r} → {targets[0]!r}") for token, targets in pairs]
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
    ax.set_title(as_label(frame.attrs.get("model", "")))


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


def draw_skills(frame: pd.DataFrame, ax: Axes) -> None:
    names = frame["skill"] + frame["rehearsed"].map({True: " (rehearsed)", False: ""})
    if "kept" in frame:
        ax.axvline(1, color=BLUE, linewidth=1)
    ax.barh(names, frame.get("kept", frame["effect"]), color=TAN)
    ax.set_xlabel("Effect, as a share of the dense model's" if "kept" in frame else "Effect")
    ax.invert_yaxis()
    sns.despine(ax=ax)
