"""How faithful a circuit is: one circuit, a curve over their sizes, and MIB's two areas.

Faithfulness is (circuit - empty) / (clean - empty), of the metric's means over prompts. Under the
default ablation, the empty circuit is the corrupt run. A circuit's size counts what is left once
dead ends are dropped.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..models.model import Model
from ..support.checks import Grid, PathLike, Share, Whole, checked
from ..support.errors import InputError, refuse_unless
from ..support.runtime import analysis
from ..tasks.task import Task
from .attribution import Method, attribute_edges, circuit_experiment, score_groups
from .cache import Arrays, as_array, stacked
from .circuit import Circuit, Graph
from .edges import CircuitEdges, wiring_of
from .experiment import AblationName, Experiment, check_able
from .nodes import Heads
from .parts import GainCurve, Parts, Sets, digest, fitting_part, ranked_by, shares, sweep

MIB_FRACTIONS = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0])
SIGN_PAIRS, SIGN_EDGES = 8, 100  # on which a file's sign is checked


@dataclass(frozen=True)
class Evaluation:
    metric: float
    faithfulness: float  # (circuit - empty) / (clean - empty), of the means over prompts
    error: float  # mean |circuit - clean| over the same denominator: no two prompts cancel
    accuracy: float


@dataclass(frozen=True)
class MibScores:
    cpr: float  # the area under the faithfulness curve; higher is better
    cmd: float  # the area between that curve and 1; lower is better


@dataclass(frozen=True, repr=False, eq=False)
class FaithfulnessCurve(GainCurve):
    """Faithfulness against the circuit edges that are left of `graph.top(n)`."""

    graph: Graph

    @checked
    def circuit(self, faithfulness: Share = 0.9) -> Circuit:
        """The first measured circuit, from the curve's count on, that reaches `faithfulness`."""
        return self.graph.top(int(self.n[self._reaching(faithfulness)]))


class BisectedEdges(CircuitEdges):
    """Circuit edges whose crossings are found exactly, so that the smallest circuit is known."""

    points, within = 3, 0.0


def _on_graph(
    model: Model, task: Task, graph: Graph, ablation: str, force: bool, cache: PathLike | None
) -> Experiment:
    experiment = circuit_experiment(model, task, ablation, cache)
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
    return experiment


def _check_sign(experiment: Experiment, graph: Graph) -> None:
    """Refuse a file whose largest scores mostly have the other sign than the model gives them."""
    if not (graph.is_stored and (graph.scores < 0).any()):
        return
    ours = score_groups(experiment, [experiment.task.pairs[:SIGN_PAIRS]], "eap-ig")[0]["scores"]
    largest = np.argsort(-abs(graph.scores), axis=None)[:SIGN_EDGES]
    agreement = np.sign(graph.scores * ours).flat[largest]
    if (agreement < 0).sum() > 2 * (agreement > 0).sum():
        raise InputError(
            "This file's scores are positive where a circuit edge works against "
            f"{experiment.task.name} in {experiment.model.name}, so CPR would rank them backwards. "
            "Read it with load_circuit(path, flip=True)."
        )


def _live(circuit: Circuit) -> np.ndarray:
    return np.flatnonzero(circuit.kept[circuit.wiring.exists])


def _evaluate(
    kind: type[Parts], experiment: Experiment, sets: Sets, force: bool
) -> list[Evaluation]:
    is_corrupt = experiment.ablation == "corrupt"
    every = [*sets] if is_corrupt else [*sets, np.arange(0)]

    def work(parts: Parts, _: None) -> Arrays:
        states = parts.states(every)
        metrics, right = (
            parts.run.metric(states, parts.which),
            parts.run.is_right(states, parts.which),
        )
        return {"metrics": as_array(metrics), "right": as_array(right)}

    results = kind.map(experiment, "Evaluating", work, options=digest(*every))
    scores, metrics = experiment.scores(stacked(results, "baseline")), stacked(results, "metrics")
    empty = scores.corrupt if is_corrupt else metrics[:, -1]
    refuse_unless(force, scores.warnings_under(experiment.ablation, scores.clean - empty))
    ours = shares(metrics, empty, scores.clean)
    error = abs(ours - shares(scores.clean[:, None], empty, scores.clean))
    means = np.mean([metrics, ours, error, stacked(results, "right")], 1)  # [field, set]
    return [Evaluation(*each) for each in means.T.tolist()[: len(sets)]]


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
        experiment = _on_graph(model, task, circuit, ablation, force, cache)
        return _evaluate(CircuitEdges, experiment, [_live(circuit)], force)[0]
    if not isinstance(circuit, Iterable) or isinstance(circuit, str):
        raise InputError("Give a circuit, such as graph.top(200), or a list of (layer, head)s.")
    chosen = model.checked_heads(circuit, may_be_empty=True)
    live = np.array([layer * model.shape[1] + head for layer, head in chosen], int)
    experiment = Experiment(model, task, ablation, plain=not model.is_fast, cache=cache)
    return _evaluate(Heads, experiment, [live], force)[0]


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
    experiment = _on_graph(model, task, graph, ablation, force, cache)
    _check_sign(experiment, graph)
    sizes = (MIB_FRACTIONS * graph.wiring.size).astype(int).tolist()
    sets = [_live(graph.top(size, signed=signed)) for signed in (True, False) for size in sizes]
    found = _evaluate(CircuitEdges, experiment, sets, force)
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
    """Faithfulness of `graph.top(n)` at about `grid` sizes, bisected where it crosses `threshold`.

    Its `.circuit(threshold)` is a measured circuit that is that faithful.
    """
    experiment = _on_graph(model, task, graph, ablation, force, cache)
    options: Any = {"ranking": "shared", "grid": grid, "threshold": threshold, "force": force}
    curve = sweep(BisectedEdges, experiment, [abs(graph.scores[graph.wiring.exists])], **options)
    return FaithfulnessCurve(**vars(curve), graph=graph)


@analysis
def circuit_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: Share = 0.9,
    ranking: Literal["per-prompt", "shared", "signed", "random"] = "per-prompt",
    method: Method = "eap-ig",
    fit_on: Task | None = None,
    ablation: AblationName = "corrupt",
    grid: Grid | None = None,
    seed: Whole = 0,
    force: bool = False,
    cache: PathLike | None = None,
) -> GainCurve:
    """The curve for `compare`. With a ranking for each prompt, a size is a mean over prompts."""
    fit_on = fitting_part(ranking, fit_on, task)
    if method == "learned" and fit_on is None:
        raise InputError("A learned ranking needs other prompts: give ranking='shared', fit_on=.")
    experiment = circuit_experiment(model, task, ablation, cache)
    check_able(model, task, force, cache)
    exists = wiring_of(model.network).exists
    if fit_on is not None:
        graph = attribute_edges(model, fit_on, method, ablation=ablation, seed=seed, cache=cache)
        helps = [graph.scores[exists]]
    elif ranking == "random":
        helps = [np.zeros(exists.sum())] * len(task)
    else:
        results = score_groups(experiment, [[pair] for pair in task.pairs], method)
        helps = [found["scores"][exists] for found in results]
    options: Any = {"ranking": ranking, "grid": grid or 24, "threshold": threshold, "force": force}
    return sweep(CircuitEdges, experiment, ranked_by(ranking, helps, seed), **options)
