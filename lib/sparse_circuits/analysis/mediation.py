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

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError
from ..models import norms
from ..models.attention import Layout, attend, ungrouped
from ..models.model import Model
from ..models.network import Network, weight
from ..results.curves import Curve
from ..results.mass import Link, Mass
from ..storage.files import PathLike
from ..storage.texts import read_texts
from .chunks import Arrays, map_items

TARGETS, SOURCES = 4, 3
EVERY_INDEX = 4096  # the curve has every index up to here, and steps of 1% beyond


class Frozen:
    """The real run of one prompt, and the linear model that it leaves when frozen."""

    @torch.enable_grad()
    def __init__(self, network: Network, ids: Tensor) -> None:
        self.network = network
        layout = Layout.causal(len(ids), ids.device)
        resid = network.embed(ids[None], layout.keys).requires_grad_()
        rotation = network.rotation(layout.keys)
        self.patterns, self.value_scales, self.mlp_scales, neurons = [], [], [], []
        for block in network.blocks:
            projections = block.project(resid, rotation)
            z, pattern, _ = attend(projections, layout, block.gate, need_pattern=True)
            assert pattern is not None
            mid = resid + block.maps["out"](z.flatten(-2))
            mlp_input = resid if block.parallel else mid
            neurons.append(block.neurons(mlp_input))
            unclipped = projections.v[0].abs() < (block.clip or math.inf)
            self.patterns.append(pattern[0].detach())  # [head, query, key]
            self.value_scales.append(
                norms.scale(block.norm1, resid[0].detach())[..., None] * unclipped
            )
            self.mlp_scales.append(norms.scale(block.norm2, mlp_input[0, -1].detach()))
            resid = mid + block.maps["down"](neurons[-1])
        top_logit = network.unembed(network.final_norm(resid[0, -1])).max()
        slopes = torch.cat(torch.autograd.grad(top_logit, neurons))
        self.neurons = torch.cat(neurons).detach()  # [layer, pos, neuron]
        self.importance = (self.neurons * slopes)[:, -1].abs()  # [layer, neuron]

    def attention(self, layer: int, change: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A change in the residual stream [run, pos, width] -> those in v, z and the stream."""
        block, pattern = self.network.blocks[layer], self.patterns[layer]
        w_value = norms.fold(block.norm1, block.per_head(weight)[2])  # [width, kv_head, d_head]
        v = torch.einsum("rpw,whd->rphd", change, w_value) * self.value_scales[layer]
        v = ungrouped(v, len(pattern))
        z = torch.einsum("hqk,rkhd->rqhd", pattern.to(v.dtype), v)
        return v, z, change + z.flatten(-2) @ weight(block.maps["out"])

    @torch.enable_grad()
    def slopes(self, targets: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Of each target's pre-activation, by what each MLP writes and by each layer's z."""
        blocks = self.network.blocks
        shape = (len(blocks), len(targets), self.neurons.shape[1], self.network.width)
        written = self.neurons.new_zeros(shape).requires_grad_()
        change, zs, total = 0 * written[0], [], 0 * written.sum()
        for layer, block in enumerate(blocks):
            _, z, mid = self.attention(layer, change)
            zs.append(z)
            for run, (target_layer, neuron) in enumerate(targets):
                if target_layer == layer:
                    reads = norms.fold(block.norm2, weight(block.neuron_input)[:, neuron])
                    mlp_input = (change if block.parallel else mid)[run, -1]
                    total = total + self.mlp_scales[layer] * (mlp_input @ reads)
            change = mid + written[layer]
        by_mlp, *by_z = torch.autograd.grad(total, [written, *zs], materialize_grads=True)
        return by_mlp, torch.stack(by_z)  # [layer, target, pos, ...]

    def shares(self, sources: Sequence[Sequence[int]], by_z: Tensor) -> Tensor:
        """c [link, layer, head, query, key], given the slopes `by_z` of each link's target."""
        change = self.neurons.new_zeros(len(sources), self.neurons.shape[1], self.network.width)
        shares = []
        for layer, block in enumerate(self.network.blocks):
            v, _, change = self.attention(layer, change)
            shares.append(self.patterns[layer] * torch.einsum("rqhd,rkhd->rhqk", by_z[layer], v))
            for link, (source_layer, position, neuron) in enumerate(sources):
                if source_layer == layer:
                    activation = self.neurons[layer, position, neuron]
                    change[link, position] += activation * weight(block.maps["down"])[neuron]
        return torch.stack(shares, 1)


def _largest(values: Tensor, count: int) -> np.ndarray:
    """The indices [count, axis] of the largest values."""
    flat = values.flatten().topk(min(count, values.numel())).indices.cpu().numpy()
    return np.column_stack(np.unravel_index(flat, values.shape))


def trace_links(network: Network, ids: Tensor) -> tuple[np.ndarray, np.ndarray, Tensor, Tensor]:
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
    shares = frozen.shares(sources.tolist(), by_z[:, target_of])
    return sources, targets[target_of], w[target_of, *sources.T], shares


def _indices(most: int) -> np.ndarray:
    steps = math.ceil(math.log(max(1, most / EVERY_INDEX), 1.01))
    beyond = np.ceil(EVERY_INDEX * 1.01 ** np.arange(1, steps + 1)).astype(int)
    return np.concatenate([np.arange(1, min(most, EVERY_INDEX) + 1), beyond])


def _summarise(network: Network, ids: Sequence[int]) -> Arrays:
    """What the curves and pictures need of one prompt's links that have mass."""
    sources, targets, w, c = trace_links(network, torch.tensor(ids, device=network.device))
    signed = c.cpu().double().numpy()
    total = abs(signed).sum((1, 2, 3, 4))
    live = total > 0
    signed, total = signed[live], total[live, None]
    mass, flat = abs(signed), signed.reshape(len(signed), math.prod(c.shape[1:]))
    order = np.argsort(-abs(flat), axis=1, kind="stable")
    ordered = np.take_along_axis(flat, order, 1)
    most = max(1, int((ordered != 0).sum(1).max(initial=0)))
    by_head = mass.sum((3, 4)).reshape(len(mass), math.prod(network.shape))
    return {
        "sources": sources[live],
        "targets": targets[live],
        "strengths": w.cpu().double().numpy()[live],
        "dropped": np.array((~live).sum()),
        "edges": abs(ordered).cumsum(1)[:, np.minimum(_indices(most), most) - 1] / total,
        "heads": np.sort(by_head)[:, ::-1].cumsum(1) / total,
        "bos": mass[..., 0].sum((1, 2, 3)) / total[:, 0],
        "top_indices": order[:, : min(most, EVERY_INDEX)],
        "top_shares": ordered[:, : min(most, EVERY_INDEX)],
        "totals": total[:, 0],
    }


def _link(model: Model, ids: Sequence[int], found: Arrays, index: int) -> Link:
    shares = found["top_shares"][index]
    places = np.unravel_index(found["top_indices"][index], (*model.shape, len(ids), len(ids)))
    columns: dict[str, Any] = dict(zip(["layer", "head", "query", "key"], places, strict=True))
    edges = pd.DataFrame(columns | {"share": shares, "mass": abs(shares) / found["totals"][index]})
    layer, neuron = found["targets"][index].tolist()
    source, target = tuple(found["sources"][index].tolist()), (layer, len(ids) - 1, neuron)
    strength = float(found["strengths"][index])
    return Link(model.name, model.pieces(ids), source, target, strength, edges[shares != 0])


@torch.no_grad()
def mediation(
    model: Model, prompts: Iterable[str] | PathLike, *, cache: PathLike | None = None
) -> Mass:
    """The cumulative mass of up to 12 links in each prompt, by attention edge and by head."""
    network = model.network
    encoded = [model.encode(text) for text in read_texts(prompts)]
    if not encoded or network.shape[0] < 2:
        raise InputError("Mediation needs at least one prompt, and a model of at least two layers.")
    for number, ids in enumerate(encoded, 1):
        model.check_length(len(ids))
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
        flops_each=8 * max(map(len, encoded)) * model.flops_per_token,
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
        bos_share=float(bos.mean()) if len(bos) else 0.0,
    )
