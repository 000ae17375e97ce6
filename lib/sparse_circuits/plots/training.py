"""The skills that a model has kept."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from .style import BLUE, TAN


def draw_skills(frame: pd.DataFrame, ax: Axes) -> None:
    names = frame["skill"] + frame["rehearsed"].map({True: " (rehearsed)", False: ""})
    if "kept" in frame:
        ax.axvline(1, color=BLUE, linewidth=1)
    ax.barh(names, frame.get("kept", frame["effect"]), color=TAN)
    ax.set_xlabel("Effect, as a share of the dense model's" if "kept" in frame else "Effect")
    ax.invert_yaxis()
    sns.despine(ax=ax)
