"""The explained-effect curve: how much of a behaviour the top k heads carry.

1. Rank the heads of each prompt by their absolute effect. Effects under 1e-5 are ties, broken by
   the size of the head's change in z, then by index.
2. m_k is the metric on the clean prompt with the top k heads live and every other head's z taken
   from the corrupt run. MLPs, and the gates of live heads, are recomputed.
3. The curve is mean(m_k - m_0) / mean(m_all - m_0) over prompts, never clipped or smoothed.
"""

from typing import Any

import numpy as np

from ...errors import InputError, check_choice, check_share
from ...models.model import Model
from ...results.heads import NO_EFFECT, EffectCurve
from ...storage.files import PathLike
from ...tasks.task import Task
from ..chunks import Arrays, stacked
from ..entry import analysis
from ..grids import geometric, refined
from ..scoring import as_scores, warn_of
from .effects import Patcher, Recorded, baseline_of

RANKINGS = ["per-prompt", "shared", "signed", "iterative", "random", "gradient"]


def check_fit_on(ranking: str, fit_on: Task | None) -> None:
    if (ranking == "shared") != (fit_on is not None):
        raise InputError("ranking='shared' and fit_on=, a task of other prompts, go together.")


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


def _orders(patcher: Patcher, ranking: str, fit_on: Task | None, seed: int) -> list[np.ndarray]:
    prompts, heads = len(patcher.task), patcher.heads
    if ranking == "random":
        rng = np.random.default_rng(seed)
        return [rng.permutation(heads) for _ in range(prompts)]
    if fit_on is not None:
        other = Patcher(
            patcher.model,
            fit_on,
            ablation=patcher.ablation.name,
            plain=patcher.plain,
            cache=patcher.cache,
        ).effects()
        effects, sizes = abs(stacked(other, "effects")), stacked(other, "sizes")
        return [order_heads(effects.mean(0), sizes.mean(0))] * prompts
    if ranking == "iterative":

        def work(recorded: Recorded, _: None) -> Arrays:
            return {"order": _prune(patcher, recorded, patcher.sizes(recorded).ravel())}

        return list(stacked(patcher.map("Pruning heads", work, runs=4 * heads), "order"))
    results = patcher.effects("gradient" if ranking == "gradient" else "exact")
    return [order_heads(r["effects"], r["sizes"], ranking == "signed") for r in results]


def _kept(patcher: Patcher, ranks: np.ndarray, counts: np.ndarray) -> list[Arrays]:
    """m_k for each prompt and each k in `counts`."""

    def work(recorded: Recorded, rank: list[int]) -> Arrays:
        return {
            "kept": patcher.run(recorded, np.array(rank) >= counts[:, None]),
            "baseline": baseline_of(recorded),
            "active": np.array((patcher.sizes(recorded) > 0).sum()),
        }

    return patcher.map("Keeping heads", work, len(counts), ranks.tolist(), counts.tolist())


def explained_flops(size: Any, tokens: float, ranking: str = "", grid: int | None = None) -> float:
    heads = size.layers * size.heads
    runs = {"gradient": 8, "random": 0, "iterative": 2 * heads}.get(ranking, heads / 2)
    return (runs + (grid + 20 if grid else heads / 2)) * tokens * size.blocks


@analysis(explained_flops)
def explained_effect(
    model: Model,
    task: Task,
    *,
    ranking: str = "per-prompt",
    fit_on: Task | None = None,
    ablation: str = "corrupt",
    grid: int | None = None,
    threshold: float = 0.9,
    seed: int = 0,
    plain: bool = False,
    cache: PathLike | None = None,
) -> EffectCurve:
    """The explained effect for every number of heads kept.

    `ranking="shared"` ranks once, on the other prompts `fit_on`. `grid` evaluates only about that
    many values of k, then refines them to single heads where the mean first crosses `threshold`.
    `seed` is for the random ranking; `plain` and `cache` are as in `patch_heads`.
    """
    check_choice("ranking", ranking, RANKINGS)
    check_share("threshold", threshold)
    check_fit_on(ranking, fit_on)
    patcher = Patcher(model, task, ablation=ablation, plain=plain, cache=cache)
    x = np.arange(patcher.heads + 1) if grid is None else geometric(patcher.heads, grid)

    ranks = np.argsort(_orders(patcher, ranking, fit_on, seed), axis=1)
    results = _kept(patcher, ranks, x)
    kept = stacked(results, "kept")  # [prompt, len(x)]
    gains = kept[:, -1] - kept[:, 0]

    def explained(metrics: np.ndarray) -> np.ndarray:
        return (metrics - kept[:, :1]) / (gains.mean() or np.nan)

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
    )
    warn_of(curve.doubts)
    return curve
