"""Faster float32 linear maps for long runs without gradients, where the CPU gains from them.

On AMD's AVX-512 cores, torch's default matrix product is well below the hardware's rate. Its
oneDNN operator, which torch.compile uses, comes close once the weights are packed in its layout.
"""

import torch
from torch import Tensor, nn

from .block import weight
from .hardware import cpu_name, free_bytes
from .network import Network

ROWS = 512  # the layout is chosen for products of about this many rows; any number works


class Packed(nn.Module):
    """A frozen linear map with a packed copy of its weights."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        matrix = weight(linear).T.contiguous()
        self.matrix, self.bias = torch.ops.mkldnn._reorder_linear_weight(matrix, ROWS), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.matrix, self.bias, "none", [], "")


def packing_pays(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        (device.type, dtype) == ("cpu", torch.float32)
        and "AMD" in cpu_name()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


def packed(network: Network) -> Network:
    """`network` for forward passes only: packed, if that pays and memory is to spare."""
    size = sum(weight(linear).nbytes for block in network.blocks for linear in block.maps.values())
    device, dtype = network.device, network.unembedding.dtype
    if not packing_pays(device, dtype) or 4 * size > free_bytes(device):
        return network
    return network.with_maps(lambda layer, name, linear: Packed(linear))
