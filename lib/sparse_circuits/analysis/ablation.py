"""Ablations: what takes the place of a component's output when it is left out.

    corrupt        its output on the corrupt prompt
    mean           its mean output over the reference's corrupt prompts and their positions
    position-mean  its mean output at that position, over those of the same template and length
    zero           zeros

A task's reference is a fixed set of prompts: see `tasks/reference.py`. BOS is the same in every
prompt, so it is neither averaged nor ablated.
"""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from ..errors import InputError
from ..models.model import Model
from ..progress import bar
from ..tasks.pair import Pair
from ..tasks.task import Task

AblationName = Literal["corrupt", "mean", "position-mean", "zero"]
TOKENS_AT_ONCE = 512  # fixed, so that a mean's rounding does not depend on free memory
Outputs = dict[str, Tensor]  # by site, each [layer, prompt, pos, ...]
Prompt = tuple[int, ...]


class Ablation:
    """`record` gives the outputs that can be ablated, for token ids [prompt, pos]."""

    def __init__(
        self, name: str, model: Model, task: Task, record: Callable[[Tensor], Outputs]
    ) -> None:
        self.name, self.task, self.record, self.device = name, task, record, model.device
        self.groups: dict[object, list[Prompt]] = {}  # the reference's prompts that are averaged
        if "mean" in name:
            self.groups = defaultdict(list)
            for pair in task.reference.pairs(model):
                model.check_length(len(pair.corrupt))
                self.groups[self._group(pair)].append(pair.corrupt)
        if name == "position-mean":
            self._check_company()
        self._means: dict[object, Outputs] = {}

    def _check_company(self) -> None:
        for number, pair in enumerate(self.task.pairs, 1):
            if not set(self.groups[self._group(pair)]) - {pair.corrupt}:
                raise InputError(
                    f"Prompt {number} of {self.task.name} is alone in its template and its length "
                    f"of {len(pair.corrupt)} tokens, so position-mean has nothing to average. "
                    "Add prompts like it, or use ablation='mean'."
                )

    @functools.cached_property
    def key(self) -> str:
        """For the cache. A mean depends on the reference's prompts, and on the templates."""
        return hashlib.sha256(repr((self.name, dict(self.groups))).encode()).hexdigest()

    def first_changed(self, pair: Pair) -> int:
        return pair.first_difference if self.name == "corrupt" else int(self.task.bos)

    def _group(self, pair: Pair) -> object:
        """Prompts with no `template` column are taken to share one if their lengths are equal."""
        return None if self.name == "mean" else (str(pair.row.get("template")), len(pair.clean))

    def _mean(self, prompts: list[Prompt]) -> Outputs:
        """By site: [layer, pos or 1, ...]."""
        batches = [
            batch
            for length in Counter(map(len, prompts))
            for batch in torch.tensor([ids for ids in prompts if len(ids) == length]).split(
                max(1, TOKENS_AT_ONCE // length)
            )
        ]
        start, sums = int(self.task.bos), dict[str, Tensor]()
        for ids in bar(batches, "Averaging outputs", leave=False):
            for site, outputs in self.record(ids.to(self.device)).items():
                exact = torch.promote_types(outputs.dtype, torch.float32)
                total = outputs[:, :, start:].sum(1, dtype=exact)
                total = total.sum(1, keepdim=True) if self.name == "mean" else total
                sums[site] = sums.get(site, 0) + total
        count = sum(len(ids) - start for ids in prompts) if self.name == "mean" else len(prompts)
        return {site: total / count for site, total in sums.items()}

    def constant(self, pair: Pair, site: str) -> Tensor | float:
        """What a mean or zero ablation puts at the positions after BOS: [layer, pos or 1, ...]."""
        if self.name == "zero":
            return 0.0
        if (group := self._group(pair)) not in self._means:
            self._means[group] = self._mean(self.groups[group])
        return self._means[group][site]
