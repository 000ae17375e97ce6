"""Evaluating a rising curve on a coarse grid, and finely where it crosses a threshold."""

from collections.abc import Callable

import numpy as np

from ..errors import check_count
from ..results.curves import ROUNDING


def geometric(most: int, points: int) -> np.ndarray:
    """0, then about `points` whole numbers from 1 to `most`."""
    check_count("grid", points, least=3)
    return np.union1d([0], np.geomspace(1, max(1, most), points).round().astype(int))


def refined(
    x: np.ndarray,
    values: np.ndarray,
    measure: Callable[[np.ndarray], np.ndarray],
    threshold: float,
    points: int,
    lasting: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Add columns to `values` [prompt, len(x)] until neighbours bracket the mean's crossing.

    The `lasting` crossing is the one after which the mean stays, and is bracketed to within 5%.
    """
    while True:
        reached = values.mean(0) >= threshold - ROUNDING
        reached = np.logical_and.accumulate(reached[::-1])[::-1] if lasting else reached
        at = max(1, int(reached.argmax()))
        between = np.setdiff1d(np.linspace(x[at - 1], x[at], points).round().astype(int), x)
        if not len(between) or (lasting and x[at] <= 1.05 * x[at - 1]):
            return x, values
        x = np.insert(x, at, between)
        values = np.hstack([values[:, :at], measure(between), values[:, at:]])
