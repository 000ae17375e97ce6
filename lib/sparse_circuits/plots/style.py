"""Define the colours, fonts, panels and captions that every drawing shares."""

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

SMALLEST_CAPTION = 9.0  # a font size, in points
CAPTION_POINTS_PER_INCH = 0.85  # a caption grows with its figure, to look alike at a page's width
CHARACTERS_PER_INCH = 128  # at a font size of one point
LINES_PER_INCH = 58  # at a font size of one point


@functools.cache
def _fonts() -> list[str]:
    """Return the usual font, then the installed ones that fill its gaps, such as Chinese."""
    names = {font.name for font in font_manager.fontManager.ttflist}
    return ["sans-serif", *sorted(name for name in names if re.search(WIDE_FONTS, name))]


@functools.cache
def _can_draw(character: str) -> bool:
    """Return whether one of our fonts has a glyph for `character`."""
    if character.isascii():
        return character.isprintable()
    for name in _fonts():
        path = font_manager.findfont(font_manager.FontProperties(family=[name]))
        if font_manager.get_font(path).get_char_index(ord(character)):
            return True
    return False


def as_label(text: object) -> str:
    """Return `text` as a label that is not read as mathematics, and escape what no font has."""
    shown = "".join(c if _can_draw(c) else ascii(c)[1:-1] for c in str(text))
    return shown.replace("$", r"\$")


def styled(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Make `draw` use the project's style, and leave its caller's settings alone."""

    @functools.wraps(draw)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        plt.get_backend()  # a notebook's backend must start outside the temporary settings
        with sns.axes_style("ticks", {"font.family": _fonts()}), sns.plotting_context("notebook"):
            return draw(*args, **kwargs)

    return wrapper


def panels(count: int, width: float, height: float, rows: int = 1, **options: Any) -> list[Axes]:
    """Make a figure with `rows` rows of `count` panels, and return them row by row.

    `width` and `height` are those of one panel, in inches. `options` go to `plt.subplots`.
    """
    size = (count * width, rows * height)
    figure, axes = plt.subplots(
        rows, count, figsize=size, layout="constrained", squeeze=False, **options
    )
    if "inline" in matplotlib.get_backend():
        plt.close(figure)  # or a notebook would show it twice
    return list(axes.flat)


def figure_of(ax: Axes) -> Figure:
    """Return the whole figure that `ax` is in."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def log_x(ax: Axes) -> None:
    """Make the x axis logarithmic, with plain numbers such as 1,000 at its ticks."""
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))


def captioned(ax: Axes, caption: str) -> Figure:
    """Return the figure of `ax`, grown downwards to hold `caption`."""
    figure = figure_of(ax)
    if caption:
        width, height = figure.get_size_inches()
        size = max(SMALLEST_CAPTION, CAPTION_POINTS_PER_INCH * width)
        lines = textwrap.wrap(as_label(caption), int(width * CHARACTERS_PER_INCH / size))
        figure.set_size_inches(width, height + len(lines) * size / LINES_PER_INCH)
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size=size, color="0.25")
    return figure


def draw_numbers(result: Any, ax: Axes) -> None:
    """Draw the numbers of a result as a small table."""
    numbers = {name: value for name, value in vars(result).items() if isinstance(value, float)}
    rows = [[name, f"{value:.4g}"] for name, value in numbers.items()]
    ax.table(rows, loc="center", cellLoc="left", edges="horizontal").scale(1, 1.5)
    ax.set_axis_off()
