"""Drawing a trace, with tokens along the bottom and layers upwards, and the sizes of many."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from ..analyses.story import percent, why_empty
from ..analyses.trace_results import Trace, Traces
from .style import BLUE, GREEN, GREY, HALO, ORANGE, TAN, as_label, figure_of, panels

LABELLED = 24  # attention edges; weaker ones are drawn thin and without their head's name
MOST_TOKENS = 40  # beyond which those that no labelled arrow uses are left out
LONGEST_WORD = 14  # letters, in a label
MLP = "#5c5c5c"
LINKS = {"why": (GREEN, "-"), "what": ("#8a4fb0", ":")}
KEY = {
    "helps": (BLUE, "-"),
    "works against": (ORANGE, "-"),
    "closed": (GREY, "--"),
    "decides where it looks": LINKS["why"],
    "decides what it carries": LINKS["what"],
}


def _named(trace: Trace) -> pd.DataFrame:
    """Return the attention edges that get a label."""
    return trace.strongest(LABELLED)


def _shown(trace: Trace) -> list[int]:
    """Return the positions that get a column of their own.

    A chat's template is folded away, and so is a long prompt, but for the tokens that matter.
    """
    count, named = len(trace.tokens), _named(trace)
    used = {0, count - 1, *named["key"], *named["query"], *trace.mlps["position"]}
    if not trace.is_all_varied:
        used.update(trace.varied)
    own = set(range(count)) - trace.question.template
    return sorted(used | own if len(own) <= MOST_TOKENS else used)


def _columns(trace: Trace) -> dict[int, int]:
    """Return each position's column. Neighbours that are left out share one."""
    is_shown = np.isin(np.arange(len(trace.tokens)), _shown(trace))
    starts = is_shown | np.roll(is_shown, 1)
    return dict(enumerate((starts.cumsum() - 1).tolist()))


def _stacked(trace: Trace) -> tuple[pd.DataFrame, pd.Series]:
    """Place the attention edges by column, at a height `y` in their layer. Also return its height.

    A labelled arrow gets a lane that is free from its key to its label. The weaker ones of a
    layer are spread under those.
    """
    ends = {end: trace.edges[end].map(_columns(trace)) for end in ("key", "query")}
    is_loop = trace.edges["key"] == trace.edges["query"]
    is_named = trace.edges.index.isin(_named(trace).index)
    edges, heights = trace.edges.assign(y=0.0, is_loop=is_loop, is_named=is_named, **ends), {}
    for layer, own in edges.groupby("layer"):
        weak, lanes = own.index[~own["is_named"]], list[set[int]]()
        floor = min(1.5, 0.2 * len(weak))
        edges.loc[weak, "y"] = np.linspace(0, floor, len(weak) + 2)[1:-1]
        for edge in own[own["is_named"]].itertuples():
            span = set(range(edge.key, edge.query + 2))
            lane = next((n for n, used in enumerate(lanes) if not used & span), len(lanes))
            lanes[lane:] = [span.union(*lanes[lane : lane + 1]), *lanes[lane + 1 :]]
            edges.loc[edge.Index, "y"] = floor + lane + 0.5
        heights[layer] = floor + len(lanes)
    bands = pd.Series(heights, dtype=float).reindex(range(len(trace.patterns)))
    has_mlp = bands.index.isin(trace.mlps["layer"])  # a step gets a lane at the top of its layer
    return edges, (bands.fillna(0) + has_mlp).clip(lower=0.7)


