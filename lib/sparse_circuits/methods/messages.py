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
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..cache import Arrays, as_array, map_items, stacked
from ..checks import Grid, PathLike, Share
from ..curves import WITHIN
from ..errors import InputError, refuse_unless
from ..model.block import Layout, Projections, ungrouped
from ..model.gates import soft_gradients
from ..model.model import Model
from ..model.network import Network
from ..model.sites import Tape
from ..run import Runs, gradients
from ..runtime import analysis, batch_size, check_room, in_batches
from ..tasks.task import CLEAN, CORRUPT, Pair, Task, check_fit
from .parts import GainCurve, as_scores, check_able, geometric, mean_gain, refined

MessageAblation = Literal["corrupt", "zero"]
MOST_PAIRS = 40_000_000  # of a query and a key, over all heads: 527 tokens in GPT-2
BYTES_PER_PAIR = 100


def check_size(model: Model, task: Task) -> None:
    heads = math.prod(model.shape)
    if (pairs := heads * task.length**2) > MOST_PAIRS:
        raise InputError(
            f"A prompt of {task.length:,} tokens is over the limit for tracing {model.name}, which "
            f"is {math.isqrt(MOST_PAIRS // heads):,}. Use a shorter one."
        )
    check_room("Tracing", BYTES_PER_PAIR * pairs, model.device, "Use a shorter prompt.")


