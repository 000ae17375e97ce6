"""Draw heat maps and bars: effects, attention patterns, and tables with a value for each head."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..analyses.patching import Effects
from ..analyses.patterns import Patterns
from ..analyses.scores import Scores
from .style import BLUE, HALO, ORANGE, TAN, as_label, figure_of, panels

SHOWN_HEADS = 16  # how many heads a map by position shows
PATTERN_COLOURS = "crest"
SQUARE = 0.88  # the side of one pattern in a grid, as a share of its cell


class Statistic(NamedTuple):
    """The way that one statistic of heads is drawn."""

    label: str
    colour: str
    line: dict[str, Any]  # Matplotlib's options for its line
    least_top: float  # its axis reaches at least this high


STATISTICS = {
    "input_skewness": Statistic("Input Skewness", BLUE, {"linestyle": "-"}, 2.0),
    "output_space": Statistic("Output Space Size", ORANGE, {"marker": "o", "markersize": 6}, 0.4),
}


def _table(effects: Effects) -> pd.DataFrame:
    """Return the mean effect over prompts, as the rows and columns of a heat map."""
    if not effects.roles:
        return pd.DataFrame(effects.values.mean(0)).rename_axis(index="layer", columns="head")

    # Label each role with a token that has it.
    examples: dict[str, str] = {}
    for roles, tokens in zip(effects.roles, effects.tokens, strict=True):
        examples = dict(zip(roles, tokens, strict=True)) | examples
    table = effects.by_role().rename(columns=lambda r: as_label(f"{r} “{examples[r].strip()}”"))
    if effects.site != "heads":
        return table[::-1]

    # A map of heads by position has too many rows, so it keeps those with the largest effects.
    largest = abs(table.to_numpy()).max(1)
    shown = np.argsort(-largest)[:SHOWN_HEADS]
    return table.iloc[np.sort(shown)[::-1]]


def draw_effects(effects: Effects, ax: Axes, limit: float = 0, has_bar: bool = True) -> None:
    """Draw a heat map of effects. Its colours span `limit` each way, or else the largest effect."""
    table, scores = _table(effects), effects.scores
    limit = limit or abs(table).max(axis=None) or 1
    label = "estimated change in the metric" if effects.is_estimate else "change in the metric"
    ticks = True if effects.tokens else "auto"  # every token needs its label
    sns.heatmap(
        table,
        ax=ax,
        cmap="vlag",
        vmin=-limit,
        vmax=limit,
        cbar=has_bar,
        cbar_kws={"label": label},
        xticklabels=ticks,
        yticklabels=ticks,
    )
    site = "" if effects.site == "heads" else f", {effects.site}"
    ax.set_title(as_label(f"{scores.model}, {scores.task}{site}"))
    ax.tick_params(axis="y", rotation=0)
    ax.tick_params(labelsize=10)


def effects_figure(results: Sequence[Effects]) -> Figure:
    """Draw several maps of effects side by side, on one colour scale."""
    axes = panels(len(results), 5.2, 4.6 if results[0].tokens else 4.2)
    limit = max(abs(_table(effects)).max(axis=None) for effects in results)
    for effects, ax in zip(results, axes, strict=True):
        draw_effects(effects, ax, limit, has_bar=ax is axes[-1])
    return figure_of(axes[0])


def _open_only(pattern: np.ndarray) -> np.ndarray:
    """Return a pattern with NaN for each closed attention edge, which is then left white."""
    return np.where(pattern == 0, np.nan, pattern)


def _labelled_figure(results: Sequence[Patterns]) -> Figure:
    """Draw one head of each result, side by side, each over its own tokens."""
    side = min(8, 1.8 + 0.2 * max(len(result.tokens) for result in results))
    axes = panels(len(results), side + 0.4, side)
    for result, ax in zip(results, axes, strict=True):
        pattern, tokens = result.values[0], result.tokens
        layer, head = result.heads[0]
        title = f"{result.model}, head {layer}.{head}"
        labels = [as_label(token) for token in tokens]
        sns.heatmap(
            _open_only(pattern),
            ax=ax,
            cmap=PATTERN_COLOURS,
            vmin=0,
            vmax=1,
            cbar=ax is axes[-1],
            xticklabels=labels,
            yticklabels=labels,
        )
        ax.set(xlabel="key (the token read)", ylabel="query (the reader)", title=as_label(title))
        ax.tick_params(labelsize=9, length=0)
        end = len(tokens)
        ax.plot([0, end, 0, 0], [0, end, end, 0], color="0.8", lw=1, zorder=0)  # the causal outline
        if not pattern.any():
            note = "Closed: this head reads\nnothing on this prompt."
            ax.text(0.5, 0.5, note, transform=ax.transAxes, ha="center", va="center", color="0.3")
    return figure_of(axes[0])


def _draw_square(pattern: np.ndarray, name: str, x: int, y: int, ax: Axes) -> AxesImage:
    """Draw one small pattern in the cell `x`, `y` of a grid, with its outline and its name."""
    right, bottom = x + SQUARE, y + SQUARE
    image = ax.imshow(
        _open_only(pattern), extent=(x, right, bottom, y), cmap=PATTERN_COLOURS, vmin=0, vmax=1
    )
    ax.plot([x, right, x, x], [y, bottom, bottom, y], "0.8", lw=0.5, zorder=-1)
    ax.text(x + 0.9, y, name, ha="right", va="top", size=8)
    return image


def heads_figure(results: Sequence[Patterns]) -> Figure:
    """Draw one head of each model with its tokens, or many heads as a grid of small squares."""
    most = max(len(result.heads) for result in results)
    if most == 1:
        return _labelled_figure(results)

    # Each result gets a grid. All grids have the same rows, so their squares have one size.
    rows = math.ceil(math.sqrt(most))
    columns = [math.ceil(len(result.heads) / rows) for result in results]
    widths = [max(count, 0.4 * rows) for count in columns]
    width = 5.2 * sum(widths) / rows / len(results) + 0.4
    axes = panels(len(results), width, 6, width_ratios=widths)
    for result, count, room, ax in zip(results, columns, widths, axes, strict=True):
        for number, (layer, head) in enumerate(result.heads):
            y, x = divmod(number, count)
            image = _draw_square(result.values[number], f"{layer}.{head}", x, y, ax)
        ax.set(xlim=(-0.05, room), ylim=(rows, -0.05))
        ax.set_title(f"{as_label(result.model)}\n{len(result.heads)} heads", loc="left")
        ax.set_axis_off()
    figure_of(ax).colorbar(image, ax=ax, shrink=0.5, label="attention weight")
    return figure_of(ax)


def _head_map(table: pd.DataFrame, ax: Axes, title: str, label: str) -> None:
    """Draw a value from 0 to 1 for each layer and head."""
    sns.heatmap(table, ax=ax, cmap="Blues", vmin=0, vmax=1, cbar_kws={"label": label})
    ax.set(xlabel="head", ylabel="layer", title=as_label(title))
    ax.tick_params(axis="y", rotation=0)


def draw_relation(frame: pd.DataFrame, ax: Axes, column: str = "score") -> None:
    """Draw one `column` of a table of relation scores, for each head."""
    title = f"{frame.attrs.get('model', '')} {frame.attrs.get('relation', '')}"
    table = frame.pivot_table(column, "layer", "head")
    _head_map(table, ax, title, column)


def draw_shares(frame: pd.DataFrame, ax: Axes) -> None:
    """Draw each head's share of prompts."""
    table = frame.pivot_table("share", "layer", "head")
    _head_map(table, ax, "", "share of prompts")


