"""Evaluating a rising curve on a coarse grid, and finely where it crosses a threshold."""

from collections.abc import Callable

import numpy as np

from ..results.counts import loose_crossings


def geometric(most: int, points: int) -> np.ndarray:
    """0, then about `points` whole numbers from 1 to `most`."""
    return np.union1d([0], np.geomspace(1, max(1, most), points).round().astype(int))


def refined(
    x: np.ndarray,
    values: np.ndarray,
    measure: Callable[[np.ndarray], np.ndarray],
    threshold: float,
    points: int,
    within: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Add columns to `values` [prompt, len(x)] until neighbours bracket each crossing of the mean.

    A bracket is also narrow enough once its ends differ by a share `within`.
    """
    while len(loose := loose_crossings(x, values.mean(0), threshold, within)):
        between = np.linspace(x[loose], x[loose + 1], points).round().astype(int)
        between = np.setdiff1d(between, x)
        x, order = np.unique(np.append(x, between), return_index=True)
        values = np.hstack([values, measure(between)])[:, order]
    return x, values
