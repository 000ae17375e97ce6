"""The explained-effect curve: how much of a behaviour the top k heads carry.

1. Rank the heads of each prompt by their absolute effect. Effects under 1e-5 are ties, broken by
   the size of the head's change in z, then by index.
2. m_k is the metric on the clean prompt with the top k heads live and every other head's z taken
   from the corrupt run. MLPs, and the gates of live heads, are recomputed.
3. The curve is mean(m_k - m_0) / mean(m_all - m_0) over prompts, never clipped or smoothed.
"""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ...checks import Grid, PathLike, Share, Whole
from ...errors import InputError, refuse_unless
from ...models.model import Model
from ...progress import say
from ...results.heads import NO_EFFECT, EffectCurve, mean_gain
from ...tasks.task import Task
from ..ablation import AblationName
from ..chunks import Arrays, stacked
from ..entry import analysis
from ..grids import geometric, refined
from ..scoring import as_scores, check_able
from .effects import Patcher, Recorded, baseline_of

Ranking = Literal["per-prompt", "shared", "signed", "iterative", "random", "gradient"]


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


def order_heads(effects: np.ndarray, sizes: np.ndarray, signed: bool = False) -> np.ndarray:
    """Head indices, the most useful first. If `signed`, heads against the answer come last."""
    usefulness = np.where(abs(effects) < NO_EFFECT, 0.0, -effects if signed else abs(effects))
    return np.lexsort((-sizes.ravel(), -usefulness.ravel()))


def _prune(patcher: Patcher, recorded: Recorded, sizes: np.ndarray) -> np.ndarray:
    """Drop the least useful quarter of the remaining heads, score the rest again, and repeat."""
    order = np.arange(patcher.heads)
    live = len(order)
    while live > 1:
        remaining = np.sort(order[:live])
        patched = np.zeros((live + 1, len(order)), bool)
        patched[:, order[live:]] = True
        patched[np.arange(1, live + 1), remaining] = True
        metrics = patcher.run(recorded, patched)
        order[:live] = remaining[order_heads(metrics[1:] - metrics[0], sizes[remaining])]
        live -= max(1, live // 4)
    return order


def _orders(
    patcher: Patcher, ranking: str, fit_on: Task | None, seed: int
) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Each prompt's order of heads, and their mean absolute effects if those were measured."""
    prompts, heads = len(patcher.task), patcher.heads
    if ranking == "random":
        rng = np.random.default_rng(seed)
        return [rng.permutation(heads) for _ in range(prompts)], None
    if ranking == "iterative":

        def work(recorded: Recorded, _: None) -> Arrays:
            return {"order": _prune(patcher, recorded, patcher.sizes(recorded).ravel())}

        return list(stacked(patcher.map("Pruning heads", work), "order")), None
    if fit_on is not None:
        options: Any = {"plain": patcher.plain, "cache": patcher.cache}
        patcher = Patcher(patcher.model, fit_on, ablation=patcher.ablation.name, **options)
    results = patcher.effects("gradient" if ranking == "gradient" else "exact")
    strength = abs(stacked(results, "effects")).mean(0)
    if fit_on is not None:
        return [order_heads(strength, stacked(results, "sizes").mean(0))] * prompts, strength
    return [order_heads(r["effects"], r["sizes"], ranking == "signed") for r in results], strength


def _kept(patcher: Patcher, ranks: np.ndarray, counts: np.ndarray) -> list[Arrays]:
    """m_k for each prompt and each k in `counts`."""

    def work(recorded: Recorded, rank: list[int]) -> Arrays:
        return {
            "kept": patcher.run(recorded, np.array(rank) >= counts[:, None]),
            "baseline": baseline_of(recorded),
            "active": np.array((patcher.sizes(recorded) > 0).sum()),
        }

    return patcher.map("Keeping heads", work, ranks.tolist(), counts.tolist())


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
    patcher = Patcher(model, task, ablation=ablation, plain=plain, cache=cache)
    x = np.arange(patcher.heads + 1) if grid is None else geometric(patcher.heads, grid)

    check_able(model, task, force, cache)
    orders, strength = _orders(patcher, ranking, fit_on, seed)
    ranks = np.argsort(orders, axis=1)
    results = _kept(patcher, ranks, x)
    kept = stacked(results, "kept")  # [prompt, len(x)]
    gains = kept[:, -1] - kept[:, 0]

    def explained(metrics: np.ndarray) -> np.ndarray:
        return (metrics - kept[:, :1]) / mean_gain(gains)

    def measure(counts: np.ndarray) -> np.ndarray:
        return explained(stacked(_kept(patcher, ranks, counts), "kept"))

    x, values = refined(x, explained(kept), measure, threshold, points=10)
    curve = EffectCurve(
        model.name,
        "heads",
        x,
        values,
        prompt=np.arange(len(task)),
        prompts=len(task),
        scores=as_scores(model, task, stacked(results, "baseline")),
        ranks=ranks.reshape(-1, *model.shape),
        gains=gains,
        active=stacked(results, "active"),
        ranking=ranking,
        ablation=ablation,
        strength=-ranks.mean(0).reshape(model.shape) if strength is None else strength,
        source=task.identity,
        threshold=None if grid is None else threshold,
    )
    refuse_unless(force, curve.doubts)
    return curve
