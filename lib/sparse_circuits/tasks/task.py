"""A task: pairs of clean and corrupt prompts, and a metric read at their last position."""

from dataclasses import dataclass, replace

import pandas as pd

from ..errors import InputError
from ..models.model import Model
from .metrics import Metric, MetricFunction, metric_of
from .pair import Pair


@dataclass(frozen=True, repr=False)
class Task:
    name: str
    title: str
    pairs: tuple[Pair, ...]
    metric: str | MetricFunction
    bos: bool
    vocabulary_digest: str

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, part: int | slice) -> "Task":
        pairs = self.pairs[part] if isinstance(part, slice) else (self.pairs[part],)
        return replace(self, pairs=pairs)

    def __repr__(self) -> str:
        return f"<Task {self.name}: {len(self)} prompt pairs, metric {self.scorer.name}>"

    @property
    def scorer(self) -> Metric:
        return metric_of(self.metric)

    @property
    def length(self) -> int:
        """Of the longest prompt, in tokens."""
        return max(len(pair.clean) for pair in self.pairs)

    @property
    def changed(self) -> float:
        """The mean number of positions from a pair's first difference on."""
        return sum(len(pair.clean) - pair.first_difference for pair in self.pairs) / len(self)

    def to_frame(self) -> pd.DataFrame:
        columns = ["clean", "corrupt", "answers", "wrong_answers"]
        return pd.DataFrame([pair.row for pair in self.pairs], columns=columns)


def check_fit(model: Model, task: Task) -> None:
    """Refuse what is not a task, and a task made for another tokenizer."""
    if not isinstance(task, Task):
        raise InputError(f"Expected a task from load_task after the model; got {task!r:.60}.")
    if not task.pairs:
        raise InputError(f"This part of the task {task.name!r} is empty. Keep at least one pair.")
    if model.vocabulary_digest != task.vocabulary_digest:
        raise InputError(
            f"The task {task.name!r} was made for another tokenizer than that of {model.name}. "
            "Load it again for this model."
        )
    model.check_length(task.length)
