"""The computation graph: which sources can feed which destinations.

Sources are the input, each head and each MLP. Destinations are each head's q, k and v inputs,
each MLP's input, and the logits. Every query head has its own k and v input, even where heads
share those weights. In a parallel block, a layer's heads do not feed that layer's MLP.
"""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Wiring:
    layers: int
    heads: int
    width: int
    parallel: bool

    def __str__(self) -> str:
        blocks = "parallel" if self.parallel else "sequential"
        return f"{self.layers} {blocks} layers of {self.heads} heads, width {self.width}"

    def head_sources(self, layer: int) -> slice:
        """A layer's MLP is the source after these."""
        start = 1 + layer * (self.heads + 1)
        return slice(start, start + self.heads)

    def head_destinations(self, layer: int) -> slice:
        """Every q, then every k, then every v. A layer's MLP is the destination after these."""
        start = layer * (3 * self.heads + 1)
        return slice(start, start + 3 * self.heads)

    @functools.cached_property
    def sources(self) -> list[str]:
        names = ["input"]
        for layer in range(self.layers):
            names += [f"a{layer}.h{head}" for head in range(self.heads)] + [f"m{layer}"]
        return names

    @functools.cached_property
    def destinations(self) -> list[str]:
        names = []
        for layer in range(self.layers):
            heads = self.sources[self.head_sources(layer)]
            names += [f"{head}<{letter}>" for letter in "qkv" for head in heads] + [f"m{layer}"]
        return [*names, "logits"]

    @functools.cached_property
    def owner(self) -> np.ndarray:
        """Each destination's node, as an index of `sources`; the logits come after them all."""
        index = {name: number for number, name in enumerate([*self.sources, "logits"])}
        return np.array([index[name.partition("<")[0]] for name in self.destinations])

    @functools.cached_property
    def exists(self) -> np.ndarray:
        """[source, destination]"""
        exists = np.ones((len(self.sources), len(self.destinations)), bool)
        for layer in range(self.layers):
            sources, destinations = self.head_sources(layer), self.head_destinations(layer)
            exists[sources.start :, destinations] = False
            exists[sources.start if self.parallel else sources.stop :, destinations.stop] = False
        return exists

    @property
    def size(self) -> int:
        return int(self.exists.sum())

    def names(self, edges: np.ndarray) -> list[str]:
        pairs = zip(*edges.nonzero(), strict=True)
        return [f"{self.sources[source]}->{self.destinations[to]}" for source, to in pairs]

    def without_dead_ends(self, kept: np.ndarray) -> np.ndarray:
        """The circuit edges of `kept` that lie on a path from the input to the logits."""
        nodes = len(self.sources)
        fed, heard = np.zeros((2, nodes + 1), bool)
        fed[0] = heard[nodes] = True
        for destination, node in enumerate(self.owner):
            fed[node] |= (kept[:, destination] & fed[:nodes]).any()
        for node in reversed(range(nodes)):
            heard[node] = (kept[node] & heard[self.owner]).any()
        return kept & fed[:nodes, None] & heard[self.owner]
