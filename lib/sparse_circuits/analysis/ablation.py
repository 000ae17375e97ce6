"""Ablations: what takes the place of a component's output when it is left out.

    corrupt        its output on the corrupt prompt
    mean           its mean output over the task's corrupt prompts and their positions
    position-mean  its mean output at that position, over the corrupt prompts of that template
    zero           zeros

BOS is the same in every prompt, so it is neither averaged nor ablated.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from ..errors import check_choice
from ..tasks.pair import Pair
from ..tasks.task import Task

ABLATIONS = ["corrupt", "mean", "position-mean", "zero"]
Outputs = dict[str, Tensor]  # by site, each [layer, pos, ...]


class Ablation:
    def __init__(self, name: str, task: Task, on_corrupt: Callable[[Pair], Outputs]) -> None:
        check_choice("ablation", name, ABLATIONS)
        self.name, self.task, self.on_corrupt = name, task, on_corrupt

    @property
    def key(self) -> str:
        """For the cache. A mean depends on all of the task's prompts."""
        prompts = [(pair, self._group(pair)) for pair in self.task.pairs if "mean" in self.name]
        return hashlib.sha256(repr((self.name, prompts)).encode()).hexdigest()

    def first_changed(self, pair: Pair) -> int:
        return pair.first_difference if self.name == "corrupt" else int(self.task.bos)

    def _group(self, pair: Pair) -> object:
        """Prompts with no `template` column are taken to share one if their lengths are equal."""
        return None if self.name == "mean" else (str(pair.row.get("template")), len(pair.clean))

    @functools.cached_property
    def _means(self) -> dict[tuple[object, str], Tensor]:
        sums: dict[tuple[object, str], Tensor] = {}
        counts: Counter[object] = Counter()
        for pair in self.task.pairs:
            for site, outputs in self.on_corrupt(pair).items():
                key, outputs = (self._group(pair), site), outputs[:, int(self.task.bos) :].float()
                counts[key] += outputs.shape[1] if self.name == "mean" else 1
                outputs = outputs.sum(1, keepdim=True) if self.name == "mean" else outputs
                sums[key] = sums.get(key, 0) + outputs
        return {key: total / counts[key] for key, total in sums.items()}

    def constant(self, pair: Pair, site: str) -> Tensor | float:
        """What a mean or zero ablation puts at the positions after BOS: [layer, pos or 1, ...]."""
        return 0.0 if self.name == "zero" else self._means[self._group(pair), site]
