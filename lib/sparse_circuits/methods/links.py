"""The result of mediation: how each link's mass spreads over attention edges and heads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..cache import Arrays, as_array, map_items
from ..checks import PathLike
from ..curves import Comparison, Curve
from ..errors import InputError
from ..model.block import fold, norm_scale, ungrouped, weight
from ..model.model import Model
from ..model.network import Network
from ..model.sites import Tape
from ..runtime import analysis, check_room
from ..tables import read_texts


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


# Mediation: which attention edges carry the link between two MLP neurons.
#
# 1. Freeze one prompt's attention patterns and normalisation scales, and cut the paths through
#    MLPs. The map from an earlier neuron's output to a later neuron's input is then linear.
# 2. Targets are the 4 neurons at the last position, above layer 0, with the largest
#    |activation * d(top logit)/d(activation)| in the real model.
# 3. Each target's sources are the 3 neurons in earlier layers, at earlier positions after BOS, with
#    the largest |w|, where w = activation * d(target's pre-activation)/d(activation) when frozen.
# 4. An attention edge's share of a link is c = P * dw/dP, and a head's is the sum of its |c|.
#
# w is linear in each layer's P, so c is P times (the target's gradient at that head's output for
# the query) . (the source's contribution to that head's value at the key): one pass each way.

TARGETS, SOURCES = 4, 3
EVERY_INDEX = 4096  # the curve has every index up to here, and steps of 1% beyond
BYTES_PER_PAIR = 40  # at the peak, for each query-key pair of each head


class Frozen:
    """The real run of one prompt, and the linear model that it leaves when frozen."""

    def __init__(self, network: Network, ids: Tensor) -> None:
        self.network = network
        tapes = {site: Tape() for site in ("head_inputs", "qkv", "pattern", "mlp_input", "neurons")}
        with torch.enable_grad():
            states = network.hidden(ids[None], resid=lambda _, x: x.requires_grad_(), **tapes)
            top_logit = network.unembed(states[0, -1]).max()
            slopes = torch.cat(torch.autograd.grad(top_logit, list(tapes["neurons"].values())))
        self.values = [qkv[2][0].detach() for qkv in tapes.pop("qkv").values()]
        # Each of these is [layer, ...], for the one prompt.
        self.inputs, self.patterns, self.mlp_inputs, self.neurons = (
            tape.stack()[:, 0].detach() for tape in tapes.values()
        )
        self.importance = (self.neurons * slopes)[:, -1].abs()  # [layer, neuron]

    def spread(self, written: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Follow changes in what the MLPs write, [layer, run, pos, width], through the layers.

        Gives each layer's change in its values, in its z, and in its MLP's input.
        """
        change = 0 * written[0]
        for layer, block in enumerate(self.network.blocks):
            w_value = fold(block.norm1, block.per_head(weight)[2])  # [width, kv_head, d_head]
            scale = norm_scale(block.norm1, self.inputs[layer])[..., None]
            is_unclipped = self.values[layer].abs() < (block.clip or math.inf)
            v = torch.einsum("rpw,whd->rphd", change, w_value) * scale * is_unclipped
            v = ungrouped(v, self.patterns.shape[1])
            z = torch.einsum("hqk,rkhd->rqhd", self.patterns[layer].to(v.dtype), v)
            mid = change + z.flatten(-2) @ weight(block.maps["out"])
            yield v, z, change if block.parallel else mid
            change = mid + written[layer]

    def _no_change(self, runs: int) -> Tensor:
        return self.inputs.new_zeros(len(self.inputs), runs, *self.inputs.shape[1:])

    @torch.enable_grad()
    def slopes(self, targets: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Of each target's pre-activation, by what each MLP writes and by each layer's z."""
        written = self._no_change(len(targets)).requires_grad_()
        _, zs, mlp_inputs = zip(*self.spread(written), strict=True)
        total = 0 * written.sum()
        for run, (layer, neuron) in enumerate(targets):
            block = self.network.blocks[layer]
            reads = fold(block.norm2, weight(block.neuron_input)[:, neuron])
            scale = norm_scale(block.norm2, self.mlp_inputs[layer, -1])
            total = total + scale * (mlp_inputs[layer][run, -1] @ reads)
        by_mlp, *by_z = torch.autograd.grad(total, [written, *zs], materialize_grads=True)
        return by_mlp, torch.stack(by_z)  # [layer, target, pos, ...]

    def shares(self, sources: Sequence[Sequence[int]], by_z: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each link's c [layer, head, query, key] in turn, given its target's slopes `by_z`."""
        written = self._no_change(len(sources))
        for link, (layer, position, neuron) in enumerate(sources):
            direction = weight(self.network.blocks[layer].maps["down"])[neuron]
            written[layer, link, position] = self.neurons[layer, position, neuron] * direction
        values = torch.stack([v for v, _, _ in self.spread(written)], 1)
        for slopes, v in zip(by_z, values, strict=True):
            yield self.patterns * torch.einsum("lqhd,lkhd->lhqk", slopes, v)


def _largest(values: Tensor, count: int) -> np.ndarray:
    """The indices [count, axis] of the largest values."""
    flat = values.flatten().topk(min(count, values.numel())).indices.cpu().numpy()
    return np.column_stack(np.unravel_index(flat, values.shape))


def trace_links(network: Network, ids: Tensor) -> tuple[Any, Any, Tensor, Iterator[Tensor]]:
    """One prompt's links: their sources, targets, strengths w and shares c."""
    frozen = Frozen(network, ids)
    targets = _largest(frozen.importance[1:], TARGETS) + np.array([1, 0])  # layer, neuron
    by_mlp, by_z = frozen.slopes(targets.tolist())
    downs = (weight(block.maps["down"]) for block in network.blocks)
    per_neuron = torch.stack([slope @ down.T for slope, down in zip(by_mlp, downs, strict=True)], 1)
    w = per_neuron * frozen.neurons  # [target, layer, pos, neuron]
    chosen = [
        _largest(w[index, :layer, 1:-1].abs(), SOURCES) + np.array([0, 1, 0])
        for index, (layer, _) in enumerate(targets)
    ]
    target_of = np.repeat(np.arange(len(targets)), [len(sources) for sources in chosen])
    sources = np.concatenate(chosen)  # layer, position, neuron
    shares = frozen.shares(sources.tolist(), [by_z[:, target] for target in target_of])
    return sources, targets[target_of], w[target_of, *sources.T], shares


def _indices(most: int) -> np.ndarray:
    steps = math.ceil(math.log(max(1, most / EVERY_INDEX), 1.01))
    beyond = np.ceil(EVERY_INDEX * 1.01 ** np.arange(1, steps + 1)).astype(int)
    return np.concatenate([np.arange(1, min(most, EVERY_INDEX) + 1), beyond])


def _summarise(network: Network, ids: Sequence[int]) -> Arrays:
    """What the curves and pictures need of one prompt's links that have mass."""
    sources, targets, w, shares = trace_links(network, torch.tensor(ids, device=network.device))
    at = _indices(math.prod(network.shape) * len(ids) ** 2)
    rows = []
    for c in shares:
        flat, mass = c.flatten().cpu(), c.abs()
        ordered = np.sort(mass[mass > 0].cpu().numpy())[::-1].cumsum(dtype=float)
        top = flat.abs().topk(min(len(flat), EVERY_INDEX)).indices
        rows.append(
            {
                "count": len(ordered),
                "edges": np.append(0, ordered)[np.minimum(at, len(ordered))],
                "heads": np.sort(as_array(mass.sum(3)).sum(2), None)[::-1].cumsum(),
                "bos": as_array(mass[..., :1]).sum(),
                "top_indices": top.numpy(),
                "top_shares": as_array(flat[top]),
            }
        )
    found = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    found |= {"sources": sources, "targets": targets, "strengths": as_array(w)}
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
    """The cumulative mass of up to 12 links in each prompt, by attention edge and by head."""
    network = model.network
    model.check_additive("Mediation")
    encoded = [model.prompt_ids(text) for text in read_texts(prompts)]
    if not encoded or network.shape[0] < 2:
        raise InputError("Mediation needs at least one prompt, and a model of at least two layers.")
    for number, ids in enumerate(encoded, 1):
        needed = BYTES_PER_PAIR * math.prod(model.shape) * len(ids) ** 2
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
        lambda chunk: [_summarise(network, ids) for ids in chunk],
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
