"""Running a model with only some of its circuit edges.

A circuit edge outside the circuit carries its source's ablated output. So the residual stream is
given every source's ablated output, and the sources' changes from those travel beside it. A
destination reads the stream, plus the changes of its kept sources.
"""

import torch
from torch import Tensor

from .baselines import Baselines, head_outputs, wiring_of


class MaskedRun:
    """One run of a batch, with `kept` [source, destination] between 0 and 1."""

    def __init__(self, base: Baselines, kept: Tensor) -> None:
        self.base, self.kept, self.wiring = base, kept, wiring_of(base.network)
        self.changes = kept.new_empty(len(kept), base.ablated["input"].numel())
        self.written = 0  # sources so far

    def states(self) -> Tensor:
        """The last position's final states, [pair, 1, width]."""
        start = self.base.ablated["input"]
        self.write(self.base.clean["input"] - start)
        sites = ("head_inputs", "z", "mlp_input", "mlp", "final")
        return self.base.states(start, **{site: getattr(self, site) for site in sites})

    def write(self, change: Tensor) -> None:
        """Keep the next sources' changes, [source, pair, pos, width]."""
        self.changes[self.written : self.written + len(change)] = change.flatten(1)
        self.written += len(change)

    def read(self, resid: Tensor, first: int, count: int = 1) -> Tensor:
        """The inputs [destination, 1, pair, pos, width] of `count` destinations."""
        weights = self.kept[: self.written, first : first + count].T
        inputs = torch.addmm(resid.flatten(), weights, self.changes[: self.written])
        return inputs.view(count, *resid.shape)

    def head_inputs(self, layer: int, resid: Tensor) -> Tensor:
        first = self.wiring.head_destinations(layer).start
        return self.read(resid, first, 3 * self.wiring.heads).unflatten(0, (3, -1))

    def z(self, layer: int, z: Tensor) -> Tensor:
        ablated = self.base.ablated["z"][layer]
        self.write(head_outputs(self.base.network.blocks[layer], z[0] - ablated))
        return ablated[None]

    def mlp_input(self, layer: int, resid: Tensor) -> Tensor:
        return self.read(resid, self.wiring.head_destinations(layer).stop)[0]

    def mlp(self, layer: int, output: Tensor) -> Tensor:
        ablated = self.base.ablated["mlp"][layer]
        self.write(output - ablated)
        return ablated[None]

    def final(self, layer: int, resid: Tensor) -> Tensor:
        return self.read(resid, len(self.wiring.destinations) - 1)[0]
