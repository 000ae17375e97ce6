"""How faithful a circuit is: one circuit, a curve over their sizes, and MIB's two areas.

Faithfulness is (circuit - empty) / (clean - empty), where each is the metric's mean over prompts.
Under the default ablation, the empty circuit is the corrupt run. A circuit's size counts the
circuit edges that lie on a path from the input to the logits.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..core.run import as_array
from ..core.sweep import Parts, Resolution, Sets, explained
from ..models.model import Model
from ..support.checks import Grid, PathLike, Share, Whole, checked
from ..support.errors import InputError, refuse_unless
from ..support.runtime import analysis
from ..tasks.task import Task
from .ablations import AblationName
from .attribution import LEARNED, attribute_edges, check_method, score_groups
from .cache import Arrays, stacked
from .circuit import Circuit, Graph
from .recorders import CircuitRecorder, Recorder, digest, head_recorder
from .scores import check_able, scores_in
from .sweeps import EDGE_GRID, GainCurve, fitting_part, gain_curve, orders_by

# The sizes at which the Mechanistic Interpretability Benchmark measures, as shares of the graph.
MIB_FRACTIONS = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0])
SIGN_PAIRS, SIGN_EDGES = 8, 100  # the prompts and circuit edges on which a file's sign is checked


@dataclass(frozen=True)
class Evaluation:
    """How a model does with only one circuit live. Each number is a mean over prompts."""

    metric: float
    faithfulness: float  # (circuit - empty) / (clean - empty)
    error: float  # |circuit - clean| on the same scale, in which no two prompts can cancel
    accuracy: float


@dataclass(frozen=True)
class MibScores:
    """The two scores of the Mechanistic Interpretability Benchmark."""

    cpr: float  # the area under the faithfulness curve; higher is better
    cmd: float  # the area between that curve and 1; lower is better


@dataclass(frozen=True, repr=False, eq=False)
class FaithfulnessCurve(GainCurve):
    """Faithfulness against the size of `graph.top(n)`."""

    graph: Graph

    @checked
    def circuit(self, faithfulness: Share = 0.9) -> Circuit:
        """Return the first measured circuit, from the curve's count on, that is that faithful."""
        return self.graph.top(int(self.n[self._reaching(faithfulness)]))


class BisectingRecorder(CircuitRecorder):
    """Locates a crossing to the single circuit edge, so that the smallest circuit is known."""

    resolution = Resolution(points=3, within=0.0)


def _check_graph(recorder: CircuitRecorder, graph: Graph, force: bool) -> None:
    """Refuse a graph of another architecture, or one that was fitted on these very prompts."""
    model, task = recorder.model, recorder.task
    if graph.wiring != recorder.wiring:
        raise InputError(
            f"The circuit is for a model of {graph.wiring}, and {model.name} has "
            f"{recorder.wiring}. Evaluate it on the architecture that it was found in."
        )
    if seen := len(graph.fitted_on & task.marks):
        reason = (
            f"The ranking was learned on {seen} of these {len(task)} prompts, which flatters it. "
            "Judge it on others: fit on task[32:], say, and evaluate on task[:32]."
        )
        refuse_unless(force, [reason])


def _check_sign(recorder: CircuitRecorder, graph: Graph) -> None:
    """Refuse a file whose largest scores mostly have the other sign than the model gives them."""
    if not (graph.is_stored and (graph.scores < 0).any()):
        return
    (ours,) = score_groups(recorder, [recorder.task.pairs[:SIGN_PAIRS]], "eap-ig")
    largest = np.argsort(-abs(graph.scores), axis=None)[:SIGN_EDGES]
    agreement = np.sign(graph.scores * ours["scores"]).flat[largest]
    if (agreement < 0).sum() > 2 * (agreement > 0).sum():
        raise InputError(
            "This file's scores are positive where a circuit edge works against "
            f"{recorder.task.name} in {recorder.model.name}, so CPR would rank them backwards. "
            "Read it with load_circuit(path, flip=True)."
        )


def _live(circuit: Circuit) -> np.ndarray:
    return np.flatnonzero(circuit.kept[circuit.wiring.exists])


