"""Draw `figures/compute.png`: sparse GPT-2's loss against its training tokens, from the cards."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from sparse_circuits.files import DATA, read_json, staged
from sparse_circuits.plots import style
from sparse_circuits.train.recipe import make_recipe
from sparse_circuits.train.sparsify import read_stages
from tables import ROOT

RUNS = {"sparse-gpt2": "o", "sparse-gpt2-unrehearsed": "s"}  # each with its marker
DENSITY, GOAL = 0.003, 0.35


def stage_ends(adapter: str) -> pd.DataFrame:
    """Millions of tokens seen, and nats above dense, after each stage that ended sparse enough."""
    stages = read_json(DATA / "adapters" / adapter / "card.json")["stages"]
    ends = pd.DataFrame(stage["quality"] for stage in stages).eval("gap = loss - dense_loss")
    ends["tokens"] = np.cumsum([stage["tokens"] for stage in stages]) / 1e6
    return ends[ends["density"] <= DENSITY]


@style.styled
def draw() -> Figure:
    (ax,) = style.panels(1, 8, 4)
    runs = {name: stage_ends(name) for name in RUNS}
    for name, ends in runs.items():
        ax.plot(ends["tokens"], ends["gap"], RUNS[name], color=style.BLUE, label=name)
    points = pd.concat(runs.values())
    power, offset = np.polyfit(np.log(points["tokens"]), np.log(points["gap"]), 1)
    recipes = map(make_recipe, read_stages("sparse-gpt2-gpu")["stages"])
    planned = sum(recipe.tokens for recipe in recipes) / 1e6
    tokens = np.array([points["tokens"].min(), points["tokens"].max(), planned])
    gaps = np.exp(offset) * tokens**power
    ax.plot(tokens[:2], gaps[:2], color=style.TAN, label=f"fit: tokens to the power {power:.2f}")
    ax.plot(tokens[1:], gaps[1:], "--", color=style.TAN, label="extrapolation, never run")
    ax.annotate(f"{gaps[-1]:.2f} nats", (planned, gaps[-1]), (-35, 26), textcoords="offset points")
    ax.axhline(GOAL, color=style.GREY, linewidth=1, label="our goal, for held-out text")
    style.log_x(ax)
    ax.set(xlabel="Millions of tokens seen (log scale)", ylabel="Nats above dense (log scale)")
    ax.set(yscale="log", yticks=np.arange(2, 8) / 10)
    ax.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    ax.legend(frameon=False, loc="lower left", fontsize="small")
    sns.despine(ax=ax)
    caption = f"Each point ends a stage at a density of at most {DENSITY:.1%}, on evaluation text."
    return style.captioned(ax, caption)


if __name__ == "__main__":
    with staged(ROOT / "figures") as scratch:
        draw().savefig(scratch / "compute.png", dpi=160)
