"""Running one prompt with only some of its attention edges live.

A head's output at a query is a sum of messages, z[q] = sum over k of P[q, k] * V[k], one for each
attention edge. A live attention edge sends the message that the run itself computes, with its own
pattern and gate. Every other one sends its message from the corrupt run, or nothing under the
zero ablation. MLPs are recomputed.

An attention edge's score is the metric's gradient for a mask on it, averaged over masks between
all-off and the live set. In that gradient a gate is as soft as in training, so that it also sees
effects that work by opening one.
"""

import numpy as np
import torch
from torch import Tensor

from ...errors import check_choice
from ...models.attention import ungrouped
from ...models.hardware import batch_size, in_batches
from ...models.network import Network
from ...models.sites import Tape
from ...tasks.pair import CLEAN, CORRUPT, Pair
from ...tasks.task import Task
from ..chunks import as_array
from ..judge import gradients
from ..runs import Runs


class Messages(Runs):
    """A set of attention edges is an array of indices into `edges`, those that could matter."""

    def __init__(self, network: Network, task: Task, pair: Pair, ablation: str) -> None:
        check_choice("ablation of attention edges", ablation, ["corrupt", "zero"])
        start = pair.first_difference if ablation == "corrupt" else int(task.bos)
        super().__init__(network, task, [pair], start, ["pattern", "projections"])
        patterns = self.recorded.pop("pattern").stack(1)[:, :, 0]  # [side, layer, head, query, key]
        self.patterns = patterns[CLEAN]
        self.other_patterns = patterns[CORRUPT] * (ablation == "corrupt")
        self.other_values = [
            ungrouped(inputs.v[CORRUPT, 0], network.shape[1]).transpose(0, 1)
            for inputs in self.recorded.pop("projections").values()
        ]
        # A gate that is closed on both prompts can still open in a run that mixes them, but a
        # trace should be made of what one of the two prompts really does.
        could_matter = (self.patterns != 0) | (self.other_patterns != 0)
        could_matter[-1, :, :-1] = False  # after the last layer, only the last position is read
        self.edges = could_matter.flatten().nonzero()[:, 0]
        self.none, self.all = self.metrics([np.arange(0)])[0], float(self.judge.baseline[0, CLEAN])

    def places(self, chosen: np.ndarray) -> np.ndarray:
        """[edge, 4]: layer, head, query and key."""
        flat = self.edges.cpu().numpy()[chosen]
        return np.column_stack(np.unravel_index(flat, self.patterns.shape)) + np.array(
            [0, 0, self.start, 0]
        )

    def _masks(self, sets: list[np.ndarray]) -> Tensor:
        masks = self.patterns.new_zeros(len(sets), self.patterns.numel())
        for mask, chosen in zip(masks, sets, strict=True):
            mask[self.edges[chosen]] = 1
        return masks.view(len(sets), 1, *self.patterns.shape)

    def _metric(self, masks: list[Tensor]) -> Tensor:
        """[run], from each layer's mask [run, 1, head, query, key]."""
        gate_logits = Tape()

        def soften(layer: int, is_open: Tensor) -> Tensor:
            soft = gate_logits.pop(layer).sigmoid()
            return is_open + (soft - soft.detach())

        def add_others(layer: int, z: Tensor) -> Tensor:
            others = (1 - masks[layer]) * self.other_patterns[layer]
            return z + (others.to(z.dtype) @ self.other_values[layer]).transpose(-2, -3)

        hooks = {"gate_logits": gate_logits, "open": soften} if masks[0].requires_grad else {}
        embedded = self.embedded[:1].expand(len(masks[0]), -1, -1, -1)
        states = self.states(embedded, pattern=lambda i, p: p * masks[i], z=add_others, **hooks)
        return self.judge(states)[0]

    def metrics(self, sets: list[np.ndarray]) -> np.ndarray:
        """The metric with only each set live."""

        def work(part: slice) -> np.ndarray:
            return as_array(self._metric(list(self._masks(sets[part]).unbind(2))))

        size = batch_size(self.network.device, 8 * self.patterns.numel() + self._run_bytes)
        return np.concatenate(list(in_batches(work, len(sets), size)))

    def scores(self, live: np.ndarray, points: int) -> np.ndarray:
        """Of every one of `edges`. Those of the live set add up to about its gain in the metric."""
        levels, whole = (torch.arange(points) + 0.5) / points, self._masks([live])

        def work(part: slice) -> np.ndarray:
            masks = levels[part].to(whole).view(-1, *[1] * 5) * whole
            with torch.enable_grad():
                leaves = [mask.requires_grad_() for mask in masks.unbind(2)]
                slopes = gradients(self._metric(leaves), leaves)
            return as_array(torch.cat([slope.sum(0) for slope in slopes]).flatten()[self.edges])

        each = 40 * self.patterns.numel() + len(self.patterns) * self._run_bytes
        return np.sum([*in_batches(work, points, batch_size(whole.device, each))], 0) / points

    @property
    def _run_bytes(self) -> int:
        return 100 * self.embedded[0].numel()
