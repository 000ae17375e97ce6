"""Float32 arithmetic on weights that are kept in bfloat16.

Each matrix is widened for one product and then dropped, in the backward pass too. So the results
are those of a float32 model with rounded weights, in about half its memory.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.block import weight
from ..core.network import Network
from .adapter import Updated

NORMS = ("norm1", "norm2", "q_norm", "k_norm", "after_attention", "after_mlp")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: "WideLinear") -> Tensor:
        context.linear = linear
        return F.linear(x, linear.weight, linear.bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ context.linear.weight, None


class WideLinear(nn.Module):
    def __init__(self, stored: Any) -> None:
        super().__init__()
        self.stored, bias = stored, stored.bias
        self.bias = None if bias is None else nn.Parameter(bias.float(), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        return weight(self.stored).T.float()

    def forward(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self)


class WideEmbedding(nn.Module):
    def __init__(self, stored: nn.Embedding) -> None:
        super().__init__()
        self.weight = stored.weight
        self.scale = getattr(stored, "scalar_embed_scale", 1.0)  # Gemma has one

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float() * self.scale


def _wide_map(_: int, __: str, linear: nn.Module) -> nn.Module:
    return linear if isinstance(linear, Updated) else WideLinear(linear)  # that widens by itself


def _wide_norm(norm: Any) -> Any:
    return copy.deepcopy(norm).float() if isinstance(norm, nn.Module) else norm


def widened(network: Network) -> Network:
    """A view of `network` that computes in float32, if its weights are in bfloat16."""
    if network.dtype != torch.bfloat16:
        return network
    blocks = tuple(
        replace(block, **{name: _wide_norm(getattr(block, name)) for name in NORMS})
        for block in network.with_maps(_wide_map).blocks
    )
    tables: Any = {
        name: table and WideEmbedding(table)
        for name, table in (("tokens", network.tokens), ("positions", network.positions))
    }
    final_norm = _wide_norm(network.final_norm)
    return replace(network, blocks=blocks, final_norm=final_norm, is_widened=True, **tables)
