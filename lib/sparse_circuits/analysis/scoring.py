"""`score_task`: the metric on clean and corrupt prompts, with nothing patched."""

from collections.abc import Sequence

import numpy as np

from ..checks import PathLike
from ..errors import InputError, refuse_unless, warn
from ..models.hardware import batch_size
from ..models.model import Model
from ..results.heads import Scores
from ..tasks.pair import Pair, at_last, stack_pairs
from ..tasks.task import Task, check_fit
from .chunks import Arrays, as_array, map_items, stacked
from .entry import analysis
from .judge import Judge, chosen_logits


def as_scores(model: Model, task: Task, baselines: np.ndarray) -> Scores:
    """Wrap each prompt's `Judge.baseline`."""
    if not np.isfinite(baselines[:, :2]).all():
        raise InputError(f"The metric of {task.name} is not finite on every prompt. Correct it.")
    clean, corrupt, right = baselines.T
    return Scores(model.name, task.name, clean, corrupt, right, task.scorer.is_signed)


def warn_of(doubts: Sequence[str]) -> None:
    for doubt in doubts:
        warn(doubt)


def _scores(model: Model, task: Task, cache: PathLike | None) -> Scores:
    check_fit(model, task)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        ids, last = stack_pairs(pairs, model.device)
        run = model.network.hidden if model.is_fast else model.logits
        states = at_last(run(ids.flatten(0, 1)).unflatten(0, (2, -1)), last)
        unembed = model.network.unembed if model.is_fast else chosen_logits
        return [{"baseline": row} for row in as_array(Judge(task, pairs, unembed, states).baseline)]

    length = task.length
    results = map_items(
        f"Scoring {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=batch_size(model.device, 8 * length * (model.vocab + 6 * model.shape[1] * length)),
        method="score",
        task=task,
        cache=cache,
    )
    return as_scores(model, task, stacked(results, "baseline"))


def check_able(model: Model, task: Task, force: bool, cache: PathLike | None) -> None:
    """Refuse a task that the model cannot do, before any long work on it."""
    if not force:
        refuse_unless(force, _scores(model, task, cache).doubts)


@analysis
def score_task(model: Model, task: Task, *, cache: PathLike | None = None) -> Scores:
    """The metric on each clean and corrupt prompt. Warns if the accuracy is near chance."""
    scores = _scores(model, task, cache)
    warn_of(scores.doubts)
    return scores
