"""Faster float32 linear maps on frozen weights, where the CPU gains from them.

Torch's default matrix product lays the weights out anew in every call, which is slow for few rows,
and on AMD's cores it is well below the hardware's rate for any number. Its oneDNN operator, which
torch.compile uses, does better. It gains a little more from a copy that is packed in its layout.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.modules import stored_weight, weight
from ..core.network import Network
from ..support.runtime import free_bytes, has_avx512, has_fast_bf16

ROWS = 512  # the layout is chosen for products of about this many rows; any number works


def _pack(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), ROWS)


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: "Packed") -> Tensor:
        context.linear = linear
        return _multiply(x, linear.matrix, linear.bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _multiply(grad, context.linear.transposed), None


class Packed(nn.Module):
    """A frozen linear map [out, in]. If it `packs`, it does so for each direction on first use."""

    def __init__(self, matrix: Tensor, bias: Any, packs: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(matrix, requires_grad=False)  # a view
        self.bias, self.packs = bias, packs

    @functools.cached_property
    def matrix(self) -> Tensor:
        return _pack(self.weight) if self.packs else self.weight.data

    @functools.cached_property
    def transposed(self) -> Tensor:
        return _pack(self.weight.T) if self.packs else self.weight.data.T

    def forward(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self)


def packing_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the oneDNN kernel is there, and is faster than torch's default."""
    return (
        has_avx512(device)
        and dtype == torch.float32
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


def with_packed_weights(network: Network, packs: bool = True) -> Network:
    """Return a view of `network` on the faster kernel, if that pays.

    If `packs`, and memory is to spare, it also keeps a copy of the weights in the kernel's layout.
    """
    maps = [linear for block in network.blocks for linear in block.maps.values()]
    is_merged = all(hasattr(linear, "weight") for linear in maps)  # and not still being trained
    if not (is_merged and packing_pays(network.device, network.unembedding.dtype)):
        return network
    size = sum(weight(linear).nbytes for linear in maps)
    packs = packs and 4 * size <= free_bytes(network.device)
    network = network.with_maps(lambda _, __, linear: Packed(weight(linear).T, linear.bias, packs))
    return replace(network, to_logits=Packed(network.unembedding, None, packs=False))


def in_bfloat16(network: Network) -> Network:
    """Return a view of `network` whose linear maps take and give bfloat16, and add no bias."""

    def rounded(_: int, __: str, linear: Any) -> Any:
        matrix = stored_weight(linear).T
        if matrix.dtype == torch.bfloat16 or not (matrix.is_cpu and has_fast_bf16(matrix.device)):
            return functools.partial(F.linear, weight=matrix.bfloat16())
        return functools.partial(_multiply, matrix=_pack(matrix.bfloat16()))

    return network.with_maps(rounded)
