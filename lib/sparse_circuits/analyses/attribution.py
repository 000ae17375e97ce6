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

from ..core.attention import ungrouped
from ..core.block import Block, centre, fold, norm_scale, weight
from ..core.sites import Hook, Tape
from ..models.model import Model
from ..support.checks import Count, PathLike, Whole
from ..support.errors import warn
from ..support.runtime import analysis, in_batches
from ..tasks.task import Pair, Task
from .cache import Arrays, as_array, stacked
from .circuit import Graph
from .edges import CircuitEdges, wiring_of
from .experiment import INPUT, AblationName, Experiment, gradients
from .learned import UPDATES, learn_ranking

# The prompts are cached, and dealt to processes, in groups. Every process must cut the same ones,
# so their size cannot depend on free memory.
MOST_GROUPS, LEAST_PAIRS = 16, 20
STEPS, MOST_STEPS, MOST_UPDATES = 5, 1000, 10_000_000
Method = Literal["eap", "eap-ig", "learned"]
START_PAIRS = 20  # that give a learned ranking its start


def _at_head_inputs(block: Block, resid: Tensor, qkv: Tensor, grads: Tensor) -> Tensor:
    """The gradient at each q, k and v input, summed over steps: [3 * head, pair, pos, width].

    `grads` is the gradient at `qkv`, both [step, pair, pos, 3 * head, d_head]. With the
    normalisation x -> s * x and the folded weights W, the gradient at x is
    s * W grad - s^2 * x * (s * x W . grad) / width, so no head needs its own copy of x.
    """
    heads = qkv.shape[-2] // 3

    def side_by_side(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([ungrouped(part, heads) for part in parts], -2)

    w = fold(block.norm1, side_by_side(block.per_head(weight)))  # [width, 3 * head, d_head]
    origin = block.norm1(torch.zeros_like(resid[0, 0, :1]))
    constant = side_by_side(block.per_head(lambda linear: linear(origin)))
    scale = norm_scale(block.norm1, resid)
    direct = torch.einsum("bphd,whd->hbpw", (scale[..., None] * grads).sum(0), w)
    along = ((qkv - constant) * grads).sum(-1) * scale.square() / resid.shape[-1]
    return direct.sub_(torch.einsum("sbph,sbpw->hbpw", along, centre(block.norm1, resid)))


def _score_batch(edges: CircuitEdges, fractions: Tensor) -> Tensor:
    """The scores [source, destination], summed over the batch's prompts and over steps."""
    run, wiring = edges.run, edges.wiring
    # Each head's q, k and v, and each MLP's input, need a gradient of their own.
    apart: dict[str, Hook] = dict.fromkeys("qkv", lambda _, x: ungrouped(x, wiring.heads))
    apart["mlp_input"] = lambda _, resid: resid.view_as(resid)
    read, inputs = {site: Tape() for site in (*apart, "final")}, Tape()

    embedded = edges.ablated[INPUT].lerp(edges.clean[INPUT], fractions[:, None, None, None])
    with torch.enable_grad():
        states = run.last_states(embedded.requires_grad_(), apart, read, {"resid": inputs})
        places = [(site, layer) for site, tape in read.items() for layer in tape]
        found = gradients(run.metric(states), [read[site][layer] for site, layer in places])
    grads = dict(zip(places, found, strict=True))

    differences = edges.differences().flatten(1)  # [source, pair * pos * width]
    scores = differences.new_zeros(wiring.exists.shape)
    scores[:, -1] = differences @ grads["final", wiring.layers].sum(0).flatten()
    for layer, block in enumerate(run.network.blocks):
        sources, into = wiring.head_sources(layer), wiring.head_destinations(layer)
        qkv = torch.cat([read[site][layer] for site in "qkv"], -2)
        at_qkv = torch.cat([grads[site, layer] for site in "qkv"], -2)
        at_heads = _at_head_inputs(block, inputs[layer], qkv, at_qkv)
        at_mlp = grads["mlp_input", layer].sum(0)
        scores[: sources.start, into] = differences[: sources.start] @ at_heads.flatten(1).T
        scores[: sources.stop, into.stop] = differences[: sources.stop] @ at_mlp.flatten()
    return scores


def circuit_experiment(
    model: Model, task: Task, ablation: str, cache: PathLike | None
) -> Experiment:
    model.check_additive("Circuit edges")
    return Experiment(model, task, ablation, cache=cache)


def score_groups(
    experiment: Experiment, groups: Sequence[Sequence[Pair]], method: str, steps: int = STEPS
) -> list[Arrays]:
    """Each group's `scores` by EAP or else EAP-IG, summed over its prompts, and their baselines."""
    if method == "eap":
        experiment.check_gradient("method='eap-ig'")
    network = experiment.model.network
    fractions = torch.ones(1) if method == "eap" else torch.arange(steps) / steps
    size, exists = CircuitEdges.chunk(experiment, False, len(fractions)), wiring_of(network).exists

    def work(some: Sequence[Sequence[Pair]]) -> list[Arrays]:
        def batch(part: slice) -> tuple[Tensor, Tensor]:
            edges = CircuitEdges(experiment, some[0][part])
            return _score_batch(
                edges, fractions.to(network.device, network.dtype)
            ), edges.run.baseline

        total, baselines = np.zeros(exists.shape), []
        for scores, baseline in in_batches(batch, len(some[0]), size):
            total += as_array(scores) * exists / len(fractions)
            baselines.append(as_array(baseline))
        return [{"scores": total, "baseline": np.concatenate(baselines)}]

    return experiment.map("Scoring circuit edges", work, groups, 1, fractions.tolist())


@analysis
def attribute_edges(
    model: Model,
    task: Task,
    method: Method = "eap-ig",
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
    experiment = circuit_experiment(model, task, ablation, cache)
    pairs = task.pairs[:: math.ceil(len(task) / START_PAIRS)] if method == "learned" else task.pairs
    each = max(LEAST_PAIRS, math.ceil(len(pairs) / MOST_GROUPS))
    by_length = sorted(pairs, key=lambda pair: len(pair.clean))  # so that little is padding
    groups = [by_length[start : start + each] for start in range(0, len(pairs), each)]
    results = score_groups(experiment, groups, method, steps)
    warn(*experiment.scores(np.concatenate([found["baseline"] for found in results])).warnings)
    graph = Graph(
        model.name, wiring_of(model.network), stacked(results, "scores").sum(0) / len(pairs)
    )
    return learn_ranking(experiment, graph, updates, seed) if method == "learned" else graph
