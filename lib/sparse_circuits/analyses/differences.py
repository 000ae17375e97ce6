"""Patching in bfloat16 without its rounding: only differences from the clean run are multiplied.

A linear map is computed as y = y_clean + W (x - x_clean), with that one product in bfloat16. Its
rounding is then relative to what the patch changed, and not to the activations. The clean run, the
residual stream, the norms and attention stay in float32.

Rounding could still tip a hard gate, so a run in which one comes close is marked for repeating.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.attention import Layout
from ..core.block import Block
from ..core.network import Network
from ..core.sites import Tape

MARGIN = 2**-7  # of the largest change in a token's gate logits; within it, one may have tipped


@dataclass(frozen=True)
class CleanRun:
    """One prompt's exact run, and the network whose linear maps are in bfloat16."""

    rounded: Network
    seen: dict[tuple[int, str], list[Tensor]]  # each map's inputs and outputs, [pos, ...]
    gate_logits: dict[int, Tensor]  # [head, query, key]

    @classmethod
    def of_each(cls, exact: Network, rounded: Network, ids: Tensor) -> list["CleanRun"]:
        """For `ids` [prompt, pos], which may be padded on the right."""
        seen, gate_logits = {}, Tape()

        def recording(layer: int, name: str, linear: Any) -> Any:
            def call(x: Tensor) -> Tensor:
                seen[layer, name] = x, (y := linear(x))
                return y

            return call

        exact.with_maps(recording).hidden(ids, {"gate_logits": gate_logits})
        return [
            cls(
                rounded,
                {key: [each[n] for each in both] for key, both in seen.items()},
                {layer: logits[n] for layer, logits in gate_logits.items()},
            )
            for n in range(len(ids))
        ]

    def _product(self, layer: int, name: str, positions: Tensor, x: Tensor) -> Tensor:
        inputs, outputs = self.seen[layer, name]
        change = torch.empty_like(x, dtype=torch.bfloat16)
        torch.sub(x, inputs.index_select(0, positions), out=change)
        return outputs.index_select(0, positions).add_(
            self.rounded.blocks[layer].maps[name](change)
        )

    def block(self, layer: int, positions: Tensor) -> Block:
        """That layer, for rows that stand at `positions`."""
        block = self.rounded.blocks[layer]
        maps: Any = {n: functools.partial(self._product, layer, n, positions) for n in block.maps}
        return replace(block, maps=maps)

    def is_close(self, layer: int, gate_logits: Tensor, layout: Layout) -> Tensor:
        """Whether a gate may have tipped, in each state of logits [state, head, query, key]."""
        queries, keys = gate_logits.shape[2:]
        clean = self.gate_logits[layer][:, keys - queries : keys, :keys]
        visible = layout.within(self.rounded.blocks[layer].window).visible
        change = torch.where(visible, gate_logits - clean, 0).abs().amax((1, 3), keepdim=True)
        return (gate_logits.abs() < MARGIN * change).flatten(1).any(1)
