"""Parts of a model that can be switched off, and the sweep over how many of them stay live.

Heads, attention edges and circuit edges are each a kind of `Parts`, with a fast kernel of its own
for one question: what does the model give with only this set live, and the rest ablated?

A ranking is a score for each part, however it was found. The sweep keeps the top k. With m_k as
that run's metric, its curve is mean(m_k - m_0) / mean(m_all - m_0), never clipped or smoothed.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.network import EVERY
from ..support.errors import InputError, refuse_unless
from ..support.runtime import say
from ..tasks.task import Pair, Task
from .cache import Arrays, as_array, stacked
from .curves import Curve, loose_crossings
from .experiment import Experiment, PairRun
from .scores import NO_EFFECT, Scores

Sets = Sequence[np.ndarray]  # each holds the indices of the parts that are live in one run
RUNS_AT_ONCE = 256  # whose logits are held together


class Parts:
    """The parts of one kind in the pairs `which` of a recorded run."""

    unit: ClassVar[str]  # their name
    points: ClassVar[int]  # sizes that one round of refining tries around a crossing
    within: ClassVar[float]  # the share by which the sizes around a crossing may then differ

    def __init__(self, run: PairRun, which: slice = EVERY) -> None:
        self.run, self.which = run, which

    @classmethod
    def record(cls, experiment: Experiment, pairs: Sequence[Pair]) -> Iterable[Self]:
        """Objects that together cover `pairs`, in their order."""
        raise NotImplementedError

    @classmethod
    def chunk(cls, experiment: Experiment, has_extras: bool) -> int:
        """How many pairs to record at once. With extras, one object may cover only one pair."""
        return 1

    @classmethod
    def most(cls, experiment: Experiment) -> int:
        """How many there can be in one prompt."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def states(self, sets: Sets) -> Tensor:
        """The last position's final states [pair, set, width], with only each set live."""
        raise NotImplementedError

    def metrics(self, sets: Sets) -> np.ndarray:
        """[pair, set]"""
        batches = self.states(sets).split(RUNS_AT_ONCE, 1)
        return as_array(torch.cat([self.run.metric(batch, self.which) for batch in batches], 1))

    def effects(self, chosen: np.ndarray, live: np.ndarray | None = None) -> np.ndarray:
        """In the first pair: how the metric moves when each of `chosen` alone leaves `live`."""
        live = np.arange(len(self)) if live is None else live
        whole, *without = self.metrics([live, *(live[live != part] for part in chosen)])[0]
        return np.array(without) - whole  # the whole run shares the others' rounding

    def top(self, order: np.ndarray, count: int) -> tuple[np.ndarray, int]:
        """The set of the first `count` parts of `order`, and the size that it stands for."""
        return order[:count], count

    def active(self) -> int:
        """How many parts an ablation changes at all."""
        return len(self)

    @classmethod
    def map(
        cls,
        experiment: Experiment,
        what: str,
        work: Callable[[Self, Any], Arrays],
        extras: Sequence[np.ndarray] | None = None,
        options: object = None,
    ) -> list[Arrays]:
        """For each pair, its baseline and its row of what `work` gives.

        `work` gets the parts and, if there are `extras`, their pair's.
        """
        pairs = experiment.task.pairs
        keys = [None] * len(pairs) if extras is None else [digest(extra) for extra in extras]
        extra_of = dict(zip(keys, extras or keys, strict=True))

        def on_chunk(items: Sequence[tuple[Pair, Any]]) -> list[Arrays]:
            rows: list[Arrays] = []
            for parts in cls.record(experiment, [pair for pair, _ in items]):
                found = work(parts, extra_of[items[len(rows)][1]])
                found["baseline"] = as_array(parts.run.baseline[parts.which])
                for index in range(len(found["baseline"])):
                    rows.append({name: np.asarray(x[index]) for name, x in found.items()})
            return rows

        items, chunk = list(zip(pairs, keys, strict=True)), cls.chunk(experiment, bool(extras))
        return experiment.map(f"{what} {cls.unit}", on_chunk, items, chunk, options)


def digest(*arrays: np.ndarray) -> bytes:
    """Stands for the arrays in a key of the cache."""
    each = (hashlib.sha256(np.ascontiguousarray(array).tobytes()).digest() for array in arrays)
    return hashlib.sha256(b"".join(each)).digest()


