"""Curves that rise to 1, and the ratio between two of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from ..errors import InputError, check_share

RESAMPLES = 2000
FEWEST_PROMPTS = 4  # below this, resampling says nothing, and no interval is given
ROUNDING = 1e-6  # a curve this close to a threshold has reached it


def resampling(prompts: int) -> np.ndarray:
    """How often each prompt is drawn: [resample, prompt]. Seeded, so two curves pair up."""
    return np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)


def interval_of(samples: np.ndarray) -> np.ndarray:
    """The central 95% along the first axis, over the resamples that are defined."""
    defined = samples[np.isfinite(samples).reshape(len(samples), -1).all(1)]
    if not len(defined):
        return np.full((2, *samples.shape[1:]), np.nan)
    return np.percentile(defined, [2.5, 97.5], axis=0)


@dataclass(frozen=True, repr=False, eq=False)
class Curve:
    model: str
    unit: str  # what x counts
    x: np.ndarray
    values: np.ndarray  # [row, len(x)]; the mean of the last column is 1
    prompt: np.ndarray  # [row]: the prompt that each row belongs to
    prompts: int

    def __repr__(self) -> str:
        if not np.isfinite(self.mean).all():
            return f"<{self.model}: no effect to explain>"
        return f"<{self.model}: 0.9 at {self.needed()} {self.unit}, on {self.prompts} prompts>"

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
        curves = resampling(self.prompts) @ sums * (1 if self.prompts >= FEWEST_PROMPTS else np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            return curves / curves[:, -1:]

    @property
    def band(self) -> np.ndarray:
        """The mean's 95% bootstrap interval: [low or high, len(x)]."""
        return interval_of(self._resampled)

    def needed(self, threshold: float = 0.9, *, lasting: bool = False) -> int:
        """The first x at which the mean reaches `threshold`; if `lasting`, and stays there."""
        if not np.isfinite(self.mean).all():
            raise InputError(f"{self.model} has no effect to explain here. Use other prompts.")
        return int(self._crossing(self.mean, threshold, lasting))

    def _crossing(self, curves: np.ndarray, threshold: float, lasting: bool) -> np.ndarray:
        check_share("threshold", threshold)
        reached = curves >= threshold - ROUNDING
        if lasting:
            reached = np.logical_and.accumulate(reached[..., ::-1], -1)[..., ::-1]
        return np.where(reached.any(-1), self.x[reached.argmax(-1)], np.nan)

    def against(self, sparse: Any, title: str, threshold: float = 0.9, **options: Any) -> Any:
        """The `Comparison` of this curve with one of `sparse` on the same prompts."""
        return Comparison(title, self, sparse, threshold, **options)

    def summary(self, threshold: float = 0.9) -> dict[str, Any]:
        return {
            "model": self.model,
            "needed": self.needed(threshold),
            "stays_from": self.needed(threshold, lasting=True),
        }

    def to_frame(self) -> pd.DataFrame:
        low, high = self.band
        columns = {"model": self.model, "x": self.x, "mean": self.mean, "low": low, "high": high}
        return pd.DataFrame(columns)


AnyCurve = TypeVar("AnyCurve", bound=Curve)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Generic[AnyCurve]):
    """Two curves on the same prompts. `dataclasses.replace` tries another threshold for free."""

    title: str
    dense: AnyCurve
    sparse: AnyCurve
    threshold: float = 0.9
    lasting: bool = False
    price: dict[str, Any] | None = None  # the sparse model's density and loss, if measured

    def __post_init__(self) -> None:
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
        """The ratio's 95% paired bootstrap interval over prompts."""
        dense, sparse = (
            c._crossing(c._resampled, self.threshold, self.lasting) for c in self.curves
        )
        low, high = interval_of(dense / sparse)
        return float(low), float(high)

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
            "prompts": self.dense.prompts,
            "dense": self.dense.summary(self.threshold),
            "sparse": self.sparse.summary(self.threshold),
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
