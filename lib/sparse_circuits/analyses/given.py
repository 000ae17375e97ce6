"""A set of attention edges that a user gives: checking it, and carrying it to another prompt."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..core.attention_edges import AttentionEdges
from ..models.model import Model
from ..support.errors import InputError
from ..support.runtime import say

PLACE = ["layer", "head", "query", "key"]


def align(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Map old positions to new ones, by the fewest changed, added and dropped tokens.

    The last tokens always match, since they predict. Equal lengths with other words stay in place,
    and where a word grows by a token, its last tokens match.
    """
    costs = np.add.outer(np.arange(len(old)), np.arange(len(new)))  # [i, j]: of old[:i] and new[:j]
    for i, j in np.ndindex(len(old) - 1, len(new) - 1):
        paired = costs[i, j] + (old[i] != new[j])
        costs[i + 1, j + 1] = min(paired, costs[i, j + 1] + 1, costs[i + 1, j] + 1)
    i, j = len(old) - 1, len(new) - 1
    partners = {i: j}
    while i and j:
        if costs[i, j] == costs[i - 1, j - 1] + (old[i - 1] != new[j - 1]):
            i, j = i - 1, j - 1
            partners[i] = j
        elif costs[i, j] == costs[i - 1, j] + 1:
            i -= 1
        else:
            j -= 1
    return partners


def _is_of(edges: pd.DataFrame, tokens: Sequence[str]) -> bool:
    """Return whether the table's positions are those of `tokens`, and were not moved by hand."""
    known = dict(enumerate(tokens))
    return all(
        (edges[end].map(known) == edges.get(f"{end}_token", edges[end].map(known))).all()
        for end in ("query", "key")
    )


def _check_tokens(edges: pd.DataFrame, tokens: Sequence[str]) -> None:
    """Refuse a table whose columns of tokens show that its positions are another prompt's."""
    for end in ("query", "key"):
        if f"{end}_token" not in edges:
            continue
        for position, token in zip(edges[end], edges[f"{end}_token"], strict=True):
            # A CSV file may have put a quote before a token, or read it as a number or as missing.
            here = tokens[int(position)]
            if isinstance(token, str) and token.strip() not in (here.strip(), f"'{here}".strip()):
                raise InputError(
                    f"edges has the {end} {token!r} at position {position}, where this prompt has "
                    f"{here!r}. Give the trace itself, which is aligned to a new prompt. Or drop "
                    "the columns query_token and key_token, to take the positions as they are."
                )


def carried(edges: pd.DataFrame, model: Model, tokens: list[str]) -> pd.DataFrame:
    """Return the places of `edges` in a prompt of `tokens`.

    A trace's own table remembers its prompt, and is aligned to the new one.
    """
    if not set(PLACE) <= set(edges):
        raise InputError(f"edges must be a table with the columns {', '.join(PLACE)}.")
    old, places = edges.attrs.get("tokens"), edges[PLACE]
    if old is not None and _is_of(edges, old):
        partners = align(old, tokens)
        places = places.assign(**{end: places[end].map(partners) for end in ("query", "key")})
        places = places.dropna().astype({"query": int, "key": int})
        if lost := len(edges) - len(places):
            say(f"Left out {lost} attention edges, whose tokens have no match in this prompt.")
    for column, size in zip(PLACE, (*model.shape, len(tokens), len(tokens)), strict=True):
        if len(bad := places[column][~places[column].isin(range(size))]):
            raise InputError(
                f"edges has the {column} {bad.tolist()[0]!r}. For this model and prompt, give "
                f"whole numbers from 0 to {size - 1}."
            )
    if old is None:
        _check_tokens(edges, tokens)
    pairs = set(zip(places["query"], places["key"], strict=True))
    if any(key > query and (key, query) not in pairs for query, key in pairs):  # a square is fine
        raise InputError("edges has a key after its query, which no token can read. Swap the two.")
    return places


def carried_variation(edges: pd.DataFrame, tokens: list[str], own: list[int]) -> list[int] | None:
    """Return the positions in a new prompt of the words for which a trace's table was found.

    `own` are the positions that may be varied. None means that the whole prompt was.
    """
    if "varied" not in edges.attrs:
        return None
    partners = align(edges.attrs["tokens"], tokens)
    varied = {partners[at] for at in edges.attrs["varied"] if at in partners}
    # A word that grew has its last tokens matched, so add the unmatched ones before those.
    for at in reversed(own):
        if at + 1 in varied and at not in partners.values():
            varied.add(at)
    return sorted(varied & set(own))


def chosen(edges: AttentionEdges, places: pd.DataFrame) -> np.ndarray:
    """Return the indices of those `places` that can matter. The others change nothing."""
    every = pd.MultiIndex.from_arrays(edges.places(np.arange(len(edges))).T)
    return np.flatnonzero(every.isin(pd.MultiIndex.from_frame(places[PLACE].astype(int))))
