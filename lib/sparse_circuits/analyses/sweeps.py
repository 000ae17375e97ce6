"""The core's sweep, run through the cache on a whole task, for any kind of parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.sweep import Kept, Parts, keep_top, sweep
from ..support.errors import InputError, refuse_unless
from ..support.runtime import say
from ..tasks.task import Task
from .cache import Arrays, stacked
from .curves import Curve
from .recorders import Recorder, digest
from .scores import Scores, scores_in

EDGE_GRID = 24  # sizes at which a curve over edges is first measured, unless the user says


@dataclass(frozen=True, repr=False, eq=False)
class GainCurve(Curve):
    """The explained effect, against the number of heads or edges kept."""

    scores: Scores
    gains: np.ndarray  # [prompt]: the metric with all parts live, minus that with none
    ablation: str
    ranking: str
    n: np.ndarray  # [len(x)]: how many parts of the ranking were taken for each size
    active: np.ndarray  # [prompt]: how many parts the ablation changes at all

    @property
    def nothing_to_explain(self) -> str:
        return self.scores.nothing_to_explain(self.ablation)

    @property
    def share(self) -> float:
        """The share of the behaviour that passes through these parts at all."""
        gap = (self.scores.clean - self.scores.corrupt).mean()
        return float(self.gains.mean() / gap) if gap else float("nan")

    @property
    def warnings(self) -> list[str]:
        """The reasons not to trust this curve. It has some only if it was forced."""
        return self.scores.warnings_under(self.ablation, self.gains)

    def by_prompt(self) -> pd.DataFrame:
        """Return what the top k parts add to the metric: a row for each prompt, a column for k."""
        frame = pd.DataFrame(self.values * self.gains.mean(), columns=self.x)
        frame.insert(0, "model", self.model)
        return frame.reset_index(names="prompt")

    def summary(self, threshold: float = 0.9) -> dict[str, Any]:
        return super().summary(threshold) | {
            "accuracy": self.scores.accuracy,
            "effect": float(self.gains.mean()),
            "share_through_heads": self.share,
        }


def orders_by(ranking: str, helps: Sequence[np.ndarray], seed: int = 0) -> list[np.ndarray]:
    """Order the parts of each prompt, given how much each of them `helps` the metric."""
    if ranking == "random":
        rng = np.random.default_rng(seed)
        return [rng.permutation(len(each)) for each in helps]
    usefulness = helps if ranking == "signed" else [abs(each) for each in helps]
    return [np.argsort(-each, kind="stable") for each in usefulness]


def fitting_part(ranking: str, fit_on: Task | None, task: Task) -> Task | None:
    """Return the prompts on which to make a shared ranking: those of `fit_on` not in `task`."""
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


def gain_curve(
    recorder: Recorder[Any],
    orders: Sequence[np.ndarray],
    ranking: str,
    grid: int | None,
    threshold: float,
    force: bool,
) -> GainCurve:
    """Return the curve for `orders`: an order of parts for each prompt, or a single one for all."""
    model, task = recorder.model, recorder.task
    orders = [order.astype(np.int32) for order in orders]
    rounds: list[list[Arrays]] = []

    def measure(ks: np.ndarray) -> Kept:
        def work(parts: Parts, order: np.ndarray = orders[0]) -> Arrays:
            kept = keep_top(parts, order, ks)
            return kept._asdict() | {"active": np.full(len(kept.metrics), parts.active())}

        if len(orders) > 1:
            results = recorder.map_parts("Keeping", work, orders, options=ks.tolist())
        else:
            results = recorder.map_parts("Keeping", work, options=(ks.tolist(), digest(*orders)))
        rounds.append(results)
        return Kept(stacked(results, "metrics"), stacked(results, "sizes"))

    found = sweep(measure, recorder.most(), grid, threshold, recorder.resolution)
    curve = GainCurve(
        model.name,
        recorder.unit,
        found.sizes,
        found.values,
        prompt=np.arange(len(task)),
        prompts=len(task),
        scores=scores_in(rounds[0], model, task),
        gains=found.gains,
        ablation=recorder.ablation_name,
        ranking=ranking,
        n=found.ks,
        active=stacked(rounds[0], "active"),
        source=task.identity,
        threshold=None if grid is None else threshold,
    )
    refuse_unless(force, curve.warnings)
    return curve
