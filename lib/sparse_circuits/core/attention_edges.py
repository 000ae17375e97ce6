"""Running one prompt with only some of its attention edges live.

An *attention edge* is one query position reading one key position through one head. A head's output
is a sum of *messages*, one for each attention edge, plus a constant *anchor*. In a dense model, the
anchor is the first token's value, and messages carry each value's difference from it.
`references.py` says why. It also finds each attention edge's *mean message* on other versions of
the prompt.

1. A *mask* has a number for each attention edge: 1 if it is *live*, and 0 if it is not.
2. A live attention edge sends the message that the run itself computes, with that run's own weight
   and value. Any other sends its mean message. The MLPs run as usual.
3. The other versions agree with the prompt before some position. An attention edge whose query lies
   before it is always live, and those positions are run only once. The later positions are *rows*.
4. A row at which no attention edge is live receives only constants, and so is the same in every
   run. Its keys and values are kept from the run with nothing live, and it is not run again.

A *sparse* model has gates, which *close* most attention edges by setting their weights to
0. That is the model's doing, where the mask is ours: a live attention edge may be open or closed.

A mask may also lie between 0 and 1, so a metric has a gradient for it. That gradient treats each
gate as a sigmoid, and so also sees effects that work by opening a closed attention edge.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .attention import Layout, Projections, soft_gradients, ungrouped
from .metrics import Judge
from .network import Network
from .references import Prompt
from .run import as_array, gradients
from .sites import Hooks, Sites, Tape, compose
from .sweep import Parts, Sets

# Rough bounds on the memory that one layer of one run needs, for choosing a batch size.
BYTES_PER_STREAM_ENTRY = 100
BYTES_PER_MASK_ENTRY = 8
BYTES_PER_MASK_ENTRY_WITH_GRADIENT = 40


class Restoration(NamedTuple):
    """A seeded random `share` of all attention edges, which are made live beside a chosen set."""

    share: float
    seed: int = 0


ALONE = Restoration(0)


class AttentionEdges(Parts):
    """The attention edges of one prompt that could matter: its *candidates*.

    A set of attention edges is an array of indices into the candidates. `judge` computes the
    metric. If `every`, those that are closed on the prompt and send no mean are candidates too.
    """

    def __init__(self, prompt: Prompt, judge: Judge, every: bool = False) -> None:
        self.prompt, self.judge, self.network = prompt, judge, prompt.network
        self.shape = prompt.weights.shape  # of a mask: [layer, head, row, key]
        self.all_rows = torch.arange(self.shape[2], device=self.network.device)

        # With all candidates live, a run is the whole model's.
        could_matter = (prompt.weights != 0) | (prompt.background.weights != 0)
        if every:
            could_matter |= prompt.run.layout.visible
        could_matter[-1, :, :-1] = False  # after the last layer, only the last position is read
        if prompt.is_dense and prompt.start > 0:
            # The first token is never varied, so its value equals the anchor, and it sends nothing.
            could_matter[..., 0] = False
        self.candidates = could_matter.flatten().nonzero()[:, 0]  # as indices into a flat mask
        self.switched_off = self.candidates[:0]  # no set and no restoration makes these live

        # `unrun` holds each layer's keys and values for the positions that a run leaves out. We set
        # it twice. First it takes the whole model's, which are right before the first row (step 3).
        self.unrun: Mapping[int, Projections] = {
            layer: inputs._replace(v=inputs.v - prompt.anchors[layer])
            for layer, inputs in prompt.run.values["projections"].items()
        }
        # That is enough to run every row with nothing live, which gives those of the rows (step 4).
        with_nothing, nothing = Tape(), self.masks([np.arange(0)], self.all_rows)
        states = self.masked(nothing, self.all_rows, {"projections": with_nothing})
        self.unrun = with_nothing

        # The metric with no attention edge live, and with all.
        self.none, self.all = float(judge.score(states)), float(judge.baseline.clean)

    def __len__(self) -> int:
        return len(self.candidates)

    def run_by(self, network: Network) -> "AttentionEdges":
        """Return these attention edges, with their runs made by another copy of the network."""
        other = copy.copy(self)
        other.network = network
        return other

    def places(self, chosen: np.ndarray) -> np.ndarray:
        """Return the layer, head, query and key of each of `chosen`, [attention edge, 4]."""
        layer, head, row, key = np.unravel_index(self.candidates.cpu().numpy()[chosen], self.shape)
        return np.column_stack([layer, head, self.prompt.start + row, key])

    def rows(self, sets: Sets, restorations: Sequence[Restoration] = ()) -> Tensor:
        """Return the rows that have to be run: those with a live attention edge, and the last."""
        if any(restoration.share for restoration in restorations):
            return self.all_rows
        _, _, rows, keys = self.shape
        live = self.candidates[np.unique(np.concatenate(sets))]
        return torch.cat([live // keys % rows, self.all_rows[-1:]]).unique()

    def masks(self, sets: Sets, rows: Tensor, restorations: Sequence[Restoration] = ()) -> Tensor:
        """Return a mask for each set, with its restoration if there are any.

        The result is [layer, run, 1, head, row, key], for the given `rows` only.
        """
        masks = self.prompt.weights.new_zeros(len(sets), self.shape.numel())
        for mask, (share, seed) in zip(masks, restorations, strict=False):
            if share:
                rng = torch.Generator().manual_seed(seed)
                mask.copy_(torch.rand(len(mask), generator=rng) < share)
        for mask, live in zip(masks, sets, strict=True):
            mask[self.candidates[live]] = 1
            mask[self.switched_off] = 0
        return masks.view(len(sets), 1, *self.shape)[..., rows, :].movedim(2, 0)

    def masked(self, masks: Sequence[Tensor] | Tensor, rows: Tensor, *hooks: Hooks) -> Tensor:
        """Run `rows` under each mask, and return the last position's states [1, run, width].

        `hooks` may read the sites of attention. There, a value has its anchor subtracted.
        """
        prompt, network, composed = self.prompt, self.network, compose(hooks)
        queries, keys, visible = prompt.run.layout
        rotations = network.rotations(queries[:, rows])
        runs = len(masks[0])
        resid = prompt.run.embedded[:, :, rows].expand(runs, -1, -1, -1)  # [run, 1, row, width]

        for layer, block in enumerate(network.blocks):
            # Compute the rows' queries, keys and values, and put them among those of the rest.
            inputs = block.project(resid, rotations[layer])
            inputs = inputs._replace(v=inputs.v - prompt.anchors[layer])
            inputs = _among(self.unrun[layer], inputs, prompt.start + rows)
            inputs, mask = Sites(composed, layer)("projections", inputs), masks[layer]

            # In the last layer, only the last position's output is needed.
            if layer == len(network.blocks) - 1:
                resid, rows, mask = resid[:, :, -1:], rows[-1:], mask[..., -1:, :]
                inputs = inputs.last_query()

            # Add up the live messages, the mean messages of all others, and the anchor.
            layout = Layout(queries[:, rows], keys, visible[:, :, rows])
            masking = [*composed.get("pattern", ()), lambda _, pattern, mask=mask: pattern * mask]
            live = block.attend(inputs, layout, Sites(composed | {"pattern": masking}, layer))
            mean_weights = (1 - mask) * prompt.background.weights[layer, :, rows]
            others = torch.einsum("rbhqk,hkd->rbqhd", mean_weights, prompt.background.values[layer])
            z = live + others + ungrouped(prompt.anchors[layer], block.heads)
            resid = block.finish(resid, z)

        return network.final_norm(resid[:, 0, -1])[None]

    def states(self, sets: Sets, restorations: Sequence[Restoration] = ()) -> Tensor:
        """Return the last states [1, set, width], with only each set and its restoration live."""

        def run_batch(batch: slice) -> Tensor:
            rows = self.rows(sets[batch], restorations[batch])
            return self.masked(self.masks(sets[batch], rows, restorations[batch]), rows)

        batches = self.prompt.host.in_batches(run_batch, len(sets), self.runs_at_once)
        return torch.cat(list(batches), 1)

    def states_without(self, removed: np.ndarray) -> Tensor:
        """Return the last state [1, 1, width], with every attention edge live but `removed`."""
        return self.masked(1 - self.masks([removed], self.all_rows), self.all_rows)

    def mask_gradients(
        self, masks: Tensor, rows: Tensor, objective: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        """Return each candidate's gradient of an objective, summed over the runs of `masks`.

        `objective(states, batch)` gets the last states of the runs in the slice `batch`.
        """

        def run_batch(batch: slice) -> Tensor:
            with torch.enable_grad():
                leaves = [mask[batch].clone().requires_grad_() for mask in masks]
                states = self.masked(leaves, rows, soft_gradients())
                grads = gradients(objective(states, batch), leaves)
            return torch.cat([grad.sum(0) for grad in grads])  # [layer, head, row, key]

        host, layers = self.prompt.host, self.shape[0]
        size = host.batch_size(
            BYTES_PER_MASK_ENTRY_WITH_GRADIENT * self.shape.numel() + layers * self._stream_bytes
        )
        total = torch.zeros_like(self.prompt.weights)
        for grads in host.in_batches(run_batch, masks.shape[1], size):
            total[:, :, rows] += grads
        return total.flatten()[self.candidates]

    def integrated_gradients(self, live: np.ndarray, points: int) -> np.ndarray:
        """Return the metric's gradient for each candidate, averaged over `points` masks.

        The masks lie evenly between nothing and the set `live`. So the numbers of the live ones
        add up to about what that set adds to the metric.
        """
        rows = self.rows([live])
        levels = ((torch.arange(points) + 0.5) / points).to(self.prompt.weights)
        masks = levels.view(-1, 1, 1, 1, 1) * self.masks([live], rows)
        total = self.mask_gradients(masks, rows, lambda states, _: self.judge.score(states))
        return as_array(total) / points

    @property
    def runs_at_once(self) -> int:
        """How many runs without gradients fit into memory together."""
        each = BYTES_PER_MASK_ENTRY * self.shape.numel() + self._stream_bytes
        return self.prompt.host.batch_size(each)

    @property
    def _stream_bytes(self) -> int:
        return BYTES_PER_STREAM_ENTRY * self.prompt.run.embedded.numel()


def _among(kept: Projections, fresh: Projections, positions: Tensor) -> Projections:
    """Return `fresh`, with its keys and values put at `positions` among those of `kept`."""
    runs, whole = len(fresh.q), {}
    for name, new in fresh.of_keys().items():  # [run, 1, pos, ...]
        old = getattr(kept, name)
        whole[name] = old.expand(runs, *old.shape[1:]).index_copy(2, positions, new.to(old))
    return fresh._replace(**whole)
