"""Head patching.

A head's effect on a prompt is the change in the metric when its output z, at all positions, is
replaced. `noise` puts the corrupt prompt's z into the clean run; `denoise` does the reverse.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import check_choice
from ...models.attention import Layout, attend
from ...models.model import Model
from ...models.network import Network
from ...models.packing import packed
from ...results.heads import Effects
from ...storage.files import PathLike
from ...tasks.task import Pair, Task, check_fit
from ..chunks import Arrays, map_items, stacked
from ..scoring import as_scores, gradients, warn_of
from .plain import PlainPair
from .replay import FastPair, record

Recorded = FastPair | PlainPair
CLEAN, CORRUPT = 0, 1
CHUNK_TOKENS = 160  # of prompts that are recorded together, and then saved to the cache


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
        check_choice("ablation", ablation, ["corrupt", "mean", "zero"])
        self.model, self.task, self.side, self.ablation = model, task, side, ablation
        self.plain = plain or not model.is_fast
        self.cache = task.cacheable(cache)
        self.heads = math.prod(model.shape)
        self.length = max(len(pair.clean) for pair in task.pairs)
        self.chunk = max(1, CHUNK_TOKENS // self.length)

    @functools.cached_property
    def _bridge(self) -> Any:
        return self.model.to_transformer_lens()

    @functools.cached_property
    def _network(self) -> Network:
        return packed(self.model.network)

    def _record(self, pairs: Sequence[Pair]) -> Iterator[Recorded]:
        if self.plain:
            return (PlainPair(self._bridge, self.model.device, self.task, pair) for pair in pairs)
        return record(self._network, self.task, pairs)

    @functools.cached_property
    def _mean_z(self) -> Tensor:
        """Over the corrupt prompts and their positions after BOS: [layer, 1, head, d_head]."""
        pairs, skip, total = self.task.pairs, int(self.task.bos), torch.zeros(())
        for start in range(0, len(pairs), self.chunk):
            for recorded in self._record(pairs[start : start + self.chunk]):
                total = total + recorded.z[CORRUPT][:, skip:].float().sum(1, keepdim=True)
        return total / sum(len(pair.clean) - skip for pair in pairs)

    def donor(self, recorded: Recorded) -> Tensor:
        """[layer, pos, head, d_head]. BOS is the same in every prompt, so it is never ablated."""
        if self.ablation == "corrupt":
            return recorded.z[1 - self.side]
        z = recorded.z[self.side].clone()
        z[:, int(self.task.bos) :] = self._mean_z if self.ablation == "mean" else 0.0
        return z

    def sizes(self, recorded: Recorded) -> np.ndarray:
        """How far patching moves each head's z: [layer, head]."""
        change = (self.donor(recorded) - recorded.z[self.side]).float()
        return torch.linalg.vector_norm(change, dim=(1, 3)).cpu().numpy()

    def run(self, recorded: Recorded, patched: np.ndarray) -> np.ndarray:
        """The metric for each row of `patched` [run, layer * head]."""
        masks = patched.reshape(-1, *self.model.shape)
        return recorded.run(self.side, self.donor(recorded), masks)

    @torch.no_grad()
    def map(
        self,
        what: str,
        work: Callable[[Recorded, Any], Arrays],
        runs: float,
        extras: Sequence[Any] | None = None,
        options: object = None,
    ) -> list[Arrays]:
        """`work` on every recorded pair, with that pair's entry of `extras`."""
        task, model = self.task, self.model

        def on_chunk(items: Sequence[tuple[Pair, Any]]) -> list[Arrays]:
            pairs, entries = zip(*items, strict=True)
            return [work(*both) for both in zip(self._record(pairs), entries, strict=True)]

        others = hashlib.sha256(repr(task.pairs).encode()).hexdigest()
        method = (what, options, task.metric, task.bos, self.side, self.ablation, self.plain)
        changed = np.mean([len(pair.clean) - pair.first_difference for pair in task.pairs])
        tokens = self.length if self.plain else changed / 2
        return map_items(
            f"{what}, {task.name}, {model.name}",
            model,
            list(zip(task.pairs, extras or [None] * len(task), strict=True)),
            on_chunk,
            chunk=self.chunk,
            flops_each=float(runs * tokens * model.flops_per_token),
            method=(method, others if self.ablation == "mean" else None),
            cache=self.cache,
        )

    def effects(self, method: str = "exact") -> list[Arrays]:
        """For each pair: its metrics, and each head's effect and the size of its change in z."""
        check_choice("method", method, ["exact", "gradient"])

        def work(recorded: Recorded, _: None) -> Arrays:
            if method == "gradient":
                change = (self.donor(recorded) - recorded.z[self.side]).float()
                effects = (self._gradient(recorded.pair) * change).sum((1, 3)).cpu().numpy()
            else:  # the unpatched run comes first, and shares the others' rounding
                metrics = self.run(recorded, np.eye(self.heads + 1, self.heads, -1, dtype=bool))
                effects = (metrics[1:] - metrics[0]).reshape(self.model.shape)
            sizes = self.sizes(recorded)
            return {"metrics": recorded.metrics, "effects": effects.astype(float), "sizes": sizes}

        if method == "gradient":
            return self.map("Estimating head effects", work, runs=8)
        return self.map("Patching heads", work, runs=self.heads)

    @torch.enable_grad()
    def _gradient(self, pair: Pair) -> Tensor:
        """Of the metric with respect to z: [layer, pos, head, d_head]."""
        network = self.model.network
        ids = torch.tensor([(pair.clean, pair.corrupt)[self.side]], device=network.device)
        layout = Layout.causal(ids.shape[1], ids.device)
        resid = network.embed(ids, layout.keys).requires_grad_()
        rotation, outputs = network.rotation(layout.keys), []
        for block in network.blocks:
            outputs.append(attend(block.project(resid, rotation), layout, block.gate).z)
            resid = block.finish(resid, outputs[-1])
        metric = self.task.from_hidden(network, [pair], network.final_norm(resid[:, -1:]))
        return torch.cat(gradients(metric, outputs))


def patch_heads(
    model: Model,
    task: Task,
    direction: str = "noise",
    *,
    method: str = "exact",
    plain: bool = False,
    cache: PathLike | None = None,
) -> Effects:
    """Each head's effect on each prompt.

    `method="gradient"` gives a first-order estimate for the cost of a few runs. `plain` uses
    TransformerLens hooks instead of the fast path. `cache` is a folder to save and resume in.
    """
    check_choice("direction", direction, ["noise", "denoise"])
    side = CLEAN if direction == "noise" else CORRUPT
    results = Patcher(model, task, side=side, plain=plain, cache=cache).effects(method)
    scores = as_scores(model, task, stacked(results, "metrics"))
    warn_of(scores.doubts)
    return Effects(scores, direction, stacked(results, "effects"), method == "gradient")
