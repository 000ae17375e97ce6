"""Drawings with arrows: one link's attention edges, and a circuit."""

from collections import defaultdict
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..analyses.circuit import Circuit, Graph
from ..analyses.links import Link
from .style import BLUE, GREEN, GREY, ORANGE, as_label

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
