"""Draw graphs: the attention edges of one link, and the circuit edges of a circuit."""

from typing import Literal, NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..analyses.circuit import Circuit, Graph
from ..analyses.mediation import Link
from .style import BLUE, GREEN, GREY, ORANGE, as_label

DRAWN = 80  # how many circuit edges a circuit's picture shows; more cannot be read
LISTED = 20  # how many circuit edges a bar chart shows
UPRIGHT_TOKENS = 8  # the labels of more tokens than this are slanted
PREFIX_LENGTH = 70  # how many characters are shown of the text before a link's source
MLP_COLUMN = -2  # MLPs stand to the left of head 0


class Look(NamedTuple):
    """The way that one kind of circuit edge is drawn."""

    colour: str
    line: Literal["-", "--", "-."]
    bend: float  # keeps apart the circuit edges that join the same two components


# A circuit edge enters a head's query, key or value, or else an MLP or the logits.
INPUTS = {
    "q": Look(BLUE, "-", 0.05),
    "k": Look(GREEN, "--", 0.1),
    "v": Look(ORANGE, "-.", 0.15),
    "": Look(GREY, "-", -0.12),
}


def draw_link(link: Link, ax: Axes, threshold: float = 0.9) -> None:
    """Draw the strongest attention edges of a link, until they carry `threshold` of its mass.

    Each one runs from its key, just below its layer, to its query, just above it.
    """
    mass_before = link.edges["mass"].cumsum().shift(fill_value=0)
    edges = link.edges[mass_before < threshold]
    for edge in edges.to_dict("records"):
        x = edge["key"], edge["query"]
        y = edge["layer"] - 0.5, edge["layer"] + 0.5
        strength = np.sqrt(edge["mass"])
        colour, line = (BLUE, "-") if edge["share"] > 0 else (ORANGE, "--")
        ax.plot(
            x, y, line, color=colour, linewidth=0.4 + 6 * strength, alpha=min(1, 0.2 + 2 * strength)
        )

    # Mark the two neurons. The empty lines only add entries to the legend.
    for name, (layer, position, _), marker in (
        ("source", link.source, "o"),
        ("target", link.target, "*"),
    ):
        ax.plot(position, layer + 0.5, marker, color="black", markersize=11, label=f"{name} neuron")
    ax.plot([], [], "-", color=BLUE, label="positive share")
    ax.plot([], [], "--", color=ORANGE, label="negative share")

    first = link.source[1]  # nothing before the source can carry the link
    labels = [as_label(token) for token in link.tokens[first:]]
    rotation = 45 if len(labels) > UPRIGHT_TOKENS else 0
    ax.set_xticks(range(first, len(link.tokens)), labels, rotation=rotation)
    prefix = "".join(link.tokens[1:first])[-PREFIX_LENGTH:]
    ax.set_xlabel(as_label(f"after “{prefix}”") if first > 1 else "")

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
    """Draw a bar for the score of each of the strongest circuit edges."""
    top = graph.to_frame().head(LISTED)
    ax.barh(top["source"] + " → " + top["destination"], top["score"], color=BLUE)
    ax.invert_yaxis()
    ax.set(xlabel="score", title=as_label(f"{graph.model}: the strongest circuit edges"))


def _place(node: str, layers: int, heads: int) -> tuple[int, float]:
    """Return the x and y of a component, which is "input", "logits", or like "m3" or "a9.h6"."""
    if node == "input":
        return heads // 2, -1
    if node == "logits":
        return heads // 2, layers + 0.25
    if node.startswith("m"):
        return MLP_COLUMN, int(node[1:]) + 0.5
    layer, _, head = node[1:].partition(".h")
    return int(head), int(layer)


def draw_circuit(circuit: Circuit, ax: Axes) -> None:
    """Draw a circuit, with layers rising from the input, MLPs on the left, and heads by number."""
    edges = circuit.to_frame().head(DRAWN)
    wiring = circuit.wiring
    strengths = (edges["score"].abs() / (edges["score"].abs().max() or 1)) ** 0.5

    places: dict[str, tuple[int, float]] = {}
    for source, destination, strength in zip(
        edges["source"], edges["destination"], strengths, strict=True
    ):
        target, _, letter = destination.rstrip(">").partition("<")  # such as "a9.h6<q>"
        for node in (source, target):
            places[node] = _place(node, wiring.layers, wiring.heads)
        look = INPUTS[letter]
        arrow = {
            "arrowstyle": "-",
            "connectionstyle": f"arc3,rad={look.bend}",
            "color": look.colour,
            "linestyle": look.line,
            "linewidth": 0.4 + 3.5 * strength,
            "alpha": 0.75,
        }
        ax.annotate("", places[target], places[source], arrowprops=arrow, zorder=1)

    box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "0.3"}
    for node, place in sorted(places.items()):
        label = node[1:].replace(".h", ".") if node.startswith("a") else node
        ax.text(*place, label, ha="center", va="center", size=9, bbox=box, zorder=2)

    lines = []
    for letter, look in INPUTS.items():
        label = f"into {letter or 'an MLP or the logits'}"
        lines.append(Line2D([], [], color=look.colour, linestyle=look.line, label=label))
    ax.legend(handles=lines, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False)
    title = f"{circuit.model}: the strongest {len(edges)} of {len(circuit):,} circuit edges"
    ax.set(xlim=(-3.5, wiring.heads), ylim=(-1.6, wiring.layers + 0.8), title=as_label(title))
    ax.set_axis_off()
