"""Head patching.

A head's effect on a prompt is the change in the metric when its output z, at all positions, is
replaced. `noise` puts the corrupt prompt's z into the clean run; `denoise` does the reverse.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...checks import PathLike
from ...errors import InputError
from ...models.model import Model
from ...models.network import Network
from ...models.packing import packed
from ...models.sites import Tape
from ...results.heads import Effects
from ...tasks.pair import CLEAN, CORRUPT, Pair
from ...tasks.task import Task, check_fit
from ..ablation import Ablation, AblationName, Outputs
from ..chunks import Arrays, as_array, map_items, stacked
from ..entry import analysis
from ..judge import check_slope, gradients
from ..scoring import as_scores, warn_of
from .plain import PlainPair, head_outputs
from .replay import FastPair, record

Recorded = FastPair | PlainPair
Direction = Literal["noise", "denoise"]
CHUNK_TOKENS = 160  # of prompts that are recorded together, and then saved to the cache


def baseline_of(recorded: Recorded) -> np.ndarray:
    return as_array(recorded.judge.baseline[0])


def side_of(direction: str, ablation: str) -> int:
    """The prompt that is run."""
    if direction == "denoise" and ablation != "corrupt":
        raise InputError("denoise puts clean outputs into the corrupt run. Leave ablation= out.")
    return CLEAN if direction == "noise" else CORRUPT


class Patcher:
    """One model and task: the path that runs them, and what replaces a patched head's z."""

    def __init__(
        self,
        model: Model,
        task: Task,
        *,
        side: int = CLEAN,
        ablation: str = "corrupt",
        plain: bool = False,
        cache: PathLike | None = None,
    ) -> None:
        check_fit(model, task)
        self.model, self.task, self.side, self.cache = model, task, side, cache
        self.ablation = Ablation(ablation, model, task, self._head_outputs)
        self.plain = plain or not model.is_fast
        self.heads = math.prod(model.shape)

    @functools.cached_property
    def _bridge(self) -> Any:
        return self.model.to_transformer_lens()

    @functools.cached_property
    def _network(self) -> Network:
        return packed(self.model.network)

    def _head_outputs(self, ids: Tensor) -> Outputs:
        if self.plain:
            return {"z": head_outputs(self._bridge, ids)[1]}
        self._network.hidden(ids, z=(z := Tape()))
        return {"z": z.stack()}

    def _record(self, pairs: Sequence[Pair]) -> Iterator[Recorded]:
        if self.plain:
            return (PlainPair(self._bridge, self.model.device, self.task, pair) for pair in pairs)
        return record(self._network, self.task, pairs)

    def donor(self, recorded: Recorded, position: int | None = None) -> Tensor:
        """Each head's z when patched, at `position` or at all: [layer, pos, head, d_head]."""
        own, z = recorded.z[self.side], recorded.z[1 - self.side]
        if self.ablation.name != "corrupt":
            z = own.clone()
            z[:, int(self.task.bos) :] = self.ablation.constant(recorded.pair, "z")
        return z if position is None else own.select_scatter(z[:, position], 1, position)

    def sizes(self, recorded: Recorded) -> np.ndarray:
        """How far patching moves each head's z: [layer, head]."""
        change = (self.donor(recorded) - recorded.z[self.side]).float()
        return torch.linalg.vector_norm(change, dim=(1, 3)).cpu().numpy()

    def states(
        self, recorded: Recorded, patched: np.ndarray, position: int | None = None
    ) -> Tensor:
        """What the judge reads, [1, run, ...], for each row of `patched` [run, layer * head]."""
        masks = patched.reshape(-1, *self.model.shape)
        return recorded.states(self.side, self.donor(recorded, position), masks)[None]

    def run(self, recorded: Recorded, patched: np.ndarray, position: int | None = None) -> Any:
        """The metric of each of those runs."""
        parts = self.states(recorded, patched, position).split(256, 1)  # all logits take room
        return as_array(torch.cat([recorded.judge(part)[0] for part in parts]))

    def map(
        self,
        what: str,
        work: Callable[[Recorded, Any], Arrays],
        extras: Sequence[Any] | None = None,
        options: object = None,
    ) -> list[Arrays]:
        """`work` on every recorded pair, with that pair's entry of `extras`."""
        task = self.task

        def on_chunk(items: Sequence[tuple[Pair, Any]]) -> list[Arrays]:
            pairs, entries = zip(*items, strict=True)
            return [work(*both) for both in zip(self._record(pairs), entries, strict=True)]

        return map_items(
            f"{what}, {task.name}, {self.model.name}",
            self.model,
            list(zip(task.pairs, extras or [None] * len(task), strict=True)),
            on_chunk,
            chunk=max(1, CHUNK_TOKENS // task.length),
            method=(what, options, self.side, self.ablation.key, self.plain),
            task=task,
            cache=self.cache,
        )

    def effects(self, method: str = "exact", by_position: bool = False) -> list[Arrays]:
        """For each pair: its baseline, and each head's effect and the size of its change in z."""
        if method == "gradient" and self.side == CLEAN:
            check_slope(self.task, "exact patching")

        def work(recorded: Recorded, _: None) -> Arrays:
            if method == "gradient":
                effects = self._estimates(recorded)
                effects = effects if by_position else effects.sum(-1)
            elif by_position:
                positions = range(len(recorded.pair.clean))
                effects = np.stack([self._exact(recorded, at) for at in positions], -1)
            else:
                effects = self._exact(recorded)
            sizes = self.sizes(recorded)
            return {"baseline": baseline_of(recorded), "effects": effects, "sizes": sizes}

        if method == "gradient":
            return self.map("Estimating head effects", work, options=by_position)
        return self.map("Patching heads", work, options=by_position)

    def _exact(self, recorded: Recorded, position: int | None = None) -> np.ndarray:
        """[layer, head]. The unpatched run comes first, and shares the others' rounding."""
        metrics = self.run(recorded, np.eye(self.heads + 1, self.heads, -1, dtype=bool), position)
        return (metrics[1:] - metrics[0]).reshape(self.model.shape)

    def _estimates(self, recorded: Recorded) -> np.ndarray:
        """[layer, head, pos]: the change in z, times the metric's gradient there."""
        network, pair, outputs = self.model.network, recorded.pair, Tape()
        ids = torch.tensor([(pair.clean, pair.corrupt)[self.side]], device=network.device)
        with torch.enable_grad():
            states = network.hidden(ids, resid=lambda _, x: x.requires_grad_(), z=outputs)[:, -1:]
            metric = recorded.judge(network.unembed(states) if self.plain else states)
            slopes = torch.cat(gradients(metric, list(outputs.values())))
        change = (self.donor(recorded) - recorded.z[self.side]).float()
        return as_array((slopes * change).sum(-1).mT)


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
    side = side_of(direction, ablation)
    patcher = Patcher(model, task, side=side, ablation=ablation, plain=plain, cache=cache)
    results = patcher.effects(method, by_position)
    scores = as_scores(model, task, stacked(results, "baseline"))
    warn_of(scores.doubts)
    tokens = [model.labels(pair.clean) for pair in task.pairs] if by_position else []
    return Effects(scores, direction, stacked(results, "effects"), method == "gradient", tokens)
