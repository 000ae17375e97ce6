"""Curves that rise to 1, and the comparison of two of them.

`core/counts.py` defines a curve's count and its interval. The interval of a ratio joins the far
ends of its two counts' intervals. Resampling the ratio itself would give one that is too narrow,
since a few prompts can decide where a flat curve crosses its threshold.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from ..core.counts import (
    FEWEST_PROMPTS,
    ROUNDING,
    WITHIN,
    count,
    interval_of,
    lasting_count,
    loose_crossings,
    weights,
)
from ..support.checks import Opaque, Share, checked, validated
from ..support.errors import InputError


def counted(number: int, noun: str) -> str:
    """Return "1 head", or "2 heads"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def with_interval(ratio: float, low: float | None, high: float | None) -> str:
    """Return a ratio as text, with its interval if it has one."""
    has_none = low is None or math.isnan(low)
    return f"{ratio:.1f}x" + ("" if has_none else f" ({low:.1f} to {high:.1f})")


@dataclass(frozen=True, repr=False, eq=False)
class Curve(Opaque):
    """The share of something that is explained, `.mean`, against a number of parts, `.x`.

    `.needed(0.9)` counts the parts that reach 0.9, and `.band` is the mean's 95% interval.
    """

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
        """A sentence if there is no effect that the curve could be a share of."""
        return ""

    @property
    def mean(self) -> np.ndarray:
        """The curve itself, [len(x)]."""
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
        """Return how many parts the curve needs to reach `threshold`.

        If it dips below that again, the length of the dip is added. With `lasting`, it is the size
        from which the curve stays up. `force` allows a threshold that the grid did not refine.
        """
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
        """Return the index of the first size, from the count on, that reaches `threshold`."""
        is_past = self.x >= self.needed(threshold, force=True)
        is_past[-1] = True
        return int(np.argmax(is_past & (self.mean >= min(threshold - ROUNDING, self.mean[-1]))))

    @checked
    def against(self, sparse: Any, title: str, threshold: Share = 0.9, **options: Any) -> Any:
        """Return the `Comparison` of this dense model's curve with a `sparse` one's."""
        return Comparison(title, self, validated(Curve, sparse, "against"), threshold, **options)

    def summary(self, threshold: float = 0.9) -> dict[str, Any]:
        """Return the headline numbers as plain data."""
        return {"model": self.model, "needed": self.needed(threshold)}

    def to_frame(self) -> pd.DataFrame:
        """Return the curve and its band, with a row for each size."""
        low, high = self.band
        columns = {"model": self.model, "x": self.x, "mean": self.mean, "low": low, "high": high}
        return pd.DataFrame(columns)


AnyCurve = TypeVar("AnyCurve", bound=Curve)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Opaque, Generic[AnyCurve]):
    """The curves of a dense and a sparse model on the same prompts.

    `.ratio` is the dense count over the sparse one, and `.interval` is its 95% interval. To read
    them at another threshold, use `dataclasses.replace(comparison, threshold=0.8)`.
    """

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
            f"{self.ratio:.2f} ({spread}), on {counted(prompts, 'prompt')}."
        )

    @property
    def curves(self) -> tuple[AnyCurve, AnyCurve]:
        return self.dense, self.sparse

    @property
    def counts(self) -> list[int]:
        """How many parts the dense and the sparse model each need."""
        return [curve.needed(self.threshold, lasting=self.lasting) for curve in self.curves]

    @property
    def ratio(self) -> float:
        """The dense count over the sparse one. Above 1, the sparse model needs fewer parts."""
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
        """Return the headline numbers as plain data."""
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
        """Return both curves with their bands, as they are drawn."""
        frame = pd.concat([curve.to_frame() for curve in self.curves], ignore_index=True)
        frame.insert(0, "panel", self.title)
        return frame


def distinct(results: Sequence[Any]) -> list[Any]:
    """Return these comparisons or tasks, with a number after any title that comes again."""
    titles = [result.title for result in results]
    counts = (titles[:index].count(title) for index, title in enumerate(titles))
    pairs = zip(results, counts, strict=True)
    return [replace(r, title=f"{r.title} ({n + 1})") if n else r for r, n in pairs]
