"""What every drawing shares."""

import functools
import re
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib
import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import StrMethodFormatter

Arguments = ParamSpec("Arguments")

BLUE, TAN, GREEN, PINK = "#1f5fa8", "#d2a05a", "#2a7a4b", "#e58ab4"
ORANGE, GREY = "#ee8a22", "#8a8a8a"
WIDE_FONTS = "^(DejaVu Sans|Noto Sans CJK SC|Noto Emoji|Arial Unicode MS|Microsoft YaHei|Symbola)$"
HALO = [withStroke(linewidth=3, foreground="white")]  # keeps a label readable on top of a curve


@functools.cache
def _fonts() -> list[str]:
    """The usual font, then those installed ones that fill in its gaps, such as Chinese."""
    names = {font.name for font in font_manager.fontManager.ttflist}
    return ["sans-serif", *sorted(name for name in names if re.search(WIDE_FONTS, name))]


@functools.cache
def _can_draw(character: str) -> bool:
    if character.isascii():
        return character.isprintable()
    paths = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in _fonts())
    return any(font_manager.get_font(path).get_char_index(ord(character)) for path in paths)


def as_label(text: object) -> str:
    """Keep text from being read as mathematics. What no font can draw shows as its escape."""
    shown = "".join(c if _can_draw(c) else ascii(c)[1:-1] for c in str(text))
    return shown.replace("$", r"\$")


def styled(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Draw in the project's style, and leave the caller's settings alone."""

    @functools.wraps(draw)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        plt.get_backend()  # a notebook's backend must start outside the temporary settings
        with sns.axes_style("ticks", {"font.family": _fonts()}), sns.plotting_context("notebook"):
            return draw(*args, **kwargs)

    return wrapper


def panels(count: int, width: float, height: float, rows: int = 1, **options: Any) -> list[Axes]:
    """`rows` rows of `count` panels, each `width` inches wide."""
    size = (count * width, rows * height)
    figure, axes = plt.subplots(
        rows, count, figsize=size, layout="constrained", squeeze=False, **options
    )
    if "inline" in matplotlib.get_backend():
        plt.close(figure)  # or a notebook would show it twice
    return list(axes.flat)


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def log_x(ax: Axes) -> None:
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))


def captioned(ax: Axes, caption: str) -> Figure:
    """The figure of `ax`, grown downwards to hold `caption`."""
    figure = figure_of(ax)
    if caption:
        width, height = figure.get_size_inches()
        size = max(9.0, 0.85 * width)  # the same once scaled to a page's width
        lines = textwrap.wrap(as_label(caption), int(width * 128 / size))
        figure.set_size_inches(width, height + len(lines) * size / 58)
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size=size, color="0.25")
    return figure


def draw_numbers(result: Any, ax: Axes) -> None:
    rows = [[name, f"{x:.4g}"] for name, x in vars(result).items() if isinstance(x, float)]
    ax.table(rows, loc="center", cellLoc="left", edges="horizontal").scale(1, 1.5)
    ax.set_axis_off()
