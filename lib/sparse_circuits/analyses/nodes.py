"""Nodes: what one layer gives at one position, or what one head gives. And their effects.

A node's effect on a prompt is the change in the metric when its value alone is replaced.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core.sites import Tape
from ..models.model import Model
from ..models.plain import Plain
from ..support.checks import PathLike, Share, checked
from ..support.errors import warn
from ..support.runtime import analysis, batch_size, in_batches
from ..tasks.task import CLEAN, Pair, Task
from .cache import Arrays, as_array, stacked
from .differences import CleanRun
from .experiment import AblationName, Direction, Experiment, PairRun, gradients
from .parts import Parts, Sets
from .replay import replay
from .scores import Scores

CHUNK_TOKENS = 160  # of prompts that are recorded together, and then saved to the cache


@dataclass(frozen=True, repr=False, eq=False)
class Effects:
    scores: Scores
    direction: str
    values: np.ndarray  # [prompt, layer, head], then perhaps [pos]: patched minus unpatched
    is_estimate: bool = False  # from gradients, not from patching
    tokens: list[list[str]] = field(default_factory=list)  # of each prompt, if by position
    site: str = "heads"  # otherwise the values are [prompt, layer, pos]

    def __repr__(self) -> str:
        by_position = self.tokens and self.site == "heads"
        mean = np.nanmean(np.nansum(self.values, -1) if by_position else self.values, 0)
        joint = "." if self.site == "heads" else " at position "
        top = zip(*np.unravel_index(np.argsort(-abs(mean), None)[:5], mean.shape), strict=True)
        heads = ", ".join(f"{layer}{joint}{at} ({mean[layer, at]:+.3f})" for layer, at in top)
        kind = "Estimated effects" if self.is_estimate else "Effects"
        return f"{kind} in {self.scores.model} on {self.scores.task}, largest first: {heads}"

    @checked
    def important(self, share: Share = 0.05) -> dict[str, float]:
        """How many places, and how many layers and positions with one, an average prompt has.

        A place counts if patching it alone moves the metric by `share` of the mean difference
        between the clean and corrupt metric.
        """
        large = abs(self.values) >= share * abs((self.scores.clean - self.scores.corrupt).mean())
        flat = large.reshape(*large.shape[:2], -1)
        counts = {"places": flat.sum((1, 2)), "layers": flat.any(2).sum(1)}
        if self.tokens:
            counts["positions"] = large.reshape(len(large), -1, large.shape[-1]).any(1).sum(1)
        return {name: float(count.mean()) for name, count in counts.items()}


class Nodes(Parts):
    """One pair's nodes at a site, [layer, pos]. Hooks replace those that are not live."""

    def __init__(self, run: PairRun, site: str, own: Tensor, donor: Tensor, index: int = 0) -> None:
        super().__init__(run, slice(index, index + 1))
        self.site, self.own, self.donor = site, own, donor  # [layer, pos, ...]
        self.shape = own.shape[:2]

    def __len__(self) -> int:
        return math.prod(self.shape)

    def _patched(self, sets: Sets) -> np.ndarray:
        """[set, *shape]: whether each node is replaced."""
        patched = np.ones((len(sets), len(self)), bool)
        for row, live in zip(patched, sets, strict=True):
            row[live] = False
        return patched.reshape(-1, *self.shape)

    def states(self, sets: Sets) -> Tensor:
        """The runs start at the first layer that has a replaced node."""
        run, patched = self.run, self._patched(sets)
        first = int(patched.any((0, 2)).argmax())
        resid = run.values["resid"][first][run.experiment.side]

        def work(part: slice) -> Tensor:
            masks = torch.tensor(patched[part], device=resid.device)[:, :, None, :, None]

            def patch(layer: int, value: Tensor) -> Tensor:
                is_patched = patched[:, layer].any()
                return (
                    torch.where(masks[:, layer], self.donor[layer], value) if is_patched else value
                )

            start = resid.expand(len(masks), -1, -1, -1)
            return run.last_states(start, {self.site: patch}, layers=slice(first, None))

        each = 100 * resid.numel() + 24 * run.network.shape[1] * run.layout.visible.numel()
        return torch.cat(list(in_batches(work, len(sets), batch_size(resid.device, each))), 1)

    def gradients(self) -> Tensor:
        """For a mask on each entry of the site, with all live: minus its estimated effect."""
        run, outputs = self.run, Tape()
        start = run.embedded[run.experiment.side, None, self.which].detach()
        with torch.enable_grad():
            states = run.last_states(start.requires_grad_(), {self.site: outputs}, which=self.which)
            grads = gradients(run.metric(states, self.which), list(outputs.values()))
        return torch.cat(grads)[:, 0, : self.own.shape[1]] * (self.own - self.donor).float()


