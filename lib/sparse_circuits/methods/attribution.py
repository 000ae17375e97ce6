"""Edge attribution patching (EAP), and EAP with integrated gradients (EAP-IG).

A circuit edge's score is (its source's clean output - its ablated output) . (the metric's gradient
at its destination's input, before the normalisation), summed over positions and averaged over
prompts. EAP takes the gradient on the clean run. EAP-IG averages it over the input embeddings
ablated + (i / steps) * (clean - ablated), for i from 0 to steps - 1. Gates are recomputed in every
run, and have no gradient.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..cache import Arrays, as_array, map_items, stacked
from ..checks import Count, PathLike, Whole
from ..model.block import Block, centre, fold, norm_scale, ungrouped, weight
from ..model.kernels import packed
from ..model.model import Model
from ..model.sites import Tape
from ..run import Ablation, AblationName, check_slope, gradients
from ..runtime import analysis, in_batches
from ..tasks.task import Pair, Task
from .circuit import Graph
from .edges import Baselines, pairs_at_once, source_ablation, wiring_of
from .learned import UPDATES, learn_ranking
from .parts import as_scores, warn_of

# The prompts are cached, and dealt to processes, in parts. Every process must cut the same ones,
# so their size cannot depend on free memory.
MOST_PARTS, LEAST_PAIRS = 16, 20
STEPS, MOST_STEPS, MOST_UPDATES = 5, 1000, 10_000_000
START_PAIRS = 20  # that give a learned ranking its start


def _at_head_inputs(block: Block, resid: Tensor, qkv: Tensor, slopes: Tensor) -> Tensor:
    """The gradient at each q, k and v input, summed over steps: [3 * head, pair, pos, width].

    `slopes` is the gradient at `qkv`, both [step, pair, pos, 3 * head, d_head]. With the
    normalisation x -> s * x and the folded weights W, the gradient at x is
    s * W slope - s^2 * x * (s * x W . slope) / width, so no head needs its own copy of x.
    """
    heads = qkv.shape[-2] // 3

    def side_by_side(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([ungrouped(part, heads) for part in parts], -2)

    w = fold(block.norm1, side_by_side(block.per_head(weight)))  # [width, 3 * head, d_head]
    origin = block.norm1(torch.zeros_like(resid[0, 0, :1]))
    constant = side_by_side(block.per_head(lambda linear: linear(origin)))
    scale = norm_scale(block.norm1, resid)
    direct = torch.einsum("bphd,whd->hbpw", (scale[..., None] * slopes).sum(0), w)
    along = ((qkv - constant) * slopes).sum(-1) * scale.square() / resid.shape[-1]
    return direct.sub_(torch.einsum("sbph,sbpw->hbpw", along, centre(block.norm1, resid)))


def _score_batch(base: Baselines, fractions: Tensor) -> Tensor:
    """The scores [source, destination], summed over the batch's prompts and over steps."""
    network, wiring = base.network, wiring_of(base.network)
    inputs, qkvs, mlp_inputs, final = Tape(), Tape(), Tape(), Tape()

    def keep_qkv(layer: int, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        qkvs[layer] = torch.cat([ungrouped(part, wiring.heads) for part in parts], -2)
        return qkvs[layer].chunk(3, -2)

    def keep_mlp_input(layer: int, resid: Tensor) -> Tensor:
        mlp_inputs[layer] = resid.view_as(resid)  # a view has a gradient of its own
        return mlp_inputs[layer]

    embedded = base.ablated["input"].lerp(base.clean["input"], fractions[:, None, None, None])
    with torch.enable_grad():
        start = embedded.requires_grad_()
        states = base.states(
            start, resid=inputs, qkv=keep_qkv, mlp_input=keep_mlp_input, final=final
        )
        metric = base.judge(states)
        *slopes, at_logits = gradients(
            metric, [*qkvs.values(), *mlp_inputs.values(), *final.values()]
        )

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


def _score_parts(
    model: Model,
    ablation: Ablation,
    parts: Sequence[Sequence[Pair]],
    fractions: Tensor,
    cache: PathLike | None,
) -> list[Arrays]:
    """Each part's scores, summed over its prompts and averaged over `fractions`."""
    network, wiring, task = packed(model.network), wiring_of(model.network), ablation.task
    size = pairs_at_once(network, ablation, len(fractions))

    def work(pairs: Sequence[Pair]) -> Arrays:
        def batch(part: slice) -> tuple[Tensor, Tensor]:
            base = Baselines(network, pairs[part], ablation)
            return _score_batch(base, fractions.to(network.unembedding)), base.judge.baseline

        total, baselines = np.zeros(wiring.exists.shape), []
        for scores, baseline in in_batches(batch, len(pairs), size):
            total += as_array(scores) * wiring.exists / len(fractions)
            baselines.append(as_array(baseline))
        return {"scores": total, "baseline": np.concatenate(baselines)}

    return map_items(
        f"Scoring circuit edges, {task.name}, {model.name}",
        model,
        parts,
        lambda some: [work(pairs) for pairs in some],
        chunk=1,
        method=("edges", fractions.tolist(), ablation.key),
        task=task,
        cache=cache,
    )


def own_graphs(model: Model, ablation: Ablation, cache: PathLike | None) -> list[Graph]:
    """Each prompt's own EAP-IG scores."""
    parts, fractions = [[pair] for pair in ablation.task.pairs], torch.arange(STEPS) / STEPS
    results = _score_parts(model, ablation, parts, fractions, cache)
    return [Graph(model.name, wiring_of(model.network), found["scores"]) for found in results]


def gradient_scores(
    model: Model,
    ablation: Ablation,
    pairs: Sequence[Pair],
    fractions: Tensor,
    cache: PathLike | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The mean scores over `pairs`, and their baselines."""
    each = max(LEAST_PAIRS, math.ceil(len(pairs) / MOST_PARTS))
    by_length = sorted(pairs, key=lambda pair: len(pair.clean))  # so that little is padding
    parts = [by_length[start : start + each] for start in range(0, len(pairs), each)]
    results = _score_parts(model, ablation, parts, fractions, cache)
    baselines = np.concatenate([found["baseline"] for found in results])
    return stacked(results, "scores").sum(0) / len(pairs), baselines


@analysis
def attribute_edges(
    model: Model,
    task: Task,
    method: Literal["eap", "eap-ig", "learned"] = "eap-ig",
    steps: Annotated[Count, Field(le=MOST_STEPS)] = STEPS,
    *,
    ablation: AblationName = "corrupt",
    updates: Annotated[Count, Field(le=MOST_UPDATES)] = UPDATES,
    seed: Whole = 0,
    cache: PathLike | None = None,
) -> Graph:
    """Score every circuit edge with "eap", "eap-ig" or "learned".

    "learned" starts from EAP-IG, and trains a mask for `updates` updates, drawn from `seed`. Give
    it several hundred prompts, and judge its circuits on others. With a `cache`, it resumes.
    """
    ablating = source_ablation(model, task, ablation)
    if method == "eap":
        check_slope(task, "method='eap-ig'")
    fractions = torch.ones(1) if method == "eap" else torch.arange(steps) / steps
    pairs = task.pairs[:: math.ceil(len(task) / START_PAIRS)] if method == "learned" else task.pairs
    scores, baselines = gradient_scores(model, ablating, pairs, fractions, cache)
    warn_of(as_scores(model, task, baselines).doubts)
    graph = Graph(model.name, wiring_of(model.network), scores)
    return (
        learn_ranking(model, ablating, graph, updates, seed, cache)
        if method == "learned"
        else graph
    )