def shares(metrics: np.ndarray, none: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """`metrics` [prompt, set], where the means of `none` and `whole` [prompt] are 0 and 1."""
    gain = (whole - none).mean()
    return (metrics - none[:, None]) / (gain if abs(gain) >= NO_EFFECT else np.nan)


def ranked_by(ranking: str, helps: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
    """Scores for the sweep, from how much each part of each prompt helps the metric."""
    if ranking == "random":
        rng = np.random.default_rng(seed)
        return [-np.argsort(rng.permutation(len(each))) for each in helps]
    return [each if ranking == "signed" else abs(each) for each in helps]


def fitting_part(ranking: str, fit_on: Task | None, task: Task) -> Task | None:
    """The prompts on which a shared ranking is made: those of `fit_on` that are not judged."""
    if (ranking == "shared") != (fit_on is not None):
        raise InputError("ranking='shared' and fit_on=, a task of other prompts, go together.")
    if fit_on is None:
        return None
    judged = task.marks
    others = tuple(pair for pair in fit_on.pairs if pair.mark not in judged)
    if not others:
        raise InputError(
            "fit_on has only prompts that are also judged, which would flatter the ranking. Fit on "
            "task[32:], say, and judge task[:32]."
        )
    if len(others) < len(fit_on):
        say(f"Left out {len(fit_on) - len(others)} prompts of fit_on, which are also judged.")
    return replace(fit_on, pairs=others)


@dataclass(frozen=True, repr=False, eq=False)
class GainCurve(Curve):
    """The explained effect, against the number of heads or edges kept."""

    scores: Scores
    gains: np.ndarray  # [prompt]: m_all - m_0
    ablation: str
    ranking: str
    n: np.ndarray  # [len(x)]: how many parts of the ranking were taken for each size
    active: np.ndarray  # [prompt]: parts whose output the ablation changes

    @property
    def nothing_to_explain(self) -> str:
        return self.scores.nothing_to_explain(self.ablation)

    @property
    def share(self) -> float:
        """The share of the behaviour that passes through heads at all."""
        gap = (self.scores.clean - self.scores.corrupt).mean()
        return float(self.gains.mean() / gap) if gap else float("nan")

    @property
    def warnings(self) -> list[str]:
        return self.scores.warnings_under(self.ablation, self.gains)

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


def geometric(most: int, points: int) -> np.ndarray:
    """0, then about `points` whole numbers from 1 to `most`."""
    return np.union1d([0], np.geomspace(1, max(1, most), points).round().astype(int))


def sweep(
    kind: type[Parts],
    experiment: Experiment,
    scores: Sequence[np.ndarray],
    *,
    ranking: str,
    grid: int | None,
    threshold: float,
    force: bool,
) -> GainCurve:
    """The curve of `scores`: one array for each prompt, or one for all. Higher is kept sooner.

    Without a `grid` it has every size. Otherwise it starts from about that many, and is refined
    wherever the mean crosses `threshold`.
    """
    task = experiment.task
    orders = [np.argsort(-each, kind="stable").astype(np.int32) for each in scores]
    extras, shared = (orders, None) if orders[1:] else (None, digest(orders[0]))

    def measure(counts: np.ndarray) -> list[Arrays]:
        def work(parts: Parts, own: np.ndarray | None) -> Arrays:
            order = orders[0] if own is None else own
            sets, sizes = zip(*(parts.top(order, int(count)) for count in counts), strict=True)
            # The sets are nested, so those of one length are equal, and are run once.
            _, first, which = np.unique([*map(len, sets)], return_index=True, return_inverse=True)
            kept = parts.metrics([sets[index] for index in first])[:, which]
            each = np.ones((len(kept), 1), int)
            return {"kept": kept, "sizes": each * sizes, "active": each[:, 0] * parts.active()}

        return kind.map(experiment, "Keeping", work, extras, (counts.tolist(), shared))

    most = kind.most(experiment)
    n = np.arange(most + 1) if grid is None else geometric(most, grid)
    results = measure(n)
    kept, sizes = stacked(results, "kept"), stacked(results, "sizes").mean(0)
    none, whole = kept[:, 0], kept[:, -1]
    while len(
        loose := loose_crossings(n, shares(kept, none, whole).mean(0), threshold, kind.within)
    ):
        between = np.setdiff1d(
            np.linspace(n[loose], n[loose + 1], kind.points).round().astype(int), n
        )
        more = measure(between)
        n, in_order = np.unique(np.append(n, between), return_index=True)
        kept = np.hstack([kept, stacked(more, "kept")])[:, in_order]
        sizes = np.append(sizes, stacked(more, "sizes").mean(0))[in_order]

    x, first = np.unique(np.ceil(sizes).astype(int), return_index=True)
    last = np.append(first[1:], len(n)) - 1  # of the counts that round to one size
    curve = GainCurve(
        experiment.model.name,
        kind.unit,
        x,
        shares(kept, none, whole)[:, last],
        prompt=np.arange(len(task)),
        prompts=len(task),
        scores=experiment.scores(stacked(results, "baseline")),
        gains=whole - none,
        ablation=experiment.ablation,
        ranking=ranking,
        n=n[first],
        active=stacked(results, "active"),
        source=task.identity,
        threshold=None if grid is None else threshold,
    )
    refuse_unless(force, curve.warnings)
    return curve
