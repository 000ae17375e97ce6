"""Rows of tokens to train on: the user's text, or openings for the dense model to continue."""

import functools
import itertools
import random
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..models.model import Model
from ..models.sampling import FREE
from ..storage.files import DATA, read_json
from ..storage.texts import read_texts
from .recipe import Recipe


def _joined(model: Model, passages: Iterable[str], context: int) -> Iterator[list[int]]:
    """Passages joined by BOS tokens, and cut into rows."""
    tokens: list[int] = []
    for passage in passages:
        tokens += model.encode(passage, bos=bool(tokens))
        whole = len(tokens) - len(tokens) % (context - 1)
        for start in range(0, whole, context - 1):
            yield [model.bos, *tokens[start : start + context - 1]]
        tokens = tokens[whole:]


def _apart(model: Model, passages: Iterable[str], context: int) -> Iterator[list[int]]:
    """A row for each passage, cut or padded to the context."""
    return ((model.encode(passage) + [FREE] * context)[:context] for passage in passages)


def text_rows(model: Model, text: Any, recipe: Recipe) -> Iterator[list[int]]:
    """Rows of the user's text, which starts again when it ends."""
    cut = _apart if recipe.own_rows else _joined
    while True:
        rows = cut(model, read_texts(text), recipe.context)
        if (first := next(rows, None)) is None:
            raise InputError(f"The text has fewer than {recipe.context - 1} tokens. Give more.")
        rows = itertools.chain([first], rows)
        yield from itertools.cycle(rows) if isinstance(text, Iterator) else rows  # read only once


def opening_rows(model: Model, recipe: Recipe, count: int, seed: int) -> Tensor:
    """[count, context]: BOS, in a share of the rows an opening, and then FREE."""
    spec, rng = read_json(DATA / "openings.json"), random.Random(seed)
    rows = torch.full((count, recipe.context), FREE)
    for row in rows:
        draw = functools.cache(lambda slot: rng.choice(spec["words"][slot.rstrip("123")]))
        text = rng.choice(spec["templates"]) if rng.random() < recipe.openings else ""
        ids = model.encode(re.sub(r"<(\w+)>", lambda slot: draw(slot[1]), text))  # noqa: B023
        row[: len(ids)] = torch.tensor(ids[: recipe.context])
    return rows
