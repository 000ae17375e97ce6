"""Evaluating a rising curve on a coarse grid, and finely where it crosses a threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..cache import Arrays, as_array, map_items, stacked
from ..checks import PathLike, Share, checked
from ..curves import Curve, interval_of, loose_crossings, resampling
from ..errors import InputError, refuse_unless, warn
from ..model.model import Model
from ..run import Judge, chosen_logits
from ..runtime import analysis, batch_size
from ..tasks.task import Pair, Task, at_last, check_fit, stack_pairs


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


# The results of scoring a task and of patching its heads.

NEAR_CHANCE = 0.6  # an accuracy up to this means that the model cannot do the task
FEW = 4  # prompts, on which a spread says nothing
NO_EFFECT = 1e-5  # effects below this are rounding


def mean_gain(gains: np.ndarray) -> float:
    """What a share is taken of: the mean over prompts, or NaN if that is only rounding."""
    return float(gains.mean()) if abs(gains.mean()) >= NO_EFFECT else np.nan


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    model: str
    task: str
    clean: np.ndarray  # [prompt]
    corrupt: np.ndarray  # [prompt]
    right: np.ndarray  # [prompt]: 1 where the clean prompt is answered rightly, else 0, or NaN
    is_signed: bool = True  # the metric's zero and sign have a meaning

    def __repr__(self) -> str:
        return (
            f"{self.model} on {self.task}: {len(self.clean)} pairs, accuracy {self.accuracy:.3f}, "
            f"clean metric {self.clean.mean():.4f}, corrupt metric {self.corrupt.mean():.4f}"
        )

    @property
    def accuracy(self) -> float:
        """The share of clean prompts that the metric calls right. NaN if it judges none."""
        return float(self.right.mean())

    def nothing_to_explain(self, ablation: str) -> str:
        """A sentence, if a few corrupt prompts keep their answers. More are judged by spread."""
        clean, corrupt = self.clean.mean(), self.corrupt.mean()
        is_few = len(self.clean) < FEW and ablation == "corrupt"
        if is_few and self.accuracy > 0 and corrupt > clean / 2 > 0:
            return (
                f"There is nothing to explain in {self.model}: the corrupt prompt keeps the "
                f"answer. It scores {corrupt:.3f}, and the clean prompt {clean:.3f}. Change "
                "a word that the answer depends on."
            )
        return ""

    @property
    def doubts(self) -> list[str]:
        """A sentence, if the model cannot do the task."""
        if not self.accuracy <= NEAR_CHANCE:
            return []
        return [
            f"{self.model} cannot do {self.task}: its accuracy is {self.accuracy:.2f}, near or "
            "below chance. Check the answers, or use a stronger model."
        ]

    def doubts_under(self, ablation: str, gains: np.ndarray) -> list[str]:
        """Reasons not to trust a share of `gains` [prompt], the effect that is to be explained."""
        doubts = [*self.doubts, *filter(None, [self.nothing_to_explain(ablation)])]
        low, high = interval_of(resampling(len(gains)) @ gains / len(gains))
        if low > NO_EFFECT or (high < -NO_EFFECT and not self.is_signed):
            return doubts
        return [
            *doubts,
            f"These parts of {self.model} carry none of {self.task}: their joint effect "
            f"({low:.3g} to {high:.3g}) is not clearly above 0, so a share of it is noise. Use "
            "more prompts, or corrupt prompts that change the answer.",
        ]


@dataclass(frozen=True, repr=False, eq=False)
class Effects:
    scores: Scores
    direction: str
    values: np.ndarray  # [prompt, layer, head], then perhaps [pos]: patched minus unpatched
    is_estimate: bool = False  # from gradients, not from patching
    tokens: list[list[str]] = field(default_factory=list)  # of each prompt, if by position
    site: str = "heads"  # otherwise the values are [prompt, layer, pos]

    def __repr__(self) -> str:
        by_position = self.tokens and self.site == "heads"
        mean = np.nanmean(np.nansum(self.values, -1) if by_position else self.values, 0)
        joint = "." if self.site == "heads" else " at position "
        top = zip(*np.unravel_index(np.argsort(-abs(mean), None)[:5], mean.shape), strict=True)
        heads = ", ".join(f"{layer}{joint}{at} ({mean[layer, at]:+.3f})" for layer, at in top)
        kind = "Estimated effects" if self.is_estimate else "Effects"
        return f"{kind} in {self.scores.model} on {self.scores.task}, largest first: {heads}"

    @checked
    def important(self, share: Share = 0.05) -> dict[str, float]:
        """How many places, and how many layers and positions with one, an average prompt has.

        A place counts if patching it alone moves the metric by `share` of the mean difference
        between the clean and corrupt metric.
        """
        large = abs(self.values) >= share * abs((self.scores.clean - self.scores.corrupt).mean())
        flat = large.reshape(*large.shape[:2], -1)
        counts = {"places": flat.sum((1, 2)), "layers": flat.any(2).sum(1)}
        if self.tokens:
            counts["positions"] = large.reshape(len(large), -1, large.shape[-1]).any(1).sum(1)
        return {name: float(count.mean()) for name, count in counts.items()}


@dataclass(frozen=True, repr=False, eq=False)
class GainCurve(Curve):
    """The explained effect, against the number of heads or edges kept."""

    scores: Scores
    gains: np.ndarray  # [prompt]: m_all - m_0
    ablation: str

    @property
    def nothing_to_explain(self) -> str:
        return self.scores.nothing_to_explain(self.ablation)

    @property
    def share(self) -> float:
        """The share of the behaviour that passes through heads at all."""
        gap = (self.scores.clean - self.scores.corrupt).mean()
        return float(self.gains.mean() / gap) if gap else float("nan")

    @property
    def doubts(self) -> list[str]:
        return self.scores.doubts_under(self.ablation, self.gains)

    def by_prompt(self) -> pd.DataFrame:
        """m_k - m_0 in the metric's own units: a row for each prompt, and a column for each k."""
        frame = pd.DataFrame(self.values * self.gains.mean(), columns=self.x)
        frame.insert(0, "model", self.model)
        return frame.reset_index(names="prompt")

    def summary(self, threshold: float = 0.9) -> dict[str, Any]:
        return super().summary(threshold) | {
            "accuracy": self.scores.accuracy,
            "effect": float(self.gains.mean()),
            "share_through_heads": self.share,
        }


