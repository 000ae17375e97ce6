"""The result of measuring a model on text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quality:
    loss: float  # next-token cross-entropy, in nats
    density: float
    edges_per_token: float  # open attention edges, over all heads
