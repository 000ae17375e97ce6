"""Drawings with arrows: a trace, one link's attention edges, and a circuit."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from ..methods.circuit import Circuit, Graph
from ..methods.links import Link
from ..methods.story import Trace, Traces
from .style import BLUE, GREEN, GREY, HALO, ORANGE, TAN, as_label, figure_of, panels

LABELLED = 24  # attention edges; weaker ones are drawn thin and without their head's name
KEY = {"helps the answer": (BLUE, "-"), "works against it": (ORANGE, "-"), "closed": (GREY, "--")}


def _stacked(edges: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """`edges` with a height `y` each within its layer, and the height of each layer's band.

    A labelled arrow gets a lane that is free from its key to its label. The weaker ones of a
    layer are spread under those.
    """
    edges, heights = edges.assign(y=0.0), {}
    for layer, own in edges.groupby("layer"):
        weak, lanes = own.index[own.index >= LABELLED], list[set[int]]()
        floor = min(1.5, 0.2 * len(weak))
        edges.loc[weak, "y"] = np.linspace(0, floor, len(weak) + 2)[1:-1]
        for edge in own[own.index < LABELLED].itertuples():
            span = set(range(edge.key, edge.query + 2))
            lane = next((n for n, used in enumerate(lanes) if not used & span), len(lanes))
            lanes[lane:] = [span.union(*lanes[lane : lane + 1]), *lanes[lane + 1 :]]
            edges.loc[edge.Index, "y"] = floor + lane + 0.5
        heights[layer] = floor + len(lanes)
    bands = pd.Series(heights, dtype=float).reindex(range(max(heights, default=0) + 1))
    return edges, bands.fillna(0).clip(lower=0.7)


def draw_trace(trace: Trace, ax: Axes, bands: pd.Series | None = None) -> None:
    edges, own = _stacked(trace.edges)
    bands = own if bands is None else bands
    tops = bands.cumsum()
    edges["y"] += edges["layer"].map(tops - bands + (bands - own) / 2)  # centred in its band
    for layer in bands.index[1::2]:
        ax.axhspan(tops[layer] - bands[layer], tops[layer], color="0.95", linewidth=0, zorder=0)
    for edge in edges[::-1].itertuples():
        width, is_named = 0.5 + 5.5 * min(1, abs(edge.effect)) ** 0.6, edge.Index < LABELLED
        look: Any = {
            "color": BLUE if edge.effect >= 0 else ORANGE,
            "alpha": 1 if is_named else 0.45,
        }
        if edge.key == edge.query:  # a token that reads itself is a ring
            ax.plot(edge.key, edge.y, "o", ms=4 + width, mew=width / 2, mfc="none", **look)
        else:
            ax.plot(edge.key, edge.y, "o", markersize=width + 2, **look)
            tip = f"-|>,head_length={4 + width},head_width={1.5 + width / 2}"
            line: Any = {"linewidth": width, "linestyle": "-" if edge.open else (0, (2, 1.5))}
            ends: Any = (edge.key, edge.y), (edge.query, edge.y)
            ax.add_patch(
                FancyArrowPatch(
                    ends[0], ends[1], arrowstyle=tip, shrinkA=0, shrinkB=0, **line, **look
                )
            )
        if is_named:
            name, place = f"{edge.layer}.{edge.head}", (edge.query, edge.y)
            text: Any = {"va": "center", "size": 10, "path_effects": HALO}
            ax.annotate(name, place, (7, 0), textcoords="offset points", **text)

    pairs = list(zip(trace.tokens, trace.corrupt_tokens, strict=True))
    shown = range(len(pairs)) if len(pairs) <= 40 else sorted({*edges["key"], *edges["query"]})
    labels = [a.strip() or repr(a) if a == b else f"{a.strip()} / {b.strip()}" for a, b in pairs]
    labels[0] = "(start)" if re.fullmatch("<.+>", labels[0]) else labels[0]
    ax.set_xticks(shown, [as_label(labels[at]) for at in shown], rotation=60, ha="right")
    for at, label in zip(shown, ax.get_xticklabels(), strict=True):
        label.set(rotation_mode="anchor", weight="normal" if len(set(pairs[at])) == 1 else "bold")
    ax.set_yticks(tops - bands / 2, map(str, bands.index), size=10)
    ax.set(xlim=(-0.5, 1.07 * len(pairs) - 0.3), ylim=(0, tops.iloc[-1]), ylabel="layer")
    count = f"{len(trace):,} attention edge{'s' * (len(trace) != 1)}"
    ax.set_title(
        f"{as_label(trace.model)}: {count}\n{trace.explained:.0%} of {as_label(trace.answer)}"
    )
    ax.grid(axis="x", alpha=0.3)
    ax.tick_params(left=False)
    sns.despine(ax=ax, left=True)


def trace_figure(traces: Sequence[Trace]) -> Figure:
    bands = pd.concat([_stacked(trace.edges)[1] for trace in traces], axis=1).max(axis=1)
    tokens, lanes = len(traces[0].tokens), bands.sum()
    axes = panels(len(traces), float(np.clip(2.2 + 0.22 * tokens, 4.8, 10)), 2.6 + 0.17 * lanes)
    for trace, ax in zip(traces, axes, strict=True):
        draw_trace(trace, ax, bands)
    lines = [Line2D([], [], color=c, ls=line, lw=2, label=name) for name, (c, line) in KEY.items()]
    options = {"ncols": 3, "frameon": False, "fontsize": 10}
    figure_of(axes[0]).legend(handles=lines, loc="outside upper center", **options)
    return figure_of(axes[0])


def sizes_figure(results: Sequence[Traces]) -> Figure:
    """A dot for each prompt's trace, by task and model."""
    (ax,) = panels(1, 7.5, 1.4 + 0.55 * len(results))
    table = pd.concat([traces.to_frame() for traces in results], ignore_index=True)
    table[["task", "model"]] = table[["task", "model"]].map(as_label)
    colours = [BLUE, TAN, GREY, ORANGE][: table["model"].nunique()]
    options = {"hue": "model", "dodge": True, "palette": colours, "log_scale": True, "size": 4}
    sns.swarmplot(table, x="size", y="task", ax=ax, warn_thresh=1, **options)
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.set(xlabel="Attention Edges in the Trace (log scale)", ylabel="")
    ax.legend(frameon=False)
    sns.despine(ax=ax)
    return figure_of(ax)


