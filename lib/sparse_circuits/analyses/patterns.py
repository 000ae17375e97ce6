"""`head_patterns`: where some heads look, with the tokens, for drawing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..models.model import Model
from ..support.runtime import analysis
from ..tasks.task import Task, check_fit
from .cache import as_array


@dataclass(frozen=True, repr=False, eq=False)
class Patterns:
    """Some heads' attention on one prompt."""

    model: str
    tokens: list[str]
    heads: list[tuple[int, int]]
    values: np.ndarray  # [head, query, key]

    def __repr__(self) -> str:
        return f"{self.model}: the patterns of {len(self.heads)} heads on {len(self.tokens)} tokens"


@analysis
def head_patterns(model: Model, prompt: str | Task, heads: Any) -> Patterns:
    """The attention of `heads`, a list of (layer, head)s, on a text or a task's first prompt."""
    if not isinstance(prompt, str):
        check_fit(model, prompt[:1])
    ids = model.prompt_ids(prompt) if isinstance(prompt, str) else prompt.pairs[0].clean
    chosen, patterns = model.checked_heads(heads), as_array(model.patterns(ids)[0])
    return Patterns(model.name, model.labels(ids), chosen, np.stack([patterns[h] for h in chosen]))
