"""The result of measuring a model on text."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

SHORT = 64  # tokens over which a density is stated


@dataclass(frozen=True)
class Quality:
    loss: float  # next-token cross-entropy, in nats
    density: float
    edges_per_token: float  # open attention edges, over all heads
    # A row for each position that predicts a token: loss, edges_per_token, and how many texts.
    by_position: pd.DataFrame = field(repr=False, compare=False)

    def summary(self) -> dict[str, float]:
        return {"loss": self.loss, "density": self.density, "edges_per_token": self.edges_per_token}

    def spans(self) -> pd.DataFrame:
        """`by_position`, averaged over the first 64 positions and then over each doubling."""
        rows = []
        doublings = [(position // SHORT).bit_length() for position in self.by_position.index]
        for _, span in self.by_position.groupby(np.array(doublings)):
            means = span[["loss", "edges_per_token"]].mul(span["texts"], axis=0).sum()
            ends = {"first": span.index[0], "last": span.index[-1]}
            rows.append(ends | (means / span["texts"].sum()).to_dict())
        return pd.DataFrame(rows)
