"""`mediation`: how few attention edges and heads carry the links between MLP neurons.

`core/mediation.py` finds a prompt's links, and each attention edge's share of each. A share's
absolute value is its *mass*. Here the masses of a link are sorted and added up, which gives its
cumulative mass, and those curves are averaged over links.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.mediation import FrozenModel, Links, find_links
from ..core.run import as_array
from ..models.kernels import on_best_kernel
from ..models.model import Model
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.runtime import analysis, check_room
from ..support.texts import read_texts
from .cache import Arrays, map_items
from .curves import Comparison, Curve


@dataclass(frozen=True, repr=False, eq=False)
class Link:
    """The influence of one MLP neuron on a later one, which stands at the last position."""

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
    """The cumulative mass of a model's links, as the curves `.edges` and `.heads`."""

    model: str
    edges: Curve  # attention edges; a row for each link
    heads: Curve
    links: list[Link]
    dropped: int  # links with no mass
    texts: list[str]  # the prompts
    bos_share: float  # the mean share of a link's mass on attention edges to the BOS token

    def against(self, sparse: "Mass", threshold: float = 0.9) -> list[Comparison[Curve]]:
        """Compare with a sparse model on the same prompts: by attention edges, then by heads."""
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
        if not self.links:
            return row
        for result in dense.against(self, threshold):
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


EVERY_INDEX = 4096  # the curve has a point for every attention edge up to here,
GROWTH = 1.01  # and beyond, each point has this many times the attention edges of the one before
BYTES_PER_ATTENTION_EDGE = 40  # at the peak


def trace_links(model: Model, ids: Tensor) -> Links:
    """Return the links of the prompt `ids` [pos]."""
    frozen = FrozenModel(on_best_kernel(model.network), ids)
    model.check_finite(frozen.top_logit)
    return find_links(frozen)


def _indices(most: int) -> np.ndarray:
    """Return the numbers of attention edges at which the curve has a point, up to about `most`."""
    steps = math.ceil(math.log(max(1, most / EVERY_INDEX), GROWTH))
    beyond = np.ceil(EVERY_INDEX * GROWTH ** np.arange(1, steps + 1)).astype(int)
    return np.concatenate([np.arange(1, min(most, EVERY_INDEX) + 1), beyond])


def _summarise_link(shares: Tensor, points: np.ndarray) -> dict[str, Any]:
    """Reduce one link's `shares` [layer, head, query, key] to what curves and pictures need."""
    mass = shares.abs()
    masses, kept = mass.flatten().cpu().numpy(), min(mass.numel(), EVERY_INDEX)
    falling = np.sort(masses[masses > 0])[::-1]
    cumulative = np.append(0, falling.cumsum(dtype=float))

    # Find the largest by their lowest value, which needs less memory than topk.
    top = np.flatnonzero(masses >= falling[:kept].min(initial=np.inf))
    top = top[np.argsort(-masses[top])[:kept]]
    padding = (0, kept - len(top))
    return {
        "count": len(falling),
        "edges": cumulative[np.minimum(points, len(falling))],
        "heads": np.sort(as_array(mass.sum(3)).sum(2), None)[::-1].cumsum(),
        "bos": as_array(mass[..., :1]).sum(),
        "top_indices": np.pad(top, padding),
        "top_shares": np.pad(as_array(shares.flatten().cpu()[top]), padding),
    }


def _summarise(model: Model, ids: Sequence[int]) -> Arrays:
    """Return arrays with a row for each of one prompt's links that has any mass."""
    links = trace_links(model, torch.tensor(ids, device=model.device))
    points = _indices(math.prod(model.shape) * len(ids) ** 2)
    rows = [_summarise_link(shares, points) for shares in links.shares]
    found = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    found |= {"sources": links.sources, "targets": links.targets}
    found["strengths"] = as_array(links.strengths)

    # Drop the links with no mass, and scale each of the others to a total of 1.
    found = {name: values[found["count"] > 0] for name, values in found.items()}
    totals, most = found["edges"][:, -1], int(found["count"].max(initial=1))
    return found | {
        "dropped": np.array(len(rows) - len(totals)),
        "edges": found["edges"][:, : len(_indices(most))] / totals[:, None],
        "heads": found["heads"] / found["heads"][:, -1:],
        "bos": found["bos"] / totals,
        "totals": totals,
    }


