"""`patch_layers`: the effect of replacing one layer's value at one position.

resid      the residual stream that enters the layer
attention  what its heads write together
mlp        what its MLP writes
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ...checks import PathLike
from ...models.hardware import batch_size, in_batches
from ...models.model import Model
from ...results.heads import Effects
from ...tasks.pair import Pair
from ...tasks.task import Task, check_fit
from ..chunks import Arrays, as_array, map_items, stacked
from ..entry import analysis
from ..runs import Runs
from ..scoring import as_scores, warn_of
from .effects import Direction, side_of


def _effects(runs: Runs, site: str, side: int, layer: int) -> np.ndarray:
    """Of each position that is run. The runs start at the patched layer."""
    resid, donor = runs.recorded["resid"][layer][side], runs.recorded[site][layer][1 - side]
    length = resid.shape[1]
    # [run, pair, pos, 1]. The unpatched run comes first, and shares the others' rounding.
    patched = torch.eye(length + 1, dtype=torch.bool, device=resid.device)[:, None, 1:, None]

    def work(part: slice) -> np.ndarray:
        def patch(at: int, value: Tensor) -> Tensor:
            return torch.where(patched[part], donor, value) if at == layer else value

        start = resid.expand(len(patched[part]), -1, -1, -1)
        return as_array(runs.judge(runs.states(start, layer, **{site: patch}))[0])

    heads = runs.network.shape[1]
    size = batch_size(resid.device, 100 * resid.numel() + 24 * heads * runs.layout.visible.numel())
    metrics = np.concatenate(list(in_batches(work, length + 1, size)))
    return metrics[1:] - metrics[0]


@analysis
def patch_layers(
    model: Model,
    task: Task,
    site: Literal["resid", "attention", "mlp"] = "resid",
    direction: Direction = "noise",
    *,
    cache: PathLike | None = None,
) -> Effects:
    """Effects [prompt, layer, pos]. `direction` and `cache` are as in `patch_heads`."""
    check_fit(model, task)
    side, layers = side_of(direction, "corrupt"), model.network.shape[0]

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        runs = Runs(model.network, task, pairs, pairs[0].first_difference, ["resid", site])
        effects = np.stack([_effects(runs, site, side, layer) for layer in range(layers)])
        effects = np.pad(effects, [(0, 0), (runs.start, 0)])  # the prompts agree up to there
        return [{"effects": effects, "baseline": as_array(runs.judge.baseline[0])}]

    results = map_items(
        f"Patching {site} by position, {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=1,
        method=("layers", site, side),
        task=task,
        cache=cache,
    )
    scores = as_scores(model, task, stacked(results, "baseline"))
    warn_of(scores.doubts)
    tokens = [model.labels(pair.clean) for pair in task.pairs]
    return Effects(scores, direction, stacked(results, "effects"), tokens=tokens, site=site)
