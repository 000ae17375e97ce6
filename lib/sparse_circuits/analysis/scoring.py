"""`score_task`, and the checks of a task's metric that every analysis makes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, warn
from ..models.hardware import batch_size
from ..models.model import Model
from ..results.heads import Scores
from ..storage.files import PathLike
from ..tasks.task import Pair, Task, check_fit, stack_pairs
from .chunks import Arrays, map_items, stacked


def as_scores(model: Model, task: Task, metrics: np.ndarray) -> Scores:
    """Wrap `metrics` [prompt, clean or corrupt]."""
    if not np.isfinite(metrics).all():
        raise InputError(f"The metric of {task.name} is not finite on every prompt. Correct it.")
    return Scores(model.name, task.name, metrics[:, 0], metrics[:, 1])


def warn_of(doubts: Sequence[str]) -> None:
    for doubt in doubts:
        warn(doubt)


@torch.no_grad()
def score_task(model: Model, task: Task, *, cache: PathLike | None = None) -> Scores:
    """The metric on each clean and corrupt prompt. Warns if the accuracy is near chance."""
    check_fit(model, task)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        ids, last = stack_pairs(pairs, model.device)
        states = (model.network.hidden if model.is_fast else model.logits)(ids.flatten(0, 1))
        each = torch.arange(len(pairs), device=model.device)
        final = states.unflatten(0, (2, -1)).transpose(0, 1)[each, :, last]  # [pair, side, ...]
        if model.is_fast:
            metrics = list(task.from_hidden(model.network, pairs, final))
        else:
            metrics = [task.from_logits(p, x.float()) for p, x in zip(pairs, final, strict=True)]
        return [{"metrics": both} for both in torch.stack(metrics).cpu().double().numpy()]

    length = max(len(pair.clean) for pair in task.pairs)
    results = map_items(
        f"Scoring {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=batch_size(model.device, 8 * length * (model.vocab + 6 * model.shape[1] * length)),
        flops_each=2 * length * model.flops_per_token,
        method=("score", task.metric),
        cache=task.cacheable(cache),
    )
    scores = as_scores(model, task, stacked(results, "metrics"))
    warn_of(scores.doubts)
    return scores


def gradients(metric: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not metric.requires_grad:
        raise InputError("This needs the metric's gradient. Make the function return a tensor.")
    return torch.autograd.grad(metric.sum(), inputs)
