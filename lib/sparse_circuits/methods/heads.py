"""Head patching.

A head's effect on a prompt is the change in the metric when its output z, at all positions, is
replaced. `noise` puts the corrupt prompt's z into the clean run; `denoise` does the reverse.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..cache import Arrays, as_array, map_items, stacked
from ..checks import Grid, PathLike, Share, Whole
from ..errors import InputError, refuse_unless
from ..model.kernels import packed
from ..model.model import Model
from ..model.network import Network
from ..model.sites import Tape
from ..run import Ablation, AblationName, Outputs, Runs, check_slope, gradients
from ..runtime import analysis, batch_size, in_batches, say
from ..tasks.task import CLEAN, CORRUPT, Pair, Task, check_fit
from .parts import (
    NO_EFFECT,
    EffectCurve,
    Effects,
    as_scores,
    check_able,
    geometric,
    mean_gain,
    refined,
    warn_of,
)
from .replay import FastPair, PlainPair, bridge_z, record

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
            return {"z": bridge_z(self._bridge, ids)[1]}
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


# The explained-effect curve: how much of a behaviour the top k heads carry.
#
# 1. Rank the heads of each prompt by their absolute effect. Effects under 1e-5 are ties, broken by
#    the size of the head's change in z, then by index.
# 2. m_k is the metric on the clean prompt with the top k heads live and every other head's z taken
#    from the corrupt run. MLPs, and the gates of live heads, are recomputed.
# 3. The curve is mean(m_k - m_0) / mean(m_all - m_0) over prompts, never clipped or smoothed.

Ranking = Literal["per-prompt", "shared", "signed", "iterative", "random", "gradient"]


def fitting_part(ranking: str, fit_on: Task | None, task: Task) -> Task | None:
    """The prompts on which a shared ranking is made: those of `fit_on` that are not judged."""
    if (ranking == "shared") != (fit_on is not None):
        raise InputError("ranking='shared' and fit_on=, a task of other prompts, go together.")
    if fit_on is None:
        return None
    judged = task.marks
    others = tuple(pair for pair in fit_on.pairs if pair.mark not in judged)
    if not others:
        raise InputError(
            "fit_on has only prompts that are also judged, which would flatter the ranking. Fit on "
            "task[32:], say, and judge task[:32]."
        )
    if len(others) < len(fit_on):
        say(f"Left out {len(fit_on) - len(others)} prompts of fit_on, which are also judged.")
    return replace(fit_on, pairs=others)


def order_heads(effects: np.ndarray, sizes: np.ndarray, signed: bool = False) -> np.ndarray:
    """Head indices, the most useful first. If `signed`, heads against the answer come last."""
    usefulness = np.where(abs(effects) < NO_EFFECT, 0.0, -effects if signed else abs(effects))
    return np.lexsort((-sizes.ravel(), -usefulness.ravel()))


def _prune(patcher: Patcher, recorded: Recorded, sizes: np.ndarray) -> np.ndarray:
    """Drop the least useful quarter of the remaining heads, score the rest again, and repeat."""
    order = np.arange(patcher.heads)
    live = len(order)
    while live > 1:
        remaining = np.sort(order[:live])
        patched = np.zeros((live + 1, len(order)), bool)
        patched[:, order[live:]] = True
        patched[np.arange(1, live + 1), remaining] = True
        metrics = patcher.run(recorded, patched)
        order[:live] = remaining[order_heads(metrics[1:] - metrics[0], sizes[remaining])]
        live -= max(1, live // 4)
    return order


def _orders(
    patcher: Patcher, ranking: str, fit_on: Task | None, seed: int
) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Each prompt's order of heads, and their mean absolute effects if those were measured."""
    prompts, heads = len(patcher.task), patcher.heads
    if ranking == "random":
        rng = np.random.default_rng(seed)
        return [rng.permutation(heads) for _ in range(prompts)], None
    if ranking == "iterative":

        def work(recorded: Recorded, _: None) -> Arrays:
            return {"order": _prune(patcher, recorded, patcher.sizes(recorded).ravel())}

        return list(stacked(patcher.map("Pruning heads", work), "order")), None
    if fit_on is not None:
        options: Any = {"plain": patcher.plain, "cache": patcher.cache}
        patcher = Patcher(patcher.model, fit_on, ablation=patcher.ablation.name, **options)
    results = patcher.effects("gradient" if ranking == "gradient" else "exact")
    strength = abs(stacked(results, "effects")).mean(0)
    if fit_on is not None:
        return [order_heads(strength, stacked(results, "sizes").mean(0))] * prompts, strength
    return [order_heads(r["effects"], r["sizes"], ranking == "signed") for r in results], strength


def _kept(patcher: Patcher, ranks: np.ndarray, counts: np.ndarray) -> list[Arrays]:
    """m_k for each prompt and each k in `counts`."""

    def work(recorded: Recorded, rank: list[int]) -> Arrays:
        return {
            "kept": patcher.run(recorded, np.array(rank) >= counts[:, None]),
            "baseline": baseline_of(recorded),
            "active": np.array((patcher.sizes(recorded) > 0).sum()),
        }

    return patcher.map("Keeping heads", work, ranks.tolist(), counts.tolist())


