"""Recorders: each runs a model on a task's pairs, and hands the core one kind of `Parts`.

A recorder is where a public call meets the core. It picks the network to compute with, and says
how many pairs to record at once. `map_parts` then does some work on every pair, through the cache.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Generic, TypeVar

import numpy as np
from torch import Tensor

from ..core.circuit_edges import CIRCUIT_SITES, CircuitEdges, wiring_of
from ..core.counts import WITHIN
from ..core.heads import HEAD_SITES, Heads, heads_of, of_pair
from ..core.metrics import CLEAN, Judge, Pair
from ..core.network import Network
from ..core.pairs import PairRun, at_last, record_outputs, stack_pairs
from ..core.run import as_array
from ..core.sweep import Parts, Resolution
from ..models.kernels import in_bfloat16, on_best_kernel
from ..models.model import Model
from ..models.plain import Bridge, PlainHeads, pick_logits
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.runtime import Machine
from ..tasks.task import Task, check_fit, check_twins
from .ablations import make_ablation
from .cache import Arrays, map_items

Kind = TypeVar("Kind", bound=Parts)
Item = TypeVar("Item")

HEAD_CHUNK_TOKENS = 160  # of the prompts whose heads are recorded together, and then cached


class Recorder(Generic[Kind]):
    """A model on a task, under an ablation. A subclass adds the kind of parts."""

    unit: ClassVar[str]  # the name of the parts
    resolution: ClassVar[Resolution]  # of a sweep over them
    packs: ClassVar[bool] = False  # its work is long enough to pay for a faster copy of the weights

    def __init__(
        self,
        model: Model,
        task: Task,
        ablation: str = "corrupt",
        direction: str = "noise",
        cache: PathLike | None = None,
    ) -> None:
        check_fit(model, task)
        check_twins(task)
        self.model, self.task, self.cache, self.host = model, task, cache, Machine(model.device)
        self.ablation_name, self.direction = ablation, direction
        self.ablation = make_ablation(model, task, ablation, direction, self.outputs)

    @functools.cached_property
    def network(self) -> Network:
        return on_best_kernel(self.model.network, self.packs)

    def outputs(self, ids: Tensor, sites: Sequence[str]) -> dict[str, Tensor]:
        """Return the values [layer, prompt, pos, ...] at `sites`, for a mean ablation."""
        return record_outputs(self.network, ids, sites)

    def run(self, pairs: Sequence[Pair], sites: Sequence[str], whole: bool = False) -> PairRun:
        """Run both prompts of `pairs`, and record `sites`."""
        return PairRun(self.network, pairs, self.task.scorer, self.ablation, sites, whole)

    def judge(self, pairs: Sequence[Pair]) -> Judge:
        """Run both prompts of `pairs`, and record only what their metric needs."""
        return self.run(pairs, (), whole=True).judge

    def parts(self, pairs: Sequence[Pair]) -> Iterable[Kind]:
        """Return objects that together cover `pairs`, in their order."""
        raise NotImplementedError

    def most(self) -> int:
        """Return the largest number of parts that one prompt can have."""
        raise NotImplementedError

    def chunk(self, apart: bool) -> int:
        """Return how many pairs to record at once. If `apart`, each needs its own `Parts`."""
        return 1

    def check_gradient(self, way_out: str) -> None:
        """Refuse to take a gradient on the clean run if the metric has its peak there."""
        metric = self.task.scorer
        if self.ablation.side == CLEAN and metric.peaks_on_clean:
            raise InputError(
                f"The metric {metric.name} peaks on the clean run, so its gradient there is 0. "
                f"Use {way_out}."
            )

    @functools.cached_property
    def key(self) -> str:
        """What a cached result depends on, beyond the model, the metric and its own pair."""
        references = getattr(self.ablation, "references", None)
        settings = type(self).__name__, self.ablation_name, self.direction, references
        return hashlib.sha256(repr(settings).encode()).hexdigest()

    def map(
        self,
        what: str,
        work: Callable[[Sequence[Item]], list[Arrays]],
        items: Sequence[Item],
        chunk: int = 1,
        options: object = None,
    ) -> list[Arrays]:
        """Do `work` on `items` through the cache. `what` and `options` tell that work apart."""
        return map_items(
            f"{what}, {self.task.name}, {self.model.name}",
            self.model,
            items,
            work,
            chunk=chunk,
            method=(what, options, self.key),
            task=self.task,
            cache=self.cache,
        )

    def map_parts(
        self,
        what: str,
        work: Callable[..., Arrays],
        extras: Sequence[np.ndarray] | None = None,
        options: object = None,
    ) -> list[Arrays]:
        """Return for each pair its baseline, and its row of each array [pair, ...] of `work`.

        It is called as `work(parts)`, or if each pair has an array in `extras`, `work(parts, it)`.
        """
        # In the cache's key, a pair's extra array is stood for by its hash.
        pairs = self.task.pairs
        hashes = [b""] * len(pairs) if extras is None else [digest(extra) for extra in extras]
        extra_of = {} if extras is None else dict(zip(hashes, extras, strict=True))

        def do_chunk(items: Sequence[tuple[Pair, bytes]]) -> list[Arrays]:
            rows: list[Arrays] = []
            for parts in self.parts([pair for pair, _ in items]):
                _, own = items[len(rows)]
                found = work(parts) if extras is None else work(parts, extra_of[own])
                rows += by_pair(parts.judge, found)
            return rows

        items, chunk = list(zip(pairs, hashes, strict=True)), self.chunk(apart=extras is not None)
        return self.map(f"{what} {self.unit}", do_chunk, items, chunk, options)


def baseline_of(judge: Judge) -> Arrays:
    """Return the arrays "clean", "corrupt" and "right", each [pair]."""
    return {name: as_array(values) for name, values in judge.baseline._asdict().items()}


def by_pair(judge: Judge, found: Arrays) -> list[Arrays]:
    """Split the arrays [pair, ...] of `found` into a result for each pair, with its baseline."""
    found = found | baseline_of(judge)
    indices = range(len(judge.pairs))
    return [{name: np.asarray(x[index]) for name, x in found.items()} for index in indices]


def digest(*arrays: np.ndarray) -> bytes:
    """Return a hash that stands for `arrays` in a key of the cache."""
    each = (hashlib.sha256(np.ascontiguousarray(array).tobytes()).digest() for array in arrays)
    return hashlib.sha256(b"".join(each)).digest()


class HeadRecorder(Recorder[Heads]):
    """Heads, patched exactly in our own forward pass."""

    unit = "heads"
    resolution = Resolution(points=10, within=0.0)
    packs = True

    def parts(self, pairs: Sequence[Pair]) -> Iterable[Heads]:
        return heads_of(self.run(pairs, HEAD_SITES, whole=True), self.host)

    def most(self) -> int:
        return math.prod(self.model.shape)

    def chunk(self, apart: bool) -> int:
        return max(1, HEAD_CHUNK_TOKENS // self.task.length)


class RoundedHeadRecorder(HeadRecorder):
    """A dense model's heads, patched by differences in bfloat16."""

    packs = False

    @functools.cached_property
    def rounded(self) -> Network:
        return in_bfloat16(self.model.network, adds_bias=False)

    def parts(self, pairs: Sequence[Pair]) -> Iterable[Heads]:
        return heads_of(self.run(pairs, HEAD_SITES, whole=True), self.host, self.rounded)


