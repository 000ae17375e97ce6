"""Pairs of prompts, and the metrics that say how well a model answers them.

A *pair* is a clean prompt, and a corrupt twin with as many tokens that calls for another answer.

1. A run of the model ends in a *state* at the last position: the output of the final norm, which
   the unembedding turns into the logits of the next token.
2. A *metric* turns those logits into one number. Higher is better.
3. A `Judge` applies a metric to any number of runs of the same pairs. Its `baseline` is the
   metric of the clean and of the corrupt prompt in the unchanged model.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

CLEAN, CORRUPT = 0, 1  # their places on any axis that holds both prompts of a pair


@dataclass(frozen=True)
class Pair:
    """Two prompts, with the right and the wrong answers to the clean one. All are token ids."""

    clean: tuple[int, ...]
    corrupt: tuple[int, ...]
    answers: tuple[int, ...]
    wrong_answers: tuple[int, ...]
    # The row of the user's table that it came from. It is left out of the repr, which keys caches.
    row: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def mark(self) -> str:
        """A short hash of the two prompts, by which a stored result can recognise them."""
        return hashlib.sha256(repr((self.clean, self.corrupt)).encode()).hexdigest()[:12]

    @property
    def has_twin(self) -> bool:
        """False for a prompt that is studied alone, which is stored as its own twin."""
        return self.clean != self.corrupt

    @property
    def first_difference(self) -> int:
        """The first position at which the two prompts differ."""
        return [a == b for a, b in zip(self.clean, self.corrupt, strict=True)].index(False)


class Metric:
    """The base class of metrics.

    In each method, `logits` [run, token] belong to some runs of `pair`, and `clean` [token] to the
    unchanged model on the clean prompt. Both hold only the tokens that `columns` asks for.
    """

    name: str
    needs_answers = False  # it reads the pair's answers and wrong answers
    peaks_on_clean = False  # it measures likeness to the clean run, so its gradient there is 0
    is_signed = True  # a clean prompt should score above its twin; a user's function need not
    can_be_cached = True  # results may be stored on disk under `name`; a user's function may not

    def columns(self, pair: Pair) -> tuple[int, ...] | None:
        """Return the tokens whose logits it needs, or None for the whole vocabulary."""
        return None

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        """Return the metric of each run."""
        raise NotImplementedError

    def is_right(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        """Return 1 or 0 for each run, or NaN if the metric does not say what a right answer is."""
        return logits.new_full(logits.shape[:1], math.nan)


@dataclass(frozen=True)
class Contrast(Metric):
    """Sets the answers against the wrong answers. A run is right where this is above 0."""

    name: str
    contrast: Callable[[Tensor, Tensor], Tensor]  # of [run, answer] and [run, wrong answer]
    of_probabilities: bool = False  # `contrast` takes probabilities, and not logits
    needs_answers = True

    def columns(self, pair: Pair) -> tuple[int, ...] | None:
        return None if self.of_probabilities else pair.answers + pair.wrong_answers

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        values = logits
        if self.of_probabilities:
            values = logits.softmax(-1)[:, list(pair.answers + pair.wrong_answers)]
        right, wrong = values.tensor_split([len(pair.answers)], -1)
        return self.contrast(right, wrong)

    def is_right(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return (self.score(pair, logits, clean) > 0).to(logits.dtype)


class Divergence(Metric):
    """Minus KL(clean run || run). A run is right where its top token is the clean run's."""

    name = "kl"
    peaks_on_clean = True

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return (clean.softmax(-1) * (logits.log_softmax(-1) - clean.log_softmax(-1))).sum(-1)

    def is_right(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return (logits.argmax(-1) == clean.argmax(-1)).to(logits.dtype)


@dataclass(frozen=True)
class Likelihood(Metric):
    """The log probability of the answers. It serves a prompt that has an answer and no twin."""

    name = "log-prob"

    def score(self, pair: Pair, logits: Tensor, clean: Tensor) -> Tensor:
        return logits.log_softmax(-1)[:, list(pair.answers)].logsumexp(-1)


# The metrics that a task may name.
METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        Contrast("logit-diff", lambda right, wrong: right.mean(-1) - wrong.mean(-1)),
        Contrast("logit-margin", lambda right, wrong: right.mean(-1) - wrong.amax(-1)),
        Contrast("log-sum-exp", lambda right, wrong: right.logsumexp(-1) - wrong.logsumexp(-1)),
        Contrast(
            "prob-diff", lambda right, wrong: right.sum(-1) - wrong.sum(-1), of_probabilities=True
        ),
        Divergence(),
    )
}


class Baseline(NamedTuple):
    """How the unchanged model does on each pair. Every field is [pair]."""

    clean: Tensor  # the metric on the clean prompt
    corrupt: Tensor  # the metric on the corrupt prompt
    right: Tensor  # 1 if the clean prompt is answered rightly, 0 if not, NaN if that is undefined


class Judge:
    """Applies one metric to runs of some pairs.

    `states` [pair, clean or corrupt, width] are those of the unchanged model. `unembed(states)`
    returns every token's logit, and `unembed(states, columns)` only those of some token ids.
    """

    def __init__(
        self, metric: Metric, pairs: Sequence[Pair], unembed: Callable[..., Tensor], states: Tensor
    ) -> None:
        self.metric, self.pairs, self._unembed = metric, pairs, unembed
        self._clean_logits = [logits[CLEAN] for logits in self._logits(states)]
        scores = self.score(states)
        right = self.is_right(states[:, CLEAN, None])[:, 0]
        if metric.peaks_on_clean:  # the clean run is always like itself, which proves nothing
            right = torch.full_like(right, torch.nan)
        self.baseline = Baseline(scores[:, CLEAN], scores[:, CORRUPT], right)

    def of_pair(self, index: int) -> "Judge":
        """Return a judge of that one pair."""
        one, judge = slice(index, index + 1), copy.copy(self)
        judge.pairs, judge._clean_logits = self.pairs[one], self._clean_logits[one]
        judge.baseline = Baseline(*(values[one] for values in self.baseline))
        return judge

    def score(self, states: Tensor) -> Tensor:
        """Return the metric [pair, run] of the runs that ended in `states` [pair, run, width]."""
        each = map(self.metric.score, self.pairs, self._logits(states), self._clean_logits)
        return torch.stack(list(each))

    def is_right(self, states: Tensor) -> Tensor:
        """Return whether each of those runs gives a right answer, [pair, run]."""
        each = map(self.metric.is_right, self.pairs, self._logits(states), self._clean_logits)
        return torch.stack(list(each))

    def _logits(self, states: Tensor) -> Sequence[Tensor]:
        """Return for each pair the logits [run, token] that the metric asks for."""
        wanted = [self.metric.columns(pair) for pair in self.pairs]
        if None in wanted:  # one product for all pairs reads the large unembedding only once
            return self._unembed(states).unbind()
        columns = (torch.tensor(tokens, device=states.device) for tokens in wanted)
        return list(map(self._unembed, states.unbind(), columns))
