"""Activation patching of heads and of layers, and the order of importance that it gives heads.

A *node* is one head at all positions, or one layer's output at one position. A node is *live* if
it works as usual, and *patched* if its output is replaced by an ablated one, such as its output on
the corrupt twin of the prompt. Everything after a patched node is computed afresh.

1. A node's *effect* is the change in the metric when it alone is patched. `Parts.effects` measures
   that with one run for each node, and `estimate_effects` estimates it for all from one gradient.
2. `order_heads` puts heads in the order of their absolute effects.
3. `prune_heads` is a costlier order, which measures the effects again as it drops heads.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .differences import Rounding
from .host import SIMPLE_HOST, Host
from .metrics import Judge
from .network import Network
from .pairs import PairRun, Replacement
from .replay import Recording, replay
from .run import as_array, gradients
from .sites import Hooks, Tape
from .sweep import NO_EFFECT, Parts, Sets

PRUNED_SHARE = 4  # each round of pruning drops one head in this many

# Rough bounds on the memory that one run needs, for choosing a batch size.
BYTES_PER_STREAM_ENTRY = 100
BYTES_PER_ATTENTION_EDGE = 24


def patched_nodes(sets: Sets, shape: tuple[int, int]) -> np.ndarray:
    """Turn sets of live nodes into masks [set, *shape] that are true for the patched ones."""
    patched = np.ones((len(sets), math.prod(shape)), bool)
    for mask, live in zip(patched, sets, strict=True):
        mask[live] = False
    return patched.reshape(-1, *shape)


class Heads(Parts):
    """The heads of a model on one pair. Head h of layer l has the index l * heads + h.

    `z` holds their own and their ablated outputs, each [layer, pos, head, d_head]. A subclass
    says how to run the model.
    """

    def __init__(self, judge: Judge, z: Replacement) -> None:
        self.judge, self.z = judge, z
        layers, self.length, heads, _ = z.own.shape
        self.shape = layers, heads

    def __len__(self) -> int:
        return math.prod(self.shape)

    def only_at(self, position: int) -> "Heads":
        """Return the same heads, where patching one replaces its output only at `position`."""
        own, ablated = self.z
        narrowed = copy.copy(self)
        narrowed.z = Replacement(own, own.select_scatter(ablated[:, position], 1, position))
        return narrowed

    def changes(self) -> np.ndarray:
        """Return how far patching moves each head's output, [layer * head]."""
        moved = torch.linalg.vector_norm((self.z.ablated - self.z.own).float(), dim=(1, 3))
        return moved.flatten().cpu().numpy()

    def active(self) -> int:
        """Count the heads whose output patching changes. In a sparse model, many are idle."""
        return int((self.changes() > 0).sum())


def of_pair(both: Replacement, index: int, length: int) -> Replacement:
    """Take one pair's outputs out of a batch [layer, pair, pos, ...], without their padding."""
    return Replacement(both.own[:, index, :length], both.ablated[:, index, :length])


class ReplayedHeads(Heads):
    """Heads that are run by `replay`, which shares work between runs. `heads_of` makes them."""

    def __init__(
        self,
        judge: Judge,
        z: Replacement,
        recording: Recording,
        host: Host,
        rounding: Rounding | None,
    ) -> None:
        super().__init__(judge, z)
        self.recording, self.host, self.rounding = recording, host, rounding

    def states(self, sets: Sets) -> Tensor:
        """Return the last position's state after the final norm, [1 pair, set, width]."""
        differs = (self.z.ablated != self.z.own).any(-1).cpu().numpy()  # [layer, pos, head]
        masks = patched_nodes(sets, self.shape)
        states = replay(self.recording, self.z.ablated, differs, masks, self.host, self.rounding)
        return states[None]

    def estimate_effects(self) -> np.ndarray:
        """Return each head's effect at each position to first order, [layer * head, pos].

        The estimate is (ablated output - own output) . (the metric's gradient at that output).
        """
        network, ids, _ = self.recording
        z = Tape()
        with torch.enable_grad():
            tracked: Hooks = {"resid": lambda _, resid: resid.requires_grad_(), "z": z}
            states = network.hidden(ids[None], tracked)  # [1, pos, width]
            grads = gradients(self.judge.score(states[:, -1:]), list(z.values()))
        change = (self.z.ablated - self.z.own).float()
        effects = (torch.cat(grads) * change).sum(-1)  # [layer, pos, head]
        return as_array(effects.mT).reshape(len(self), -1)


