"""Metrics: how the logits at a prompt's last position become one number. Higher is better."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .pair import Pair

MetricFunction = Callable[[Tensor, dict[str, Any]], Any]  # logits [vocab] and the row -> a number


class Metric:
    """In each method, `logits` are [run, column], and `clean` [column] are the clean run's."""

    name: str
    needs_answers = False
    peaks_on_clean = False  # it measures likeness to the clean run, and so has no slope there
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


def metric_of(metric: str | MetricFunction) -> Metric:
    return METRICS[metric] if isinstance(metric, str) else UserMetric(metric)