def _link(model: Model, ids: Sequence[int], found: Arrays, index: int) -> Link:
    shares = found["top_shares"][index]
    places = np.unravel_index(found["top_indices"][index], (*model.shape, len(ids), len(ids)))
    columns: dict[str, Any] = dict(zip(["layer", "head", "query", "key"], places, strict=True))
    edges = pd.DataFrame(columns | {"share": shares, "mass": abs(shares) / found["totals"][index]})
    layer, neuron = found["targets"][index].tolist()
    source, target = tuple(found["sources"][index].tolist()), (layer, len(ids) - 1, neuron)
    strength = float(found["strengths"][index])
    return Link(model.name, model.labels(ids), source, target, strength, edges[shares != 0])


@analysis
def mediation(model: Model, prompts: Any, *, cache: PathLike | None = None) -> Mass:
    """Measure how few attention edges, and how few heads, carry the links between MLP neurons.

    A *link* is the influence of a neuron at an earlier token on one at the last token, in a later
    layer. Its strength is the first neuron's activation times the second's gradient for it. This
    takes up to 12 strong links in each prompt, and measures how much of each passes through each
    attention edge.

    Args:
        model: A model from `sc.load_model`.
        prompts: A list of strings, or a text or JSONL file.
        cache: A folder in which results are kept as they come, so that a stopped call resumes.

    Returns:
        A `Mass`. `.edges` and `.heads` are curves of the share of a link that its largest carriers
        hold, `.links` lists the links, and `.against(sparse)` compares two models.

    Example:
        >>> sc.mediation(model, ["The opposite of large is"]).edges.needed(0.9)
    """
    network = model.network
    encoded = [model.prompt_ids(text) for text in read_texts(prompts)]
    if not encoded or network.shape[0] < 2:
        raise InputError("Mediation needs at least one prompt, and a model of at least two layers.")
    for number, ids in enumerate(encoded, 1):
        needed = BYTES_PER_ATTENTION_EDGE * math.prod(model.shape) * len(ids) ** 2
        check_room(f"Prompt {number}", needed, model.device, "Use shorter prompts.")
        if len(ids) < 3:
            raise InputError(
                f"Prompt {number}, {model.pieces(ids)}, leaves no position for a source. "
                "Give at least two tokens of text."
            )
    results = map_items(
        f"Tracing links, {model.name}",
        model,
        encoded,
        lambda chunk: [_summarise(model, ids) for ids in chunk],
        chunk=1,
        method="mediation",
        cache=cache,
    )
    prompt = np.repeat(np.arange(len(results)), [len(found["bos"]) for found in results])

    def curve(name: str, unit: str, x: np.ndarray) -> Curve:
        rows = [found[name] for found in results]
        padded = [np.pad(r, [(0, 0), (0, len(x) - r.shape[1])], constant_values=1) for r in rows]
        return Curve(model.name, unit, x, np.concatenate(padded), prompt, len(results))

    widest = max(found["edges"].shape[1] for found in results)
    bos = np.concatenate([found["bos"] for found in results])
    return Mass(
        model.name,
        edges=curve("edges", "attention edges", _indices(2**40)[:widest]),
        heads=curve("heads", "heads", np.arange(1, math.prod(model.shape) + 1)),
        links=[
            _link(model, ids, found, index)
            for ids, found in zip(encoded, results, strict=True)
            for index in range(len(found["bos"]))
        ],
        dropped=sum(int(found["dropped"]) for found in results),
        texts=[model.tokenizer.decode(ids[1:]) for ids in encoded],
        bos_share=float(bos.mean()) if len(bos) else 0.0,
    )
