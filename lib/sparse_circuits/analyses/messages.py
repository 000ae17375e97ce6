"""Running one prompt with only some of its attention edges live.

A head's output at a query is a sum of messages, z[q] = sum over k of P[q, k] * V[k], one for each
attention edge. A live attention edge sends the message that the run itself computes, with its own
pattern and gate. Every other one sends its message from the corrupt run, or nothing under the
zero ablation. MLPs are recomputed. With no twin, attention edges to BOS are always live.

An attention edge's score is the metric's gradient for a mask on it, averaged over masks between
all-off and the live set. In that gradient a gate is as soft as in training, so that it also sees
effects that work by opening one.

A position that no live attention edge can change is the same in every run, so it is run only once.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.attention import Layout, Projections, soft_gradients, ungrouped
from ..core.counts import WITHIN
from ..core.metrics import CLEAN, CORRUPT, Pair
from ..core.run import as_array, gradients
from ..core.sites import Hook, Hooks, Tape
from ..core.sweep import Parts, Resolution, Sets
from ..models.model import Model
from ..support.checks import Grid, PathLike, Share, Whole
from ..support.errors import InputError
from ..support.runtime import analysis, batch_size, check_room, in_batches
from ..tasks.task import Task
from .cache import Arrays
from .recorders import Recorder
from .scores import check_able
from .sweeps import EDGE_GRID, GainCurve, gain_curve, orders_by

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


class Restoration(NamedTuple):
    """A seeded draw of the attention edges that are live besides a set, closed ones included."""

    share: float
    seed: int = 0


ALONE = Restoration(0)


class AttentionEdges(Parts):
    """One pair's attention edges. A set of them indexes `edges`, those that could matter."""

    def __init__(self, experiment: Recorder[Any], pair: Pair, every: bool = False) -> None:
        run = experiment.run([pair], ["pattern", "projections"])
        self.run, self.judge, self.recorder = run, run.judge, experiment
        patterns = run.values.pop("pattern").stack(1)[:, :, 0]  # [side, layer, head, query, key]
        self.patterns = patterns[CLEAN]
        self.other_patterns = patterns[CORRUPT] * (experiment.ablation_name == "corrupt")
        both, heads = run.values.pop("projections").values(), run.network.shape[1]
        self.other_values = [ungrouped(p.v[CORRUPT, 0], heads).transpose(0, 1) for p in both]
        # A gate that is closed on both prompts can still open in a run that mixes them. But a
        # trace should be made of what one of the two really does, so those count only on request.
        could_matter = (self.patterns != 0) | (self.other_patterns != 0)
        could_matter |= run.layout.visible & every
        could_matter[-1, :, :-1] = False  # after the last layer, only the last position is read
        self.always = (run.layout.keys[0] == 0) & (not pair.has_twin)  # [key]
        self.off = run.ids.new_zeros(0)  # places that no set and no restoration makes live
        self.edges = (could_matter & ~self.always).flatten().nonzero()[:, 0]

        # Each layer's keys and values where a position is not run. They are the clean run's before
        # the start, and from there on those of the run with nothing live.
        self.frozen = dict(enumerate(inputs.at(slice(1)) for inputs in both))
        rows, frozen = torch.arange(self.patterns.shape[2], device=self.patterns.device), Tape()
        states = self.masked(self.masks([np.arange(0)], rows), rows, {"projections": frozen})
        self.frozen = frozen
        self.none, self.all = float(run.judge.score(states)), float(run.judge.baseline.clean)

    def __len__(self) -> int:
        return len(self.edges)

    def places(self, chosen: np.ndarray) -> np.ndarray:
        """[edge, 4]: layer, head, query and key."""
        layer, head, row, key = np.unravel_index(
            self.edges.cpu().numpy()[chosen], self.patterns.shape
        )
        return np.column_stack([layer, head, self.run.start + row, key])

    def switch_off(self, chosen: np.ndarray) -> None:
        self.off = self.edges[chosen]

    def rows(self, sets: Sets, others: Sequence[Restoration] = ()) -> Tensor:
        """The positions, counted from the run's start, that `sets` need run."""
        queries, keys = self.patterns.shape[2:]
        if any(other.share for other in others):
            return torch.arange(queries, device=self.edges.device)
        live = self.edges[np.unique(np.concatenate(sets))]
        rows = torch.cat([live // keys % queries, live.new_tensor([queries - 1])]).unique()
        if self.always.any():  # a later position's weight on BOS depends on all earlier keys
            return torch.arange(int(rows[0]), queries, device=rows.device)
        return rows

    def masks(self, sets: Sets, rows: Tensor, others: Sequence[Restoration] = ()) -> Tensor:
        """[layer, run, 1, head, row, key], with a restoration for each set if there are any."""
        masks = self.patterns.new_zeros(len(sets), self.patterns.numel())
        for mask, (share, seed) in zip(masks, others, strict=False):
            if share:
                rng = torch.Generator().manual_seed(seed)
                mask.copy_(torch.rand(len(mask), generator=rng) < share)
        for mask, chosen in zip(masks, sets, strict=True):
            mask[self.edges[chosen]], mask[self.off] = 1, 0
        return masks.view(len(sets), 1, *self.patterns.shape)[..., rows, :].movedim(2, 0)

    def masked(self, masks: Any, rows: Tensor, *hooks: Hooks) -> Tensor:
        """The last position's final states [1, run, width], from each layer's mask."""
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

        def live_only(layer: int, pattern: Tensor) -> Tensor:
            return pattern * masks[layer].masked_fill(self.always, 1)

        masking: dict[str, Hook] = {
            "projections": among_frozen,
            "pattern": live_only,
            "z": add_others,
        }
        if self.recorder.ablation_name == "zero":
            del masking["z"]
        resid = run.embedded[:1, :, rows].expand(runs, -1, -1, -1)
        layout = Layout(queries[:, rows], keys, visible[:, :, rows])
        return run.network.run(resid, layout, masking, *hooks)[:, :, -1].transpose(0, 1)

    @property
    def runs_at_once(self) -> int:
        return batch_size(self.patterns.device, 8 * self.patterns.numel() + self._run_bytes)

    def states(self, sets: Sets, others: Sequence[Restoration] = ()) -> Tensor:
        def work(part: slice) -> Tensor:
            rows = self.rows(sets[part], others[part])
            return self.masked(self.masks(sets[part], rows, others[part]), rows).clone()

        return torch.cat(list(in_batches(work, len(sets), self.runs_at_once)), 1)

    def states_without(self, removed: np.ndarray) -> Tensor:
        """With every attention edge live but those."""
        rows = self.rows([removed], [Restoration(1)])
        return self.masked(1 - self.masks([removed], rows), rows)

    def mask_gradients(
        self, masks: Tensor, rows: Tensor, objective: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        """For each of `edges`: the gradient of `objective(states, runs)`, summed over runs."""

        def work(part: slice) -> Tensor:
            with torch.enable_grad():
                leaves = [mask[part].clone().requires_grad_() for mask in masks]
                states = self.masked(leaves, rows, soft_gradients())
                grads = gradients(objective(states, part), leaves)
            return torch.cat([grad.sum(0) for grad in grads])

        total = torch.zeros_like(self.patterns)
        each = 40 * self.patterns.numel() + len(self.patterns) * self._run_bytes
        for grads in in_batches(work, masks.shape[1], batch_size(total.device, each)):
            total[:, :, rows] += grads
        return total.flatten()[self.edges]

    def gradients(self, live: np.ndarray, points: int) -> np.ndarray:
        """Of each of `edges` whose query is run. The live ones' add up to about their gain."""
        levels, rows = (torch.arange(points) + 0.5) / points, self.rows([live])
        masks = levels.to(self.patterns).view(-1, 1, 1, 1, 1) * self.masks([live], rows)
        total = self.mask_gradients(masks, rows, lambda states, _: self.run.judge.score(states))
        return as_array(total) / points

    @property
    def _run_bytes(self) -> int:
        return 100 * self.run.embedded[0].numel()


class AttentionEdgeRecorder(Recorder[AttentionEdges]):
    unit = "attention edges"
    resolution = Resolution(points=6, within=WITHIN)

    def parts(self, pairs: Sequence[Pair]) -> Iterable[AttentionEdges]:
        return (AttentionEdges(self, pair) for pair in pairs)

    def most(self) -> int:
        length = self.task.length
        return math.prod(self.model.shape) * length * (length + 1) // 2


class TraceRecorder(AttentionEdgeRecorder):
    needs_twins = False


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
    recorder = AttentionEdgeRecorder(model, task, ablation, cache=cache)
    check_size(model, task)
    check_able(model, task, force, cache)

    def rank(edges: AttentionEdges) -> Arrays:
        return {"helps": edges.gradients(np.arange(len(edges)), POINTS)[None]}

    helps = [found["helps"] for found in recorder.map_parts("Ranking", rank)]
    orders = orders_by(ranking, helps, seed)
    return gain_curve(recorder, orders, ranking, grid or EDGE_GRID, threshold, force)