DRAWN = 80  # circuit edges; more cannot be read
INPUTS: dict[str, Any] = {
    "q": (BLUE, "-"),
    "k": (GREEN, "--"),
    "v": (ORANGE, "-."),
    "": (GREY, "-"),
}


def draw_link(link: Link, ax: Axes, threshold: float = 0.9) -> None:
    """Each attention edge runs from its key, below its layer, to its query, above it."""
    edges = link.edges[link.edges["mass"].cumsum().shift(fill_value=0) < threshold]
    for edge in edges.to_dict("records"):
        x, y = (edge["key"], edge["query"]), (edge["layer"] - 0.5, edge["layer"] + 0.5)
        strength = np.sqrt(edge["mass"])
        colour, line = (BLUE, "-") if edge["share"] > 0 else (ORANGE, "--")
        ax.plot(
            x, y, line, color=colour, linewidth=0.4 + 6 * strength, alpha=min(1, 0.2 + 2 * strength)
        )
    for name, (layer, position, _), marker in (
        ("source", link.source, "o"),
        ("target", link.target, "*"),
    ):
        ax.plot(position, layer + 0.5, marker, color="black", markersize=11, label=f"{name} neuron")
    ax.plot([], [], "-", color=BLUE, label="positive share")
    ax.plot([], [], "--", color=ORANGE, label="negative share")
    first = link.source[1]  # nothing before the source can carry the link
    labels = [as_label(token) for token in link.tokens[first:]]
    ax.set_xticks(range(first, len(link.tokens)), labels, rotation=45 * (len(labels) > 8))
    ax.set_xlabel(as_label(f"after “{''.join(link.tokens[1:first])[-70:]}”") if first > 1 else "")
    heads = link.edges.groupby(["layer", "head"])["mass"].sum().nlargest(3).index
    leading = "top heads: " + ", ".join(f"{layer}.{head}" for layer, head in heads)
    title = (
        f"{link.model}: {len(edges):,} attention edges carry {edges['mass'].sum():.0%} of this link"
    )
    ax.set(ylabel="layer", title=as_label(title))
    ax.legend(title=leading, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    ax.grid(axis="x", alpha=0.25)
    sns.despine(ax=ax)


def draw_graph(graph: Graph, ax: Axes) -> None:
    top = graph.to_frame().head(20)
    ax.barh(top["source"] + " → " + top["destination"], top["score"], color=BLUE)
    ax.invert_yaxis()
    ax.set(xlabel="score", title=as_label(f"{graph.model}: the strongest circuit edges"))


def _height(node: str, layers: int) -> float:
    if node in ("input", "logits"):
        return -1 if node == "input" else layers + 0.25
    return int(node[1:].partition(".")[0]) + 0.5 * node.startswith("m")


def draw_circuit(circuit: Circuit, ax: Axes) -> None:
    """Layers rise from the input to the logits, with MLPs on the left and heads by their number."""
    edges, wiring = circuit.to_frame().head(DRAWN), circuit.wiring
    parts = [name.rstrip(">").partition("<") for name in edges["destination"]]
    rows: dict[float, set[str]] = defaultdict(set)
    for node in [*edges["source"], *(node for node, _, _ in parts)]:
        rows[_height(node, wiring.layers)].add(node)
    places = {
        node: (
            int(node.partition(".h")[2] or (-2 if node[0] == "m" else wiring.heads // 2)),
            height,
        )
        for height, nodes in rows.items()
        for node in nodes
    }
    strengths = (edges["score"].abs() / (edges["score"].abs().max() or 1)) ** 0.5
    for source, (node, _, letter), strength in zip(edges["source"], parts, strengths, strict=True):
        colour, line = INPUTS[letter]
        arrow = {
            "arrowstyle": "-",
            "connectionstyle": f"arc3,rad={0.05 * (1 + 'qkv'.find(letter)) if letter else -0.12}",
            "color": colour,
            "linestyle": line,
            "linewidth": 0.4 + 3.5 * strength,
            "alpha": 0.75,
        }
        ax.annotate("", places[node], places[source], arrowprops=arrow, zorder=1)
    box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "0.3"}
    for node, place in sorted(places.items()):
        label = node[1:].replace(".h", ".") if node[0] == "a" else node
        ax.text(*place, label, ha="center", va="center", size=9, bbox=box, zorder=2)
    lines = [
        Line2D(
            [], [], color=colour, linestyle=line, label=f"into {letter or 'an MLP or the logits'}"
        )
        for letter, (colour, line) in INPUTS.items()
    ]
    ax.legend(handles=lines, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False)
    title = f"{circuit.model}: the strongest {len(edges)} of {len(circuit):,} circuit edges"
    ax.set(xlim=(-3.5, wiring.heads), ylim=(-1.6, wiring.layers + 0.8), title=as_label(title))
    ax.set_axis_off()
