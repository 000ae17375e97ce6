"""A task: pairs of clean and corrupt prompts, and a metric read at their last position."""

from dataclasses import dataclass, field, replace

import pandas as pd

from ..checks import Opaque
from ..errors import InputError
from ..models.model import Model
from .metrics import Metric, MetricFunction, metric_of
from .pair import Pair
from .reference import Reference


@dataclass(frozen=True, repr=False)
class Task(Opaque):
    wanted = "a task from load_task"

    name: str
    title: str
    pairs: tuple[Pair, ...]
    metric: str | MetricFunction
    bos: bool
    vocabulary_digest: str
    reference: Reference = field(compare=False)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, part: int | slice) -> "Task":
        pairs = self.pairs[part] if isinstance(part, slice) else (self.pairs[part],)
        return replace(self, pairs=pairs)

    def __repr__(self) -> str:
        return f"<Task {self.name}: {len(self)} prompt pairs, metric {self.scorer.name}>"

    @property
    def marks(self) -> frozenset[str]:
        """A short name for each pair's prompts, by which a fit knows them again."""
        return frozenset(pair.mark for pair in self.pairs)

    @property
    def identity(self) -> object:
        """Equal for two tasks exactly when their results can be paired, prompt by prompt."""
        return self.pairs, self.metric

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
    """Refuse an empty task, and one that was made for another tokenizer or is too long."""
    if not task.pairs:
        raise InputError(f"This part of the task {task.name!r} is empty. Keep at least one pair.")
    if model.vocabulary_digest != task.vocabulary_digest:
        raise InputError(
            f"The task {task.name!r} was made for another tokenizer than that of {model.name}. "
            "Load it again for this model."
        )
    model.check_length(task.length)
