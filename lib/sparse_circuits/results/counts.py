"""The one count of a curve: how much of its axis lies under the threshold.

For a curve that rises steadily, that is the first size at which it reaches the threshold. A touch
before that lowers the count by its own length and no more, and a later dip raises it likewise.
Length is measured along the axis as it is drawn: heads evenly, and edges by log(x + 1).
"""

import numpy as np

ROUNDING = 1e-6  # a curve this close to a threshold has reached it
WITHIN = 0.05  # sizes that are this close bracket a crossing well enough to count it


def count(x: np.ndarray, curves: np.ndarray, threshold: float, is_log: bool) -> np.ndarray:
    """Of each of `curves` [..., len(x)], joined by straight lines, and rounded up.

    Edges are rounded up to a size that was measured, if one is near.
    """
    axis, excess = np.log1p(x) if is_log else x, curves - (threshold - ROUNDING)
    left, right = excess[..., :-1], excess[..., 1:]
    under = -(left.clip(max=0) + right.clip(max=0)) / (abs(left) + abs(right)).clip(min=1e-12)
    end = axis[0] + under @ np.diff(axis)
    size = np.ceil((np.expm1(end) if is_log else end) - 1e-9)
    measured = x[np.searchsorted(x, size).clip(max=len(x) - 1)]
    return np.where(is_log & (measured <= (1 + WITHIN) * size), measured, size)


def lasting_count(x: np.ndarray, curves: np.ndarray, threshold: float) -> np.ndarray:
    """The measured size from which each curve stays at or above the threshold."""
    stays = np.logical_and.accumulate(curves[..., ::-1] >= threshold - ROUNDING, -1).sum(-1)
    return np.where(stays, x[-stays], np.nan)


def loose_crossings(
    x: np.ndarray, curve: np.ndarray, threshold: float, within: float
) -> np.ndarray:
    """The indices after which `curve` crosses between sizes that are more than `within` apart."""
    crosses = np.diff(curve >= threshold - ROUNDING)
    return np.flatnonzero(crosses & (x[1:] > np.maximum(x[:-1] + 1, (1 + within) * x[:-1])))
