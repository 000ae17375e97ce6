"""Scored circuit edges, circuits, MIB's JSON form of them, and how faithful they are."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, check_count
from ..storage.files import PathLike, check_version, read_json, write_json
from .curves import Curve
from .wiring import Wiring

VERSION = 1
CFG_KEYS = ("n_layers", "n_heads", "d_model", "parallel_attn_mlp")


@dataclass(frozen=True, repr=False, eq=False)
class Graph:
    model: str
    wiring: Wiring
    scores: np.ndarray  # [source, destination]; positive where the circuit edge helps the metric
    fitted_on: frozenset[Any] = field(default=frozenset(), kw_only=True)  # a mask's prompt pairs

    def __len__(self) -> int:
        return int(self._shown.sum())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.model}: {len(self):,} circuit edges>"

    @property
    def _shown(self) -> np.ndarray:
        return self.wiring.exists

    def top(self, n: int, *, signed: bool = False) -> "Circuit":
        """The n circuit edges of largest absolute (or `signed`) score, less any dead ends."""
        check_count("n", n, least=0)
        candidates = np.flatnonzero(self.wiring.exists)  # also where a circuit leaves them out
        scores = self.scores.flat[candidates]
        order = np.argsort(-scores if signed else -abs(scores), kind="stable")
        kept = np.zeros(self.scores.shape, bool)
        kept.flat[candidates[order[:n]]] = True
        kept = self.wiring.without_dead_ends(kept)
        return Circuit(self.model, self.wiring, self.scores, kept, fitted_on=self.fitted_on)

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
        write_json(path, record, indent=None)


def load_circuit(path: PathLike) -> Circuit:
    """Read a circuit in MIB's JSON form. A circuit edge that the file leaves out is not kept."""
    record = read_json(path)
    match record:
        case {
            "cfg": {
                "n_layers": int(layers),
                "n_heads": int(heads),
                "d_model": int(width),
                "parallel_attn_mlp": bool(parallel),
            },
            "edges": dict(edges),
        } if min(layers, heads) > 0 and layers * heads <= 2**13:
            wiring = Wiring(layers, heads, width, parallel)
        case _:
            raise InputError(
                f"{path} is not a circuit in MIB's JSON form, of up to 8,192 heads. It needs "
                f"'edges', and a 'cfg' with {', '.join(CFG_KEYS)}."
            )
    check_version({"version": record.get("version", 1)}, VERSION, path)
    nodes = record.get("nodes") if isinstance(record.get("nodes"), dict) else {}
    if any(isinstance(node, dict) and "neurons" in node for node in nodes.values()):
        raise InputError(f"{path} keeps single neurons. Give a circuit of whole circuit edges.")

    sources, destinations = (
        {name: index for index, name in enumerate(names)}
        for names in (wiring.sources, wiring.destinations)
    )
    scores, kept = np.zeros(wiring.exists.shape), np.zeros(wiring.exists.shape, bool)
    for name, edge in edges.items():
        source, _, destination = name.partition("->")
        at = sources.get(source, -1), destinations.get(destination, -1)
        if -1 in at or not wiring.exists[at]:
            raise InputError(
                f"{path}: a model of {wiring} has no circuit edge {name!r}. Fix its cfg."
            )
        match edge:
            case {"score": int(score) | float(score), "in_graph": bool(is_kept)} if (
                abs(score) < math.inf
            ):
                scores[at], kept[at] = score, is_kept
            case _:
                raise InputError(
                    f"{path}: the circuit edge {name!r} needs a number as its 'score' and true or "
                    f"false as its 'in_graph'. It has {edge!r:.80}."
                )
    return Circuit("a stored model", wiring, scores, kept, nodes)


@dataclass(frozen=True)
class Evaluation:
    metric: float
    faithfulness: float  # (circuit - empty) / (clean - empty), of the means over prompts
    error: float  # mean |circuit - clean| over the same denominator: no two prompts cancel
    accuracy: float


@dataclass(frozen=True)
class MibScores:
    cpr: float  # the area under the faithfulness curve; higher is better
    cmd: float  # the area between that curve and 1; lower is better


@dataclass(frozen=True, repr=False, eq=False)
class FaithfulnessCurve(Curve):
    """Faithfulness against the circuit edges that are left of `graph.top(n)`."""

    graph: Graph
    n: np.ndarray  # [len(x)]

    def circuit(self, faithfulness: float = 0.9) -> Circuit:
        """The smallest circuit on the curve that reaches `faithfulness`."""
        return self.graph.top(int(self.n[self.x == self.needed(faithfulness)][0]))
