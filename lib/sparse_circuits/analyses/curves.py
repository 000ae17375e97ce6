"""Curves that rise to 1: their one count, their intervals, and the ratio between two of them.

A curve's count is how much of its axis lies under the threshold. For a curve that rises steadily,
that is the first size at which it reaches the threshold. A touch before that lowers the count by
its own length and no more, and a later dip raises it likewise. Length is measured along the axis
as it is drawn: heads evenly, and edges by log(x + 1).

A 95% interval over prompts is the middle of a bootstrap whose resamples are pushed further from
the data. A plain one is too narrow: it takes the prompts' spread as known from the sample. A
ratio's interval joins the far ends of its two counts' intervals. The middle of its own resamples
covers too little, since a few prompts can decide where a flat curve crosses.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from ..support.checks import Opaque, Share, checked, validated
from ..support.errors import InputError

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


RESAMPLES = 2000
FEWEST_PROMPTS = 20  # below this, no interval is given: see benchmarks/intervals.py
NORMAL = 1.96  # the 97.5th percentile of the normal distribution


@functools.lru_cache(8)
def resampling(prompts: int) -> np.ndarray:
    """How often each prompt is drawn: [resample, prompt]. It is seeded."""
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


@dataclass(frozen=True, repr=False, eq=False)
class Curve(Opaque):
    wanted = "a curve"

    model: str
    unit: str  # what x counts
    x: np.ndarray
    values: np.ndarray  # [row, len(x)]; the mean of the last column is 1
    prompt: np.ndarray  # [row]: the prompt that each row belongs to
    prompts: int
    _: KW_ONLY
    source: object = None  # the prompts and metric, which two curves must share to be compared
    threshold: float | None = None  # if x skips sizes: the level around which it is fine

    def __repr__(self) -> str:
        if not np.isfinite(self.mean).all():
            return f"<{self.model}: no effect to explain>"
        level = self.threshold or 0.9
        size = f"{self.needed(level)} {self.unit}"
        return f"<{self.model}: {level:g} at {size}, on {self.prompts} prompts>"

    @property
    def is_log(self) -> bool:
        """Whether its sizes are drawn, and counted, on a logarithmic axis."""
        return self.unit.endswith("edges")

    @property
    def nothing_to_explain(self) -> str:
        return ""

    @property
    def mean(self) -> np.ndarray:
        return self.values.mean(0) if len(self.values) else np.full(len(self.x), np.nan)

    @functools.cached_property
    def _resampled(self) -> np.ndarray:
        """The mean curve of each bootstrap resample of prompts: [resample, len(x)]."""
        sums = np.zeros((self.prompts, len(self.x)))
        np.add.at(sums, self.prompt, self.values)
        curves = weights(self.prompts) @ sums
        with np.errstate(divide="ignore", invalid="ignore"):
            return curves / curves[:, -1:]

    @property
    def band(self) -> np.ndarray:
        """The mean's 95% interval: [low or high, len(x)]."""
        return interval_of(self._resampled)

    @checked
    def needed(self, threshold: Share = 0.9, *, lasting: bool = False, force: bool = False) -> int:
        """The count at `threshold`, or if `lasting`, the size from which the mean stays there."""
        if not np.isfinite(self.mean).all():
            raise InputError(f"{self.model} has no effect to explain here. Use other prompts.")
        if not force:
            self.check_fine(threshold)
        return int(np.nan_to_num(self._count(self.mean, threshold, lasting), nan=self.x[-1]))

    def check_fine(self, threshold: float) -> None:
        """Refuse a threshold that the mean crosses between sizes that are far apart."""
        is_other = self.threshold not in (None, threshold)
        if is_other and len(loose_crossings(self.x, self.mean, threshold, WITHIN)):
            raise InputError(
                f"The curve of {self.model} was measured finely only around {self.threshold:g}, so "
                f"its count at {threshold:g} would be a guess. Compute it again with "
                f"threshold={threshold:g}. needed(force=True) gives the guess."
            )

    def _count(self, curves: np.ndarray, threshold: float, lasting: bool) -> np.ndarray:
        if lasting:
            return lasting_count(self.x, curves, threshold)
        return count(self.x, curves, threshold, self.is_log)

    def _reaching(self, threshold: float) -> int:
        """The index of the first measured size, from the count on, that reaches `threshold`."""
        is_past = self.x >= self.needed(threshold, force=True)
        is_past[-1] = True
        return int(np.argmax(is_past & (self.mean >= min(threshold - ROUNDING, self.mean[-1]))))

    @checked
    def against(self, sparse: Any, title: str, threshold: Share = 0.9, **options: Any) -> Any:
        """The `Comparison` of this curve with one of `sparse` on the same prompts."""
        return Comparison(title, self, validated(Curve, sparse, "against"), threshold, **options)

    def summary(self, threshold: float = 0.9) -> dict[str, Any]:
        return {"model": self.model, "needed": self.needed(threshold)}

    def to_frame(self) -> pd.DataFrame:
        low, high = self.band
        columns = {"model": self.model, "x": self.x, "mean": self.mean, "low": low, "high": high}
        return pd.DataFrame(columns)


