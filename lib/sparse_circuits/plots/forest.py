"""The forest plot: one ratio and its interval in each row."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .style import BLUE, GREY, figure_of, log_x, panels, plain


def forest_figure(table: pd.DataFrame) -> Figure:
    """Draw a `ratio_table`. Its first row is the reference, and doubtful rows are hollow."""
    (ax,) = panels(1, 8.6, 1 + 0.27 * len(table))
    groups = table["factor"].factorize()[0]
    for y, (row, group) in enumerate(zip(table.itertuples(), groups, strict=True)):
        colour, face = (GREY, "white") if row.verdict == "doubtful" else (BLUE, BLUE)
        ax.axhspan(y - 0.5, y + 0.5, color="0.95" if group % 2 else "white", linewidth=0, zorder=0)
        ax.plot([row.low, row.high], [y, y], color=colour, linewidth=2)
        ax.plot(row.ratio, y, "o", color=colour, markerfacecolor=face)
        text = f"{row.ratio:.1f}x  ({row.dense:.0f} / {row.sparse:.0f})"
        text = text if np.isfinite(row.ratio) else "no effect"
        ax.text(1.01, y, text, transform=ax.get_yaxis_transform(), va="center", size=10)
    ax.axvline(1, color="black", linewidth=1, zorder=1)
    ax.axvline(table["ratio"].iloc[0], color=BLUE, linewidth=1, linestyle=":")
    log_x(ax)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_yticks(range(len(table)), map(plain, table["factor"] + ": " + table["choice"]))
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="Heads Needed, Dense over Sparse (log scale)")
    ax.tick_params(left=False)
    sns.despine(ax=ax, left=True)
    return figure_of(ax)
