"""The explained-effect curve: how much of a behaviour the top k heads carry.

1. Rank the heads of each prompt by their absolute effect. Effects under 1e-5 are ties, broken by
   the size of the head's change in z, then by index.
2. m_k is the metric on the clean prompt with the top k heads live and every other head's z
   ablated. MLPs, and the gates of live heads, are recomputed.
3. The curve is mean(m_k - m_0) / mean(m_all - m_0) over prompts.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..models.model import Model
from ..support.checks import Grid, PathLike, Share, Whole, checked
from ..support.runtime import analysis
from ..tasks.task import Task
from .cache import Arrays, stacked
from .experiment import AblationName, Experiment, check_able
from .nodes import Heads, head_effects
from .parts import GainCurve, fitting_part, ranked_by, sweep
from .scores import NO_EFFECT

Ranking = Literal["per-prompt", "shared", "signed", "iterative", "random", "gradient"]


@dataclass(frozen=True, repr=False, eq=False)
class EffectCurve(GainCurve):
    ranks: np.ndarray  # [prompt, layer, head]: 0 for the head that is kept first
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


def order_heads(effects: np.ndarray, changes: np.ndarray, signed: bool = False) -> np.ndarray:
    """Head indices, the most useful first. If `signed`, heads against the answer come last."""
    usefulness = np.where(abs(effects) < NO_EFFECT, 0.0, -effects if signed else abs(effects))
    return np.lexsort((-changes, -usefulness))


def _pruned(heads: Heads, _: None) -> Arrays:
    """Drop the least useful quarter of the remaining heads, score the rest again, and repeat."""
    order, changes = np.arange(len(heads)), heads.changes()
    count = len(order)
    while count > 1:
        live = np.sort(order[:count])
        order[:count] = live[order_heads(heads.effects(live, live), changes[live])]
        count -= max(1, count // 4)
    return {"order": order[None]}


def _ranks(
    experiment: Experiment, ranking: str, fit_on: Task | None, seed: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each head's rank [prompt, head], and its mean absolute effect if that was measured."""
    prompts = len(experiment.task)
    if ranking == "random":
        anything = np.zeros((prompts, Heads.most(experiment)))
        return -np.array(ranked_by(ranking, list(anything), seed)), None
    if ranking == "iterative":
        return stacked(Heads.map(experiment, "Pruning", _pruned), "order").argsort(1), None
    fitting = experiment if fit_on is None else experiment.on(fit_on)
    if ranking == "gradient" and fitting.plain:  # only the fast path has gradients
        fitting = Experiment(fitting.model, fitting.task, fitting.ablation, cache=fitting.cache)
    results = head_effects(fitting, "gradient" if ranking == "gradient" else "exact")
    effects, changes = stacked(results, "effects"), stacked(results, "changes")
    strength = abs(effects).mean(0)
    if fit_on is not None:
        orders = [order_heads(strength, changes.mean(0))] * prompts
    else:
        orders = [
            order_heads(*both, ranking == "signed") for both in zip(effects, changes, strict=True)
        ]
    return np.argsort(orders, axis=1), strength


@analysis
def explained_effect(
    model: Model,
    task: Task,
    *,
    ranking: Ranking = "per-prompt",
    fit_on: Task | None = None,
    ablation: AblationName = "corrupt",
    grid: Grid | None = None,
    threshold: Share = 0.9,
    seed: Whole = 0,
    plain: bool = False,
    force: bool = False,
    cache: PathLike | None = None,
) -> EffectCurve:
    """The explained effect for every number of heads kept.

    `ranking="shared"` ranks once, on the other prompts `fit_on`. `grid` evaluates only about that
    many values of k, then refines them to single heads where the mean crosses `threshold`.
    `seed` is for the random ranking; `plain` and `cache` are as in `patch_heads`. `force` gives
    a curve even if the model cannot do the task, or its heads carry none of it.
    """
    fit_on = fitting_part(ranking, fit_on, task)
    plain = plain or not model.is_fast
    experiment = Experiment(model, task, ablation, plain=plain, may_round=True, cache=cache)
    check_able(model, task, force, cache)
    ranks, strength = _ranks(experiment, ranking, fit_on, seed)
    curve = sweep(
        Heads,
        experiment,
        list(-ranks),
        ranking=ranking,
        grid=grid,
        threshold=threshold,
        force=force,
    )
    strength = -ranks.mean(0) if strength is None else strength
    return EffectCurve(
        **vars(curve), ranks=ranks.reshape(-1, *model.shape), strength=strength.reshape(model.shape)
    )
