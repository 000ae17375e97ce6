"""Roles: names for the positions of a pair, under which prompts of different lengths line up.

A position takes the first of these names that fits it:

1. The task's own name for it.
2. "last", or "start" for the first position.
3. "answer" if it holds an answer's token, "changed" if the twin differs there, or "wrong answer".
   If several separate runs of positions are "changed", they are numbered in order.
4. The role of the position before it, followed by "+1", if that is one of the above.
5. "other".
"""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..core.metrics import Pair

OWN_ROLES = "role_at"  # the key of a pair's row under which its own names are, with their positions
OTHER = "other"


def roles_of(pair: Pair) -> list[str]:
    """Return the role of each position of `pair`."""
    own = {at: name for name, positions in pair.row.get(OWN_ROLES, {}).items() for at in positions}
    named = [own.get(at) or _plain_role(pair, at) for at in range(len(pair.clean))]

    runs = [(name, len(list(run))) for name, run in itertools.groupby(named)]
    if [name for name, _ in runs].count("changed") > 1:
        numbers, named = itertools.count(1), []
        for name, length in runs:
            named += [f"changed {next(numbers)}" if name == "changed" else name] * length

    before = ["", *named]
    return [name or (f"{before[at]}+1" if before[at] else OTHER) for at, name in enumerate(named)]


def _plain_role(pair: Pair, at: int) -> str:
    """Return the name that rules 2 and 3 give a position, or "" if they give none."""
    token = pair.clean[at]
    fits = {
        "last": at == len(pair.clean) - 1,
        "start": at == 0,
        "answer": token in pair.answers,
        "changed": token != pair.corrupt[at],
        "wrong answer": token in pair.wrong_answers,
    }
    return next((name for name, does_fit in fits.items() if does_fit), "")


def in_order(roles: Sequence[Sequence[str]]) -> list[str]:
    """Return the distinct roles of some prompts, in the order in which they stand on average."""
    places = pd.concat(pd.Series(np.linspace(0, 1, len(own)), own) for own in roles)
    return places.groupby(level=0, sort=False).mean().sort_values(kind="stable").index.tolist()
