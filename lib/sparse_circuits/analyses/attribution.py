"""`attribute_edges`: a score for every circuit edge."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from ..core.attribution import METHODS
from ..core.metrics import Pair
from ..core.run import as_array
from ..models.model import Model
from ..support.checks import Count, PathLike, Whole
from ..support.errors import check_choice, warn
from ..support.runtime import analysis, in_batches
from ..tasks.task import Task
from .ablations import AblationName
from .cache import Arrays, stacked
from .circuit import Graph
from .learned import UPDATES, learn_ranking
from .recorders import CircuitRecorder, baseline_of
from .scores import scores_in

# The prompts are cached, and dealt out to processes, in groups. Every process must cut the same
# groups, so their size cannot depend on free memory.
MOST_GROUPS, LEAST_PAIRS = 16, 20
STEPS, MOST_STEPS, MOST_UPDATES = 5, 1000, 10_000_000
LEARNED = "learned"  # not in METHODS, since it is fitted to all prompts together
START_PAIRS = 20  # on which EAP-IG gives a learned ranking its start


def check_method(method: str) -> None:
    check_choice("method", method, [*METHODS, LEARNED])


def score_groups(
    recorder: CircuitRecorder, groups: Sequence[Sequence[Pair]], name: str, steps: int = STEPS
) -> list[Arrays]:
    """Return for each group of pairs its "scores", summed over its pairs, and their baselines."""
    method = METHODS[name]
    if method.only_clean_run:
        recorder.check_gradient("method='eap-ig'")
        steps = 1
    size = recorder.batch_size(runs=steps)

    def work(chunk: Sequence[Sequence[Pair]]) -> list[Arrays]:
        (group,) = chunk

        def score_batch(batch: slice) -> tuple[np.ndarray, Arrays]:
            edges = recorder.edges(group[batch])
            return as_array(method.scores(edges, steps)), baseline_of(edges.judge)

        total, baselines = np.zeros(recorder.wiring.exists.shape), []
        for scores, baseline in in_batches(score_batch, len(group), size):
            total += scores * recorder.wiring.exists
            baselines.append(baseline)
        joined = {field: np.hstack([each[field] for each in baselines]) for field in baselines[0]}
        return [joined | {"scores": total}]

    return recorder.map("Scoring circuit edges", work, groups, options=(name, steps))


@analysis
def attribute_edges(
    model: Model,
    task: Task,
    method: str = "eap-ig",
    steps: Annotated[Count, Field(le=MOST_STEPS)] = STEPS,
    *,
    ablation: AblationName = "corrupt",
    updates: Annotated[Count, Field(le=MOST_UPDATES)] = UPDATES,
    seed: Whole = 0,
    cache: PathLike | None = None,
) -> Graph:
    """Score every circuit edge: each connection from a head or an MLP to a later one.

    Args:
        model, task, ablation, cache: As in `sc.patch_heads`.
        method: "eap" takes one gradient, and "eap-ig" averages several. "learned" starts from
            "eap-ig" and trains a mask. Give that several hundred prompts, and judge it on others.
        steps: How many gradients "eap-ig" averages.
        updates: How long "learned" trains.
        seed: Of the random draws of "learned".

    Returns:
        A `Graph`. `.to_frame()` lists the scores, and `.top(n)` is the circuit of the n largest.

    Example:
        >>> circuit = sc.attribute_edges(model, task).top(200)
        >>> sc.evaluate_circuit(model, task, circuit).faithfulness
    """
    check_method(method)
    recorder = CircuitRecorder(model, task, ablation, cache)
    pairs, first_method = task.pairs, method
    if method == LEARNED:
        pairs, first_method = pairs[:: math.ceil(len(pairs) / START_PAIRS)], "eap-ig"

    # Group prompts of like length, so that little of a batch is padding.
    by_length = sorted(pairs, key=lambda pair: len(pair.clean))
    size = max(LEAST_PAIRS, math.ceil(len(pairs) / MOST_GROUPS))
    groups = [by_length[start : start + size] for start in range(0, len(pairs), size)]

    results = score_groups(recorder, groups, first_method, steps)
    warn(*scores_in(results, model, task).warnings)
    graph = Graph(model.name, recorder.wiring, stacked(results, "scores").sum(0) / len(pairs))
    return learn_ranking(recorder, graph, updates, seed) if method == LEARNED else graph
