"""Evaluating circuits.

Faithfulness is (circuit - empty) / (clean - empty), of the metric's means over prompts. Under the
default ablation, the empty circuit is the corrupt run.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ..cache import Arrays, as_array, map_items, stacked
from ..checks import Grid, PathLike, Share
from ..curves import WITHIN
from ..errors import InputError, refuse_unless
from ..model.kernels import packed
from ..model.model import Model
from ..run import Ablation, AblationName
from ..runtime import analysis
from ..tasks.task import Pair, Task
from .attribution import STEPS, attribute_edges, gradient_scores, own_graphs
from .circuit import Circuit, Evaluation, FaithfulnessCurve, Graph, MibScores
from .edges import Baselines, MaskedRun, pairs_at_once, source_ablation, wiring_of
from .heads import Patcher, Recorded, baseline_of, fitting_part
from .parts import GainCurve, as_scores, check_able, geometric, mean_gain, refined

MIB_FRACTIONS = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0])
SIGN_PAIRS, SIGN_EDGES = 8, 100  # on which a file's sign is checked


def check_graph(model: Model, task: Task, graph: Graph, force: bool) -> None:
    if graph.wiring != (wiring := wiring_of(model.network)):
        raise InputError(
            f"The circuit is for a model of {graph.wiring}, and {model.name} has {wiring}. "
            "Evaluate it on the architecture that it was found in."
        )
    if seen := len(graph.fitted_on & task.marks):
        reason = (
            f"The ranking was learned on {seen} of these {len(task)} prompts, which flatters it. "
            "Judge it on others: fit on task[32:], say, and evaluate on task[:32]."
        )
        refuse_unless(force, [reason])


def _check_sign(model: Model, ablation: Ablation, graph: Graph, cache: PathLike | None) -> None:
    """Refuse a file whose largest scores mostly have the other sign than the model gives them."""
    if not (graph.is_stored and (graph.scores < 0).any()):
        return
    pairs, fractions = ablation.task.pairs[:SIGN_PAIRS], torch.arange(STEPS) / STEPS
    ours = gradient_scores(model, ablation, pairs, fractions, cache)[0]
    largest = np.argsort(-abs(graph.scores), axis=None)[:SIGN_EDGES]
    agreement = np.sign(graph.scores * ours).flat[largest]
    if (agreement < 0).sum() > 2 * (agreement > 0).sum():
        raise InputError(
            f"This file's scores are positive where a circuit edge works against "
            f"{ablation.task.name} in {model.name}, so CPR would rank them backwards. Read it with "
            "load_circuit(path, flip=True)."
        )


def run_circuits(
    model: Model, ablation: Ablation, lists: Sequence[Sequence[Circuit]], cache: PathLike | None
) -> list[Arrays]:
    """For each prompt: each circuit's metric and whether it is right, and the empty circuit's.

    `lists` holds one list of circuits for all prompts, or one for each.
    """
    network, task = packed(model.network), ablation.task
    keys = [hashlib.sha256(np.stack([c.kept for c in own]).data).digest() for own in lists]
    by_key = dict(zip(keys, lists, strict=True))

    def work(items: Sequence[tuple[Pair, bytes]]) -> list[Arrays]:
        pairs, circuits = [pair for pair, _ in items], by_key[items[0][1]]
        base = Baselines(network, pairs, ablation)
        masks = [circuit.kept for circuit in circuits]
        masks += [] if ablation.name == "corrupt" else [np.zeros_like(masks[0])]
        runs = {
            key: MaskedRun(base, torch.tensor(kept).to(network.unembedding)).states()
            for key, kept in {kept.tobytes(): kept for kept in masks}.items()  # each only once
        }
        states = torch.cat([runs[kept.tobytes()] for kept in masks], 1)
        metrics, right = base.judge(states), base.judge.is_right(states)
        found = {
            "metrics": metrics[:, : len(circuits)],
            "right": right[:, : len(circuits)],
            "empty": base.judge.baseline[:, 1] if ablation.name == "corrupt" else metrics[:, -1],
            "baseline": base.judge.baseline,
        }
        arrays = {name: as_array(values) for name, values in found.items()}
        return [{name: x[index] for name, x in arrays.items()} for index in range(len(pairs))]

    return map_items(
        f"Evaluating circuits, {task.name}, {model.name}",
        model,
        list(zip(task.pairs, itertools.cycle(keys))),
        work,
        chunk=pairs_at_once(network, ablation, runs=1) if len(lists) == 1 else 1,
        method=("circuits", ablation.key),
        task=task,
        cache=cache,
    )


def _run_heads(patcher: Patcher, heads: Iterable[tuple[int, int]]) -> list[Arrays]:
    """`run_circuits`, for one circuit of whole heads and every MLP."""
    patched = np.ones((2, *patcher.model.shape), bool)
    for head in patcher.model.checked_heads(heads, may_be_empty=True):
        patched[0, *head] = False

    def work(recorded: Recorded, _: None) -> Arrays:
        states = patcher.states(recorded, patched)
        metrics, baseline = as_array(recorded.judge(states))[0], baseline_of(recorded)
        return {
            "metrics": metrics[:1],
            "right": as_array(recorded.judge.is_right(states))[0, :1],
            "empty": baseline[1] if patcher.ablation.name == "corrupt" else metrics[1],
            "baseline": baseline,
        }

    return patcher.map("Evaluating heads", work, options=patched.tolist())


def faithfulness(
    model: Model, task: Task, results: list[Arrays], ablation: str, force: bool
) -> np.ndarray:
    """[prompt, circuit], over the mean difference between the clean run and the empty circuit."""
    scores, empty = as_scores(model, task, stacked(results, "baseline")), stacked(results, "empty")
    gains = scores.clean - empty
    refuse_unless(force, scores.doubts_under(ablation, gains))
    return (stacked(results, "metrics") - empty[:, None]) / mean_gain(gains)


@analysis
def evaluate_circuit(
    model: Model,
    task: Task,
    circuit: Any,
    *,
    ablation: AblationName = "corrupt",
    force: bool = False,
    cache: PathLike | None = None,
) -> Evaluation:
    """How the model does with only `circuit` live. A list of (layer, head)s keeps every MLP."""
    if isinstance(circuit, Circuit):
        ablating = source_ablation(model, task, ablation)
        check_graph(model, task, circuit, force)
        results = run_circuits(model, ablating, [[circuit]], cache)
    elif isinstance(circuit, Iterable) and not isinstance(circuit, str):
        results = _run_heads(Patcher(model, task, ablation=ablation, cache=cache), circuit)
    else:
        raise InputError("Give a circuit, such as graph.top(200), or a list of (layer, head)s.")
    metrics, clean = stacked(results, "metrics")[:, 0], stacked(results, "baseline")[:, 0]
    gap = abs((clean - stacked(results, "empty")).mean()) or np.nan
    return Evaluation(
        metric=float(metrics.mean()),
        faithfulness=float(faithfulness(model, task, results, ablation, force).mean()),
        error=float(abs(metrics - clean).mean() / gap),
        accuracy=float(stacked(results, "right").mean()),
    )


@analysis
def faithfulness_curve(
    model: Model,
    task: Task,
    graph: Graph,
    threshold: Share = 0.9,
    *,
    grid: Grid = 20,
    ablation: AblationName = "corrupt",
    force: bool = False,
    cache: PathLike | None = None,
) -> FaithfulnessCurve:
    """Faithfulness of `graph.top(n)` at about `grid` sizes, bisected where it crosses `threshold`.

    Its `.circuit(threshold)` is a measured circuit that is that faithful.
    """
    ablating = source_ablation(model, task, ablation)
    check_graph(model, task, graph, force)

    def measure(sizes: np.ndarray) -> np.ndarray:
        circuits = [graph.top(int(size)) for size in sizes]
        results = run_circuits(model, ablating, [circuits], cache)
        return faithfulness(model, task, results, ablation, force)

    n = geometric(graph.wiring.size, grid)
    n, values = refined(n, measure(n), measure, threshold, points=3)
    x, distinct = np.unique([len(graph.top(int(size))) for size in n], return_index=True)
    prompts, values = np.arange(len(task)), values[:, distinct]
    return FaithfulnessCurve(
        model.name,
        "circuit edges",
        x,
        values,
        prompts,
        len(task),
        graph,
        n[distinct],
        source=task.identity,
        threshold=threshold,
    )


@analysis
def mib_scores(
    model: Model,
    task: Task,
    graph: Graph,
    *,
    ablation: AblationName = "corrupt",
    force: bool = False,
    cache: PathLike | None = None,
) -> MibScores:
    """MIB's two areas over 0.1% to 100% of the circuit edges, on a linear axis of fractions."""
    ablating = source_ablation(model, task, ablation)
    check_graph(model, task, graph, force)
    _check_sign(model, ablating, graph, cache)
    sizes = (MIB_FRACTIONS * graph.wiring.size).astype(int).tolist()
    circuits = [graph.top(size, signed=signed) for signed in (True, False) for size in sizes]
    results = run_circuits(model, ablating, [circuits], cache)
    values = faithfulness(model, task, results, ablation, force)
    signed, absolute = values.mean(0).reshape(2, -1)
    cpr, cmd = np.trapezoid([signed, abs(1 - absolute)], MIB_FRACTIONS).tolist()
    return MibScores(cpr, cmd)


