"""Rows of running text: the user's passages cut to length, or the openings of sampled text.

The three ways to cut passages take `lengths`, whose first item is the length of the next row.
`user_rows` rotates it after every row.
"""

import random
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..models.model import Model
from ..models.sampling import FREE
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.files import read_data
from ..support.texts import read_texts
from .recipe import Recipe

Text = Iterable[str] | PathLike | None  # passages, or the path of a file of them


def _joined(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """Join the passages with BOS tokens between them, and cut them into full rows."""
    tokens: list[int] = []
    for passage in passages:
        tokens += model.encode(passage, bos=bool(tokens))
        start = 0
        while (end := start + lengths[0] - 1) <= len(tokens):
            yield [model.bos, *tokens[start:end]]
            start = end
        tokens = tokens[start:]


def _padded(row: list[int], length: int) -> list[int]:
    return row + [FREE] * (length - len(row))


def _apart(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """Start a new row for each passage. One that does not fit goes on in the next rows."""
    for passage in passages:
        _, *tokens = model.encode(passage)
        start = 0
        while start < len(tokens):
            end = start + lengths[0] - 1
            yield _padded([model.bos, *tokens[start:end]], lengths[0])
            start = end


def _truncated(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """Give each passage one row, and drop whatever does not fit it."""
    for passage in passages:
        yield _padded(model.encode(passage)[: lengths[0]], lengths[0])


def _remembered(stream: Iterator[str], seen: list[str]) -> Iterator[str]:
    """Yield each passage of `stream`, and add it to `seen`."""
    for passage in stream:
        seen.append(passage)
        yield passage


def user_rows(model: Model, text: Text, recipe: Recipe) -> Iterator[list[int]]:
    """Yield rows of the user's text, with a batch's lengths in turn. Start again at its end."""
    cut = _joined
    if recipe.own_rows:
        cut = _truncated if recipe.truncate else _apart
    lengths = deque(recipe.lengths[: recipe.text_rows])

    passages = read_texts(text)
    if isinstance(text, Iterator):  # It can be read only once, so keep what it gives.
        seen: list[str] = []
        passages, text = _remembered(passages, seen), seen
    while True:
        is_empty = True
        for row in cut(model, passages, lengths):
            is_empty = False
            yield row
            lengths.rotate(-1)
        if is_empty:
            raise InputError(
                f"The text has fewer than {lengths[0] - 1} tokens. Give more, or lower context."
            )
        passages = read_texts(text)


def _opening(spec: dict[str, Any], rng: random.Random) -> str:
    """Draw a template, and fill its slots. A slot that comes twice gets the same word."""
    words: dict[str, str] = {}

    def fill(match: re.Match[str]) -> str:
        slot = match[1]
        if slot not in words:
            words[slot] = rng.choice(spec["words"][slot.rstrip("123")])
        return words[slot]

    return re.sub(r"<(\w+)>", fill, rng.choice(spec["templates"]))


def opening_rows(model: Model, share: float, count: int, length: int, seed: int) -> Tensor:
    """Return the starts of sampled rows, [count, length], with FREE where a token is to be drawn.

    Every row starts with BOS. In a `share` of them, an opening from `openings.json` follows.
    """
    spec, rng = read_data("openings.json"), random.Random(seed)
    rows = torch.full((count, length), FREE)
    for row in rows:
        ids = model.encode(_opening(spec, rng) if rng.random() < share else "")
        row[: len(ids)] = torch.tensor(ids[:length])
    return rows