@analysis
def explained_effect(
    model: Model,
    task: Task,
    *,
    ranking: Ranking = "per-prompt",
    fit_on: Task | None = None,
    ablation: AblationName = "corrupt",
    grid: Grid | None = None,
    threshold: Share = 0.9,
    seed: Whole = 0,
    plain: bool = False,
    force: bool = False,
    cache: PathLike | None = None,
) -> EffectCurve:
    """The explained effect for every number of heads kept.

    `ranking="shared"` ranks once, on the other prompts `fit_on`. `grid` evaluates only about that
    many values of k, then refines them to single heads where the mean crosses `threshold`.
    `seed` is for the random ranking; `plain` and `cache` are as in `patch_heads`. `force` gives
    a curve even if the model cannot do the task, or its heads carry none of it.
    """
    fit_on = fitting_part(ranking, fit_on, task)
    patcher = Patcher(model, task, ablation=ablation, plain=plain, cache=cache)
    x = np.arange(patcher.heads + 1) if grid is None else geometric(patcher.heads, grid)

    check_able(model, task, force, cache)
    orders, strength = _orders(patcher, ranking, fit_on, seed)
    ranks = np.argsort(orders, axis=1)
    results = _kept(patcher, ranks, x)
    kept = stacked(results, "kept")  # [prompt, len(x)]
    gains = kept[:, -1] - kept[:, 0]

    def explained(metrics: np.ndarray) -> np.ndarray:
        return (metrics - kept[:, :1]) / mean_gain(gains)

    def measure(counts: np.ndarray) -> np.ndarray:
        return explained(stacked(_kept(patcher, ranks, counts), "kept"))

    x, values = refined(x, explained(kept), measure, threshold, points=10)
    curve = EffectCurve(
        model.name,
        "heads",
        x,
        values,
        prompt=np.arange(len(task)),
        prompts=len(task),
        scores=as_scores(model, task, stacked(results, "baseline")),
        ranks=ranks.reshape(-1, *model.shape),
        gains=gains,
        active=stacked(results, "active"),
        ranking=ranking,
        ablation=ablation,
        strength=-ranks.mean(0).reshape(model.shape) if strength is None else strength,
        source=task.identity,
        threshold=None if grid is None else threshold,
    )
    refuse_unless(force, curve.doubts)
    return curve


# `patch_layers`: the effect of replacing one layer's value at one position.
#
# resid      the residual stream that enters the layer
# attention  what its heads write together
# mlp        what its MLP writes


def _layer_effects(runs: Runs, site: str, side: int, layer: int) -> np.ndarray:
    """Of each position that is run. The runs start at the patched layer."""
    resid, donor = runs.recorded["resid"][layer][side], runs.recorded[site][layer][1 - side]
    length = resid.shape[1]
    # [run, pair, pos, 1]. The unpatched run comes first, and shares the others' rounding.
    patched = torch.eye(length + 1, dtype=torch.bool, device=resid.device)[:, None, 1:, None]

    def work(part: slice) -> np.ndarray:
        def patch(at: int, value: Tensor) -> Tensor:
            return torch.where(patched[part], donor, value) if at == layer else value

        start = resid.expand(len(patched[part]), -1, -1, -1)
        return as_array(runs.judge(runs.states(start, layer, **{site: patch}))[0])

    heads = runs.network.shape[1]
    size = batch_size(resid.device, 100 * resid.numel() + 24 * heads * runs.layout.visible.numel())
    metrics = np.concatenate(list(in_batches(work, length + 1, size)))
    return metrics[1:] - metrics[0]


@analysis
def patch_layers(
    model: Model,
    task: Task,
    site: Literal["resid", "attention", "mlp"] = "resid",
    direction: Direction = "noise",
    *,
    cache: PathLike | None = None,
) -> Effects:
    """Effects [prompt, layer, pos]. `direction` and `cache` are as in `patch_heads`."""
    check_fit(model, task)
    side, layers = side_of(direction, "corrupt"), model.network.shape[0]

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        runs = Runs(model.network, task, pairs, pairs[0].first_difference, ["resid", site])
        effects = np.stack([_layer_effects(runs, site, side, layer) for layer in range(layers)])
        effects = np.pad(effects, [(0, 0), (runs.start, 0)])  # the prompts agree up to there
        return [{"effects": effects, "baseline": as_array(runs.judge.baseline[0])}]

    results = map_items(
        f"Patching {site} by position, {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=1,
        method=("layers", site, side),
        task=task,
        cache=cache,
    )
    scores = as_scores(model, task, stacked(results, "baseline"))
    warn_of(scores.doubts)
    tokens = [model.labels(pair.clean) for pair in task.pairs]
    return Effects(scores, direction, stacked(results, "effects"), tokens=tokens, site=site)
