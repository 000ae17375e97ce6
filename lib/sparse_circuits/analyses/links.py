"""Mediation: which attention edges carry the link between two MLP neurons.

1. Freeze one prompt's attention patterns and normalisation scales, and cut the paths through
   MLPs. The map from an earlier neuron's output to a later neuron's input is then linear.
2. Targets are the 4 neurons at the last position, above layer 0, with the largest
   |activation * d(top logit)/d(activation)| in the real model.
3. Each target's sources are the 3 neurons in earlier layers, at earlier positions after BOS, with
   the largest |w|, where w = activation * d(target's pre-activation)/d(activation) when frozen.
4. An attention edge's share of a link is c = P * dw/dP, and a head's is the sum of its |c|.

w is linear in each layer's P, so c is P times (the target's gradient at that head's output for
the query) . (the source's contribution to that head's value at the key): one pass each way.
"""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.attention import ungrouped
from ..core.block import gain, weight
from ..core.network import Network
from ..core.sites import Hook, Hooks, Tape
from ..models.model import Model
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.runtime import analysis, check_room
from ..support.tables import read_texts
from .cache import Arrays, as_array, map_items
from .curves import Comparison, Curve
from .runs import Run, frozen_sites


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


TARGETS, SOURCES = 4, 3
EVERY_INDEX = 4096  # the curve has every index up to here, and steps of 1% beyond
BYTES_PER_PAIR = 40  # at the peak, for each query-key pair of each head


def _unbiased(module: Any) -> Any:
    """A view of a linear map or a norm that adds nothing of its own."""
    if getattr(module, "bias", None) is None:
        return module
    view = copy.copy(module)
    view._parameters = module._parameters | {"bias": torch.zeros_like(module.bias)}
    return view


def _for_changes(network: Network) -> Network:
    """A view that, when frozen, takes a change in the stream to a change, and 0 to exactly 0."""
    blocks = tuple(
        replace(b, norm1=_unbiased(b.norm1), norm2=_unbiased(b.norm2), clip=None, gate=None)
        for b in network.with_maps(lambda layer, name, linear: _unbiased(linear)).blocks
    )
    return replace(network, blocks=blocks)


