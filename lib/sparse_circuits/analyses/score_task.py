"""`score_task`: how well a model does a task, perhaps under edits."""

import itertools
from collections.abc import Sequence

from ..core.metrics import Pair
from ..models.edits import Edit
from ..models.model import Model
from ..support.checks import PathLike
from ..support.errors import warn
from ..support.runtime import analysis
from ..tasks.task import Task
from .cache import Arrays
from .edited import EditedRuns
from .recorders import Recorder, by_pair
from .scores import Scores, baseline_scores, scores_in


@analysis
def score_task(
    model: Model, task: Task, edits: Edit | Sequence[Edit] = (), *, cache: PathLike | None = None
) -> Scores:
    """Measure how well a model does a task.

    Args:
        model: A model from `sc.load_model`.
        task: Pairs of prompts from `sc.load_task`.
        edits: As in `sc.run`. They apply to both prompts of each pair. Here `pos` and `key` may be
            roles from `task.roles`, and a patch's `source` may be "corrupt" or "mean".
        cache: A folder in which results are kept. Those under edits are never kept.

    Returns:
        `Scores`. Its `.clean` and `.corrupt` hold the metric of each prompt, and `.accuracy` is
        the share of clean prompts that are answered rightly.

    Example:
        >>> edit = sc.patch("z", 9, 9, pos="last", source="corrupt")
        >>> sc.score_task(model, sc.load_task("ioi", model), edits=[edit]).clean.mean()
    """
    if not edits:
        scores = baseline_scores(model, task, cache)
        warn(*scores.warnings)
        return scores

    recorder: Recorder = Recorder(model, task)
    runs = EditedRuns(recorder, [edits] if isinstance(edits, Edit) else edits)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        # Prompts of one length go through together, so that no edit has to deal with padding.
        groups = itertools.groupby(pairs, key=lambda pair: len(pair.clean))
        return [row for _, alike in groups for row in by_pair(runs.judge(list(alike)), {})]

    order = sorted(range(len(task)), key=lambda index: len(task.pairs[index].clean))
    chunk = recorder.host.batch_size(2 * model.bytes_for(task.length))
    results = recorder.map("Scoring", work, [task.pairs[index] for index in order], chunk)
    by_index = dict(zip(order, results, strict=True))
    return scores_in([by_index[index] for index in range(len(task))], model, task)
