"""Running one prompt with only some of its attention edges live.

A head's output at a query is a sum of messages, z[q] = sum over k of P[q, k] * V[k], one for each
attention edge. A live attention edge sends the message that the run itself computes, with its own
pattern and gate. Every other one sends its message from the corrupt run, or nothing under the
zero ablation. MLPs are recomputed.

An attention edge's score is the metric's gradient for a mask on it, averaged over masks between
all-off and the live set. In that gradient a gate is as soft as in training, so that it also sees
effects that work by opening one.

A position at which no live attention edge ends is the same in every run, so it is run only once.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..cache import Arrays, as_array
from ..checks import Grid, PathLike, Share, Whole
from ..curves import WITHIN
from ..errors import InputError
from ..model.attention import Layout, Projections, ungrouped
from ..model.gates import soft_gradients
from ..model.model import Model
from ..model.sites import Hooks, Tape
from ..runtime import analysis, batch_size, check_room, in_batches
from ..tasks.task import CLEAN, CORRUPT, Pair, Task
from .experiment import Experiment, PairRun, check_able, gradients
from .parts import GainCurve, Parts, Sets, ranked_by, sweep

MessageAblation = Literal["corrupt", "zero"]
MOST_PAIRS = 40_000_000  # of a query and a key, over all heads: 527 tokens in GPT-2
BYTES_PER_PAIR = 100  # at the peak
POINTS = 4  # masks over which a reported gradient is averaged


def check_size(model: Model, task: Task) -> None:
    heads = math.prod(model.shape)
    if (pairs := heads * task.length**2) > MOST_PAIRS:
        raise InputError(
            f"A prompt of {task.length:,} tokens is over the limit for tracing {model.name}, which "
            f"is {math.isqrt(MOST_PAIRS // heads):,}. Use a shorter one."
        )
    check_room("Tracing", BYTES_PER_PAIR * pairs, model.device, "Use a shorter prompt.")


class AttentionEdges(Parts):
    """One pair's attention edges. A set of them indexes `edges`, those that could matter."""

    unit, points, within = "attention edges", 6, WITHIN

    def __init__(self, experiment: Experiment, pair: Pair, every: bool = False) -> None:
        super().__init__(run := PairRun(experiment, [pair], ["pattern", "projections"]))
        patterns = run.values.pop("pattern").stack(1)[:, :, 0]  # [side, layer, head, query, key]
        self.patterns = patterns[CLEAN]
        self.other_patterns = patterns[CORRUPT] * (experiment.ablation == "corrupt")
        both, heads = run.values.pop("projections").values(), run.network.shape[1]
        self.other_values = [ungrouped(p.v[CORRUPT, 0], heads).transpose(0, 1) for p in both]
        # A gate that is closed on both prompts can still open in a run that mixes them. But a
        # trace should be made of what one of the two really does, so those count only on request.
        could_matter = (self.patterns != 0) | (self.other_patterns != 0)
        could_matter |= run.layout.visible & every
        could_matter[-1, :, :-1] = False  # after the last layer, only the last position is read
        self.edges = could_matter.flatten().nonzero()[:, 0]

        # Each layer's keys and values where a position is not run. They are the clean run's before
        # the start, and from there on those of the run with nothing live.
        self.frozen = dict(enumerate(inputs.at(slice(1)) for inputs in both))
        rows, frozen = torch.arange(self.patterns.shape[2], device=self.patterns.device), Tape()
        states = self._states(self._masks([np.arange(0)], rows), rows, {"projections": frozen})
        self.frozen = frozen
        self.none, self.all = float(run.metric(states)), float(run.baseline[0, CLEAN])

    @classmethod
    def record(cls, experiment: Experiment, pairs: Sequence[Pair]) -> Iterable["AttentionEdges"]:
        return (cls(experiment, pair) for pair in pairs)

    @classmethod
    def most(cls, experiment: Experiment) -> int:
        length = experiment.task.length
        return math.prod(experiment.model.shape) * length * (length + 1) // 2

    def __len__(self) -> int:
        return len(self.edges)

    def places(self, chosen: np.ndarray) -> np.ndarray:
        """[edge, 4]: layer, head, query and key."""
        layer, head, row, key = np.unravel_index(
            self.edges.cpu().numpy()[chosen], self.patterns.shape
        )
        return np.column_stack([layer, head, self.run.start + row, key])

    def _rows(self, sets: Sets) -> Tensor:
        """The positions, counted from the run's start, that `sets` need run."""
        queries, keys = self.patterns.shape[2:]
        live = self.edges[np.unique(np.concatenate(sets))]
        return torch.cat([live // keys % queries, live.new_tensor([queries - 1])]).unique()

    def _masks(self, sets: Sets, rows: Tensor) -> Tensor:
        """[layer, run, 1, head, row, key]"""
        masks = self.patterns.new_zeros(len(sets), self.patterns.numel())
        for mask, chosen in zip(masks, sets, strict=True):
            mask[self.edges[chosen]] = 1
        return masks.view(len(sets), 1, *self.patterns.shape)[..., rows, :].movedim(2, 0)

    def _states(self, masks: Any, rows: Tensor, *hooks: Hooks) -> Tensor:
        """[1, run, width], from each layer's mask."""
        run, runs = self.run, len(masks[0])
        queries, keys, visible = run.layout

        def among_frozen(layer: int, fresh: Projections) -> Projections:
            for name in ("k", "v", "key_term"):
                if (frozen := getattr(self.frozen[layer], name)) is not None:
                    frozen = frozen.expand(runs, *frozen.shape[1:])
                    whole = frozen.index_copy(2, run.start + rows, getattr(fresh, name))
                    fresh = fresh._replace(**{name: whole})
            return fresh

        def add_others(layer: int, z: Tensor) -> Tensor:
            others = (1 - masks[layer]) * self.other_patterns[layer, :, rows]
            return z + (others.to(z.dtype) @ self.other_values[layer]).transpose(-2, -3)

        masking: Hooks = {
            "projections": among_frozen,
            "pattern": lambda layer, pattern: pattern * masks[layer],
            "z": add_others,
        }
        resid = run.embedded[:1, :, rows].expand(runs, -1, -1, -1)
        layout = Layout(queries[:, rows], keys, visible[:, :, rows])
        return run.network.run(resid, layout, masking, *hooks)[:, :, -1].transpose(0, 1)

    def states(self, sets: Sets) -> Tensor:
        def work(part: slice) -> Tensor:
            rows = self._rows(sets[part])
            return self._states(self._masks(sets[part], rows), rows).clone()

        size = batch_size(self.patterns.device, 8 * self.patterns.numel() + self._run_bytes)
        return torch.cat(list(in_batches(work, len(sets), size)), 1)

    def gradients(self, live: np.ndarray, points: int) -> np.ndarray:
        """Of each of `edges` whose query is run. The live ones' add up to about their gain."""
        levels, rows = (torch.arange(points) + 0.5) / points, self._rows([live])
        whole, total = self._masks([live], rows), torch.zeros_like(self.patterns)

        def work(part: slice) -> Tensor:
            masks = levels[part].to(whole).view(-1, 1, 1, 1, 1) * whole
            with torch.enable_grad():
                leaves = [mask.requires_grad_() for mask in masks.unbind()]
                states = self._states(leaves, rows, soft_gradients())
                grads = gradients(self.run.metric(states), leaves)
            return torch.cat([grad.sum(0) for grad in grads])

        each = 40 * self.patterns.numel() + len(self.patterns) * self._run_bytes
        for grads in in_batches(work, points, batch_size(whole.device, each)):
            total[:, :, rows] += grads
        return as_array(total.flatten()[self.edges]) / points

    @property
    def _run_bytes(self) -> int:
        return 100 * self.run.embedded[0].numel()


@analysis
def attention_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: Share = 0.9,
    ranking: Literal["per-prompt", "signed", "random"] = "per-prompt",
    ablation: MessageAblation = "corrupt",
    grid: Grid | None = None,
    seed: Whole = 0,
    force: bool = False,
    cache: PathLike | None = None,
) -> GainCurve:
    """The explained effect against the number of attention edges kept.

    Each prompt ranks its attention edges once, with all of them live. A trace scores them again as
    it drops them, and so needs fewer.
    """
    experiment = Experiment(model, task, ablation, packs=False, cache=cache)
    check_size(model, task)
    check_able(model, task, force, cache)

    def rank(edges: AttentionEdges, _: None) -> Arrays:
        return {"helps": edges.gradients(np.arange(len(edges)), POINTS)[None]}

    helps = [found["helps"] for found in AttentionEdges.map(experiment, "Ranking", rank)]
    options: Any = {"ranking": ranking, "grid": grid or 24, "threshold": threshold, "force": force}
    return sweep(AttentionEdges, experiment, ranked_by(ranking, helps, seed), **options)
