"""Estimate the arithmetic and the time that training takes."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..support import ranks
from ..support.runtime import matmul_flops
from .recipe import Recipe

EFFICIENCY = 0.6  # the assumed share of the device's best rate of matrix multiplication
# The cost of a forward and a backward pass, in forward passes. Frozen weights need no gradient.
FULL_STEP, LORA_STEP = 3, 2.2
LOSS_SHARE = 0.15  # The loss covers few tokens, so it costs at most this share of the blocks.


class Cost(NamedTuple):
    flops: float
    seconds: float


def training_flops(blocks: float, unembedding: float, recipe: Recipe, sampled: bool) -> float:
    """Return the FLOP of one stage. The arguments are those of `training_cost`."""
    learning = blocks * (FULL_STEP if recipe.rank is None else LORA_STEP)
    teaching = blocks + unembedding if sampled else blocks  # once for all passes over the text
    loss = min(FULL_STEP * unembedding, LOSS_SHARE * blocks)
    return recipe.tokens * (learning + teaching / recipe.passes + loss)


def training_cost(
    blocks: float,
    unembedding: float,
    recipes: Iterable[Recipe],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    sampled: bool = True,
) -> Cost:
    """Estimate the FLOP and the seconds of some stages, over all processes of this run.

    Args:
        blocks: The FLOP of one token's forward pass through the blocks.
        unembedding: The FLOP of one token's logits.
        recipes: One for each stage.
        device: Where they train. Its speed is measured in a short trial.
        dtype: The type in which the frozen weights are multiplied.
        sampled: Whether the text is sampled from the dense model.
    """
    flops = sum(training_flops(blocks, unembedding, recipe, sampled) for recipe in recipes)
    _, processes = ranks.world()
    return Cost(flops, flops / (EFFICIENCY * matmul_flops(device, dtype) * processes))
