"""Reading single cells of a task's table."""

import ast
import contextlib
import re
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.model import Model


class BadRow(InputError):
    """One row cannot be used. The rest of its file may be fine."""


def as_list(cell: Any) -> list[Any]:
    """A cell's items. A text table holds a list as its Python or JSON spelling."""
    if isinstance(cell, str) and re.fullmatch(r"""\s*\[\s*["'\d][^\n]*\]\s*""", cell):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell.strip())
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else [cell]


def whole_number(cell: Any) -> int | None:
    match = re.fullmatch(r"\s*(-?\d{1,18})([.,]0{1,2})?\s*", str(cell))
    return int(match[1]) if match else None


def shown(model: Model, ids: list[int]) -> str:
    return str(model.labels(ids[:60])) + (f" and {len(ids) - 60} more" if ids[60:] else "")
