"""Mixed precision for training, on hardware that multiplies bfloat16 faster than float32."""

import copy
from dataclasses import replace

import torch

from ..models.hardware import has_fast_bf16
from ..models.network import Network


def autocast(network: Network) -> torch.autocast:
    mixed = has_fast_bf16(network.device) and network.unembedding.dtype == torch.bfloat16
    return torch.autocast(network.device.type, torch.bfloat16, enabled=mixed)


def working_copy(network: Network) -> Network:
    """`network` with its frozen matrices cast once, which autocast alone would do at every step.

    The residual stream and the norms stay in float32. The unembedding is centred first: that
    changes no probability, and GPT-2's logits, near -100, would otherwise be rounded to halves.
    """
    if not has_fast_bf16(network.device) or network.unembedding.dtype != torch.float32:
        return network
    blocks = tuple(
        replace(block, maps={name: copy.deepcopy(m).bfloat16() for name, m in block.maps.items()})
        for block in network.blocks
    )
    centred = network.unembedding - network.unembedding.mean(0)
    return replace(network, blocks=blocks, unembedding=centred.bfloat16())
