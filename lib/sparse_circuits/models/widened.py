"""Float32 arithmetic on weights that are kept in bfloat16.

Each weight is widened to float32 for one use and then dropped, in the backward pass too. So the
results are those of a float32 model with rounded weights, in about half its memory. No copy is
kept, and so an edit to a weight in place is followed, as it is in a float32 model.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.modules import weight
from ..core.network import Network
from .adapter import Updated
from .kernels import FrozenLinear

NORMS = ("norm1", "norm2", "q_norm", "k_norm", "after_attention", "after_mlp")  # of a Block


class _WideParameters(dict[str, Any]):
    """A module's table of parameters, which gives each one in float32 when it is looked up."""

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        return None if stored is None else stored.float()


class WideLinear(FrozenLinear):
    """A float32 view of the linear map `stored`. The backward pass widens its weight again."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored

    def __getattr__(self, name: str) -> Tensor | None:
        """Return the `weight` or the `bias`, widened anew each time that it is read."""
        if name == "weight":
            return weight(self.stored).T.float()
        if name == "bias":
            return None if self.stored.bias is None else self.stored.bias.float()
        raise AttributeError(name)


class WideEmbedding(nn.Module):
    """A float32 view of the embedding `stored`."""

    def __init__(self, stored: nn.Embedding) -> None:
        super().__init__()
        self.weight = stored.weight
        self.scale = getattr(stored, "scalar_embed_scale", 1.0)  # Gemma has one

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float() * self.scale


def _wide_map(layer: int, name: str, linear: nn.Module) -> Any:
    return linear if isinstance(linear, Updated) else WideLinear(linear)  # that widens by itself


def _wide_norm(norm: Any) -> Any:
    if not isinstance(norm, nn.Module):  # the block has no such norm
        return norm
    view = copy.copy(norm)
    view._parameters = _WideParameters(norm._parameters)
    return view


def widened(network: Network) -> Network:
    """Return a view of `network` that computes in float32, if its weights are in bfloat16."""
    if network.dtype != torch.bfloat16:
        return network
    blocks = tuple(
        replace(block, **{name: _wide_norm(getattr(block, name)) for name in NORMS})
        for block in network.with_maps(_wide_map).blocks
    )
    tokens: Any = WideEmbedding(network.tokens)
    positions: Any = None if network.positions is None else WideEmbedding(network.positions)
    return replace(
        network,
        tokens=tokens,
        positions=positions,
        blocks=blocks,
        final_norm=_wide_norm(network.final_norm),
        is_widened=True,
    )