AnyCurve = TypeVar("AnyCurve", bound=Curve)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Opaque, Generic[AnyCurve]):
    """Two curves on the same prompts. `dataclasses.replace` reads them at another threshold."""

    wanted = "a comparison, a list of them, or a DataFrame"

    title: str
    dense: AnyCurve
    sparse: AnyCurve
    threshold: float = 0.9
    lasting: bool = False
    price: dict[str, Any] | None = None  # the sparse model's density and loss, if measured

    def __post_init__(self) -> None:
        validated(Share, self.threshold, "A comparison's threshold")
        if (self.dense.unit, self.dense.source) != (self.sparse.unit, self.sparse.source):
            raise InputError(
                "These curves are of different prompts, metrics or parts, so their ratio means "
                "nothing. Give both models the same task and analysis."
            )
        for curve in self.curves:
            curve.check_fine(self.threshold)
        if self.dense.model == self.sparse.model:  # tables and legends tell curves by their names
            object.__setattr__(
                self, "sparse", replace(self.sparse, model=f"{self.dense.model} (2)")
            )

    def __repr__(self) -> str:
        if reason := self.dense.nothing_to_explain or self.sparse.nothing_to_explain:
            return f"{self.title}: {reason}"
        (low, high), (dense, sparse), prompts = self.interval, self.counts, self.dense.prompts
        spread = f"95% interval {low:.2f} to {high:.2f}"
        if prompts < FEWEST_PROMPTS:
            spread = f"an interval needs at least {FEWEST_PROMPTS} prompts"
        return (
            f"{self.title}: {self.dense.model} needs {dense} {self.dense.unit} for "
            f"{self.threshold:g} and {self.sparse.model} needs {sparse}. The ratio is "
            f"{self.ratio:.2f} ({spread}), on {prompts} prompt{'s' * (prompts > 1)}."
        )

    @property
    def curves(self) -> tuple[AnyCurve, AnyCurve]:
        return self.dense, self.sparse

    @property
    def counts(self) -> list[int]:
        return [curve.needed(self.threshold, lasting=self.lasting) for curve in self.curves]

    @property
    def ratio(self) -> float:
        """Dense over sparse."""
        dense, sparse = self.counts
        return dense / sparse

    @property
    def interval(self) -> tuple[float, float]:
        """The ratio's 95% interval over prompts, from the far ends of each count's own."""
        dense, sparse = (
            interval_of(curve._count(curve._resampled, self.threshold, self.lasting))
            for curve in self.curves
        )
        return float(dense[0] / sparse[1]), float(dense[1] / sparse[0])

    @property
    def verdict(self) -> str:
        """Whether the sparse model needs "fewer" or "more", or the interval leaves it "open"."""
        low, high = self.interval
        return "fewer" if low > 1 else "more" if high < 1 else "open"

    def summary(self) -> dict[str, Any]:
        return {
            "ratio": self.ratio,
            "interval": list(self.interval),
            "threshold": self.threshold,
            "unit": self.dense.unit,
            "prompts": self.dense.prompts,
            "dense": self.dense.summary(self.threshold) | {"needed": self.counts[0]},
            "sparse": self.sparse.summary(self.threshold) | {"needed": self.counts[1]},
            "lasting": self.lasting,
        } | ({"price": self.price} if self.price else {})

    def to_frame(self) -> pd.DataFrame:
        """Both curves with their bands, as they are drawn."""
        frame = pd.concat([curve.to_frame() for curve in self.curves], ignore_index=True)
        frame.insert(0, "panel", self.title)
        return frame


def distinct(results: Sequence[Any]) -> list[Any]:
    """Comparisons or tasks, with a number after any title that an earlier one has."""
    titles = [result.title for result in results]
    counts = (titles[:index].count(title) for index, title in enumerate(titles))
    pairs = zip(results, counts, strict=True)
    return [replace(r, title=f"{r.title} ({n + 1})") if n else r for r, n in pairs]
