"""A task: pairs of clean and corrupt prompts, and a metric read at their last position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError
from ..models.model import Model
from ..models.network import Network
from ..storage.files import PathLike

CustomMetric = Callable[[Tensor, dict[str, Any]], Any]  # logits [vocab] and the row -> a number

# Each takes the logits (for prob-diff, the probabilities) of the answers and the wrong answers.
METRICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "logit-diff": lambda right, wrong: right.mean(-1) - wrong.mean(-1),
    "logit-margin": lambda right, wrong: right.mean(-1) - wrong.amax(-1),
    "prob-diff": lambda right, wrong: right.sum(-1) - wrong.sum(-1),
}


@dataclass(frozen=True)
class Pair:
    """Token ids. The repr holds all that a built-in metric depends on, so it can key a cache."""

    clean: tuple[int, ...]
    corrupt: tuple[int, ...]
    answers: tuple[int, ...]
    wrong_answers: tuple[int, ...]
    row: dict[str, Any] = field(repr=False, compare=False)  # as text, with the file's other columns

    @property
    def first_difference(self) -> int:
        return [a == b for a, b in zip(self.clean, self.corrupt, strict=True)].index(False)


@dataclass(frozen=True, repr=False)
class Task:
    name: str
    title: str
    pairs: tuple[Pair, ...]
    metric: str | CustomMetric
    bos: bool
    vocabulary_digest: str

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, part: int | slice) -> "Task":
        pairs = self.pairs[part] if isinstance(part, slice) else (self.pairs[part],)
        return replace(self, pairs=pairs)

    def __repr__(self) -> str:
        metric = getattr(self.metric, "__name__", self.metric)
        return f"<Task {self.name}: {len(self)} prompt pairs, metric {metric}>"

    def to_frame(self) -> pd.DataFrame:
        columns = ["clean", "corrupt", "answers", "wrong_answers"]
        return pd.DataFrame([pair.row for pair in self.pairs], columns=columns)

    def cacheable(self, cache: PathLike | None) -> PathLike | None:
        """No key can tell what a metric function does, so its results are never cached."""
        return cache if isinstance(self.metric, str) else None

    def from_logits(self, pair: Pair, logits: Tensor) -> Tensor:
        """The metric of each run, from its last position's logits [run, vocab]."""
        if not isinstance(self.metric, str):
            values = [torch.as_tensor(self.metric(run, pair.row)).to(logits) for run in logits]
            if values[0].numel() != 1:
                raise InputError("A metric function must return one number for logits [vocab].")
            return torch.stack(values).flatten()
        scores = logits.softmax(-1) if self.metric == "prob-diff" else logits
        right, wrong = scores[:, list(pair.answers)], scores[:, list(pair.wrong_answers)]
        return METRICS[self.metric](right, wrong)

    def from_hidden(self, network: Network, pairs: Sequence[Pair], hidden: Tensor) -> Tensor:
        """The metric [pair, run], from normalised final states [pair, run, width]."""
        if not isinstance(self.metric, str) or self.metric == "prob-diff":
            logits = network.unembed(hidden).unbind()
            return torch.stack(
                [self.from_logits(*both) for both in zip(pairs, logits, strict=True)]
            )
        values = []
        for pair, states in zip(pairs, hidden.unbind(), strict=True):
            columns = torch.tensor(pair.answers + pair.wrong_answers, device=states.device)
            right, wrong = network.unembed(states, columns).tensor_split([len(pair.answers)], -1)
            values.append(METRICS[self.metric](right, wrong))
        return torch.stack(values)


def check_fit(model: Model, task: Task) -> None:
    """Refuse arguments in the wrong order, and a task made for another tokenizer."""
    if not isinstance(model, Model) or not isinstance(task, Task):
        raise InputError(
            f"Expected a model from load_model, then a task from load_task; got a "
            f"{type(model).__name__} and a {type(task).__name__}."
        )
    if not task.pairs:
        raise InputError(f"This part of the task {task.name!r} is empty. Keep at least one pair.")
    if model.vocabulary_digest != task.vocabulary_digest:
        raise InputError(
            f"The task {task.name!r} was made for another tokenizer than that of {model.name}. "
            "Load it again for this model."
        )
    model.check_length(max(len(pair.clean) for pair in task.pairs))


def stack_pairs(pairs: Sequence[Pair], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids [clean or corrupt, pair, pos] and each pair's last position.

    Padding goes on the right, where causal attention keeps it from reaching any real token.
    """
    width = max(len(pair.clean) for pair in pairs)
    rows = [[ids + (0,) * (width - len(ids)) for ids in (p.clean, p.corrupt)] for p in pairs]
    last = torch.tensor([len(pair.clean) - 1 for pair in pairs], device=device)
    return torch.tensor(rows, device=device).transpose(0, 1), last
