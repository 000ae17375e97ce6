"""From final states to a task's metric."""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from .errors import InputError
from .model.block import Layout, Projections, ungrouped
from .model.model import Model
from .model.network import Network
from .model.sites import Hook, Tape
from .runtime import bar
from .tasks.task import CLEAN, Pair, Task, at_last, stack_pairs

Unembed = Callable[[Tensor, Tensor | None], Tensor]


def chosen_logits(logits: Tensor, columns: Tensor | None) -> Tensor:
    """Stands in for `Network.unembed` on the plain path, whose states are logits already."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if columns is None else logits[..., columns]


class Judge:
    """Scores runs of some pairs. It starts from their unpatched `states` [pair, side, width]."""

    def __init__(self, task: Task, pairs: Sequence[Pair], unembed: Unembed, states: Tensor) -> None:
        self.metric, self.pairs, self.unembed = task.scorer, pairs, unembed
        self.clean = [logits[CLEAN] for logits in self._logits(states)]
        # [pair, 3]: the clean metric, the corrupt metric, and whether the clean run is right.
        right = self.is_right(states[:, :1])
        if self.metric.peaks_on_clean:  # the clean run is always like itself, which says nothing
            right = torch.full_like(right, torch.nan)
        self.baseline = torch.cat([self(states), right], 1)

    def _logits(self, states: Tensor) -> Sequence[Tensor]:
        wanted = [self.metric.columns(pair) for pair in self.pairs]
        if None in wanted:  # in one product, which reads the large matrix once
            return self.unembed(states, None).unbind()
        columns = (torch.tensor(tokens, device=states.device) for tokens in wanted)
        return list(map(self.unembed, states.unbind(), columns))

    def __call__(self, states: Tensor) -> Tensor:
        """The metric [pair, run], from states [pair, run, width]."""
        return torch.stack([*map(self.metric.score, self.pairs, self._logits(states), self.clean)])

    def is_right(self, states: Tensor) -> Tensor:
        logits = self._logits(states)
        return torch.stack([*map(self.metric.is_right, self.pairs, logits, self.clean)])


def gradients(metric: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not metric.requires_grad:
        raise InputError("This needs the metric's gradient. Make the function return a tensor.")
    return torch.autograd.grad(metric.sum(), inputs)


def check_slope(task: Task, way_out: str) -> None:
    """Refuse to take a gradient on the clean run, where it would be 0."""
    if task.scorer.peaks_on_clean:
        raise InputError(
            f"The metric {task.scorer.name} peaks on the clean run, so its gradient there is 0. "
            f"Use {way_out}."
        )


# Runs of a batch of prompt pairs that skip the positions on which they cannot differ.


class Runs:
    """The clean and corrupt runs from position `start` on, and any others that are asked for.

    Hooks see [run, pair, ...]. `recorded` has the values at `sites`, for each layer, and its two
    runs are the clean and the corrupt one.
    """

    def __init__(
        self, network: Network, task: Task, pairs: Sequence[Pair], start: int, sites: Sequence[str]
    ) -> None:
        ids, last = stack_pairs(pairs, network.device)
        self.network, self.start, self.last = network, start, last - start
        self.layout = Layout.causal(ids.shape[2], ids.device, first_query=start)
        self.prefix = Tape()
        if start:
            network.hidden(ids[CLEAN, :, :start], projections=self.prefix)
        self.embedded = network.embed(ids[..., start:], self.layout.queries)
        self.recorded = {site: Tape() for site in sites}
        states = self.states(self.embedded, **self.recorded)
        self.judge = Judge(task, pairs, network.unembed, states)

    def states(self, resid: Tensor, first_layer: int = 0, /, **hooks: Hook) -> Tensor:
        """The last position's final states [pair, run, width], from [run, pair, pos, width]."""
        then = hooks.get("projections", lambda layer, inputs: None)

        def with_prefix(layer: int, fresh: Projections) -> Projections:
            inputs = self._after_prefix(layer, fresh) if self.start else fresh
            return then(layer, inputs) or inputs

        hooks = hooks | {"projections": with_prefix}
        return at_last(self.network.run(resid, self.layout, first_layer, **hooks), self.last)

    def _after_prefix(self, layer: int, fresh: Projections) -> Projections:
        joined = {}
        for name in ("k", "v", "key_term"):
            if (new := getattr(fresh, name)) is not None:
                shared = getattr(self.prefix[layer], name)
                shared = shared if name == "key_term" else ungrouped(shared, new.shape[-2])
                joined[name] = torch.cat([shared.expand(len(new), *shared.shape), new], 2)
        return fresh._replace(**joined)


# Ablations: what takes the place of a component's output when it is left out.
#
#     corrupt        its output on the corrupt prompt
#     mean           its mean output over the reference's corrupt prompts and their positions
#     position-mean  its mean output at that position, over those of the same template and length
#     zero           zeros
#
# A task's reference is a fixed set of prompts: see `tasks/reference.py`. BOS is the same in every
# prompt, so it is neither averaged nor ablated.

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