def _draw_arrow(edge: Any, ax: Axes) -> None:
    width, is_named = 0.8 + 5.2 * min(1, abs(edge.effect)) ** 0.6, edge.is_named
    is_off = getattr(edge, "off", False)
    colour = GREY if is_off else BLUE if edge.effect >= 0 else ORANGE
    look: Any = {"color": colour, "alpha": 1 if is_named else 0.35}
    if edge.is_loop:  # a token that reads itself is a ring
        ax.plot(edge.key, edge.y, "o", ms=4 + width, mew=width / 2, mfc="none", **look)
    elif edge.key != edge.query:  # unless both are among the tokens that are left out
        ax.plot(edge.key, edge.y, "o", markersize=width + 2, **look)
        look |= {"linewidth": width, "linestyle": "-" if edge.open else (0, (2, 1.5))}
        look |= {"arrowstyle": f"-|>,head_length={4 + width},head_width={1.5 + width / 2}"}
        ends = (edge.key, edge.y), (edge.query, edge.y)
        ax.add_patch(FancyArrowPatch(*ends, shrinkA=0, shrinkB=0, **look))
    if is_named or is_off:
        name = f"{edge.layer}.{edge.head}"
        _label(ax, f"{name} off" if is_off else _with_word(name, edge.says), edge.query, edge.y)


def _with_word(name: str, says: str) -> str:
    """Add the first word that a part says to its name, unless that is too long to read there."""
    word = says.split(", ")[0]
    return f"{name} “{word}”" if 0 < len(word) <= LONGEST_WORD else name


def _label(ax: Axes, text: str, x: float, y: float) -> None:
    ax.annotate(
        as_label(text),
        (x, y),
        (7, 0),
        textcoords="offset points",
        va="center",
        size=10,
        path_effects=HALO,
    )


def _draw_mlps(trace: Trace, tops: pd.Series, ax: Axes) -> None:
    """Draw each MLP step as a square, which is larger where more of the prediction is lost."""
    columns = _columns(trace)
    rightmost = trace.mlps.groupby("layer")["position"].max()
    for step in trace.mlps.itertuples():
        x, y = columns[step.position], tops[step.layer] - 0.5
        lost = 1 - step.without / trace.probability
        ax.plot(x, y, "s", markersize=4 + 5 * lost, color=MLP)
        if step.position == rightmost[step.layer]:
            _label(ax, _with_word("MLP", step.says), x, y)


def _draw_links(links: pd.DataFrame, edges: pd.DataFrame, ax: Axes) -> None:
    """Draw from where one attention edge writes to the nearer end of one that depends on it."""
    named = edges.index[edges["is_named"]].tolist()
    for link in links[links[["source", "target"]].isin(named).all(axis=1)].itertuples():
        source, target = edges.loc[link.source], edges.loc[link.target]
        is_at_key = link.kind == "what" or source["query"] <= target["key"] < target["query"]
        x = (
            target["key"]
            if is_at_key
            else target["query"] - 0.3 * (target["key"] < target["query"])
        )
        colour, line = LINKS[link.kind]
        look: Any = {
            "color": colour,
            "linestyle": line,
            "linewidth": 0.9,
            "alpha": 0.8,
            "zorder": 1,
        }
        ends = (source["query"], source["y"]), (x, target["y"])
        ax.add_patch(
            FancyArrowPatch(*ends, arrowstyle="-", connectionstyle="arc3,rad=-0.2", **look)
        )


def _label_tokens(trace: Trace, ax: Axes) -> None:
    pairs, columns = list(zip(trace.tokens, trace.corrupt_tokens, strict=True)), _columns(trace)
    columns = {at: columns[at] for at in _shown(trace)}
    labels = [a.strip() or repr(a) if a == b else f"{a.strip()} / {b.strip()}" for a, b in pairs]
    labels[0] = "(start)" if re.fullmatch("<.+>", labels[0]) else labels[0]
    width, is_cut = max(columns.values()) + 1, len(columns) < len(pairs)
    ticks = {
        column: f"{labels[at]} ({at})" if is_cut else labels[at] for at, column in columns.items()
    }
    size = min(11, 700 / width)
    names = [as_label(ticks.get(column, "…")) for column in range(width)]
    ax.set_xticks(range(width), names, rotation=60, ha="right", rotation_mode="anchor", size=size)
    drawn = ax.get_xticklabels()
    for at, column in columns.items():
        if at in trace.varied and (trace.has_twin or not trace.is_all_varied):
            drawn[column].set(weight="bold")
            ax.axvspan(column - 0.4, column + 0.4, color=TAN, alpha=0.18, linewidth=0, zorder=0.5)
    ax.set_xlim(-0.5, 1.24 * width)


