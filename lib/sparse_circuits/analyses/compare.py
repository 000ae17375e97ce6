"""`compare`: how many parts a dense and a sparse model each need for the same prompts."""

from typing import Any, Literal

from ..models.model import Model, check_same_tokens
from ..support.checks import PathLike, Share
from ..support.runtime import analysis
from ..tasks.task import Task, check_fit
from .attention_curve import attention_edge_curve
from .curves import Comparison
from .explained_effect import explained_effect
from .faithfulness import circuit_edge_curve
from .scores import check_able

CURVES: dict[str, Any] = {
    "heads": explained_effect,
    "attention-edges": attention_edge_curve,
    "circuit-edges": circuit_edge_curve,
}


@analysis
def compare(
    dense: Model,
    sparse: Model,
    task: Task,
    threshold: Share = 0.9,
    *,
    over: Literal["heads", "attention-edges", "circuit-edges"] = "heads",
    lasting: bool = False,
    force: bool = False,
    cache: PathLike | None = None,
    **options: Any,
) -> Comparison[Any]:
    """Count how many parts a dense and a sparse model each need for the same task.

    Args:
        dense, sparse: Two models with one tokenizer.
        task: Pairs of prompts from `sc.load_task`. An interval needs at least 20.
        threshold: The share of the behaviour that the kept parts must explain.
        over: What is counted: "heads", "attention-edges" or "circuit-edges".
        lasting: Count from where a curve stays above the threshold. By default, the count is where
            it first gets there, plus the length of any later dips.
        force, cache: As in `sc.explained_effect`.
        **options: `ranking`, `ablation`, `grid`, `seed` and `fit_on`, as in `sc.explained_effect`.
            Circuit edges also take `method`, as in `sc.attribute_edges`.

    Returns:
        A `Comparison`. `.ratio` is the dense count over the sparse one, `.interval` is its 95%
        interval, and `.dense` and `.sparse` are the two curves. `sc.plot` draws it.

    Example:
        >>> sc.compare(dense, sparse, sc.load_task("ioi", dense), ablation="mean", grid=32).ratio
    """
    check_same_tokens(dense, sparse)
    check_fit(sparse, task)
    check_able(sparse, task, force, cache)  # before the long work on the dense model
    options |= {"threshold": threshold, "force": force, "cache": cache}
    dense_curve = CURVES[over](dense, task, **options)
    sparse_curve = CURVES[over](sparse, task, **options)
    return Comparison(task.title, dense_curve, sparse_curve, threshold, lasting)