class Messages(Runs):
    """A set of attention edges is an array of indices into `edges`, those that could matter."""

    def __init__(
        self, network: Network, task: Task, pair: Pair, ablation: str, every: bool = False
    ) -> None:
        start = pair.first_difference if ablation == "corrupt" else int(task.bos)
        super().__init__(network, task, [pair], start, ["pattern", "projections"])
        patterns = self.recorded.pop("pattern").stack(1)[:, :, 0]  # [side, layer, head, query, key]
        self.patterns = patterns[CLEAN]
        self.other_patterns = patterns[CORRUPT] * (ablation == "corrupt")
        both = self.recorded.pop("projections").values()
        heads = network.shape[1]
        self.other_values = [ungrouped(p.v[CORRUPT, 0], heads).transpose(0, 1) for p in both]
        # A gate that is closed on both prompts can still open in a run that mixes them. But a
        # trace should be made of what one of the two really does, so those count only on request.
        could_matter = (self.patterns != 0) | (self.other_patterns != 0)
        could_matter |= self.layout.visible & every
        could_matter[-1, :, :-1] = False  # after the last layer, only the last position is read
        self.edges = could_matter.flatten().nonzero()[:, 0]

        # Each layer's keys and values where a position is not run. They are the clean run's before
        # `start`, and from there on those of the run with nothing live.
        self.resting = dict(enumerate(inputs.at(slice(1)) for inputs in both))
        rows, resting = torch.arange(self.patterns.shape[2], device=network.device), Tape()
        self.none = float(self._metric(self._masks([np.arange(0)], rows), rows, resting))
        self.resting, self.all = resting, float(self.judge.baseline[0, CLEAN])

    def places(self, chosen: np.ndarray) -> np.ndarray:
        """[edge, 4]: layer, head, query and key."""
        layer, head, row, key = np.unravel_index(
            self.edges.cpu().numpy()[chosen], self.patterns.shape
        )
        return np.column_stack([layer, head, self.start + row, key])

    def _rows(self, sets: list[np.ndarray]) -> Tensor:
        """The positions, counted from `start`, that `sets` need run."""
        queries, keys = self.patterns.shape[2:]
        live = self.edges[np.unique(np.concatenate(sets))]
        return torch.cat([live // keys % queries, live.new_tensor([queries - 1])]).unique()

    def _masks(self, sets: list[np.ndarray], rows: Tensor) -> Tensor:
        """[layer, run, 1, head, row, key]"""
        masks = self.patterns.new_zeros(len(sets), self.patterns.numel())
        for mask, chosen in zip(masks, sets, strict=True):
            mask[self.edges[chosen]] = 1
        return masks.view(len(sets), 1, *self.patterns.shape)[..., rows, :].movedim(2, 0)

    def _metric(self, masks: Any, rows: Tensor, keep: Tape | None = None) -> Tensor:
        """Of each run, from each layer's mask."""
        runs, (queries, keys, visible) = len(masks[0]), self.layout

        def among_resting(layer: int, fresh: Projections) -> Projections:
            for name in ("k", "v", "key_term"):
                if (resting := getattr(self.resting[layer], name)) is not None:
                    resting = resting.expand(runs, *resting.shape[1:])
                    whole = resting.index_copy(2, self.start + rows, getattr(fresh, name))
                    fresh = fresh._replace(**{name: whole})
            if keep is not None:
                keep[layer] = fresh
            return fresh

        def add_others(layer: int, z: Tensor) -> Tensor:
            others = (1 - masks[layer]) * self.other_patterns[layer, :, rows]
            return z + (others.to(z.dtype) @ self.other_values[layer]).transpose(-2, -3)

        states = self.network.run(
            self.embedded[:1, :, rows].expand(runs, -1, -1, -1),
            Layout(queries[:, rows], keys, visible[:, :, rows]),
            projections=among_resting,
            pattern=lambda layer, pattern: pattern * masks[layer],
            z=add_others,
            **(soft_gradients() if masks[0].requires_grad else {}),
        )
        return self.judge(states[:, :, -1].transpose(0, 1))[0]

    def metrics(self, sets: list[np.ndarray]) -> np.ndarray:
        """The metric with only each set live."""

        def work(part: slice) -> np.ndarray:
            rows = self._rows(sets[part])
            return as_array(self._metric(self._masks(sets[part], rows), rows))

        size = batch_size(self.network.device, 8 * self.patterns.numel() + self._run_bytes)
        return np.concatenate(list(in_batches(work, len(sets), size)))

    def scores(self, live: np.ndarray, points: int) -> np.ndarray:
        """Of each of `edges` whose query is run. The live ones' add up to about their gain."""
        levels, rows = (torch.arange(points) + 0.5) / points, self._rows([live])
        whole, total = self._masks([live], rows), torch.zeros_like(self.patterns)

        def work(part: slice) -> Tensor:
            masks = levels[part].to(whole).view(-1, 1, 1, 1, 1) * whole
            with torch.enable_grad():
                leaves = [mask.requires_grad_() for mask in masks.unbind()]
                slopes = gradients(self._metric(leaves, rows), leaves)
            return torch.cat([slope.sum(0) for slope in slopes])

        each = 40 * self.patterns.numel() + len(self.patterns) * self._run_bytes
        for slopes in in_batches(work, points, batch_size(whole.device, each)):
            total[:, :, rows] += slopes
        return as_array(total.flatten()[self.edges]) / points

    @property
    def _run_bytes(self) -> int:
        return 100 * self.embedded[0].numel()


# The explained effect against the number of attention edges kept.
#
# Each prompt ranks its attention edges once, by absolute score with all of them live. A trace
# scores them again as it drops them, and so needs fewer.

POINTS = 4  # masks over which a gradient is averaged


@analysis
def attention_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: Share = 0.9,
    ranking: Literal["per-prompt"] = "per-prompt",
    ablation: MessageAblation = "corrupt",
    grid: Grid | None = None,
    force: bool = False,
    cache: PathLike | None = None,
) -> GainCurve:
    """At about `grid` sizes, and finer where the mean crosses `threshold`."""
    check_fit(model, task)
    check_size(model, task)
    check_able(model, task, force, cache)

    def on_pairs(
        what: str, work: Callable[[Messages, Pair], Arrays], runs: Sequence[int]
    ) -> list[Arrays]:
        return map_items(
            f"{what} attention edges, {task.name}, {model.name}",
            model,
            task.pairs,
            lambda some: [work(Messages(model.network, task, p, ablation), p) for p in some],
            chunk=1,
            method=(what, ablation, runs),
            task=task,
            cache=cache,
        )

    def rank(messages: Messages, _: Pair) -> Arrays:
        scores = messages.scores(np.arange(len(messages.edges)), POINTS)
        return {
            "order": np.argsort(-abs(scores), kind="stable").astype(np.int32),
            "baseline": as_array(messages.judge.baseline[0]),
            "none": np.array(messages.none),
        }

    ranked = on_pairs("Ranking", rank, range(2 * POINTS))
    orders = {pair: found["order"] for pair, found in zip(task.pairs, ranked, strict=True)}
    scores, none = as_scores(model, task, stacked(ranked, "baseline")), stacked(ranked, "none")
    gains = scores.clean - none

    def measure(counts: np.ndarray) -> np.ndarray:
        def keep(messages: Messages, pair: Pair) -> Arrays:  # many counts exceed a sparse model's
            sizes, which = np.unique(counts.clip(max=len(orders[pair])), return_inverse=True)
            return {"kept": messages.metrics([orders[pair][:size] for size in sizes])[which]}

        kept = stacked(on_pairs("Keeping", keep, counts.tolist()), "kept")
        return (kept - none[:, None]) / mean_gain(gains)

    x = geometric(math.prod(model.shape) * task.length * (task.length + 1) // 2, grid or 24)
    x, values = refined(x, measure(x), measure, threshold, points=6, within=WITHIN)
    prompts = np.arange(len(task))
    curve = GainCurve(
        model.name,
        "attention edges",
        x,
        values,
        prompts,
        len(task),
        scores,
        gains,
        ablation,
        source=task.identity,
        threshold=threshold,
    )
    refuse_unless(force, curve.doubts)
    return curve
