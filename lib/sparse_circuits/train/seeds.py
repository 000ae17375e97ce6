"""Seeds for training's random draws.

Each draw is seeded by what it is for, such as the recipe's seed and the step. So a checkpoint
needs no random state.
"""

import hashlib

import torch


def seed_for(*parts: object) -> int:
    """Return a seed that depends only on the reprs of `parts`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def rng_for(*parts: object) -> torch.Generator:
    """Return a generator on the CPU that is seeded by `parts`."""
    return torch.Generator().manual_seed(seed_for(*parts))
