"""Edge attribution patching (EAP), and EAP with integrated gradients (EAP-IG).

A circuit edge's score is (its source's clean output - its corrupt output) . (the metric's gradient
at its destination's input, before the normalisation), summed over positions and averaged over
prompts. EAP takes the gradient on the clean run. EAP-IG averages it over the input embeddings
corrupt + (i / steps) * (clean - corrupt), for i from 0 to steps - 1. Gates are recomputed in every
run, and have no gradient.

Sources' outputs are equal before the first differing token, so only later positions are run.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...errors import check_choice, check_count
from ...models import norms
from ...models.attention import ungrouped
from ...models.hardware import in_batches
from ...models.model import Model
from ...models.network import Block, weight
from ...results.graph import Graph
from ...storage.files import PathLike
from ...tasks.task import Pair, Task, check_fit
from ..chunks import Arrays, map_items, stacked
from ..scoring import as_scores, gradients, warn_of
from .baselines import Baselines, pairs_at_once, wiring_of

PARTS = 16  # the prompts are cached, and dealt to processes, in at most this many parts


def _at_head_inputs(block: Block, resid: Tensor, qkv: Tensor, slopes: Tensor) -> Tensor:
    """The gradient at each q, k and v input, summed over steps: [3 * head, pair, pos, width].

    `slopes` is the gradient at `qkv`, both [step, pair, pos, 3 * head, d_head]. With the
    normalisation x -> s * x and the folded weights W, the gradient at x is
    s * W slope - s^2 * x * (s * x W . slope) / width, so no head needs its own copy of x.
    """
    heads = qkv.shape[-2] // 3

    def side_by_side(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([ungrouped(part, heads) for part in parts], -2)

    w = norms.fold(block.norm1, side_by_side(block.per_head(weight)))  # [width, 3 * head, d_head]
    origin = block.norm1(torch.zeros_like(resid[0, 0, :1]))
    constant = side_by_side(block.per_head(lambda linear: linear(origin)))
    scale = norms.scale(block.norm1, resid)
    direct = torch.einsum("bphd,whd->hbpw", (scale[..., None] * slopes).sum(0), w)
    along = ((qkv - constant) * slopes).sum(-1) * scale.square() / resid.shape[-1]
    return direct.sub_(torch.einsum("sbph,sbpw->hbpw", along, norms.centre(block.norm1, resid)))


def _score_batch(base: Baselines, fractions: Tensor) -> Tensor:
    """The scores [source, destination], summed over the batch's prompts and over steps."""
    network, wiring = base.network, wiring_of(base.network)
    clean, corrupt = base.inputs[0]
    inputs, qkvs, mlp_inputs = [], [], []
    with torch.enable_grad():
        resid = (corrupt + fractions[:, None, None, None] * (clean - corrupt)).requires_grad_()
        for layer, block in enumerate(network.blocks):
            x = block.norm1(resid)
            parts = block.per_head(lambda linear, x=x: linear(x))  # type: ignore[misc]
            qkv = torch.cat([ungrouped(part, wiring.heads) for part in parts], -2)
            z = base.attend(layer, block.assemble(qkv.chunk(3, -2), x, base.rotation))
            mid = resid + block.maps["out"](z.flatten(-2))
            mlp_input = (resid if block.parallel else mid).clone()  # a copy has its own gradient
            inputs.append(resid)
            qkvs.append(qkv)
            mlp_inputs.append(mlp_input)
            resid = mid + block.mlp(mlp_input)
        at_logits, *slopes = gradients(base.metric(resid), [resid, *qkvs, *mlp_inputs])

    differences = base.differences().flatten(1)  # [source, pair * pos * width]
    scores = differences.new_zeros(wiring.exists.shape)
    scores[:, -1] = differences @ at_logits.sum(0).flatten()
    for layer, block in enumerate(network.blocks):
        sources, into = wiring.head_sources(layer), wiring.head_destinations(layer)
        at_heads = _at_head_inputs(block, inputs[layer], qkvs[layer], slopes[layer])
        at_mlp = slopes[wiring.layers + layer].sum(0)
        scores[: sources.start, into] = differences[: sources.start] @ at_heads.flatten(1).T
        scores[: sources.stop, into.stop] = differences[: sources.stop] @ at_mlp.flatten()
    return scores


@torch.no_grad()
def attribute_edges(
    model: Model,
    task: Task,
    method: str = "eap-ig",
    steps: int = 5,
    *,
    cache: PathLike | None = None,
) -> Graph:
    """Score every circuit edge with "eap" or "eap-ig"."""
    check_fit(model, task)
    check_choice("method", method, ["eap", "eap-ig"])
    check_count("steps", steps)
    network, wiring = model.network, wiring_of(model.network)
    fractions = torch.arange(steps) / steps if method == "eap-ig" else torch.ones(1)
    fractions = fractions.to(network.unembedding)
    size = pairs_at_once(network, task, len(fractions))

    def work(pairs: Sequence[Pair]) -> Arrays:
        def batch(part: slice) -> tuple[Tensor, Tensor]:
            base = Baselines(network, task, pairs[part])
            return _score_batch(base, fractions), base.metrics

        total, metrics = np.zeros(wiring.exists.shape), []
        for scores, measured in in_batches(batch, len(pairs), size):
            total += scores.cpu().double().numpy()
            metrics.append(measured.cpu().double().numpy())
        return {"scores": total, "metrics": np.concatenate(metrics)}

    each = size * math.ceil(len(task) / size / PARTS)
    changed = np.mean([len(pair.clean) - pair.first_difference for pair in task.pairs])
    results = map_items(
        f"Scoring circuit edges, {task.name}, {model.name}",
        model,
        [task.pairs[start : start + each] for start in range(0, len(task), each)],
        lambda parts: [work(pairs) for pairs in parts],
        chunk=1,
        flops_each=float(each * changed * (3 + 2 * len(fractions)) * model.flops_per_token),
        method=("edges", fractions.tolist(), task.metric),
        cache=task.cacheable(cache),
    )
    warn_of(as_scores(model, task, np.concatenate([r["metrics"] for r in results])).doubts)
    mean = stacked(results, "scores").sum(0) / (len(task) * len(fractions))
    return Graph(model.name, wiring, np.where(wiring.exists, mean, 0.0))
