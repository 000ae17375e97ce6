"""`compare`: how many parts a dense and a sparse model each need for the same prompts."""

from typing import Any

from ..errors import check_choice
from ..models.model import Model, check_same_tokens
from ..results.curves import Comparison
from ..tasks.task import Task, check_fit
from .circuits.curve import circuit_edge_curve
from .entry import analysis
from .patching.explained import explained_effect, explained_flops
from .tracing.curve import attention_edge_curve

CURVES: dict[str, Any] = {
    "heads": explained_effect,
    "attention-edges": attention_edge_curve,
    "circuit-edges": circuit_edge_curve,
}


def _flops(size: Any, tokens: float, over: str = "heads", **options: Any) -> float:
    return (
        explained_flops(size, tokens, **options) if over == "heads" else 60 * tokens * size.blocks
    )


@analysis(_flops)
def compare(
    dense: Model,
    sparse: Model,
    task: Task,
    threshold: float = 0.9,
    *,
    over: str = "heads",
    **options: Any,
) -> Comparison[Any]:
    """Two models' explained-effect curves. `options` are those of `explained_effect`.

    Heads are counted where a curve first reaches `threshold`. The curves of edges are rougher, so
    those are counted from where it stays there.
    """
    check_choice("value of over=", over, CURVES)
    check_same_tokens(dense, sparse)
    check_fit(sparse, task)
    if over != "heads":
        options.pop("seed", None)  # no ranking of edges is random
    curves = (CURVES[over](m, task, threshold=threshold, **options) for m in (dense, sparse))
    return Comparison(task.title, next(curves), next(curves), threshold, lasting=over != "heads")
