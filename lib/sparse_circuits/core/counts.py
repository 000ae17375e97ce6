"""From a curve to one number with an interval: how many parts does a model need?

A curve gives the share of a behaviour that is explained, against the number of parts kept.

1. Its *count* is the number of parts at which it reaches a threshold, such as 0.9. If it dips
   below the threshold again, the length of the dip is added. So the count is the total length of
   the axis over which the curve is below the threshold, and a brief touch or dip moves it little.
2. A 95% interval comes from a bootstrap: draw the prompts again with replacement, many times, and
   take the middle 95% of the results. On few prompts a plain bootstrap is too narrow, so each
   resample is pushed further from the data, by the factor that Student's t distribution gives.
"""

import functools
import math

import numpy as np

ROUNDING = 1e-6  # a curve this close to a threshold has reached it
WITHIN = 0.05  # two sizes that differ by at most this share locate a crossing well enough

RESAMPLES = 2000
FEWEST_PROMPTS = 20  # with fewer, an interval would miss too often, so none is given
NORMAL = 1.96  # the 97.5th percentile of the normal distribution


def count(x: np.ndarray, curves: np.ndarray, threshold: float, is_log: bool) -> np.ndarray:
    """Return the count of each of `curves` [..., size], which were measured at the sizes `x`.

    Measured points are joined by straight lines. If `is_log`, lengths are measured along
    log(x + 1), which is how curves over thousands of parts are drawn.
    """
    axis = np.log1p(x) if is_log else x
    excess = curves - (threshold - ROUNDING)

    # For each straight piece, find the share of its length that lies below the threshold.
    # If it crosses, that is how far its lower end lies below, over the gap between its two ends.
    left, right = excess[..., :-1], excess[..., 1:]
    depth = -(left.clip(max=0) + right.clip(max=0))
    share_below = depth / (abs(left) + abs(right)).clip(min=1e-12)

    # Add those lengths up, and round up to a whole number of parts.
    end = axis[0] + share_below @ np.diff(axis)
    size = np.ceil((np.expm1(end) if is_log else end) - 1e-9)
    if not is_log:
        return size

    # Such a curve is measured at only some sizes. Report the next of those if it is near, so that
    # the count belongs to a set that was really run.
    measured = x[np.searchsorted(x, size).clip(max=len(x) - 1)]
    return np.where(measured <= (1 + WITHIN) * size, measured, size)


def lasting_count(x: np.ndarray, curves: np.ndarray, threshold: float) -> np.ndarray:
    """Return the size from which each curve stays at or above the threshold, or else NaN."""
    is_above = curves >= threshold - ROUNDING
    points_at_end = np.logical_and.accumulate(is_above[..., ::-1], -1).sum(-1)
    return np.where(points_at_end, x[-points_at_end], np.nan)


def loose_crossings(
    x: np.ndarray, curve: np.ndarray, threshold: float, within: float
) -> np.ndarray:
    """Return each index i at which `curve` crosses the threshold between x[i] and x[i + 1].

    Only crossings whose place is still uncertain count: those whose two sizes are not neighbours,
    and differ by more than the share `within`.
    """
    crosses = np.diff(curve >= threshold - ROUNDING)
    is_wide = x[1:] > np.maximum(x[:-1] + 1, (1 + within) * x[:-1])
    return np.flatnonzero(crosses & is_wide)


@functools.lru_cache(8)
def resampling(prompts: int) -> np.ndarray:
    """Return how often each prompt is drawn in each resample, [resample, prompt]. It is seeded."""
    return np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)


def widening(prompts: int) -> float:
    """Return the factor by which a plain bootstrap of that many prompts is too narrow."""
    # The first terms of the series for the 97.5th percentile of Student's t distribution.
    z, degrees = NORMAL, prompts - 1
    t = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    return t / z * math.sqrt(prompts / degrees)  # the root is Bessel's correction


def weights(prompts: int) -> np.ndarray:
    """Return each prompt's weight in each widened resample, [resample, prompt].

    So `weights(n) @ values` gives the resampled means. With too few prompts it is all NaN.
    """
    if prompts < FEWEST_PROMPTS:
        return np.full((1, prompts), np.nan)
    # A prompt is drawn once on average. Its distance from that is widened, so a prompt that was not
    # drawn gets a weight a little below 0.
    return (1 + widening(prompts) * (resampling(prompts) - 1)) / prompts


def interval_of(samples: np.ndarray) -> np.ndarray:
    """Return the ends [2, ...] of the middle 95% of the finite `samples` [resample, ...]."""
    is_finite = np.isfinite(samples).reshape(len(samples), -1).all(1)
    if not is_finite.any():
        return np.full((2, *samples.shape[1:]), np.nan)
    return np.percentile(samples[is_finite], [2.5, 97.5], axis=0)
