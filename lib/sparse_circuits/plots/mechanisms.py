"""Draw a task's mechanism as one diagram, with roles along the bottom and layers upwards.

Each step is an arrow from the role that is read to the role that reads it. Heads that make the same
step in neighbouring layers, with effects of the same sign, share one arrow and one box.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from ..analyses.curves import counted
from ..analyses.mechanisms import Mechanism, MechanismTest
from .style import BLUE, GREY, ORANGE, as_label, figure_of, panels

NEIGHBOURS = 2  # layers between two heads that may share a box
HEADS_PER_LINE = 4  # in a box
INCHES_PER_LINE = 0.36
ROOM_FOR_BOXES = 2.9  # inches to the right of the last role


def _boxes(mechanism: Mechanism) -> pd.DataFrame:
    """Group the steps into boxes, from the lowest up, each with a height `y` of its own."""
    steps = mechanism.steps.assign(helps=mechanism.steps["effect"] >= 0)
    boxes = []
    for (reader, read, helps), alike in steps.groupby(["reader", "read", "helps"]):
        alike = alike.sort_values(["layer", "head"])
        for _, own in alike.groupby((alike["layer"].diff() > NEIGHBOURS).cumsum()):
            heads = [_head_label(step.layer, step.head, step.share) for step in own.itertuples()]
            lines = [
                "  ".join(heads[start : start + HEADS_PER_LINE])
                for start in range(0, len(heads), HEADS_PER_LINE)
            ]
            layers, effect = own["layer"], own["effect"].sum()
            boxes.append((reader, read, helps, layers.min(), layers.max(), effect, lines))
    columns = ["reader", "read", "helps", "lowest", "highest", "effect", "lines"]
    table = pd.DataFrame(boxes, columns=columns).sort_values(["lowest", "highest"], kind="stable")
    table["height"] = [0.45 + 0.55 * len(lines) for lines in table["lines"]]
    return table.assign(y=table["height"].cumsum() - table["height"] / 2)


def _head_label(layer: int, head: int, share: float) -> str:
    """Name a head, with the percentage of prompts that have its step in small type."""
    return rf"{layer}.{head}$\,^{{{100 * share:.0f}}}$"


def _roles(mechanism: Mechanism) -> list[str]:
    """Return the roles that some step uses, in their usual order."""
    used = {*mechanism.steps["reader"], *mechanism.steps["read"]}
    return [role for role in mechanism.roles if role in used] or list(mechanism.roles)


def _untested(result: Mechanism | MechanismTest) -> Mechanism:
    return result.mechanism if isinstance(result, MechanismTest) else result


def draw_mechanism(result: Mechanism | MechanismTest, ax: Axes) -> None:
    """Draw a mechanism. If it was tested, the title gives the result."""
    mechanism = _untested(result)
    boxes, roles = _boxes(mechanism), _roles(mechanism)
    for box in boxes.itertuples():
        start, end = roles.index(box.read), roles.index(box.reader)
        colour = BLUE if box.helps else ORANGE
        width = 1 + 6 * min(1, abs(box.effect)) ** 0.7
        if start == end:  # a role that reads itself is a ring
            ax.plot(end, box.y, "o", ms=6 + width, mew=width / 1.5, mfc="none", color=colour)
        else:
            style = f"-|>,head_length={5 + width},head_width={2 + width / 2}"
            ends = (start, box.y), (end, box.y)
            ax.plot(start, box.y, "o", markersize=width + 3, color=colour)
            ax.add_patch(
                FancyArrowPatch(
                    *ends, arrowstyle=style, shrinkA=0, shrinkB=0, linewidth=width, color=colour
                )
            )
        ax.annotate(
            "\n".join(box.lines),
            (max(start, end), box.y),
            (14, 0),
            textcoords="offset points",
            va="center",
            size=10,
            annotation_clip=False,
            bbox={"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": colour},
        )

    examples = [mechanism.roles[role].strip() or repr(mechanism.roles[role]) for role in roles]
    labels = [f"{as_label(r)}\n“{as_label(e)}”" for r, e in zip(roles, examples, strict=True)]
    ax.set_xticks(range(len(roles)), labels, size=9.5)
    layers = [
        f"{low}" if low == high else f"{low} to {high}"
        for low, high in zip(boxes["lowest"], boxes["highest"], strict=True)
    ]
    ax.set_yticks(boxes["y"].to_numpy(float), layers, size=10)
    right = len(roles) - 1 + ROOM_FOR_BOXES / _column_inches(roles)
    ax.set(xlim=(-0.5, right), ylim=(0, max(1, boxes["height"].sum())), ylabel="layers")
    ax.grid(axis="x", color=GREY, alpha=0.25)
    ax.tick_params(left=False)
    sns.despine(ax=ax, left=True)

    title = f"{mechanism.model} on {mechanism.title}: {counted(len(mechanism), 'step')}"
    below = result.headline if isinstance(result, MechanismTest) else "Not tested on other prompts"
    ax.set_title(f"{as_label(title)}\n{as_label(below)}", size=11)


def _column_inches(roles: Sequence[str]) -> float:
    return max(0.8, 0.085 * max(map(len, roles)))


def mechanism_figure(results: Sequence[Mechanism | MechanismTest]) -> Figure:
    """Draw mechanisms one below the other, with one legend."""
    mechanisms = [_untested(result) for result in results]
    widths = [
        0.9 + ROOM_FOR_BOXES + (len(roles) - 0.5) * _column_inches(roles)
        for roles in map(_roles, mechanisms)
    ]
    heights = [1.9 + INCHES_PER_LINE * max(3, _boxes(m)["height"].sum()) for m in mechanisms]
    axes = panels(1, max(widths), float(np.mean(heights)), len(results), height_ratios=heights)
    for result, ax in zip(results, axes, strict=True):
        draw_mechanism(result, ax)
    key = [
        Line2D([], [], color=BLUE, lw=3, label="helps; wider matters more"),
        Line2D([], [], color=ORANGE, lw=3, label="works against"),
        Line2D([], [], ls="", label=_head_label(9, 6, 0.8) + ": head 9.6, in 80% of prompts"),
    ]
    figure = figure_of(axes[0])
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