def _title(trace: Trace) -> tuple[str, str]:
    opening = f"{trace.model} gives {trace.prediction!r} {percent(trace.probability)}"
    if not trace.needs_attention:
        return opening, why_empty(trace)
    count = trace.count
    if off := int(trace.edges.get("off", pd.Series()).sum()):
        count += f", {off} off"
    if trace.task.scorer.needs_answers:
        return opening, f"{count}: {trace.explained:.0%} of {trace.answer}"
    alone = percent(trace.probabilities["trace"])
    return opening, f"With only {count}: {alone} (stability {trace.stability:.2f})"


def draw_trace(trace: Trace, ax: Axes, bands: pd.Series | None = None) -> None:
    edges, own = _stacked(trace)
    bands = own if bands is None else bands[own.index]
    tops = bands.cumsum()
    edges["y"] += edges["layer"].map(tops - bands + (bands - own) / 2)  # centred in its band
    for layer in bands.index[1::2]:
        ax.axhspan(tops[layer] - bands[layer], tops[layer], color="0.95", linewidth=0, zorder=0)
    _draw_links(trace.direct_links, edges, ax)
    for edge in edges.head(2000)[::-1].itertuples():  # more would only be a blot
        _draw_arrow(edge, ax)
    _draw_mlps(trace, tops, ax)
    _label_tokens(trace, ax)
    ax.set_yticks(tops - bands / 2, map(str, bands.index), size=10)
    ax.set(ylim=(0, tops.iloc[-1]), ylabel="layer")
    ax.set_title("\n".join(map(as_label, _title(trace))), size=11)
    ax.grid(axis="x", alpha=0.3)
    ax.tick_params(left=False)
    sns.despine(ax=ax, left=True)


def trace_figure(traces: Sequence[Trace]) -> Figure:
    bands = pd.concat([_stacked(trace)[1] for trace in traces], axis=1).max(axis=1)
    columns = max(max(_columns(trace).values()) for trace in traces)
    width = float(np.clip(2.6 + 0.22 * columns, 5.6, 12))
    axes = panels(len(traces), width, 2.6 + 0.17 * bands.sum())
    for trace, ax in zip(traces, axes, strict=True):
        draw_trace(trace, ax, bands)
    lines = [Line2D([], [], color=c, ls=line, lw=2, label=name) for name, (c, line) in KEY.items()]
    lines.append(Line2D([], [], color=MLP, ls="", marker="s", label="an MLP that is needed"))
    figure_of(axes[0]).legend(
        handles=lines,
        loc="outside upper center",
        ncols=6 if traces[1:] else 3,
        frameon=False,
        fontsize=9,
    )
    return figure_of(axes[0])


def sizes_figure(results: Sequence[Traces]) -> Figure:
    """Draw a dot for each prompt's trace, by task and model."""
    (ax,) = panels(1, 7.5, 1.4 + 0.55 * len(results))
    table = pd.concat([traces.to_frame() for traces in results], ignore_index=True)
    table[["task", "model"]] = table[["task", "model"]].map(as_label)
    colours = [BLUE, TAN, GREY, ORANGE][: table["model"].nunique()]
    sns.swarmplot(
        table,
        x="size",
        y="task",
        hue="model",
        dodge=True,
        palette=colours,
        log_scale=True,
        size=4,
        warn_thresh=1,
        ax=ax,
    )
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.set(xlabel="Attention Edges in the Trace (log scale)", ylabel="")
    ax.legend(frameon=False)
    sns.despine(ax=ax)
    return figure_of(ax)