HEAD_SITES = ("z", "projections")  # the second holds each head's queries, keys and values


def heads_of(
    run: PairRun, host: Host = SIMPLE_HOST, rounded: Network | None = None
) -> list[ReplayedHeads]:
    """Return the heads of each pair of `run`, which must hold `HEAD_SITES` at every position.

    `rounded` is a copy of the network in bfloat16. With it, runs are faster and less exact.
    """
    side, z = run.ablation.side, run.replacements("z")["z"]
    roundings: Sequence[Rounding | None] = [None] * len(run.pairs)
    if rounded is not None:
        roundings = Rounding.of_each(run.network, rounded, run.ids[side])

    found = []
    for index, (pair, rounding) in enumerate(zip(run.pairs, roundings, strict=True)):
        length = len(pair.clean)
        prompt = (side, index, slice(length))  # its place in the axes [side, pair, pos]
        projections = [layer.at(prompt) for layer in run.values["projections"].values()]
        recording = Recording(run.network, run.ids[prompt], projections)
        judge = run.judge.of_pair(index)
        found.append(ReplayedHeads(judge, of_pair(z, index, length), recording, host, rounding))
    return found


def order_heads(effects: np.ndarray, changes: np.ndarray, signed: bool = False) -> np.ndarray:
    """Return the heads' indices, from the largest absolute effect to the smallest.

    If `signed`, heads whose patching lowers the metric come first, and those that raise it last.
    Effects too small to tell from rounding are ties, which go by `changes`, and then by index.
    """
    usefulness = -effects if signed else abs(effects)
    usefulness = np.where(abs(effects) < NO_EFFECT, 0.0, usefulness)
    return np.lexsort((-changes, -usefulness))  # the last key sorts first


def prune_heads(heads: Heads) -> np.ndarray:
    """Order heads by dropping the least useful quarter, measuring the rest again, and repeating."""
    order, changes = np.arange(len(heads)), heads.changes()
    remaining = len(order)
    while remaining > 1:
        live = np.sort(order[:remaining])
        effects = heads.effects(chosen=live, live=live)  # of each, with only the others left
        order[:remaining] = live[order_heads(effects, changes[live])]
        remaining -= max(1, remaining // PRUNED_SHARE)
    return order


class LayerOutputs(Parts):
    """The vectors at one `site` of the residual stream, such as "mlp", in a run of one pair.

    The node at layer l and position p has the index l * positions + p. The run must hold the
    sites "resid" and `site`.
    """

    def __init__(self, run: PairRun, site: str, host: Host = SIMPLE_HOST) -> None:
        self.run, self.judge, self.site, self.host = run, run.judge, site, host
        self.ablated = run.replacements(site)[site].ablated[:, 0]  # [layer, pos, width]
        self.shape = self.ablated.shape[0], self.ablated.shape[1]

    def __len__(self) -> int:
        return math.prod(self.shape)

    def states(self, sets: Sets) -> Tensor:
        run, patched = self.run, patched_nodes(sets, self.shape)  # [set, layer, pos]
        # Nothing changes below the first patched layer, so start from its recorded input.
        first = int(patched.any((0, 2)).argmax())
        resid = run.values["resid"][first][run.ablation.side]  # [1, pos, width]

        def run_batch(batch: slice) -> Tensor:
            masks = torch.tensor(patched[batch], device=resid.device)

            def patch(layer: int, value: Tensor) -> Tensor | None:  # [set, 1, pos, width]
                if not patched[:, layer].any():
                    return None
                return torch.where(masks[:, layer, None, :, None], self.ablated[layer], value)

            start = resid.expand(len(masks), -1, -1, -1)
            return run.last_states(start, {self.site: patch}, layers=slice(first, None))

        attention_edges = run.network.shape[1] * run.layout.visible.numel()
        size = self.host.batch_size(
            BYTES_PER_STREAM_ENTRY * resid.numel() + BYTES_PER_ATTENTION_EDGE * attention_edges
        )
        return torch.cat(list(self.host.in_batches(run_batch, len(sets), size)), 1)
