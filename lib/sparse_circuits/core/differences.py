"""Patching in bfloat16 with little of its rounding: only differences are multiplied.

Many CPUs multiply bfloat16 matrices about twice as fast as float32 ones. But its rounding is as
large as the effect of patching most heads. So:

1. Run the unpatched prompt in float32, and keep the input x0 and output y0 of each linear map.
2. In a patched run, compute each map as y = y0 + W (x - x0), with only that product in bfloat16.
   Its rounding is now small beside what the patch changed. All other steps stay in float32.
3. In a sparse model, a *gate* opens an attention edge where its logit is above 0. Even a small
   error could tip that. `may_have_tipped` finds the runs in which a logit came close to 0, and the
   caller repeats those in float32.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .attention import Layout
from .block import Block
from .network import Network
from .sites import Tape

# A gate logit counts as close to 0 within this share of the largest change that the patch made to
# any of its query's logits. It is twice bfloat16's rounding error: a rule of thumb, and no bound.
MARGIN = 2**-7


@dataclass(frozen=True)
class Rounding:
    """What is needed to run patched versions of one prompt by differences."""

    rounded: Network  # its linear maps take and give bfloat16, and add no bias
    seen: dict[tuple[int, str], tuple[Tensor, Tensor]]  # x0 and y0 [pos, ...], by layer and map
    gate_logits: dict[int, Tensor]  # of the unpatched run, by layer: [head, query, key]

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

        gate_logits = Tape()
        exact.with_maps(recording).hidden(ids, {"gate_logits": gate_logits})
        return [
            cls(
                rounded,
                {key: (x[prompt], y[prompt]) for key, (x, y) in seen.items()},
                {layer: logits[prompt] for layer, logits in gate_logits.items()},
            )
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

    def may_have_tipped(self, layer: int, gate_logits: Tensor, layout: Layout) -> Tensor:
        """Return for each run whether one of its `gate_logits` [run, head, query, key] is near 0.

        Positions before the patch were not run, so the queries are only the prompt's last ones.
        """
        queries, keys = gate_logits.shape[2:]
        unpatched = self.gate_logits[layer][:, keys - queries : keys, :keys]
        visible = layout.within(self.rounded.blocks[layer].window).visible
        change = torch.where(visible, gate_logits - unpatched, 0).abs()
        largest = change.amax((1, 3), keepdim=True)  # [run, 1, query, 1]
        return (gate_logits.abs() < MARGIN * largest).flatten(1).any(1)