class Linearised:
    """The real run of one prompt, and derivatives in the linear model that freezing leaves."""

    def __init__(self, model: Model, ids: Tensor) -> None:
        self.network = network = model.network
        tracked: Hooks = {"resid": lambda _, resid: resid.requires_grad_()}
        with torch.enable_grad():
            run = Run(
                model, network, ids[None, None], [*frozen_sites(network), "v", "neurons"], tracked
            )
            top_logit = network.unembed(run.states[0, 0, -1]).max()
            model.check_finite(top_logit)
            grads = torch.autograd.grad(top_logit, list(run.values["neurons"].values()))
        run.states, run.embedded = run.states.detach(), run.embedded.detach()
        for tape in run.values.values():
            tape.update({layer: value.detach() for layer, value in tape.items()})
        self.linear = _for_changes(network)
        self.run, self.neurons = run, run.values["neurons"].stack()[:, 0, 0]  # [layer, pos, neuron]
        self.importance = (self.neurons * torch.stack(grads)[:, 0, 0])[:, -1].abs()

    def _no_change(self, runs: int) -> Tensor:
        """[layer, run, 1, pos, width]"""
        embedded = self.run.embedded
        return embedded.new_zeros(len(self.neurons), runs, *embedded.shape[1:])

    def _spread(self, written: Tensor, targets: Collection[int], *hooks: Hooks) -> None:
        """Follow changes in what the MLPs write. Only MLPs of the layers `targets` need to run."""

        def narrowed(layer: int, value: Tensor) -> Tensor:
            return value[..., -1:, :] if layer in targets else value[..., :0, :]

        def unclipped(layer: int, change: Tensor) -> Tensor | None:
            clip = self.network.blocks[layer].clip
            return None if clip is None else change * (self.run.values["v"][layer].abs() < clip)

        changes: dict[str, Hook] = {"v": unclipped, "mlp": lambda layer, _: written[layer]}
        changes |= dict.fromkeys(["mlp_input", "mlp_scale", "mlp_output_scale"], narrowed)
        self.linear.run(0 * written[0], self.run.layout, self.run.frozen(), changes, *hooks)

    def output_gain(self, layer: int) -> Tensor:
        """What a norm after the MLP, if there is one, multiplies its output by: [pos, width]."""
        if (norm := self.network.blocks[layer].after_mlp) is None:
            return torch.ones_like(self.run.embedded[0, 0])
        scale = self.run.values["mlp_output_scale"][layer][0, 0]
        return (gain(norm) * scale).to(self.neurons.dtype)

    @torch.enable_grad()
    def gradients(self, targets: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Of each target's pre-activation, by what each MLP writes and by each layer's z."""
        written, z, inputs = self._no_change(len(targets)).requires_grad_(), Tape(), Tape()
        self._spread(written, [layer for layer, _ in targets], {"z": z, "preactivations": inputs})
        each = (inputs[layer][run, 0, -1, neuron] for run, (layer, neuron) in enumerate(targets))
        total = torch.stack(list(each)).sum()
        by_mlp, *by_z = torch.autograd.grad(total, [written, *z.values()], materialize_grads=True)
        return by_mlp[:, :, 0], torch.stack(by_z)[:, :, 0]  # [layer, target, pos, ...]

    def shares(self, sources: Sequence[Sequence[int]], by_z: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each link's c [layer, head, query, key] in turn, given its target's gradient `by_z`."""
        written, values = self._no_change(len(sources)), Tape()
        for link, (layer, position, neuron) in enumerate(sources):
            direction = weight(self.network.blocks[layer].maps["down"])[neuron]
            direction = direction * self.output_gain(layer)[position]
            written[layer, link, 0, position] = self.neurons[layer, position, neuron] * direction
        self._spread(written, (), {"v": values})
        patterns = self.run.values["pattern"].stack()[:, 0, 0]
        for grads, changes in zip(by_z, values.stack(1)[:, :, 0], strict=True):
            changes = ungrouped(changes, patterns.shape[1])
            yield patterns * torch.einsum("lqhd,lkhd->lhqk", grads, changes)


def _largest(values: Tensor, count: int) -> np.ndarray:
    """The indices [count, axis] of the largest values."""
    flat = values.flatten().topk(min(count, values.numel())).indices.cpu().numpy()
    return np.column_stack(np.unravel_index(flat, values.shape))


def trace_links(model: Model, ids: Tensor) -> tuple[Any, Any, Tensor, Iterator[Tensor]]:
    """One prompt's links: their sources, targets, strengths w and shares c."""
    frozen = Linearised(model, ids)
    targets = _largest(frozen.importance[1:], TARGETS) + np.array([1, 0])  # layer, neuron
    by_mlp, by_z = frozen.gradients(targets.tolist())
    per_neuron = [
        (by_mlp[layer] * frozen.output_gain(layer)) @ weight(block.maps["down"]).T
        for layer, block in enumerate(model.network.blocks)
    ]
    w = torch.stack(per_neuron, 1) * frozen.neurons  # [target, layer, pos, neuron]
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


def _summarise(model: Model, ids: Sequence[int]) -> Arrays:
    """What the curves and pictures need of one prompt's links that have mass."""
    sources, targets, w, shares = trace_links(model, torch.tensor(ids, device=model.device))
    at = _indices(math.prod(model.shape) * len(ids) ** 2)
    rows = []
    for c in shares:
        flat, mass = c.flatten().cpu(), c.abs()
        sizes, count = mass.flatten().cpu().numpy(), min(len(flat), EVERY_INDEX)
        ordered = np.sort(sizes[sizes > 0])[::-1]
        top = np.flatnonzero(sizes >= ordered[:count].min(initial=np.inf))  # leaner than topk
        top = top[np.argsort(-sizes[top])[:count]]
        padding = (0, count - len(top))
        rows.append(
            {
                "count": len(ordered),
                "edges": np.append(0, ordered.cumsum(dtype=float))[np.minimum(at, len(ordered))],
                "heads": np.sort(as_array(mass.sum(3)).sum(2), None)[::-1].cumsum(),
                "bos": as_array(mass[..., :1]).sum(),
                "top_indices": np.pad(top, padding),
                "top_shares": np.pad(as_array(flat[top]), padding),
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
