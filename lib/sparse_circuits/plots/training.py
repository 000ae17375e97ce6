"""Drawings of training: a run's log, and what sparsity costs."""

from collections.abc import Sequence

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, StrMethodFormatter

from ..errors import InputError
from .style import BLUE, TAN, figure_of, log_x, panels, plain

LOGGED = {"density": "Density", "loss_gap": "Loss above dense (nats)", "multiplier": "Multiplier"}


def logs_figure(logs: Sequence[pd.DataFrame], names: Sequence[str] = ()) -> Figure:
    """Training logs. Long ones are shown as running means."""
    names = names or [str(number + 1) for number in range(len(logs))]
    if len(names) != len(logs):
        raise InputError(f"There are {len(logs)} logs. Give as many names.")
    axes = panels(len(LOGGED), 3.8, 3.1)
    for (column, label), ax in zip(LOGGED.items(), axes, strict=True):
        for name, log, line in zip(names, logs, ["-", "--", ":"] * len(logs), strict=False):
            smooth = log[column].rolling(1 + len(log) // 60, center=True, min_periods=1).mean()
            ax.plot(range(1, len(log) + 1), smooth, line, label=plain(name))
        ax.set(xlabel="step", ylabel=label, yscale="linear" if column == "loss_gap" else "log")
        sns.despine(ax=ax)
    axes[0].legend(frameon=False)
    return figure_of(axes[0])


def density_figure(frame: pd.DataFrame) -> Figure:
    """The loss, and any ratio, against the density: a line for each `method` of `frame`."""
    labels = {"ratio": "IOI ratio", "gap": "Loss above dense (nats)"}
    columns = {column: label for column, label in labels.items() if column in frame}
    axes = panels(len(columns), 5.2, 3.6)
    for (column, label), ax in zip(columns.items(), axes, strict=True):
        options = {"hue": "method", "style": "method", "markers": True, "legend": ax is axes[0]}
        options |= {"sort": False, "estimator": None}  # a run's stages are joined in their order
        sns.lineplot(frame, x="density", y=column, ax=ax, markersize=8, **options)
        if f"{column}_low" in frame:
            ax.vlines(frame["density"], frame[f"{column}_low"], frame[f"{column}_high"], alpha=0.5)
        log_x(ax)
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:.1%}"))
        if frame["density"].max() < 10 * frame["density"].min():
            ax.xaxis.set_minor_locator(LogLocator(subs=(2, 3, 4, 6)))  # more labels would touch
            ax.xaxis.set_minor_formatter(StrMethodFormatter("{x:.1%}"))
        ax.set(xlabel="Density (log scale)", ylabel=label)
        sns.despine(ax=ax)
    return figure_of(axes[0])


def draw_skills(frame: pd.DataFrame, ax: Axes) -> None:
    names = frame["skill"] + frame["rehearsed"].map({True: " (rehearsed)", False: ""})
    if "kept" in frame:
        ax.axvline(1, color=BLUE, linewidth=1)
    ax.barh(names, frame.get("kept", frame["effect"]), color=TAN)
    ax.set_xlabel("Effect, as a share of the dense model's" if "kept" in frame else "Effect")
    ax.invert_yaxis()
    sns.despine(ax=ax)
