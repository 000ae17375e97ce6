"""A task: pairs of clean and corrupt prompts, and a metric read at their last position.

A metric turns that position's logits into one number. Higher is better.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..models.model import Model
from ..support.checks import Opaque
from ..support.errors import InputError

CLEAN, CORRUPT = 0, 1  # their places on any axis that holds both


@dataclass(frozen=True)
class Pair:
    """Token ids. The repr holds all that a built-in metric depends on, so it can key a cache."""

    clean: tuple[int, ...]
    corrupt: tuple[int, ...]
    answers: tuple[int, ...]
    wrong_answers: tuple[int, ...]
    row: dict[str, Any] = field(repr=False, compare=False)  # as text, with the file's other columns

    @property
    def mark(self) -> str:
        return hashlib.sha256(repr((self.clean, self.corrupt)).encode()).hexdigest()[:12]

    @property
    def has_twin(self) -> bool:
        """A prompt that is traced by itself stands on both sides."""
        return self.clean != self.corrupt

    @property
    def first_difference(self) -> int:
        return [a == b for a, b in zip(self.clean, self.corrupt, strict=True)].index(False)


def stack_pairs(pairs: Sequence[Pair], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids [clean or corrupt, pair, pos] and each pair's last position.

    Padding goes on the right, where causal attention keeps it from reaching any real token.
    """
    width = max(len(pair.clean) for pair in pairs)
    rows = [[ids + (0,) * (width - len(ids)) for ids in (p.clean, p.corrupt)] for p in pairs]
    last = torch.tensor([len(pair.clean) - 1 for pair in pairs], device=device)
    return torch.tensor(rows, device=device).transpose(0, 1), last


def at_last(states: Tensor, last: Tensor) -> Tensor:
    """From [run, pair, pos, ...] to each pair's last position: [pair, run, ...]."""
    return states[:, torch.arange(len(last), device=last.device), last].transpose(0, 1)


MetricFunction = Callable[[Tensor, dict[str, Any]], Any]  # logits [vocab] and the row -> a number


class Metric:
    """In each method, `logits` are [run, column], and `clean` [column] are the clean run's."""

    name: str
    needs_answers = False
    peaks_on_clean = False  # it measures likeness to the clean run, and so has no gradient there
    can_be_cached = True
    is_signed = True  # its zero and its sign have a meaning

    def columns(self, pair: Pair) -> tuple[int, ...] | None:
        """The tokens whose logits it needs, or None for the whole vocabulary."""
        return None

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        raise NotImplementedError

    def is_right(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        """1 or 0 for each run, or NaN if the metric does not say what a right answer is."""
        return logits.new_full(logits.shape[:1], math.nan)


@dataclass(frozen=True)
class Contrast(Metric):
    """The answers against the wrong answers. A run is right where this is above 0."""

    name: str
    contrast: Callable[[Tensor, Tensor], Tensor]
    of_probabilities: bool = False
    needs_answers = True

    def columns(self, pair: Pair) -> tuple[int, ...] | None:
        return None if self.of_probabilities else pair.answers + pair.wrong_answers

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        if self.of_probabilities:
            logits = logits.softmax(-1)[:, list(pair.answers + pair.wrong_answers)]
        return self.contrast(*logits.tensor_split([len(pair.answers)], -1))

    def is_right(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return (self.score(pair, logits, clean) > 0).to(logits.dtype)


class Divergence(Metric):
    """Minus KL(clean run || run). A run is right where its top token is the clean run's."""

    name, peaks_on_clean = "kl", True

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return (clean.softmax(-1) * (logits.log_softmax(-1) - clean.log_softmax(-1))).sum(-1)

    def is_right(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return (logits.argmax(-1) == clean.argmax(-1)).to(logits.dtype)


@dataclass(frozen=True)
class Likelihood(Metric):
    """The log probability of the answers, which a trace explains if it has no twin."""

    name = "log-prob"

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return logits.log_softmax(-1)[:, list(pair.answers)].logsumexp(-1)


class UserMetric(Metric):
    can_be_cached = False  # no key can tell what a function does
    is_signed = False

    def __init__(self, function: MetricFunction) -> None:
        self.function, self.name = function, getattr(function, "__name__", "a function")

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        values = [torch.as_tensor(self.function(run, pair.row)).to(logits) for run in logits]
        if values[0].numel() != 1:
            raise InputError("A metric function must return one number for logits [vocab].")
        return torch.stack(values).flatten()


METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        Contrast("logit-diff", lambda right, wrong: right.mean(-1) - wrong.mean(-1)),
        Contrast("logit-margin", lambda right, wrong: right.mean(-1) - wrong.amax(-1)),
        Contrast("log-sum-exp", lambda right, wrong: right.logsumexp(-1) - wrong.logsumexp(-1)),
        Contrast("prob-diff", lambda right, wrong: right.sum(-1) - wrong.sum(-1), True),
        Divergence(),
    )
}


def metric_of(metric: str | MetricFunction | Metric) -> Metric:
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
    wanted = "a task from load_task"

    name: str
    title: str
    pairs: tuple[Pair, ...]
    metric: str | MetricFunction | Metric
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
