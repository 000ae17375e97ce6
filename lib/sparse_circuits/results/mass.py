"""The result of mediation: how each link's mass spreads over attention edges and heads."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..errors import InputError
from .curves import Comparison, Curve


@dataclass(frozen=True, repr=False, eq=False)
class Link:
    """From one MLP neuron to a later one at the last position."""

    model: str
    tokens: list[str]
    source: tuple[int, int, int]  # layer, position, neuron
    target: tuple[int, int, int]
    strength: float  # w
    edges: pd.DataFrame  # layer, head, query, key, share, mass: the largest, in falling order

    def __repr__(self) -> str:
        source, target = (
            f"neuron {layer}.{neuron} at {self.tokens[position]!r}"
            for layer, position, neuron in (self.source, self.target)
        )
        return f"{self.model}: {source} to {target}, w = {self.strength:.3g}"


@dataclass(frozen=True, repr=False, eq=False)
class Mass:
    model: str
    edges: Curve  # attention edges; a row for each link
    heads: Curve
    links: list[Link]
    dropped: int  # links with no mass
    texts: list[str]  # the prompts
    bos_share: float  # the mean share of a link's mass on attention edges to the BOS token

    def against(self, sparse: "Mass", threshold: float = 0.9) -> list[Comparison[Curve]]:
        """This model's counts over `sparse`'s on the same prompts: attention edges, then heads."""
        if not isinstance(sparse, Mass) or self.texts != sparse.texts:
            raise InputError("These results are of different prompts. Give both models the same.")
        return [
            Comparison("Edges", self.edges, sparse.edges, threshold),
            Comparison("Heads", self.heads, sparse.heads, threshold),
        ]

    def to_frame(self) -> pd.DataFrame:
        curves = {"Edges": self.edges, "Heads": self.heads}
        return pd.concat(curve.to_frame().assign(panel=panel) for panel, curve in curves.items())

    def summary(self, dense: "Mass", threshold: float = 0.9) -> dict[str, Any]:
        row: dict[str, Any] = {
            "model": self.model,
            "links": len(self.links),
            "dropped": self.dropped,
        }
        for result in dense.against(self, threshold) if self.links else ():
            name, interval = result.title.lower(), [round(end, 2) for end in result.interval]
            row |= {
                name: result.counts[1],
                f"{name}_ratio": result.ratio,
                f"{name}_interval": interval,
            }
        return row

    def __repr__(self) -> str:
        count = f"{self.model}: {len(self.links)} links ({self.dropped} more had no mass)"
        if not self.links:
            return count
        edges, heads = self.edges.needed(), self.heads.needed()
        return f"{count}; 0.9 of their mass is on {edges} attention edges and in {heads} heads"
