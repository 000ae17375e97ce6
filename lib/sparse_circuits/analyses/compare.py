"""`compare`: how many parts a dense and a sparse model each need for the same prompts."""

from typing import Any, Literal

from ..models.model import Model, check_same_tokens
from ..support.checks import PathLike, Share
from ..support.runtime import analysis
from ..tasks.task import Task, check_fit
from .curves import Comparison
from .experiment import check_able
from .faithfulness import circuit_edge_curve
from .heads import explained_effect
from .messages import attention_edge_curve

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
    """Two models' explained-effect curves. `options` are those of the curve that `over` names.

    `lasting` counts from where a curve stays above `threshold`.
    """
    check_same_tokens(dense, sparse)
    check_fit(sparse, task)
    check_able(sparse, task, force, cache)  # before the long work on the dense model
    options |= {"threshold": threshold, "force": force, "cache": cache}
    curves = (CURVES[over](model, task, **options) for model in (dense, sparse))
    return Comparison(task.title, next(curves), next(curves), threshold, lasting)
