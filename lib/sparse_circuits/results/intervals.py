"""95% intervals over prompts.

They are percentiles of a bootstrap whose resamples are pushed further from the data. A plain one
is too narrow: it takes the prompts' spread as known, and as no larger than the sample shows.
"""

import functools
import math

import numpy as np

RESAMPLES = 2000
FEWEST_PROMPTS = 20  # below this, no interval is given: see benchmarks/intervals.py
NORMAL = 1.96  # the 97.5th percentile of the normal distribution


@functools.lru_cache(8)
def resampling(prompts: int) -> np.ndarray:
    """How often each prompt is drawn: [resample, prompt]. Seeded, so two curves pair up."""
    return np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)


def widening(prompts: int) -> float:
    """Student's t over the normal percentile, by its series, times Bessel's correction."""
    z, degrees = NORMAL, prompts - 1
    t = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    return t / z * math.sqrt(prompts / degrees)


def weights(prompts: int) -> np.ndarray:
    """Each prompt's weight in each widened resample: [resample, prompt]. NaN for too few."""
    if prompts < FEWEST_PROMPTS:
        return np.full((1, prompts), np.nan)
    return (1 + widening(prompts) * (resampling(prompts) - 1)) / prompts


def interval_of(samples: np.ndarray) -> np.ndarray:
    """The central 95% along the first axis, over the resamples that are defined."""
    defined = samples[np.isfinite(samples).reshape(len(samples), -1).all(1)]
    if not len(defined):
        return np.full((2, *samples.shape[1:]), np.nan)
    return np.percentile(defined, [2.5, 97.5], axis=0)


def with_interval(ratio: float, low: float | None, high: float | None) -> str:
    """A ratio as text, with its interval if it has one."""
    has_none = low is None or math.isnan(low)
    return f"{ratio:.1f}x" + ("" if has_none else f" ({low:.1f} to {high:.1f})")
