"""Scores and circuits on a model's circuit edges, and their files.

The file format is that of the Mechanistic Interpretability Benchmark, MIB.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, StrictBool

from ..core.wiring import Wiring
from ..support.checks import Count, Number, Opaque, PathLike, Whole, checked, validated
from ..support.errors import InputError
from ..support.files import check_version, read_json, write_json

VERSION = 1
MOST_LAYERS, MOST_HEADS = 256, 8192  # of a stored circuit's model; the second over all layers
CFG_KEYS = ("n_layers", "n_heads", "d_model", "parallel_attn_mlp")


@dataclass(frozen=True, repr=False, eq=False)
class Graph(Opaque):
    """A score for each circuit edge of a model. `.top(n)` makes a circuit of the best."""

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
        """Return the circuit of the n largest absolute scores, or if `signed`, the n largest.

        Circuit edges that lie on no path from the input to the logits are then dropped.
        """
        n = validated(Whole, n, "top")
        scores = self.scores[self.wiring.exists]  # also where a circuit leaves them out
        order = np.argsort(-scores if signed else -abs(scores), kind="stable")
        kept = self.wiring.without_dead_ends(self.wiring.mask(order[:n]))
        return Circuit(
            self.model,
            self.wiring,
            self.scores,
            kept,
            fitted_on=self.fitted_on,
            is_stored=self.is_stored,
        )

    def by_head(self) -> np.ndarray:
        """Return the summed scores of the circuit edges out of each head: [layer, head]."""
        totals = np.where(self._shown, self.scores, 0).sum(1)
        return np.stack([totals[self.wiring.head_sources(i)] for i in range(self.wiring.layers)])

    def to_frame(self) -> pd.DataFrame:
        """List each circuit edge's source, destination and score, the largest score first."""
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
    """A set of circuit edges. `sc.evaluate_circuit` runs it, and `sc.plot` draws it."""

    kept: np.ndarray  # [source, destination]
    node_records: dict[str, Any] = field(default_factory=dict)  # as another tool wrote them

    @property
    def _shown(self) -> np.ndarray:
        return self.kept

    @property
    def nodes(self) -> list[str]:
        """The names of the components that its circuit edges join, such as "a9.h6" and "m0"."""
        used = {*self.kept.nonzero()[0], *self.wiring.owner[self.kept.any(0)]}
        return [
            name for index, name in enumerate([*self.wiring.sources, "logits"]) if index in used
        ]

    def overlap(self, other: "Circuit") -> float:
        """Return the share of the two circuits' edges that both of them have."""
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
    """Read a circuit in the JSON form of the Mechanistic Interpretability Benchmark.

    Args:
        path: A file that `circuit.to_json` or another tool wrote. The circuit has only the
            circuit edges that the file marks as kept.
        flip: Reverse the sign of each score, for a file from a tool that attributes a loss.

    Returns:
        A `Circuit`, which also holds the scores of the circuit edges that it does not keep.

    Example:
        >>> sc.evaluate_circuit(model, task, sc.load_circuit("circuit.json"))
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
    return Circuit(
        "a stored model", wiring, scores, kept, nodes, fitted_on=record.fitted_on, is_stored=True
    )
