"""Do transformers with very few attention edges have smaller circuits?

Names are imported on first use, so that the command line starts without loading torch. Editors and
type checkers read them from `__init__.pyi`.
"""

import pkgutil
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "InputError": "errors",
    "Study": "report.study",
    "attribute_edges": "analysis.circuits.attribution",
    "compare": "analysis.comparing",
    "control": "analysis.controls",
    "cost": "report.costs",
    "evaluate_circuit": "analysis.circuits.evaluation",
    "explained_effect": "analysis.patching.explained",
    "faithfulness_curve": "analysis.circuits.evaluation",
    "head_patterns": "analysis.tracing.trace",
    "head_statistics": "analysis.weights.statistics",
    "load_circuit": "results.graph",
    "load_model": "models.loading",
    "load_task": "tasks.loading",
    "measure": "analysis.quality",
    "mediation": "analysis.mediation",
    "mib_scores": "analysis.circuits.evaluation",
    "patch_heads": "analysis.patching.effects",
    "patch_layers": "analysis.patching.layers",
    "plot": "plots",
    "relation_scores": "analysis.weights.mappings",
    "salient_tokens": "analysis.weights.mappings",
    "score_task": "analysis.scoring",
    "skills": "analysis.skills",
    "sparsify": "training.sparsify",
    "trace": "analysis.tracing.trace",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
