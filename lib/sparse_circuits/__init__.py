"""Do transformers with very few attention edges have smaller circuits?

Names are imported on first use, so that the command line starts without loading torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:
    from .analysis.circuits.attribution import attribute_edges
    from .analysis.circuits.evaluation import evaluate_circuit, faithfulness_curve, mib_scores
    from .analysis.mediation import mediation
    from .analysis.patching.effects import patch_heads
    from .analysis.patching.explained import compare, explained_effect
    from .analysis.quality import measure
    from .analysis.scoring import score_task
    from .analysis.weights.mappings import relation_scores, salient_tokens
    from .analysis.weights.statistics import head_statistics
    from .models.loading import load_model
    from .plots import plot
    from .results.graph import load_circuit
    from .tasks.loading import load_task
    from .training.sparsify import sparsify

__version__ = "0.1.0"

_HOMES = {
    "attribute_edges": "analysis.circuits.attribution",
    "compare": "analysis.patching.explained",
    "evaluate_circuit": "analysis.circuits.evaluation",
    "explained_effect": "analysis.patching.explained",
    "faithfulness_curve": "analysis.circuits.evaluation",
    "head_statistics": "analysis.weights.statistics",
    "load_circuit": "results.graph",
    "load_model": "models.loading",
    "load_task": "tasks.loading",
    "measure": "analysis.quality",
    "mediation": "analysis.mediation",
    "mib_scores": "analysis.circuits.evaluation",
    "patch_heads": "analysis.patching.effects",
    "plot": "plots",
    "relation_scores": "analysis.weights.mappings",
    "salient_tokens": "analysis.weights.mappings",
    "score_task": "analysis.scoring",
    "sparsify": "training.sparsify",
}
__all__ = [
    "InputError",
    "attribute_edges",
    "compare",
    "evaluate_circuit",
    "explained_effect",
    "faithfulness_curve",
    "head_statistics",
    "load_circuit",
    "load_model",
    "load_task",
    "measure",
    "mediation",
    "mib_scores",
    "patch_heads",
    "plot",
    "relation_scores",
    "salient_tokens",
    "score_task",
    "sparsify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
