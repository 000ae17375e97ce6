"""From final states to a task's metric."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..errors import InputError
from ..tasks.pair import CLEAN, Pair
from ..tasks.task import Task

Unembed = Callable[[Tensor, Tensor | None], Tensor]


def chosen_logits(logits: Tensor, columns: Tensor | None) -> Tensor:
    """Stands in for `Network.unembed` on the plain path, whose states are logits already."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if columns is None else logits[..., columns]


class Judge:
    """Scores runs of some pairs. It starts from their unpatched `states` [pair, side, width]."""

    def __init__(self, task: Task, pairs: Sequence[Pair], unembed: Unembed, states: Tensor) -> None:
        self.metric, self.pairs, self.unembed = task.scorer, pairs, unembed
        self.clean = [logits[CLEAN] for logits in self._logits(states)]
        # [pair, 3]: the clean metric, the corrupt metric, and whether the clean run is right.
        right = self.is_right(states[:, :1])
        if self.metric.peaks_on_clean:  # the clean run is always like itself, which says nothing
            right = torch.full_like(right, torch.nan)
        self.baseline = torch.cat([self(states), right], 1)

    def _logits(self, states: Tensor) -> Sequence[Tensor]:
        wanted = [self.metric.columns(pair) for pair in self.pairs]
        if None in wanted:  # in one product, which reads the large matrix once
            return self.unembed(states, None).unbind()
        columns = (torch.tensor(tokens, device=states.device) for tokens in wanted)
        return list(map(self.unembed, states.unbind(), columns))

    def __call__(self, states: Tensor) -> Tensor:
        """The metric [pair, run], from states [pair, run, width]."""
        return torch.stack([*map(self.metric.score, self.pairs, self._logits(states), self.clean)])

    def is_right(self, states: Tensor) -> Tensor:
        logits = self._logits(states)
        return torch.stack([*map(self.metric.is_right, self.pairs, logits, self.clean)])


def gradients(metric: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not metric.requires_grad:
        raise InputError("This needs the metric's gradient. Make the function return a tensor.")
    return torch.autograd.grad(metric.sum(), inputs)


def check_slope(task: Task, way_out: str) -> None:
    """Refuse to take a gradient on the clean run, where it would be 0."""
    if task.scorer.peaks_on_clean:
        raise InputError(
            f"The metric {task.scorer.name} peaks on the clean run, so its gradient there is 0. "
            f"Use {way_out}."
        )
