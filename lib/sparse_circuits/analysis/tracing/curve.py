"""The explained effect against the number of attention edges kept.

Each prompt ranks its attention edges once, by absolute score with all of them live. A trace scores
them again as it drops them, and so needs fewer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from ...checks import Grid, PathLike, Share
from ...errors import refuse_unless
from ...models.model import Model
from ...results.counts import WITHIN
from ...results.heads import GainCurve, mean_gain
from ...tasks.pair import Pair
from ...tasks.task import Task, check_fit
from ..chunks import Arrays, as_array, map_items, stacked
from ..entry import analysis
from ..grids import geometric, refined
from ..scoring import as_scores, check_able
from .messages import MessageAblation, Messages, check_size

POINTS = 4  # masks over which a gradient is averaged


@analysis
def attention_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: Share = 0.9,
    ranking: Literal["per-prompt"] = "per-prompt",
    ablation: MessageAblation = "corrupt",
    grid: Grid | None = None,
    force: bool = False,
    cache: PathLike | None = None,
) -> GainCurve:
    """At about `grid` sizes, and finer where the mean crosses `threshold`."""
    check_fit(model, task)
    check_size(model, task)
    check_able(model, task, force, cache)

    def on_pairs(
        what: str, work: Callable[[Messages, Pair], Arrays], runs: Sequence[int]
    ) -> list[Arrays]:
        return map_items(
            f"{what} attention edges, {task.name}, {model.name}",
            model,
            task.pairs,
            lambda some: [work(Messages(model.network, task, p, ablation), p) for p in some],
            chunk=1,
            method=(what, ablation, runs),
            task=task,
            cache=cache,
        )

    def rank(messages: Messages, _: Pair) -> Arrays:
        scores = messages.scores(np.arange(len(messages.edges)), POINTS)
        return {
            "order": np.argsort(-abs(scores), kind="stable").astype(np.int32),
            "baseline": as_array(messages.judge.baseline[0]),
            "none": np.array(messages.none),
        }

    ranked = on_pairs("Ranking", rank, range(2 * POINTS))
    orders = {pair: found["order"] for pair, found in zip(task.pairs, ranked, strict=True)}
    scores, none = as_scores(model, task, stacked(ranked, "baseline")), stacked(ranked, "none")
    gains = scores.clean - none

    def measure(counts: np.ndarray) -> np.ndarray:
        def keep(messages: Messages, pair: Pair) -> Arrays:  # many counts exceed a sparse model's
            sizes, which = np.unique(counts.clip(max=len(orders[pair])), return_inverse=True)
            return {"kept": messages.metrics([orders[pair][:size] for size in sizes])[which]}

        kept = stacked(on_pairs("Keeping", keep, counts.tolist()), "kept")
        return (kept - none[:, None]) / mean_gain(gains)

    x = geometric(math.prod(model.shape) * task.length * (task.length + 1) // 2, grid or 24)
    x, values = refined(x, measure(x), measure, threshold, points=6, within=WITHIN)
    prompts = np.arange(len(task))
    curve = GainCurve(
        model.name,
        "attention edges",
        x,
        values,
        prompts,
        len(task),
        scores,
        gains,
        ablation,
        source=task.identity,
        threshold=threshold,
    )
    refuse_unless(force, curve.doubts)
    return curve
