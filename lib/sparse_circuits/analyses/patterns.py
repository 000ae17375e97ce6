"""`head_patterns`: where some heads look, with the tokens, for drawing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.run import as_array
from ..models.model import Model
from ..support.runtime import analysis
from ..tasks.task import Task, check_fit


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
def head_patterns(model: Model, prompt: Any, heads: Any) -> Patterns:
    """Return where some heads look on one prompt.

    Args:
        model: A model from `sc.load_model`.
        prompt: A prompt as `sc.run` takes it, or a task, whose first clean prompt is taken.
        heads: A list of `(layer, head)`.

    Returns:
        `Patterns`, whose `.values` are [head, query, key]. `sc.plot` draws them with the tokens.

    Example:
        >>> sc.plot(sc.head_patterns(model, "A B C A B", [(5, 5), (6, 9)]))
    """
    if isinstance(prompt, Task):
        check_fit(model, prompt[:1])
        prompt = prompt.pairs[0].clean
    ids = model.prompt_ids(prompt)
    chosen, patterns = model.checked_heads(heads), as_array(model.patterns(ids)[0])
    return Patterns(model.name, model.labels(ids), chosen, np.stack([patterns[h] for h in chosen]))
