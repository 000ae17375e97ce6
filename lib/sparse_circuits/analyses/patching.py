"""`patch_heads`, `patch_layers` and `patch_paths`: what changes if one part alone is replaced?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from ..core.heads import Heads, LayerOutputs, ReplayedHeads
from ..core.metrics import Pair
from ..core.paths import PATH_SITES, Receivers, path_effects
from ..core.sweep import NO_EFFECT
from ..models.model import Model
from ..support.checks import PathLike, Share, checked
from ..support.errors import InputError, check_choice, warn
from ..support.runtime import analysis
from ..tasks.roles import in_order
from ..tasks.task import Task
from .ablations import AblationName, Direction
from .cache import Arrays, stacked
from .recorders import HeadRecorder, Recorder, by_pair, head_recorder
from .scores import Scores, scores_in

SHOWN = 5  # effects that a result's text lists


@dataclass(frozen=True, repr=False, eq=False)
class Effects:
    """The change in the metric when each part alone is patched: `.values`, with prompts first."""

    scores: Scores
    direction: str
    values: np.ndarray  # [prompt, layer, head], then perhaps [pos]: patched minus unpatched
    is_estimate: bool = False  # it comes from gradients, and not from patching
    roles: list[list[str]] = field(default_factory=list)  # of each prompt, if it is by position
    tokens: list[list[str]] = field(default_factory=list)  # likewise
    site: str = "heads"  # at any other site, the values are [prompt, layer, pos]

    def __repr__(self) -> str:
        if self.site == "heads":
            mean = np.nanmean(np.nansum(self.values, -1) if self.roles else self.values, 0)
            columns = [f".{head}" for head in range(mean.shape[1])]
        else:
            table = self.by_role()
            mean, columns = table.to_numpy(), [f" at {role}" for role in table.columns]
        largest = np.unravel_index(np.argsort(-abs(mean), None)[:SHOWN], mean.shape)
        listed = ", ".join(
            f"{layer}{columns[at]} ({mean[layer, at]:+.3f})"
            for layer, at in zip(*largest, strict=True)
        )
        kind = "Estimated effects" if self.is_estimate else "Effects"
        return f"{kind} in {self.scores.model} on {self.scores.task}, largest first: {listed}"

    def by_role(self) -> pd.DataFrame:
        """Return the mean effect with a column for each role, and a row for each layer or head.

        A role's positions are averaged within each prompt, and then over the prompts that have it.
        """
        if not self.roles:
            raise InputError("These effects are not by position. Give by_position=True.")
        each = [
            pd.DataFrame(values.reshape(-1, values.shape[-1]).T[: len(roles)]).groupby(roles).mean()
            for values, roles in zip(self.values, self.roles, strict=True)
        ]
        table = pd.concat(each).groupby(level=0).mean().loc[in_order(self.roles)].T
        if self.site != "heads":
            return table.rename_axis("layer")
        heads = [f"{layer}.{head}" for layer, head in np.ndindex(self.values.shape[1:3])]
        return table.set_axis(heads).rename_axis("head")

    @checked
    def important(self, share: Share = 0.05) -> dict[str, float]:
        """Count the important places of an average prompt, and the layers and positions with one.

        A place is important if patching it alone moves the metric by `share` of the mean
        difference between the clean and the corrupt metric.
        """
        difference = abs((self.scores.clean - self.scores.corrupt).mean())
        if difference < NO_EFFECT:
            raise InputError(
                "The clean and corrupt prompts score alike, so no place is important to their "
                "difference. Use corrupt prompts that change the answer."
            )
        is_large = abs(self.values) >= share * difference
        by_layer = is_large.reshape(*is_large.shape[:2], -1)
        counts = {"places": by_layer.sum((1, 2)), "layers": by_layer.any(2).sum(1)}
        if self.roles:
            by_position = is_large.reshape(len(is_large), -1, is_large.shape[-1])
            counts["positions"] = by_position.any(1).sum(1)
        return {name: float(count.mean()) for name, count in counts.items()}


def _as_effects(
    recorder: Recorder[Any], results: list[Arrays], by_position: bool = False, **fields: Any
) -> Effects:
    """Collect the results. Effects are exact whatever the accuracy, so a low one only warns."""
    scores = scores_in(results, recorder.model, recorder.task)
    warn(*scores.warnings)
    if by_position:
        fields["roles"] = recorder.task.roles
        fields["tokens"] = [recorder.model.labels(pair.clean) for pair in recorder.task.pairs]
    return Effects(scores, recorder.direction, stacked(results, "effects"), **fields)


def head_effects(recorder: HeadRecorder, by_position: bool = False) -> list[Arrays]:
    """Patch each head of each pair. Return its "effects", and how far it moves, its "changes"."""

    def work(heads: Heads) -> Arrays:
        every = np.arange(len(heads))
        if by_position:
            each = [heads.only_at(position).effects(every) for position in range(heads.length)]
            return _head_arrays(heads, np.stack(each, -1))
        return _head_arrays(heads, heads.effects(every))

    return recorder.map_parts("Patching", work, options=by_position)


def estimated_head_effects(recorder: HeadRecorder, by_position: bool = False) -> list[Arrays]:
    """Do as `head_effects`, with a first-order estimate from one gradient."""
    recorder.check_gradient("exact patching")

    def work(heads: ReplayedHeads) -> Arrays:
        effects = heads.estimate_effects()
        return _head_arrays(heads, effects if by_position else effects.sum(-1))

    return recorder.map_parts("Estimating", work, options=by_position)


def _head_arrays(heads: Heads, effects: np.ndarray) -> Arrays:
    by_layer = effects.reshape(1, *heads.shape, *effects.shape[1:])
    return {"effects": by_layer, "changes": heads.changes()[None]}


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
    """Replace each head's output in turn, and measure how the task's metric changes.

    Args:
        model: A model from `sc.load_model`.
        task: Pairs of prompts from `sc.load_task`.
        direction: "noise" patches the clean prompt. "denoise" patches the corrupt prompt, with the
            head's output on the clean one.
        method: "exact" makes a run for each head. "gradient" estimates all from one gradient.
        ablation: What replaces the output: its value on the "corrupt" prompt, its "mean" over up to
            256 corrupt prompts of the task, its "position-mean" at that position in those of them
            that have the same length and `template` column, or "zero".
        by_position: Replace the output at one position at a time.
        plain: Use TransformerLens's hooks, which are slower, and not our own forward pass.
        cache: A folder in which results are kept as they come, so that a stopped call resumes.

    Returns:
        `Effects`. Its `.values` [prompt, layer, head] are the patched metric minus the unpatched
        one. With `by_position` they have a last axis, pos. `sc.plot` draws them.

    Example:
        >>> effects = sc.patch_heads(model, sc.load_task("ioi", model, n=8))
        >>> effects.values.mean(0)[9, 9]
    """
    if method == "gradient":
        recorder = HeadRecorder(model, task, ablation, direction, cache)
        results = estimated_head_effects(recorder, by_position)
    else:
        recorder = head_recorder(model, plain)(model, task, ablation, direction, cache)
        results = head_effects(recorder, by_position)
    return _as_effects(recorder, results, by_position, is_estimate=method == "gradient")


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
    """Replace one layer's vector at one position at a time, and measure how the metric changes.

    Args:
        model, task, direction, ablation, cache: As in `sc.patch_heads`.
        site: "resid" is the layer's input. "attention" and "mlp" are what those write.

    Returns:
        `Effects`, whose `.values` are [prompt, layer, pos], with NaN past a shorter prompt's end.
        `.by_role()` averages them over prompts, with positions lined up by their roles.

    Example:
        >>> sc.plot(sc.patch_layers(model, task, "mlp"))
    """
    recorder: Recorder[Any] = Recorder(model, task, ablation, direction, cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        run = recorder.run(pairs, ["resid", site])
        nodes = LayerOutputs(run, site, recorder.host)
        effects = [nodes.effects(layer) for layer in np.arange(len(nodes)).reshape(nodes.shape)]
        padded = np.pad(effects, [(0, 0), (run.start, 0)])  # nothing is replaced before the start
        return by_pair(run.judge, {"effects": padded[None]})

    results = recorder.map(f"Patching {site} by position", work, task.pairs)
    return _as_effects(recorder, results, by_position=True, site=site)


@analysis
def patch_paths(
    model: Model,
    task: Task,
    receivers: Any = "logits",
    via: Literal["q", "k", "v"] | None = None,
    *,
    direction: Direction = "noise",
    ablation: AblationName = "corrupt",
    cache: PathLike | None = None,
) -> Effects:
    """Measure each head's effect by way of some receivers only: path patching.

    Args:
        model, task, direction, ablation, cache: As in `sc.patch_heads`.
        receivers: "logits" for the effect that passes through no other head, or a list of
            `(layer, head)` through which the effect must pass.
        via: Whether those heads receive it in their queries "q", keys "k" or values "v".

    Returns:
        `Effects`, whose `.values` [prompt, layer, head] belong to the sending heads.

    Example:
        >>> sc.patch_paths(model, task, receivers=[(9, 9), (9, 6)], via="q")
    """
    heads = None
    if isinstance(receivers, str):
        check_choice("receiver (or list of heads)", receivers, ["logits"])
    else:
        heads = model.checked_heads(receivers)
    if (heads is None) != (via is None):
        raise InputError("A list of receivers needs via='q', 'k' or 'v', and the logits take none.")

    receiving = None
    if heads is not None and via is not None:
        is_receiver = torch.zeros(model.shape, dtype=torch.bool)
        is_receiver[tuple(torch.tensor(heads).T)] = True
        receiving = Receivers(is_receiver.to(model.device), via)
    recorder = HeadRecorder(model, task, ablation, direction, cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        run = recorder.run(pairs, PATH_SITES)
        return by_pair(run.judge, {"effects": path_effects(run, receiving, recorder.host)[None]})

    results = recorder.map("Patching paths", work, task.pairs, options=(heads, via))
    return _as_effects(recorder, results)