# Faithfulness against the number of circuit edges kept, for `compare`.
#
# Circuit edges are ranked by EAP-IG: for each prompt by its own scores, or for all by the mean
# scores of other prompts. A size counts what is left once dead ends are dropped, as a mean over
# prompts.


@analysis
def circuit_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: Share = 0.9,
    ranking: Literal["per-prompt", "shared"] = "per-prompt",
    fit_on: Task | None = None,
    ablation: AblationName = "corrupt",
    grid: Grid | None = None,
    force: bool = False,
    cache: PathLike | None = None,
) -> GainCurve:
    """At about `grid` sizes, and finer where the mean crosses `threshold`."""
    fit_on = fitting_part(ranking, fit_on, task)
    ablating = source_ablation(model, task, ablation)
    check_able(model, task, force, cache)
    sizes: dict[int, float] = {}  # for each count that was tried
    if fit_on is None:
        graphs: Sequence[Graph] = own_graphs(model, ablating, cache)
    else:
        graphs = [attribute_edges(model, fit_on, ablation=ablation, cache=cache)]

    def run(counts: np.ndarray) -> list[Arrays]:
        circuits = [[graph.top(int(n)) for n in counts] for graph in graphs]
        sizes.update(zip(counts, np.mean([[*map(len, c)] for c in circuits], 0), strict=True))
        return run_circuits(model, ablating, circuits, cache)

    n = geometric(graphs[0].wiring.size, grid or 24)
    first = run(n)
    scores, empty = as_scores(model, task, stacked(first, "baseline")), stacked(first, "empty")
    gains = scores.clean - empty

    def faithfulness(results: list[Arrays]) -> np.ndarray:
        return (stacked(results, "metrics") - empty[:, None]) / mean_gain(gains)

    n, values = refined(
        n, faithfulness(first), lambda more: faithfulness(run(more)), threshold, 5, within=WITHIN
    )
    x = np.ceil([sizes[count] for count in n]).astype(int)
    last = np.append(np.diff(x) > 0, True)  # of the counts that round to one size
    prompts = np.arange(len(task))
    curve = GainCurve(
        model.name,
        "circuit edges",
        x[last],
        values[:, last],
        prompts,
        len(task),
        scores,
        gains,
        ablation,
        source=task.identity,
        threshold=threshold,
    )
    refuse_unless(force, curve.doubts)
    return curve
