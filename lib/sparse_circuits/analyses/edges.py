"""Running a model with only some of its circuit edges, and the gradient for that choice.

A circuit edge outside the circuit carries its source's ablated output. So the residual stream is
given every source's ablated output, and the sources' changes from those travel beside it. A
destination reads the stream, plus the changes of its kept sources.

The stream is then a constant, and each attention layer and MLP depends only on what it reads. So
the gradient goes back through one of them at a time, and along the circuit edges in between.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.block import Block
from ..core.network import Network
from ..core.sites import Hooks
from ..support.runtime import batch_size
from ..tasks.task import Pair
from .circuit import Wiring
from .curves import WITHIN
from .experiment import INPUT, Experiment, PairRun, gradients
from .parts import Parts, Sets

SOURCES = (INPUT, "z", "mlp")


def wiring_of(network: Network) -> Wiring:
    return Wiring(*network.shape, network.width, network.blocks[0].parallel)


def head_outputs(block: Block, z: Tensor) -> Tensor:
    """What each head writes, [head, ..., width], without the bias that they share."""
    return (z.movedim(-2, 0).flatten(1, -2) @ block.w_out).unflatten(1, z.shape[:-2])


class CircuitEdges(Parts):
    """Some pairs' circuit edges. A set of them indexes the true entries of `wiring.exists`."""

    unit, points, within = "circuit edges", 5, WITHIN

    def __init__(self, experiment: Experiment, pairs: Sequence[Pair]) -> None:
        super().__init__(run := PairRun(experiment, pairs, ["z", "mlp"]))
        outputs = run.outputs(*SOURCES)
        run.values.clear()
        # What the sources give: by site, [layer, pair, pos, ...].
        self.clean = {site: own for site, (own, _) in outputs.items()}
        self.ablated = {site: replacement for site, (_, replacement) in outputs.items()}
        self.wiring = wiring_of(run.network)

    @classmethod
    def record(cls, experiment: Experiment, pairs: Sequence[Pair]) -> Iterable["CircuitEdges"]:
        return [cls(experiment, pairs)]

    @classmethod
    def chunk(cls, experiment: Experiment, has_extras: bool, runs: int = 1) -> int:
        """For work that keeps every source's output, and the activations of `runs` runs."""
        (layers, heads), task = experiment.model.shape, experiment.task
        width, changed = (
            experiment.model.network.width,
            task.length - experiment.first_changed(task.pairs),
        )
        floats = width * (2 * heads + 8 + 12 * runs) + 4 * runs * heads * task.length
        return (
            1 if has_extras else batch_size(experiment.model.device, 4 * layers * changed * floats)
        )

    @classmethod
    def most(cls, experiment: Experiment) -> int:
        return wiring_of(experiment.model.network).size

    def __len__(self) -> int:
        return self.wiring.size

    def top(self, order: np.ndarray, count: int) -> tuple[np.ndarray, int]:
        """Dead ends are dropped, and are not counted."""
        kept = self.wiring.without_dead_ends(self.wiring.mask(order[:count]))
        return (live := np.flatnonzero(kept[self.wiring.exists])), len(live)

    def masked(self, kept: np.ndarray) -> "MaskedRun":
        return MaskedRun(self, torch.tensor(kept).to(self.run.embedded))

    def states(self, sets: Sets) -> Tensor:
        return torch.cat([self.masked(self.wiring.mask(live)).states() for live in sets], 1)

    def forget_clean(self) -> None:
        """Drop the clean outputs that only `differences` needs, which halves the memory held."""
        self.clean = {INPUT: self.clean[INPUT]}
        self.ablated = {site: outputs.clone() for site, outputs in self.ablated.items()}

    def differences(self) -> Tensor:
        """Each source's clean output minus its ablated output: [source, pair, pos, width]."""
        change = {site: self.clean[site] - self.ablated[site] for site in SOURCES}
        parts = [change[INPUT]]
        for block, z, mlp in zip(self.run.network.blocks, change["z"], change["mlp"], strict=True):
            parts += [head_outputs(block, z), mlp[None]]
        return torch.cat(parts)


