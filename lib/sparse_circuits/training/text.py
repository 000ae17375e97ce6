"""Rows of tokens to train on: the user's text, or openings for the dense model to continue."""

import functools
import random
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..models.model import Model
from ..models.sampling import FREE
from ..storage.files import read_data
from ..storage.texts import read_texts
from .recipe import Recipe


def _joined(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """Passages joined by BOS tokens, and cut into rows."""
    tokens: list[int] = []
    for passage in passages:
        tokens += model.encode(passage, bos=bool(tokens))
        start = 0
        while (end := start + lengths[0] - 1) <= len(tokens):
            yield [model.bos, *tokens[start:end]]
            start = end
        tokens = tokens[start:]


def _apart(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """A row for each passage, cut or padded to its length."""
    for passage in passages:
        yield (model.encode(passage) + [FREE] * lengths[0])[: lengths[0]]


def _kept(stream: Iterator[str], seen: list[str]) -> Iterator[str]:
    for passage in stream:
        seen.append(passage)
        yield passage


def text_rows(model: Model, text: Any, recipe: Recipe) -> Iterator[list[int]]:
    """Rows of the user's text, with each batch's lengths in turn. It starts again when it ends."""
    cut = _apart if recipe.own_rows else _joined
    lengths = deque(recipe.lengths[: recipe.text_rows])
    passages = read_texts(text)
    if isinstance(text, Iterator):  # it can be read only once
        text = []
        passages = _kept(passages, text)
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


def opening_rows(model: Model, share: float, count: int, length: int, seed: int) -> Tensor:
    """[count, length]: BOS, in a `share` of the rows an opening, and then FREE."""
    spec, rng = read_data("openings.json"), random.Random(seed)
    rows = torch.full((count, length), FREE)
    for row in rows:
        draw = functools.cache(lambda slot: rng.choice(spec["words"][slot.rstrip("123")]))
        text = rng.choice(spec["templates"]) if rng.random() < share else ""
        ids = model.encode(re.sub(r"<(\w+)>", lambda slot: draw(slot[1]), text))  # noqa: B023
        row[: len(ids)] = torch.tensor(ids[:length])
    return rows