@dataclass(frozen=True, repr=False, eq=False)
class EffectCurve(GainCurve):
    ranks: np.ndarray  # [prompt, layer, head]: 0 for the head that is kept first
    active: np.ndarray  # [prompt]: heads whose output differs between the two prompts
    ranking: str
    strength: np.ndarray  # [layer, head]: the mean absolute effect, or else the mean rank reversed

    @checked
    def heads(self, threshold: Share = 0.9) -> pd.DataFrame:
        """The heads in the circuit at `threshold`, and the share of prompts that keep each."""
        share = (self.ranks < self.x[self._reaching(threshold)]).mean(0)
        layer, head = share.nonzero()
        frame = pd.DataFrame({"layer": layer, "head": head, "share": share[layer, head]})
        order = np.lexsort((-self.strength[layer, head], -share[layer, head]))
        return frame.iloc[order].reset_index(drop=True)

    def summary(self, threshold: float = 0.9) -> dict[str, Any]:
        return super().summary(threshold) | {"active_heads": float(self.active.mean())}


# `score_task`: the metric on clean and corrupt prompts, with nothing patched.


def as_scores(model: Model, task: Task, baselines: np.ndarray) -> Scores:
    """Wrap each prompt's `Judge.baseline`."""
    if not np.isfinite(baselines[:, :2]).all():
        raise InputError(f"The metric of {task.name} is not finite on every prompt. Correct it.")
    clean, corrupt, right = baselines.T
    return Scores(model.name, task.name, clean, corrupt, right, task.scorer.is_signed)


def warn_of(doubts: Sequence[str]) -> None:
    for doubt in doubts:
        warn(doubt)


def _scores(model: Model, task: Task, cache: PathLike | None) -> Scores:
    check_fit(model, task)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        ids, last = stack_pairs(pairs, model.device)
        run = model.network.hidden if model.is_fast else model.logits
        states = at_last(run(ids.flatten(0, 1)).unflatten(0, (2, -1)), last)
        unembed = model.network.unembed if model.is_fast else chosen_logits
        return [{"baseline": row} for row in as_array(Judge(task, pairs, unembed, states).baseline)]

    length = task.length
    results = map_items(
        f"Scoring {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=batch_size(model.device, 8 * length * (model.vocab + 6 * model.shape[1] * length)),
        method="score",
        task=task,
        cache=cache,
    )
    return as_scores(model, task, stacked(results, "baseline"))


def check_able(model: Model, task: Task, force: bool, cache: PathLike | None) -> None:
    """Refuse a task that the model cannot do, before any long work on it."""
    if not force:
        refuse_unless(force, _scores(model, task, cache).doubts)


@analysis
def score_task(model: Model, task: Task, *, cache: PathLike | None = None) -> Scores:
    """The metric on each clean and corrupt prompt. Warns if the accuracy is near chance."""
    scores = _scores(model, task, cache)
    warn_of(scores.doubts)
    return scores