def draw_scores(scores: Scores, ax: Axes) -> None:
    """Draw a dot for the metric of each clean prompt and each corrupt one."""
    frame = pd.DataFrame({"clean": scores.clean, "corrupt": scores.corrupt})
    sns.stripplot(frame, orient="h", palette=[BLUE, TAN], jitter=False, alpha=0.6, ax=ax)
    ax.axvline(0, color="0.6", linewidth=1)
    ax.set(xlabel="metric", title=as_label(f"{scores.model}, {scores.task}"))


def draw_saliency(frame: pd.DataFrame, ax: Axes) -> None:
    """Draw a bar for each salient token, labelled with the token that the head maps it to."""
    pairs = zip(frame["token"], frame["targets"], strict=True)
    labels = [as_label(f"{token!r} → {targets[0]!r}") for token, targets in pairs]
    ax.barh(np.arange(len(frame)), frame["saliency"], color=BLUE, tick_label=labels)
    ax.invert_yaxis()
    ax.set_xlabel("saliency")


def _draw_statistic(frame: pd.DataFrame, column: str, ax: Axes) -> None:
    """Draw one statistic by layer, on a y axis of its own colour."""
    style = STATISTICS[column]
    sns.lineplot(frame, x="layer", y=column, ax=ax, color=style.colour, seed=0, **style.line)
    low, high = ax.dataLim.intervaly
    top = max(style.least_top, 1.05 * high)
    ax.set_ylim(min(-0.09 * top, 1.05 * low), top)  # leaves room for a label just below 0
    ax.set_ylabel(style.label, color=style.colour)
    ax.tick_params(axis="y", colors=style.colour)
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def _draw_level(level: float, label: str, rise: float, ax: Axes) -> None:
    """Draw a dashed horizontal line, with a label that stands `rise` points above it."""
    ax.axhline(level, color="0.3", linestyle="--", linewidth=1, clip_on=False)
    ax.annotate(
        label,
        (0.98, level),
        (0, rise),
        xycoords=ax.get_yaxis_transform(),
        textcoords="offset points",
        ha="right",
        size=10,
        path_effects=HALO,
    )