class PlainHeadRecorder(HeadRecorder):
    """Heads, patched by TransformerLens's hooks. This works for any architecture that it loads."""

    @functools.cached_property
    def bridge(self) -> Bridge:
        return Bridge(self.model)

    def outputs(self, ids: Tensor, sites: Sequence[str]) -> dict[str, Tensor]:
        return self.bridge.record(ids)

    def judge(self, pairs: Sequence[Pair]) -> Judge:
        ids, last = stack_pairs(pairs, self.model.device)
        logits = self.bridge.model.logits(ids.flatten(0, 1)).unflatten(0, ids.shape[:2])
        return Judge(self.task.scorer, pairs, pick_logits, at_last(logits, last))

    def parts(self, pairs: Sequence[Pair]) -> Iterable[Heads]:
        for pair in pairs:
            ids, _ = stack_pairs([pair], self.model.device)  # [clean or corrupt, 1, pos]
            both = self.bridge.record(ids[:, 0])["z"].transpose(0, 1)[:, :, None]
            z = of_pair(self.ablation.replacements({"z": both}, [pair])["z"], 0, len(pair.clean))
            yield PlainHeads(self.judge([pair]), z, self.bridge, ids[self.ablation.side, 0])

    def chunk(self, apart: bool) -> int:
        return 1


def head_recorder(model: Model, plain: bool = False, exact: bool = False) -> type[HeadRecorder]:
    """Choose how to patch the heads of `model`. `exact` overrides its `precision`."""
    if plain or not model.is_fast:
        return PlainHeadRecorder
    rounds = model.precision == "fast" and not exact and not model.is_sparse
    return RoundedHeadRecorder if rounds else HeadRecorder


class CircuitRecorder(Recorder[CircuitEdges]):
    """Circuit edges."""

    unit = "circuit edges"
    resolution = Resolution(points=5, within=WITHIN)
    packs = True

    def __init__(
        self, model: Model, task: Task, ablation: str = "corrupt", cache: PathLike | None = None
    ) -> None:
        model.check_additive("Circuit edges")
        super().__init__(model, task, ablation, cache=cache)
        self.wiring = wiring_of(model.network)

    def edges(self, pairs: Sequence[Pair]) -> CircuitEdges:
        return CircuitEdges(self.run(pairs, CIRCUIT_SITES))

    def parts(self, pairs: Sequence[Pair]) -> Iterable[CircuitEdges]:
        return [self.edges(pairs)]

    def most(self) -> int:
        return self.wiring.size

    def chunk(self, apart: bool) -> int:
        return 1 if apart else self.batch_size(runs=1)

    def batch_size(self, runs: int) -> int:
        """Return how many pairs fit, with every source's output and the activations of `runs`."""
        wiring, length = self.wiring, self.task.length
        changed = length - min(map(self.ablation.first_changed, self.task.pairs))
        outputs = wiring.width * (2 * wiring.heads + 8)  # numbers for each token of each layer
        activations = 12 * wiring.width + 4 * wiring.heads * length
        return self.host.batch_size(4 * wiring.layers * changed * (outputs + runs * activations))