class Heads(Nodes):
    """One pair's heads, [layer, head], at all positions. `replay.py` is their kernel."""

    unit, points, within = "heads", 10, 0.0

    def __init__(
        self, run: PairRun, own: Tensor, donor: Tensor, index: int, clean: CleanRun | None = None
    ) -> None:
        length = len(run.pairs[index].clean)
        super().__init__(run, "z", own[:, index, :length], donor[:, index, :length], index)
        self.shape, self.clean = torch.Size(run.model.shape), clean

    @classmethod
    def record(cls, experiment: Experiment, pairs: Sequence[Pair]) -> Iterable["Heads"]:
        run = PairRun(experiment, pairs, ["z", "projections"], whole=True)
        own, donor = run.outputs("z")["z"]
        cleans: Sequence[CleanRun | None] = [None] * len(pairs)
        if experiment.rounded:
            cleans = CleanRun.of_each(run.network, experiment.rounded, run.ids[experiment.side])
        return (cls(run, own, donor, index, clean) for index, clean in enumerate(cleans))

    @classmethod
    def chunk(cls, experiment: Experiment, has_extras: bool) -> int:
        return 1 if experiment.plain else max(1, CHUNK_TOKENS // experiment.task.length)

    @classmethod
    def most(cls, experiment: Experiment) -> int:
        return math.prod(experiment.model.shape)

    def at(self, position: int) -> "Heads":
        """The same heads, replaced at only that position."""
        narrowed = copy.copy(self)
        narrowed.donor = self.own.select_scatter(self.donor[:, position], 1, position)
        return narrowed

    def changes(self) -> np.ndarray:
        """How far replacing moves each head's z: [part]."""
        moved = torch.linalg.vector_norm((self.donor - self.own).float(), dim=(1, 3))
        return moved.flatten().cpu().numpy()

    def active(self) -> int:
        return int((self.changes() > 0).sum())

    def states(self, sets: Sets) -> Tensor:
        run, place = (
            self.run,
            (self.run.experiment.side, self.which.start, slice(self.own.shape[1])),
        )
        if isinstance(run.engine, Plain):
            return run.engine.patched(run.ids[place], self.donor, self._patched(sets))[None]
        projections = [each.at(place) for each in run.values["projections"].values()]
        differs = (self.donor != self.own).any(-1).cpu().numpy()  # [layer, pos, head]
        given = run.ids[place], projections, self.donor, differs, self._patched(sets)
        return replay(run.network, *given, self.clean)[None]


def head_effects(experiment: Experiment, method: str, by_position: bool = False) -> list[Arrays]:
    """For each pair: its baseline, and each head's `effects` and `changes`."""
    if method == "gradient":
        experiment.check_gradient("exact patching")

    def work(heads: Heads, _: None) -> Arrays:
        every = np.arange(len(heads))
        if method == "gradient":
            effects = -as_array(heads.gradients().sum(-1).mT).reshape(len(heads), -1)
            effects = effects if by_position else effects.sum(-1)
        elif by_position:
            positions = range(heads.own.shape[1])
            effects = np.stack([heads.at(position).effects(every) for position in positions], -1)
        else:
            effects = heads.effects(every)
        return {"effects": effects[None], "changes": heads.changes()[None]}

    what = "Patching" if method == "exact" else "Estimating"
    return Heads.map(experiment, what, work, options=by_position)


def as_effects(
    experiment: Experiment, results: list[Arrays], values: np.ndarray, **kind: Any
) -> Effects:
    """Raw effects are exact whatever the accuracy, so a task that is failed only gets a warning."""
    scores = experiment.scores(stacked(results, "baseline"))
    warn(*scores.warnings)
    return Effects(scores, "noise" if experiment.side == CLEAN else "denoise", values, **kind)


@analysis
def patch_heads(
    model: Model,
    task: Task,
    direction: Direction = "noise",
    *,
    method: Literal["exact", "gradient"] = "exact",
    ablation: AblationName = "corrupt",
    by_position: bool = False,
    plain: bool = False,
    cache: PathLike | None = None,
) -> Effects:
    """Each head's effect on each prompt, or with `by_position` at each of its positions.

    `method="gradient"` gives a first-order estimate for the cost of a few runs. `plain` uses
    TransformerLens hooks instead of the fast path. `cache` is a folder to save and resume in.
    """
    plain = method == "exact" and (plain or not model.is_fast)
    options: Any = {"plain": plain, "may_round": method == "exact", "cache": cache}
    experiment = Experiment(model, task, ablation, direction, **options)
    results = head_effects(experiment, method, by_position)
    values = stacked(results, "effects")
    values = values.reshape(len(task), *model.shape, *values.shape[2:])
    tokens = [model.labels(pair.clean) for pair in task.pairs] if by_position else []
    return as_effects(experiment, results, values, is_estimate=method == "gradient", tokens=tokens)


@analysis
def patch_layers(
    model: Model,
    task: Task,
    site: Literal["resid", "attention", "mlp"] = "resid",
    direction: Direction = "noise",
    *,
    ablation: AblationName = "corrupt",
    cache: PathLike | None = None,
) -> Effects:
    """Effects [prompt, layer, pos] of a layer's input, or of what its heads or its MLP write."""
    experiment = Experiment(model, task, ablation, direction, packs=False, cache=cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        run = PairRun(experiment, pairs, ["resid", site])
        own, donor = run.outputs(site)[site]
        nodes = Nodes(run, site, own[:, 0], donor[:, 0])
        effects = [nodes.effects(layer) for layer in np.arange(len(nodes)).reshape(nodes.shape)]
        padded = np.pad(effects, [(0, 0), (run.start, 0)])  # nothing is replaced before the start
        return [{"effects": padded, "baseline": as_array(run.baseline[0])}]

    results = experiment.map(f"Patching {site} by position", work, task.pairs, chunk=1)
    tokens = [model.labels(pair.clean) for pair in task.pairs]
    return as_effects(experiment, results, stacked(results, "effects"), tokens=tokens, site=site)
