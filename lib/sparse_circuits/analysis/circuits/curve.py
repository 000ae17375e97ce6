"""Faithfulness against the number of circuit edges kept, for `compare`.

Circuit edges are ranked by EAP-IG: for each prompt by its own scores, or for all by the mean scores
of other prompts. A size counts what is left once dead ends are dropped, as a mean over prompts.
"""

from collections.abc import Sequence

import numpy as np

from ...errors import check_choice, check_share
from ...models.model import Model
from ...results.graph import Graph
from ...results.heads import GainCurve
from ...storage.files import PathLike
from ...tasks.task import Task
from ..chunks import Arrays, stacked
from ..grids import geometric, refined
from ..patching.explained import check_fit_on
from ..scoring import as_scores, warn_of
from .attribution import attribute_edges, own_graphs
from .baselines import source_ablation
from .evaluation import run_circuits


def circuit_edge_curve(
    model: Model,
    task: Task,
    *,
    threshold: float = 0.9,
    ranking: str = "per-prompt",
    fit_on: Task | None = None,
    ablation: str = "corrupt",
    grid: int | None = None,
    cache: PathLike | None = None,
) -> GainCurve:
    """At about `grid` sizes, and finer where the mean rises above `threshold` for good."""
    check_share("threshold", threshold)
    check_choice("ranking of circuit edges", ranking, ["per-prompt", "shared"])
    check_fit_on(ranking, fit_on)
    ablating = source_ablation(model, task, ablation)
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
        return (stacked(results, "metrics") - empty[:, None]) / (gains.mean() or np.nan)

    n, values = refined(
        n, faithfulness(first), lambda more: faithfulness(run(more)), threshold, 5, lasting=True
    )
    x = np.ceil([sizes[count] for count in n]).astype(int)
    last = np.append(np.diff(x) > 0, True)  # of the counts that round to one size
    prompts = np.arange(len(task))
    curve = GainCurve(
        model.name, "circuit edges", x[last], values[:, last], prompts, len(task), scores, gains
    )
    warn_of(curve.doubts)
    return curve
