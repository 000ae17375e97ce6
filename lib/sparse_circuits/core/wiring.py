"""The graph of a transformer's components, on which circuits are defined.

Every component adds its output to the residual stream, and every later one reads the sum. So one
can draw a *circuit edge* from each writer to each later reader.

1. The *sources* are the writers: the input embedding, each head and each MLP.
2. The *destinations* are the readers: each head's q, k and v input, each MLP's input, and the
   logits. Every head has its own k and v input, even where heads share those weights.
3. A *circuit* is a boolean matrix [source, destination] of the circuit edges that are kept.

Both are numbered in the order in which the model runs them. The names are those of the
Mechanistic Interpretability Benchmark: "a9.h6" is head 6 of layer 9, and "m0" is the first MLP.
"""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Wiring:
    """The graph of a model with that many layers, and that many heads in each."""

    layers: int
    heads: int
    width: int  # d_model, by which a stored circuit is refused for another model
    parallel: bool  # a layer's MLP runs beside its heads, and so cannot read them

    def __str__(self) -> str:
        blocks = "parallel" if self.parallel else "sequential"
        return f"{self.layers} {blocks} layers of {self.heads} heads, width {self.width}"

    def head_sources(self, layer: int) -> slice:
        """Return the sources that are a layer's heads. Its MLP is the next source after them."""
        start = 1 + layer * (self.heads + 1)
        return slice(start, start + self.heads)

    def head_destinations(self, layer: int) -> slice:
        """Return one slice over a layer's q inputs, then its k and v inputs. Its MLP follows."""
        start = layer * (3 * self.heads + 1)
        return slice(start, start + 3 * self.heads)

    @functools.cached_property
    def sources(self) -> list[str]:
        """The name of each source."""
        names = ["input"]
        for layer in range(self.layers):
            names += [f"a{layer}.h{head}" for head in range(self.heads)] + [f"m{layer}"]
        return names

    @functools.cached_property
    def destinations(self) -> list[str]:
        """The name of each destination, such as "a9.h6<q>"."""
        names = []
        for layer in range(self.layers):
            heads = self.sources[self.head_sources(layer)]
            names += [f"{head}<{letter}>" for letter in "qkv" for head in heads] + [f"m{layer}"]
        return [*names, "logits"]

    @functools.cached_property
    def owner(self) -> np.ndarray:
        """The component that each destination belongs to, as an index into `sources`.

        The logits are no source, and get the index after the last one.
        """
        index = {name: number for number, name in enumerate([*self.sources, "logits"])}
        return np.array([index[name.partition("<")[0]] for name in self.destinations])

    @functools.cached_property
    def exists(self) -> np.ndarray:
        """Whether each source comes before each destination, [source, destination]."""
        exists = np.ones((len(self.sources), len(self.destinations)), bool)
        for layer in range(self.layers):
            heads, head_inputs = self.head_sources(layer), self.head_destinations(layer)
            mlp_source, mlp_input = heads.stop, head_inputs.stop
            exists[heads.start :, head_inputs] = False
            first_unread = heads.start if self.parallel else mlp_source
            exists[first_unread:, mlp_input] = False
        return exists

    @property
    def size(self) -> int:
        """The number of circuit edges."""
        return int(self.exists.sum())

    def mask(self, chosen: np.ndarray) -> np.ndarray:
        """Return the circuit of `chosen`. The index i means the i-th true entry of `exists`."""
        kept = np.zeros(self.exists.shape, bool)
        kept.flat[np.flatnonzero(self.exists)[chosen]] = True
        return kept

    def names(self, kept: np.ndarray) -> list[str]:
        """Return the name of each circuit edge of a circuit, such as "m0->a9.h6<q>"."""
        pairs = zip(*kept.nonzero(), strict=True)
        return [f"{self.sources[source]}->{self.destinations[to]}" for source, to in pairs]

    def without_dead_ends(self, kept: np.ndarray) -> np.ndarray:
        """Return the circuit edges of `kept` that lie on some path from the input to the logits."""
        logits = len(self.sources)  # their index among the components

        # Going up, find the components that the input reaches.
        is_fed = np.zeros(logits + 1, bool)
        is_fed[0] = True
        for destination, component in enumerate(self.owner):
            is_fed[component] |= (kept[:, destination] & is_fed[:logits]).any()

        # Going down, find the components that reach the logits.
        is_heard = np.zeros(logits + 1, bool)
        is_heard[logits] = True
        for component in reversed(range(logits)):
            is_heard[component] = (kept[component] & is_heard[self.owner]).any()

        return kept & is_fed[:logits, None] & is_heard[self.owner]