def draw_statistics(frame: pd.DataFrame, ax: Axes) -> None:
    """Draw each layer's mean over heads, with a 95% bootstrap band, for both statistics."""
    right_axis = ax.twinx()
    _draw_statistic(frame, "input_skewness", ax)
    _draw_statistic(frame, "output_space", right_axis)
    if "global" in frame.attrs:
        _draw_level(frame.attrs["global"], "Global head", 3, right_axis)
    if "specific" in frame.attrs:
        _draw_level(frame.attrs["specific"], "Specific head", -12, right_axis)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_title(as_label(frame.attrs.get("model", "")))


def head_statistics_figure(frames: Sequence[pd.DataFrame]) -> Figure:
    """Draw a panel of head statistics for each model, under one legend."""
    axes = panels(len(frames), 5.2 if len(frames) > 1 else 7, 3.9)
    for frame, ax in zip(frames, axes, strict=True):
        draw_statistics(frame, ax)
    lines = [
        Line2D([], [], color=style.colour, label=style.label, **style.line)
        for style in STATISTICS.values()
    ]
    figure_of(axes[0]).legend(handles=lines, loc="outside upper center", ncols=2, frameon=False)
    return figure_of(axes[0])


def relation_figure(frames: Sequence[pd.DataFrame]) -> Figure:
    """Draw a row for each table, with its heads' scores beside their suppression."""
    axes = panels(2, 5, 4, rows=len(frames))
    maps = itertools.product(frames, ("score", "suppression"))
    for (frame, column), ax in zip(maps, axes, strict=True):
        draw_relation(frame, ax, column)
    return figure_of(axes[0])


def draw_skills(frame: pd.DataFrame, ax: Axes) -> None:
    """Draw a bar for each skill: its effect, or the share of the dense model's that it keeps."""
    names = frame["skill"] + frame["rehearsed"].map({True: " (rehearsed)", False: ""})
    if "kept" in frame:
        ax.axvline(1, color=BLUE, linewidth=1)
    ax.barh(names, frame.get("kept", frame["effect"]), color=TAN)
    ax.set_xlabel("Effect, as a share of the dense model's" if "kept" in frame else "Effect")
    ax.invert_yaxis()
    sns.despine(ax=ax)
