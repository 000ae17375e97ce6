"""`explained_effect`: how much of a behaviour do the top k heads carry?"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..core.heads import order_heads, prune_heads
from ..models.model import Model
from ..support.checks import Grid, PathLike, Share, Whole, checked
from ..support.runtime import analysis
from ..tasks.task import Task
from .ablations import AblationName
from .cache import stacked
from .patching import estimated_head_effects, head_effects
from .recorders import HeadRecorder, head_recorder
from .scores import check_able
from .sweeps import GainCurve, fitting_part, gain_curve, orders_by

Ranking = Literal["per-prompt", "shared", "signed", "iterative", "random", "gradient"]


@dataclass(frozen=True, repr=False, eq=False)
class EffectCurve(GainCurve):
    """The explained effect against the number of heads kept."""

    ranks: np.ndarray  # [prompt, layer, head]: 0 for the head that is kept first
    strength: np.ndarray  # [layer, head]: the mean absolute effect, or else minus the mean rank

    @checked
    def heads(self, threshold: Share = 0.9) -> pd.DataFrame:
        """List the heads that are kept at `threshold`, with the share of prompts that keep each."""
        share = (self.ranks < self.x[self._reaching(threshold)]).mean(0)
        layer, head = share.nonzero()
        frame = pd.DataFrame({"layer": layer, "head": head, "share": share[layer, head]})
        order = np.lexsort((-self.strength[layer, head], -share[layer, head]))
        return frame.iloc[order].reset_index(drop=True)

    def summary(self, threshold: float = 0.9) -> dict[str, Any]:
        return super().summary(threshold) | {"active_heads": float(self.active.mean())}


def _orders(
    recorder: HeadRecorder, ranking: str, fit_on: Task | None, seed: int
) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Return each prompt's order of heads, and their mean absolute effects if it measured them."""
    model, task, ablation = recorder.model, recorder.task, recorder.ablation_name
    if ranking == "random":
        return orders_by(ranking, [np.zeros(recorder.most())] * len(task), seed), None
    if ranking == "iterative":
        results = recorder.map_parts("Pruning", lambda heads: {"order": prune_heads(heads)[None]})
        return list(stacked(results, "order")), None

    if ranking == "gradient":  # only our own forward pass has gradients
        results = estimated_head_effects(HeadRecorder(model, task, ablation, cache=recorder.cache))
    elif fit_on is not None:
        results = head_effects(type(recorder)(model, fit_on, ablation, cache=recorder.cache))
    else:
        results = head_effects(recorder)
    effects = stacked(results, "effects").reshape(len(results), -1)  # [prompt, layer * head]
    changes, strength = stacked(results, "changes"), abs(effects).mean(0)
    if fit_on is not None:
        return [order_heads(strength, changes.mean(0))] * len(task), strength
    each = zip(effects, changes, strict=True)
    return [order_heads(*both, signed=ranking == "signed") for both in each], strength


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
    """Keep the k most important heads, ablate the others, and measure how much of a task is left.

    Args:
        model, task, ablation, plain, cache: As in `sc.patch_heads`.
        ranking: How heads are ordered. "per-prompt" goes by their absolute effect on each prompt,
            "signed" also ranks for each prompt but puts heads that work against the answer last,
            and "gradient" estimates the effects. "iterative" measures them again as it drops heads.
            "shared" makes one order on the prompts `fit_on`, and "random" is a control.
        fit_on: Other prompts of the task, for a shared ranking.
        grid: Measure about this many values of k, and more near `threshold`. By default, all are.
        threshold: The explained effect whose crossing a `grid` locates exactly.
        seed: Of the random ranking.
        force: Give a curve even if the model cannot do the task, or its heads carry none of it.

    Returns:
        A curve. `.mean` is the explained effect at each size in `.x`, which is 0 with no head live
        and 1 with all. `.needed(0.9)` counts the heads that reach 0.9, and `.heads(0.9)` lists
        them. `sc.plot` draws it.

    Example:
        >>> sc.explained_effect(model, sc.load_task("ioi", model), grid=32).needed(0.9)
    """
    fit_on = fitting_part(ranking, fit_on, task)
    recorder = head_recorder(model, plain)(model, task, ablation, cache=cache)
    check_able(model, task, force, cache)
    orders, strength = _orders(recorder, ranking, fit_on, seed)
    curve = gain_curve(recorder, orders, ranking, grid, threshold, force)

    ranks = np.argsort(orders, axis=1)
    if strength is None:
        strength = -ranks.mean(0)
    return EffectCurve(
        **vars(curve), ranks=ranks.reshape(-1, *model.shape), strength=strength.reshape(model.shape)
    )
