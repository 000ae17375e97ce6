"""`skills`: whether a model still shows a broad range of ordinary behaviours.

A skill's effect is the mean of the metric on its clean prompts minus that on its corrupt ones.
"""

import warnings
from typing import Any

import pandas as pd

from ..checks import Count, PathLike, Whole
from ..errors import InputError, check_choice
from ..models.model import Model, check_same_tokens
from ..progress import say
from ..storage.files import read_data
from ..tasks.loading import load_task
from .entry import analysis
from .scoring import score_task

GROUPS = read_data("skills.json")
SKILLS = GROUPS["can_be_rehearsed"] + GROUPS["for_choosing"] + GROUPS["held_back"]


@analysis
def skills(
    model: Model,
    dense: Model | None = None,
    names: str | list[str] | tuple[str, ...] = tuple(SKILLS),
    n: Count = 64,
    seed: Whole = 0,
    *,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """Accuracy and effect on `n` prompts of each skill, and those of `dense` if it is given."""
    models = {"": model}
    if dense is not None:
        check_same_tokens(model, models.setdefault("dense_", dense))
    rows = []
    for name in [names] if isinstance(names, str) else names:
        check_choice("skill", name, SKILLS)
        try:
            task = load_task(name, model, n, seed)
        except InputError as error:
            if "tokenizer splits" not in str(error):
                raise
            say(f"Left out {name}: {error}")
            continue
        row: dict[str, Any] = {"skill": name, "rehearsed": name in model.card.get("rehearsed", [])}
        row["held_back"] = name in GROUPS["held_back"]
        for prefix, each in models.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*cannot do")  # the table says so
                scores = score_task(each, task, cache=cache)
            row[f"{prefix}accuracy"] = scores.accuracy
            row[f"{prefix}effect"] = float((scores.clean - scores.corrupt).mean())
        rows.append(row)
    if not rows:
        raise InputError(f"There is no skill to score on {model.name}. Name one that it can do.")
    table = pd.DataFrame(rows)
    return table if dense is None else table.assign(kept=table["effect"] / table["dense_effect"])
