"""Evaluating circuits.

The clean prompt is run, and each circuit edge outside the circuit carries its source's corrupt
output. So a destination reads its corrupt input, plus the changes that its kept sources make.
Faithfulness is (circuit - corrupt) / (clean - corrupt), of the means over prompts.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError, check_share, warn
from ...models.attention import Projections, ungrouped
from ...models.model import Model
from ...models.network import Block, Rotation, weight
from ...results.graph import Circuit, Evaluation, FaithfulnessCurve, Graph, MibScores
from ...results.heads import NO_EFFECT
from ...storage.files import PathLike
from ...tasks.task import Pair, Task, check_fit
from ..chunks import Arrays, map_items, stacked
from ..grids import geometric, refined
from ..scoring import as_scores, warn_of
from .baselines import Baselines, head_outputs, pairs_at_once, wiring_of

MIB_FRACTIONS = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0])


def _project_apart(block: Block, inputs: Tensor, rotation: Rotation) -> Projections:
    """`Block.project`, with an input of its own for each q, k and v: [3, head, ..., width]."""
    x, heads = block.norm1(inputs), inputs.shape[1]
    biases = block.per_head(lambda linear: linear(x.new_zeros(1, x.shape[-1])))
    qkv = [
        torch.einsum("h...w,whd->...hd", own, ungrouped(w, heads)) + ungrouped(bias, heads)
        for own, w, bias in zip(x, block.per_head(weight), biases, strict=True)
    ]
    terms = (
        [None, None]
        if block.gate is None
        else [block.gate.query_term(x[0]), block.gate.key_term(x[1])]
    )
    query_term, key_term = (t if t is None else t.diagonal(0, 0, -1) for t in terms)
    return Projections(*block.position(qkv, rotation), query_term, key_term)


def _run(base: Baselines, kept: Tensor) -> Tensor:
    """The metric of each pair, for `kept` [source, destination] as zeros and ones."""
    wiring = wiring_of(base.network)
    clean, corrupt = base.inputs[0]
    changes = clean.new_empty(len(kept), 1, *clean.shape)  # each source's output, less its corrupt
    changes[0] = clean - corrupt

    def read(corrupt_input: Tensor, sources: int, destinations: slice) -> Tensor:
        weights, written = kept[:sources, destinations].T, changes[:sources].flatten(1)
        return torch.addmm(corrupt_input.flatten(), weights, written).view(-1, *changes.shape[1:])

    for layer, block in enumerate(base.network.blocks):
        heads, into = wiring.head_sources(layer), wiring.head_destinations(layer)
        resid, mid, output = base.inputs[layer][1], base.mids[layer][1], base.inputs[layer + 1][1]
        inputs = read(resid, heads.start, into).unflatten(0, (3, -1))
        z = base.attend(layer, _project_apart(block, inputs, base.rotation))
        changes[heads] = head_outputs(block, z - base.z[layer][1])
        mlp_input = read(
            resid if block.parallel else mid, heads.stop, slice(into.stop, into.stop + 1)
        )
        changes[heads.stop] = block.mlp(mlp_input[0]) - (output - mid)
    return base.metric(read(base.inputs[-1][1], len(kept), slice(-1, None))[0])[:, 0]


@torch.no_grad()
def _evaluate(
    model: Model, task: Task, circuits: Sequence[Circuit], cache: PathLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """The circuits' metrics [prompt, circuit], and the model's [prompt, clean or corrupt]."""
    check_fit(model, task)
    network, wiring = model.network, wiring_of(model.network)
    if not isinstance(circuits[0], Circuit):
        raise InputError("Give a circuit, such as graph.top(200) or one from load_circuit.")
    if circuits[0].wiring != wiring:
        raise InputError(
            f"The circuit is for a model of {circuits[0].wiring}, and {model.name} has {wiring}. "
            "Evaluate it on the architecture that it was found in."
        )

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        base = Baselines(network, task, pairs)
        runs = [_run(base, torch.tensor(c.kept).to(network.unembedding)) for c in circuits]
        values = torch.cat([torch.stack(runs, 1), base.metrics], 1).cpu().double().numpy()
        return [{"circuits": row[:-2], "metrics": row[-2:]} for row in values]

    results = map_items(
        f"Evaluating circuits, {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=pairs_at_once(network, task, runs=1),
        flops_each=(2 + len(circuits)) * len(task.pairs[0].clean) * model.flops_per_token,
        method=(
            "circuits",
            task.metric,
            [hashlib.sha256(c.kept.tobytes()).digest() for c in circuits],
        ),
        cache=task.cacheable(cache),
    )
    return stacked(results, "circuits"), stacked(results, "metrics")


def _faithfulness(model: Model, task: Task, values: np.ndarray, metrics: np.ndarray) -> np.ndarray:
    """[prompt, circuit], over the mean difference between the clean and corrupt metric."""
    scores = as_scores(model, task, metrics)
    warn_of(scores.doubts)
    gap = (scores.clean - scores.corrupt).mean()
    if abs(gap) < NO_EFFECT:
        warn("The clean and corrupt metric are equal, so faithfulness is not defined.")
        gap = np.nan
    return (values - scores.corrupt[:, None]) / gap


def evaluate_circuit(
    model: Model, task: Task, circuit: Circuit, *, cache: PathLike | None = None
) -> Evaluation:
    """The task's mean metric with only `circuit` live, and its faithfulness."""
    values, metrics = _evaluate(model, task, [circuit], cache)
    return Evaluation(
        float(values.mean()), float(_faithfulness(model, task, values, metrics).mean())
    )


def faithfulness_curve(
    model: Model,
    task: Task,
    graph: Graph,
    threshold: float = 0.9,
    *,
    grid: int = 20,
    cache: PathLike | None = None,
) -> FaithfulnessCurve:
    """Faithfulness of `graph.top(n)` at about `grid` sizes, bisected where it crosses `threshold`.

    Its `.circuit(threshold)` is the smallest circuit found that is that faithful.
    """
    check_share("threshold", threshold)

    def measure(sizes: np.ndarray) -> np.ndarray:
        circuits = [graph.top(int(size)) for size in sizes]
        return _faithfulness(model, task, *_evaluate(model, task, circuits, cache))

    n = geometric(len(graph), grid)
    n, values = refined(n, measure(n), measure, threshold, points=3)
    x, distinct = np.unique([len(graph.top(int(size))) for size in n], return_index=True)
    prompts, values = np.arange(len(task)), values[:, distinct]
    return FaithfulnessCurve(
        model.name, "circuit edges", x, values, prompts, len(task), graph, n[distinct]
    )


def mib_scores(
    model: Model, task: Task, graph: Graph, *, cache: PathLike | None = None
) -> MibScores:
    """MIB's two areas over 0.1% to 100% of the circuit edges, on a linear axis of fractions."""
    sizes = (MIB_FRACTIONS * len(graph)).astype(int).tolist()
    circuits = [graph.top(size, signed=signed) for signed in (True, False) for size in sizes]
    values = _faithfulness(model, task, *_evaluate(model, task, circuits, cache))
    signed, absolute = values.mean(0).reshape(2, -1)
    cpr, cmd = np.trapezoid([signed, abs(1 - absolute)], MIB_FRACTIONS).tolist()
    return MibScores(cpr, cmd)
