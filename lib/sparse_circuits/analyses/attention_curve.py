"""The explained effect against the number of attention edges kept, for `compare`."""

from typing import Literal

import numpy as np

from ..core.attention_edges import AttentionEdges
from ..models.model import Model
from ..support.checks import Grid, PathLike, Share, Whole
from ..support.runtime import analysis
from ..tasks.task import Task
from .cache import Arrays
from .scores import check_able
from .sweeps import EDGE_GRID, GainCurve, gain_curve, orders_by
from .tracer import POINTS, AttentionEdgeRecorder, MessageAblation, check_size


@analysis
def attention_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: Share = 0.9,
    ranking: Literal["per-prompt", "signed", "random"] = "per-prompt",
    ablation: MessageAblation = "corrupt",
    grid: Grid | None = None,
    seed: Whole = 0,
    force: bool = False,
    cache: PathLike | None = None,
) -> GainCurve:
    """Rank each pair's attention edges once, by their gradient, and return their curve.

    A trace scores them again as it drops them, and so needs fewer.
    """
    recorder = AttentionEdgeRecorder(model, task, ablation, cache=cache)
    check_size(model, task.length)
    check_able(model, task, force, cache)

    def rank(edges: AttentionEdges) -> Arrays:
        return {"helps": edges.integrated_gradients(np.arange(len(edges)), POINTS)[None]}

    helps = [found["helps"] for found in recorder.map_parts("Ranking", rank)]
    orders = orders_by(ranking, helps, seed)
    return gain_curve(recorder, orders, ranking, grid or EDGE_GRID, threshold, force)
