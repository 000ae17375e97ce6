"""Faster products with frozen weights, on the machines that gain from them.

1. Torch's default float32 product lays the weights out anew in every call, which is slow for few
   rows. On AMD's cores it is well below the hardware's rate for any number. Torch's oneDNN
   operator, which torch.compile uses, is about twice as fast there.
2. That operator gains a little more from a copy of the weights that is *packed* in its layout.
   Packing takes as long as a pass over a few hundred tokens, so only long work asks for it.
3. Some machines multiply bfloat16 twice as fast again. That rounds, so it serves only work that
   is checked afterwards, or that can bear it.

Each function returns a view of a `Network`. No copy outlives the call that made it, so a weight
that the user edits between two calls is followed.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.modules import stored_weight, weight
from ..core.network import Network
from ..support.runtime import free_bytes, has_avx512, has_fast_bf16

ROWS = 512  # the layout is chosen for products of about this many rows; any number works
NARROWEST = 512  # from this width of the residual stream on, linear maps take most of the time
ROOM_FOR_COPIES = 4  # copies are made only if this many times their size is free


class FrozenLinear:
    """A linear map whose weights are not trained. A subclass may multiply in a way of its own."""

    weight: Tensor  # [out, in]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def backward(self, grad: Tensor) -> Tensor:
        """Return the gradient of the input, given that of the output."""
        return grad @ self.weight


class _Product(torch.autograd.Function):
    """Lets autograd go through a `FrozenLinear`, and keeps no tensor for that."""

    @staticmethod
    def forward(context: Any, x: Tensor, linear: FrozenLinear) -> Tensor:
        context.linear = linear
        return linear.forward(x)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        if grad.requires_grad:  # a second derivative is wanted, and only torch's product has one
            return FrozenLinear.backward(context.linear, grad), None
        return context.linear.backward(grad), None


def _pack(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), ROWS)


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")


class Kernel(FrozenLinear):
    """A map that uses oneDNN where that pays. It computes in the dtype of its `matrix` [out, in].

    If it `packs`, it does so for each direction on first use.
    """

    def __init__(self, matrix: Tensor, bias: Tensor | None, packs: bool) -> None:
        self.weight, self.packs = matrix.detach(), packs
        self.bias = None if bias is None else bias.detach().to(matrix.dtype)
        self.uses_onednn = onednn_pays(matrix.device, matrix.dtype)

    @functools.cached_property
    def matrix(self) -> Tensor:
        return _pack(self.weight) if self.packs else self.weight

    @functools.cached_property
    def transposed(self) -> Tensor:
        return _pack(self.weight.T) if self.packs else self.weight.T

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return _multiply(x, self.matrix, self.bias) if self.uses_onednn else super().forward(x)

    def backward(self, grad: Tensor) -> Tensor:
        return _multiply(grad, self.transposed) if self.uses_onednn else super().backward(grad)


def onednn_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the oneDNN operator is there, and is faster than torch's default."""
    if not (has_avx512(device) and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bf16(device))


def _maps(network: Network) -> list[Any]:
    return [linear for block in network.blocks for linear in block.maps.values()]


def _is_merged(network: Network) -> bool:
    """Return whether each map is one matrix. In training, an update is kept beside it."""
    return all(hasattr(getattr(linear, "stored", linear), "weight") for linear in _maps(network))


def _has_room_for_copies(network: Network) -> bool:
    size = sum(stored_weight(linear).nbytes for linear in _maps(network))
    return ROOM_FOR_COPIES * size <= free_bytes(network.device)


def on_best_kernel(network: Network, packs: bool = False) -> Network:
    """Return a view of `network` that gives the same numbers but for rounding, and may be faster.

    If `packs`, and memory is to spare, it keeps a packed copy of the weights.
    """
    dtype = network.unembedding.dtype
    if not (dtype == torch.float32 and onednn_pays(network.device, dtype) and _is_merged(network)):
        return network
    packs = packs and _has_room_for_copies(network)
    network = network.with_maps(lambda _, __, linear: Kernel(weight(linear).T, linear.bias, packs))
    return replace(network, to_logits=Kernel(network.unembedding, None, packs=False))


def bfloat16_pays(network: Network) -> bool:
    """Return whether `in_bfloat16` would make a float32 `network` faster, and has room."""
    is_wide = network.dtype == torch.float32 and network.width >= NARROWEST
    if not (is_wide and has_fast_bf16(network.device) and _is_merged(network)):
        return False
    return network.is_widened or _has_room_for_copies(network)


def in_bfloat16(network: Network, packs: bool = True, adds_bias: bool = True) -> Network:
    """Return a view of `network` whose linear maps round their input, and give bfloat16.

    The residual stream, the norms and the attention scores stay in float32.
    """
    packs = packs and not network.is_widened  # its weights are rounded already, and need no copy

    def rounded(_: int, __: str, linear: Any) -> Kernel:
        return Kernel(stored_weight(linear).T.bfloat16(), linear.bias if adds_bias else None, packs)

    return network.with_maps(rounded)