def _evaluate(recorder: Recorder[Any], sets: Sets, force: bool) -> list[Evaluation]:
    """Run the task with only each set of parts live."""
    # Under any ablation but the corrupt one, the empty circuit needs a run of its own.
    is_corrupt = recorder.ablation_name == "corrupt"
    every = [*sets] if is_corrupt else [*sets, np.arange(0)]

    def work(parts: Parts) -> Arrays:
        states = parts.states(every)
        metrics, is_right = parts.judge.score(states), parts.judge.is_right(states)
        return {"metrics": as_array(metrics), "is_right": as_array(is_right)}

    results = recorder.map_parts("Evaluating", work, options=digest(*every))
    scores = scores_in(results, recorder.model, recorder.task)
    metrics, is_right = stacked(results, "metrics"), stacked(results, "is_right")  # [prompt, set]
    empty = scores.corrupt if is_corrupt else metrics[:, -1]
    refuse_unless(force, scores.warnings_under(recorder.ablation_name, scores.clean - empty))

    shares = explained(metrics, empty, scores.clean)
    errors = abs(shares - explained(scores.clean[:, None], empty, scores.clean))
    return [
        Evaluation(*(float(each[:, index].mean()) for each in (metrics, shares, errors, is_right)))
        for index in range(len(sets))
    ]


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
    """Run a task with only one circuit live, and everything outside it ablated.

    Args:
        model, task, ablation, cache: As in `sc.patch_heads`.
        circuit: A circuit, such as `graph.top(200)`. Or a list of `(layer, head)`, which keeps
            those heads and every MLP.
        force: Go on even if the model cannot do the task, or the method "learned" was trained on
            these prompts.

    Returns:
        An `Evaluation`, with `.metric`, `.accuracy`, `.faithfulness` and `.error`. A faithfulness
        of 1 is the whole model's, and 0 is that of the empty circuit.

    Example:
        >>> sc.evaluate_circuit(model, task, [(9, 9), (9, 6), (10, 0)]).faithfulness
    """
    if isinstance(circuit, Circuit):
        recorder = CircuitRecorder(model, task, ablation, cache)
        _check_graph(recorder, circuit, force)
        return _evaluate(recorder, [_live(circuit)], force)[0]
    if not isinstance(circuit, Iterable) or isinstance(circuit, str):
        raise InputError("Give a circuit, such as graph.top(200), or a list of (layer, head)s.")
    chosen = model.checked_heads(circuit, may_be_empty=True)
    live = np.array([layer * model.shape[1] + head for layer, head in chosen], int)
    heads = head_recorder(model, exact=True)(model, task, ablation, cache=cache)
    return _evaluate(heads, [live], force)[0]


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
    """Score a ranking of circuit edges as the Mechanistic Interpretability Benchmark does.

    It measures the faithfulness of the top 0.1% to 100% of the circuit edges, and takes two areas
    over a linear axis of those shares.

    Args:
        model, task, ablation, force, cache: As in `sc.evaluate_circuit`.
        graph: Scores from `sc.attribute_edges` or `sc.load_circuit`.

    Returns:
        `.cpr`, the circuit performance ratio, is the area under the curve when circuit edges are
        ranked by their signed scores. Higher is better. `.cmd`, the circuit-model distance, is the
        area between the curve and 1 when they are ranked by absolute scores. Lower is better.

    Example:
        >>> sc.mib_scores(model, task, sc.attribute_edges(model, task)).cmd
    """
    recorder = CircuitRecorder(model, task, ablation, cache)
    _check_graph(recorder, graph, force)
    _check_sign(recorder, graph)
    sizes = (MIB_FRACTIONS * graph.wiring.size).astype(int).tolist()
    sets = [_live(graph.top(size, signed=signed)) for signed in (True, False) for size in sizes]
    found = _evaluate(recorder, sets, force)
    signed, absolute = np.reshape([each.faithfulness for each in found], (2, -1))
    cpr, cmd = np.trapezoid([signed, abs(1 - absolute)], MIB_FRACTIONS).tolist()
    return MibScores(cpr, cmd)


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
    """Measure the faithfulness of `graph.top(n)` at many sizes n.

    Args:
        model, task, ablation, force, cache: As in `sc.evaluate_circuit`.
        graph: Scores from `sc.attribute_edges` or `sc.load_circuit`.
        threshold: The faithfulness whose crossing is located to the single circuit edge.
        grid: About how many sizes are measured first.

    Returns:
        A curve. `.needed(0.9)` counts the circuit edges that reach 0.9, and `.circuit(0.9)` is a
        measured circuit that does.

    Example:
        >>> sc.faithfulness_curve(model, task, sc.attribute_edges(model, task)).circuit(0.9)
    """
    recorder = BisectingRecorder(model, task, ablation, cache)
    _check_graph(recorder, graph, force)
    orders = orders_by("shared", [graph.scores[graph.wiring.exists]])
    curve = gain_curve(recorder, orders, "shared", grid, threshold, force)
    return FaithfulnessCurve(**vars(curve), graph=graph)


@analysis
def circuit_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: Share = 0.9,
    ranking: Literal["per-prompt", "shared", "signed", "random"] = "per-prompt",
    method: str = "eap-ig",
    fit_on: Task | None = None,
    ablation: AblationName = "corrupt",
    grid: Grid | None = None,
    seed: Whole = 0,
    force: bool = False,
    cache: PathLike | None = None,
) -> GainCurve:
    """Rank the circuit edges, and return their curve for `compare`.

    Where each prompt has a ranking of its own, a size is the mean over prompts.
    """
    check_method(method)
    fit_on = fitting_part(ranking, fit_on, task)
    if method == LEARNED and fit_on is None:
        raise InputError("A learned ranking needs other prompts: give ranking='shared', fit_on=.")
    recorder = CircuitRecorder(model, task, ablation, cache)
    check_able(model, task, force, cache)
    exists = recorder.wiring.exists
    if fit_on is not None:
        graph = attribute_edges(model, fit_on, method, ablation=ablation, seed=seed, cache=cache)
        helps = [graph.scores[exists]]
    elif ranking == "random":
        helps = [np.zeros(exists.sum())] * len(task)
    else:
        results = score_groups(recorder, [[pair] for pair in task.pairs], method)
        helps = [found["scores"][exists] for found in results]
    orders = orders_by(ranking, helps, seed)
    return gain_curve(recorder, orders, ranking, grid or EDGE_GRID, threshold, force)
