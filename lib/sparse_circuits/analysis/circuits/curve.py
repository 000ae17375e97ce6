"""Faithfulness against the number of circuit edges kept, for `compare`.

Circuit edges are ranked by EAP-IG: for each prompt by its own scores, or for all by the mean scores
of other prompts. A size counts what is left once dead ends are dropped, as a mean over prompts.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...checks import Grid, PathLike, Share
from ...errors import refuse_unless
from ...models.model import Model
from ...results.counts import WITHIN
from ...results.graph import Graph
from ...results.heads import GainCurve, mean_gain
from ...tasks.task import Task
from ..ablation import AblationName
from ..chunks import Arrays, stacked
from ..entry import analysis
from ..grids import geometric, refined
from ..patching.explained import fitting_part
from ..scoring import as_scores, check_able
from .attribution import attribute_edges, own_graphs
from .baselines import source_ablation
from .evaluation import run_circuits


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
