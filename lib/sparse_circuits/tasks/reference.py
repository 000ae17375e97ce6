"""The fixed prompts over which a mean ablation averages.

They do not depend on a task's size or seed, so a prompt's result is the same in any company.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import InputError
from ..models.model import Model
from ..storage.tables import Row
from .cells import BadRow
from .pair import Pair
from .rows import RowReader
from .templates import draw_rows

PAIRS = 256
SEED = "reference"  # a user's seed is a number, and so never this one


class Reference:
    """The pairs are drawn on first use, and then serve every slice of the task."""

    def __init__(self, draw: Callable[[Model], Iterator[Pair]]) -> None:
        self._draw = draw
        self._pairs: tuple[Pair, ...] = ()

    def pairs(self, model: Model) -> tuple[Pair, ...]:
        self._pairs = self._pairs or tuple(itertools.islice(self._draw(model), PAIRS))
        return self._pairs


def from_templates(
    name: str, spec: dict[str, Any], corruption: str | None, bos: bool, model: Model
) -> Iterator[Pair]:
    """A built-in task's pairs, without their answers."""
    with contextlib.suppress(InputError):  # a small task runs out of pairs
        for row in draw_rows(name, spec, model, SEED, corruption):
            clean, corrupt = (tuple(model.encode(row[side], bos)) for side in ("clean", "corrupt"))
            yield Pair(clean, corrupt, (), (), row)


def from_rows(
    rows: list[Row], reader: Callable[[Model], RowReader], model: Model
) -> Iterator[Pair]:
    """The valid rows of a user's table, in a fixed random order."""
    read = reader(model)
    for _, row in random.Random(SEED).sample(rows, len(rows)):
        with contextlib.suppress(BadRow):
            yield read(row)
