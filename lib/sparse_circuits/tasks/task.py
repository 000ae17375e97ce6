"""A task: pairs of clean and corrupt prompts, and a metric that is read at their last position."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..core.metrics import METRICS, Metric, Pair
from ..models.model import Model
from ..support.checks import Opaque
from ..support.errors import InputError
from .roles import roles_of

# A user's own metric. It takes the last logits [vocab] and the pair's row, and returns a number.
MetricFunction = Callable[[Tensor, dict[str, Any]], Any]


class UserMetric(Metric):
    """A metric that calls the user's function on one run at a time."""

    can_be_cached = False  # no key can tell what a function does
    is_signed = False

    def __init__(self, function: MetricFunction) -> None:
        self.function, self.name = function, getattr(function, "__name__", "a function")

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        values = [torch.as_tensor(self.function(run, pair.row)).to(logits) for run in logits]
        if values[0].numel() != 1:
            raise InputError("A metric function must return one number for logits [vocab].")
        if logits.requires_grad and not values[0].requires_grad:
            raise InputError("This needs the metric's gradient. Make the function return a tensor.")
        return torch.stack(values).flatten()


def metric_of(metric: str | MetricFunction | Metric) -> Metric:
    """Return the `Metric` for a built-in name or a user's function."""
    if isinstance(metric, Metric):
        return metric
    return METRICS[metric] if isinstance(metric, str) else UserMetric(metric)


REFERENCE_PAIRS = 256


class Reference:
    """The fixed prompts over which a mean ablation averages, drawn on first use.

    They do not depend on a task's size or seed, so a prompt's result is the same in any company.
    """

    def __init__(self, draw: Callable[[Model], Iterator[Pair]]) -> None:
        self._draw = draw
        self._pairs: tuple[Pair, ...] = ()

    def pairs(self, model: Model) -> tuple[Pair, ...]:
        self._pairs = self._pairs or tuple(itertools.islice(self._draw(model), REFERENCE_PAIRS))
        return self._pairs


def _no_pairs(_: Model) -> Iterator[Pair]:
    return iter(())


NO_REFERENCE = Reference(_no_pairs)  # of a task that is only traced


@dataclass(frozen=True, repr=False)
class Task(Opaque):
    """Pairs of prompts, tokenised for one tokenizer. `sc.load_task` makes one.

    `len(task)` counts the pairs, `task[:8]` is a task of the first eight, and `task.to_frame()`
    shows them as text. Each of `task.pairs` has the token ids `.clean`, `.corrupt`, `.answers` and
    `.wrong_answers`.
    """

    wanted = "a task from load_task"

    name: str
    title: str
    pairs: tuple[Pair, ...]
    metric: str | MetricFunction | Metric
    bos: bool  # whether each prompt starts with a beginning-of-sequence token
    vocabulary_digest: str  # of the tokenizer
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
        """A short hash of each pair, by which a fit knows the prompts that it has seen."""
        return frozenset(pair.mark for pair in self.pairs)

    @property
    def roles(self) -> list[list[str]]:
        """For each pair, a name for each position, such as "answer", "changed" or "last"."""
        return [roles_of(pair) for pair in self.pairs]

    @property
    def identity(self) -> object:
        """A value that two tasks share exactly when their results can be paired by prompt."""
        return self.pairs, self.metric

    @property
    def scorer(self) -> Metric:
        return metric_of(self.metric)

    @property
    def length(self) -> int:
        """The number of tokens in the longest prompt."""
        return max(len(pair.clean) for pair in self.pairs)

    @property
    def changed(self) -> float:
        """The mean number of positions from a pair's first difference on."""
        return sum(len(pair.clean) - pair.first_difference for pair in self.pairs) / len(self)

    def to_frame(self) -> pd.DataFrame:
        """Return the prompts and their answers as text, with a row for each pair."""
        columns = ["clean", "corrupt", "answers", "wrong_answers"]
        return pd.DataFrame([pair.row for pair in self.pairs], columns=columns)


def check_twins(task: Task) -> None:
    """Refuse the task of a trace that was made for prompts with no corrupt twin."""
    if not all(pair.has_twin for pair in task.pairs):
        raise InputError(
            "These prompts have no corrupt twins, which this analysis needs. Give pairs of clean "
            "and corrupt prompts to load_task."
        )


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
