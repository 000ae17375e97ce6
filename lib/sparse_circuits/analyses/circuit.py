"""The computation graph, scores and circuits on it, and MIB's JSON form of those.

Sources are the input, each head and each MLP. Destinations are each head's q, k and v inputs,
each MLP's input, and the logits. Every query head has its own k and v input, even where heads
share those weights. In a parallel block, a layer's heads do not feed that layer's MLP.
"""

import functools
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, StrictBool

from ..support.checks import Count, Number, Opaque, PathLike, Whole, checked, validated
from ..support.errors import InputError
from ..support.files import check_version, read_json, write_json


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

    def mask(self, chosen: np.ndarray) -> np.ndarray:
        """[source, destination], from indices into the circuit edges that exist."""
        kept = np.zeros(self.exists.shape, bool)
        kept.flat[np.flatnonzero(self.exists)[chosen]] = True
        return kept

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


VERSION = 1
MOST_LAYERS, MOST_HEADS = 256, 8192  # of a stored circuit's model; the second over all layers
CFG_KEYS = ("n_layers", "n_heads", "d_model", "parallel_attn_mlp")


@dataclass(frozen=True, repr=False, eq=False)
class Graph(Opaque):
    wanted = "a graph from attribute_edges, or a circuit from load_circuit"

    model: str
    wiring: Wiring
    scores: np.ndarray  # [source, destination]; positive where the circuit edge helps the metric
    _: KW_ONLY
    fitted_on: frozenset[str] = frozenset()  # the marks of the pairs on which a mask was learned
    is_stored: bool = False  # it was read from a file, perhaps another tool's

    def __len__(self) -> int:
        return int(self._shown.sum())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.model}: {len(self):,} circuit edges>"

    @property
    def _shown(self) -> np.ndarray:
        return self.wiring.exists

    def top(self, n: int, *, signed: bool = False) -> "Circuit":
        """The n circuit edges of largest absolute (or `signed`) score, less any dead ends."""
        n = validated(Whole, n, "top")
        scores = self.scores[self.wiring.exists]  # also where a circuit leaves them out
        order = np.argsort(-scores if signed else -abs(scores), kind="stable")
        kept = self.wiring.without_dead_ends(self.wiring.mask(order[:n]))
        origin: Any = {"fitted_on": self.fitted_on, "is_stored": self.is_stored}
        return Circuit(self.model, self.wiring, self.scores, kept, **origin)

    def by_head(self) -> np.ndarray:
        """The summed scores of the circuit edges out of each head: [layer, head]."""
        totals = np.where(self._shown, self.scores, 0).sum(1)
        return np.stack([totals[self.wiring.head_sources(i)] for i in range(self.wiring.layers)])

    def to_frame(self) -> pd.DataFrame:
        """Source, destination and score, the largest absolute score first."""
        source, destination = self._shown.nonzero()
        columns = {
            "source": np.array(self.wiring.sources)[source],
            "destination": np.array(self.wiring.destinations)[destination],
            "score": self.scores[self._shown],
        }
        frame = pd.DataFrame(columns)
        return frame.sort_values(
            "score", key=abs, ascending=False, kind="stable", ignore_index=True
        )


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Graph):
    kept: np.ndarray  # [source, destination]
    node_records: dict[str, Any] = field(default_factory=dict)  # as another tool wrote them

    @property
    def _shown(self) -> np.ndarray:
        return self.kept

    @property
    def nodes(self) -> list[str]:
        used = {*self.kept.nonzero()[0], *self.wiring.owner[self.kept.any(0)]}
        return [
            name for index, name in enumerate([*self.wiring.sources, "logits"]) if index in used
        ]

    def overlap(self, other: "Circuit") -> float:
        """The circuit edges that both circuits have, as a share of those that either has."""
        if not isinstance(other, Circuit) or other.wiring != self.wiring:
            raise InputError("Give another circuit of the same architecture, such as graph.top(n).")
        either = (self.kept | other.kept).sum()
        return float((self.kept & other.kept).sum() / either) if either else 1.0

    @checked
    def to_json(self, path: PathLike) -> None:
        """Write MIB's form, which lists every circuit edge of the graph with its score."""
        wiring, used = self.wiring, set(self.nodes)
        scores, kept = self.scores[wiring.exists].tolist(), self.kept[wiring.exists].tolist()
        sizes = (wiring.layers, wiring.heads, wiring.width, wiring.parallel)
        record = {
            "version": VERSION,
            "cfg": dict(zip(CFG_KEYS, sizes, strict=True)),
            "nodes": self.node_records
            or {name: {"in_graph": name in used} for name in [*wiring.sources, "logits"]},
            "edges": {
                name: {"score": score, "in_graph": is_kept}
                for name, score, is_kept in zip(
                    wiring.names(wiring.exists), scores, kept, strict=True
                )
            },
        }
        fitted = {"fitted_on": sorted(self.fitted_on)} if self.fitted_on else {}
        write_json(path, record | fitted, indent=None)


class _Sizes(BaseModel):
    n_layers: Annotated[Count, Field(le=MOST_LAYERS)]
    n_heads: Count
    d_model: Count
    parallel_attn_mlp: StrictBool


class _Edge(BaseModel):
    score: Number
    in_graph: StrictBool


class _File(BaseModel):
    """MIB's JSON form of a circuit, with our two additions."""

    version: Any = 1
    cfg: _Sizes
    nodes: Any = None
    edges: dict[str, _Edge]
    fitted_on: frozenset[str] = frozenset()


@checked
def load_circuit(path: PathLike, *, flip: bool = False) -> Circuit:
    """Read a circuit in MIB's JSON form. A circuit edge that the file leaves out is not kept.

    `flip` reverses each score's sign, for a file from a tool that attributes a loss.
    """
    record = validated(_File, read_json(path), f"{path}, as a circuit in MIB's JSON form,")
    check_version({"version": record.version}, VERSION, path)
    wiring = Wiring(*(getattr(record.cfg, key) for key in CFG_KEYS))
    if wiring.layers * wiring.heads > MOST_HEADS:
        raise InputError(f"{path} is over the limit of {MOST_HEADS:,} heads. Check its cfg.")
    nodes = record.nodes if isinstance(record.nodes, dict) else {}
    if any(isinstance(node, dict) and "neurons" in node for node in nodes.values()):
        raise InputError(f"{path} keeps single neurons. Give a circuit of whole circuit edges.")

    sources, destinations = (
        {name: index for index, name in enumerate(names)}
        for names in (wiring.sources, wiring.destinations)
    )
    scores, kept = np.zeros(wiring.exists.shape), np.zeros(wiring.exists.shape, bool)
    for name, edge in record.edges.items():
        source, _, destination = name.partition("->")
        at = sources.get(source, -1), destinations.get(destination, -1)
        if -1 in at or not wiring.exists[at]:
            raise InputError(
                f"{path}: a model of {wiring} has no circuit edge {name!r}. Fix its cfg."
            )
        scores[at], kept[at] = -edge.score if flip else edge.score, edge.in_graph
    origin = {"fitted_on": record.fitted_on, "is_stored": True}
    return Circuit("a stored model", wiring, scores, kept, nodes, **origin)