def _add_mixed(total: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    """`total += weights @ rows`. A CPU skips the zeros, which are most of a small circuit."""
    is_sparse = weights.is_cpu and weights.count_nonzero() < weights.numel() / 8
    return total.addmm_(weights.to_sparse() if is_sparse else weights, rows)


class Step(NamedTuple):
    """What some sources wrote, and what the next destinations read."""

    change: Tensor  # [source, pair, pos, width]
    sources: slice
    inputs: Tensor  # [destination, 1, pair, pos, width]
    destinations: slice


class MaskedRun:
    """One run of a batch, with `kept` [source, destination] between 0 and 1."""

    def __init__(self, edges: CircuitEdges, kept: Tensor) -> None:
        self.edges, self.kept, self.wiring = edges, kept, edges.wiring
        self.changes = kept.new_empty(len(kept), edges.ablated[INPUT].numel())
        self.written = slice(0)  # the latest sources
        self.steps: list[Step] = []

    def states(self, *hooks: Hooks) -> Tensor:
        """The last position's final states, [pair, 1, width]."""
        start = self.edges.ablated[INPUT]
        self.write(self.edges.clean[INPUT] - start)
        sites = ("head_inputs", "z", "mlp_input", "mlp", "final")
        return self.edges.run.last_states(
            start, {site: getattr(self, site) for site in sites}, *hooks
        )

    @torch.enable_grad()
    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of `loss`, a function of `states()`, for `kept`."""
        at_kept, at_changes = torch.zeros_like(self.kept), torch.zeros_like(self.changes)
        for change, sources, inputs, destinations in reversed(self.steps):
            grads, before = gradients(loss, [inputs])[0].flatten(1), slice(sources.stop)
            at_kept[before, destinations] = self.changes[before] @ grads.T
            _add_mixed(at_changes[before], self.kept[before, destinations], grads)
            loss = change.flatten() @ at_changes[sources].flatten()  # as steep as the true one
        return at_kept

    def write(self, change: Tensor) -> None:
        """Keep the next sources' changes, [source, pair, pos, width]."""
        self.change, self.written = (
            change,
            slice(self.written.stop, self.written.stop + len(change)),
        )
        self.changes[self.written] = change.detach().flatten(1)

    def read(self, resid: Tensor, destinations: slice) -> Tensor:
        """Their inputs, [destination, 1, pair, pos, width]."""
        before = slice(self.written.stop)
        weights = self.kept[before, destinations].T
        inputs = _add_mixed(resid.flatten().repeat(len(weights), 1), weights, self.changes[before])
        inputs = inputs.view(-1, *resid.shape)
        if torch.is_grad_enabled():
            self.steps.append(
                Step(self.change, self.written, inputs.requires_grad_(), destinations)
            )
        return inputs

    def head_inputs(self, layer: int, resid: Tensor) -> Tensor:
        return self.read(resid, self.wiring.head_destinations(layer)).unflatten(0, (3, -1))

    def z(self, layer: int, z: Tensor) -> Tensor:
        ablated = self.edges.ablated["z"][layer]
        self.write(head_outputs(self.edges.run.network.blocks[layer], z[0] - ablated))
        return ablated[None]

    def mlp_input(self, layer: int, resid: Tensor) -> Tensor:
        index = self.wiring.head_destinations(layer).stop
        return self.read(resid, slice(index, index + 1))[0]

    def mlp(self, layer: int, output: Tensor) -> Tensor:
        ablated = self.edges.ablated["mlp"][layer]
        self.write(output - ablated)
        return ablated[None]

    def final(self, layer: int, resid: Tensor) -> Tensor:
        return self.read(resid, slice(-1, None))[0]
