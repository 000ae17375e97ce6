from .analysis.circuits.attribution import attribute_edges as attribute_edges
from .analysis.circuits.evaluation import evaluate_circuit as evaluate_circuit
from .analysis.circuits.evaluation import faithfulness_curve as faithfulness_curve
from .analysis.circuits.evaluation import mib_scores as mib_scores
from .analysis.comparing import compare as compare
from .analysis.controls import control as control
from .analysis.mediation import mediation as mediation
from .analysis.patching.effects import patch_heads as patch_heads
from .analysis.patching.explained import explained_effect as explained_effect
from .analysis.patching.layers import patch_layers as patch_layers
from .analysis.quality import measure as measure
from .analysis.scoring import score_task as score_task
from .analysis.skills import skills as skills
from .analysis.tracing.trace import head_patterns as head_patterns
from .analysis.tracing.trace import trace as trace
from .analysis.weights.mappings import relation_scores as relation_scores
from .analysis.weights.mappings import salient_tokens as salient_tokens
from .analysis.weights.statistics import head_statistics as head_statistics
from .errors import InputError as InputError
from .models.loading import load_model as load_model
from .plots import plot as plot
from .report.study import Study as Study
from .results.graph import load_circuit as load_circuit
from .tasks.loading import load_task as load_task
from .training.sparsify import sparsify as sparsify

__version__: str
