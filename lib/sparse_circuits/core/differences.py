"""Patching in bfloat16 with little of its rounding: only differences are multiplied.

Many CPUs multiply bfloat16 matrices about twice as fast as float32 ones. But its rounding is as
large as the effect of patching most heads. So:

1. Run the unpatched prompt in float32, and keep the input x0 and output y0 of each linear map.
2. In a patched run, compute each map as y = y0 + W (x - x0), with only that product in bfloat16.
   Its rounding is now small beside what the patch changed. All other steps stay in float32.

This is for dense models only. In a sparse one, even a small error could open or close a gate.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .block import Block
from .network import Network


@dataclass(frozen=True)
class Rounding:
    """What is needed to run patched versions of one prompt by differences."""

    rounded: Network  # its linear maps take and give bfloat16, and add no bias
    seen: dict[tuple[int, str], tuple[Tensor, Tensor]]  # x0 and y0 [pos, ...], by layer and map

    @classmethod
    def of_each(cls, exact: Network, rounded: Network, ids: Tensor) -> list["Rounding"]:
        """Run the prompts `ids` [prompt, pos] in the `exact` network, and return one for each."""
        seen: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}

        def recording(layer: int, name: str, linear: Any) -> Any:
            def call(x: Tensor) -> Tensor:
                y = linear(x)
                seen[layer, name] = x, y
                return y

            return call

        exact.with_maps(recording).hidden(ids)
        return [
            cls(rounded, {key: (x[prompt], y[prompt]) for key, (x, y) in seen.items()})
            for prompt in range(len(ids))
        ]

    def block(self, layer: int, positions: Tensor) -> Block:
        """Return that layer, computed by differences.

        Its input is [row, d_model], where a *row* is one token of some patched run.
        `positions` [row] says where in the prompt each stands, and so which x0 and y0 it takes.
        """
        block = self.rounded.blocks[layer]
        maps: dict[str, Any] = {
            name: functools.partial(self._by_difference, layer, name, positions)
            for name in block.maps
        }
        return replace(block, maps=maps)

    def _by_difference(self, layer: int, name: str, positions: Tensor, x: Tensor) -> Tensor:
        """Return y0 + W (x - x0) for one linear map."""
        x0, y0 = (values.index_select(0, positions) for values in self.seen[layer, name])
        difference = torch.empty_like(x, dtype=torch.bfloat16)
        torch.sub(x, x0, out=difference)  # subtracts in float32, and rounds only the result
        return y0.add_(self.rounded.blocks[layer].maps[name](difference))
