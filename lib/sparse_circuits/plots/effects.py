"""Heat maps of patching effects. Maps that stand side by side share a scale."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..results.heads import Effects
from .style import figure_of, panels, plain

SHOWN_HEADS = 16  # in a map by position


def _table(effects: Effects) -> pd.DataFrame:
    """The mean over prompts. Positions are named by their token, where all prompts agree on it."""
    mean = np.nanmean(effects.values, 0)
    if not effects.tokens:
        return pd.DataFrame(mean).rename_axis(index="layer", columns="head")
    seen = pd.DataFrame(map(pd.Series, effects.tokens))
    names = [
        plain(words[0]) if words.nunique(False) == 1 else f"#{at}" for at, words in seen.items()
    ]
    if effects.site != "heads":
        return pd.DataFrame(mean, columns=names).rename_axis(index="layer")[::-1]
    heads = ["{}.{}".format(*head) for head in np.ndindex(mean.shape[:2])]
    table = pd.DataFrame(mean.reshape(len(heads), -1), heads, names).rename_axis(index="head")
    return table.iloc[np.sort(np.argsort(-abs(table.to_numpy()).max(1))[:SHOWN_HEADS])[::-1]]


def draw_effects(effects: Effects, ax: Axes, limit: float = 0, has_bar: bool = True) -> None:
    table, scores = _table(effects), effects.scores
    limit = limit or abs(table).max(axis=None) or 1
    label = f"{'estimated ' * effects.is_estimate}change in the metric"
    colours = {"cmap": "vlag", "vmin": -limit, "vmax": limit, "cbar_kws": {"label": label}}
    ticks = {"xticklabels": True, "yticklabels": True} if effects.tokens else {}
    sns.heatmap(table, ax=ax, cbar=has_bar, **colours, **ticks)
    site = "" if effects.site == "heads" else f", {effects.site}"
    ax.set_title(plain(f"{scores.model}, {scores.task}{site}"))
    ax.tick_params(axis="y", rotation=0)
    ax.tick_params(labelsize=10)


def effects_figure(results: Sequence[Effects]) -> Figure:
    axes = panels(len(results), 5.2, 4.6 if results[0].tokens else 4.2)
    limit = max(abs(_table(effects)).max(axis=None) for effects in results)
    for effects, ax in zip(results, axes, strict=True):
        draw_effects(effects, ax, limit, has_bar=ax is axes[-1])
    return figure_of(axes[0])
