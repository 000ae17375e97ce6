from .errors import InputError as InputError
from .methods.attribution import attribute_edges as attribute_edges
from .methods.circuit import load_circuit as load_circuit
from .methods.compare import compare as compare
from .methods.faithfulness import evaluate_circuit as evaluate_circuit
from .methods.faithfulness import faithfulness_curve as faithfulness_curve
from .methods.faithfulness import mib_scores as mib_scores
from .methods.heads import explained_effect as explained_effect
from .methods.heads import patch_heads as patch_heads
from .methods.heads import patch_layers as patch_layers
from .methods.links import mediation as mediation
from .methods.parts import score_task as score_task
from .methods.quality import control as control
from .methods.quality import measure as measure
from .methods.quality import skills as skills
from .methods.traces import head_patterns as head_patterns
from .methods.traces import trace as trace
from .methods.weights import head_statistics as head_statistics
from .methods.weights import relation_scores as relation_scores
from .methods.weights import salient_tokens as salient_tokens
from .model.load import load_model as load_model
from .notebook.study import Study as Study
from .plots import plot as plot
from .tasks.read import load_task as load_task
from .train.sparsify import sparsify as sparsify

__version__: str
