"""From the name of an ablation to the core's object for it.

An ablation says what takes the place of a part's output when that part is left out:

    corrupt        its output on the corrupt prompt
    mean           its mean output over the task's reference prompts, and over their positions
    position-mean  its mean output at that position, over those of the same template and length
    zero           zeros

The beginning-of-sequence token is the same in every prompt, so it is neither averaged nor ablated.
The direction "noise" patches the clean prompt. "denoise" patches the corrupt one, with outputs from
the clean one.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Literal

from ..core.metrics import CLEAN, CORRUPT, Pair
from ..core.pairs import Ablation, MeanAblation, Prompt, Record, ZeroAblation
from ..models.model import Model
from ..support.errors import InputError
from ..support.runtime import Machine
from ..tasks.task import Task

AblationName = Literal["corrupt", "mean", "position-mean", "zero"]
Direction = Literal["noise", "denoise"]


def make_ablation(model: Model, task: Task, name: str, direction: str, record: Record) -> Ablation:
    """Return the ablation of that `name`. `record` runs the prompts over which a mean is taken."""
    if name == "corrupt":
        return Ablation(CLEAN if direction == "noise" else CORRUPT)
    if direction == "denoise":
        raise InputError("denoise puts clean outputs into the corrupt run. Leave ablation= out.")
    if name == "zero":
        return ZeroAblation(first=int(task.bos))

    by_position = name == "position-mean"

    def group_of(pair: Pair) -> Hashable:
        # Prompts with no `template` column are taken to share one if their lengths are equal.
        return (str(pair.row.get("template")), len(pair.clean)) if by_position else None

    references: dict[Hashable, list[Prompt]] = defaultdict(list)
    for pair in task.reference.pairs(model):
        model.check_length(len(pair.corrupt))
        references[group_of(pair)].append(pair.corrupt)
    for number, pair in enumerate(task.pairs, 1):
        if by_position and not set(references[group_of(pair)]) - {pair.corrupt}:
            raise InputError(
                f"Prompt {number} of {task.name} is alone in its template and its length of "
                f"{len(pair.corrupt)} tokens, so position-mean has nothing to average. Add "
                "prompts like it, or use ablation='mean'."
            )
    host = Machine(model.device)
    return MeanAblation(int(task.bos), dict(references), group_of, by_position, record, host)
