"""Mechanisms: what the traces of a task have in common, and whether that holds on new prompts.

1. Each position of a prompt has a *role*, such as "answer" or "last".
2. A *step* is a head, the role of the position that reads, and the role that is read.
3. A *mechanism* is the steps that are in at least half of a task's traces.
4. It is tested on other prompts, with every attention edge live that fits one of its steps.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, Field

from ..core.attention_edges import AttentionEdges
from ..core.counts import interval_of, weights
from ..core.metrics import Pair
from ..core.run import as_array
from ..core.sweep import explained
from ..models.model import Model
from ..support.checks import Count, Number, Opaque, PathLike, Whole, checked, validated
from ..support.errors import InputError, refuse_unless
from ..support.files import check_version, read_json, write_json
from ..support.runtime import analysis
from ..tasks.roles import in_order, roles_of
from ..tasks.task import Task
from .cache import Arrays, stacked
from .curves import counted
from .patching import head_effects
from .recorders import by_pair, head_recorder
from .scores import check_able, scores_in
from .tracer import AttentionEdgeRecorder, MessageAblation, check_size

VERSION = 1
STEP = ["layer", "head", "reader", "read"]
LEAST_SHARE = 0.5  # of the traces, for a step of the mechanism
MISSED = 5  # heads that a test lists
MISSED_PROMPTS = 16  # on which their effects are measured


def _mark(pair: Pair) -> str:
    """Return a short hash of the clean prompt."""
    return hashlib.sha256(repr(pair.clean).encode()).hexdigest()[:12]


@dataclass(frozen=True, repr=False, eq=False)
class Mechanism(Opaque):
    """The steps that most traces of a task share. `traces.mechanism()` makes one.

    `.steps` has a row for each: `layer`, `head`, the role of the `reader`, the role that is `read`,
    the `share` of traces that have it, and its mean `effect`. `.test` measures it on new prompts,
    and `sc.plot` draws it.
    """

    wanted = "a mechanism from traces.mechanism()"

    model: str
    title: str  # of the task
    shape: tuple[int, int]  # the model's layers, and heads in each
    ablation: MessageAblation
    steps: pd.DataFrame
    roles: dict[str, str]  # each role in its usual order, with a token that has it
    traces: int  # how many were pooled
    found_on: frozenset[str]  # the marks of their prompts

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        return (
            f"{self.model} on {self.title}: a mechanism of {counted(len(self), 'step')} in "
            f"{counted(len(self.heads), 'head')}, from {counted(self.traces, 'trace')}."
        )

    @property
    def heads(self) -> list[tuple[int, int]]:
        """Each (layer, head) that takes a step."""
        return list(dict.fromkeys(self.steps[["layer", "head"]].itertuples(index=False, name=None)))

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of `steps`."""
        return self.steps.copy()

    @analysis
    def test(
        self, model: Model, task: Task, *, force: bool = False, cache: PathLike | None = None
    ) -> "MechanismTest":
        """Measure how much of a task these steps explain, on prompts that they were not found on.

        Args:
            model: The model that they were found in, or any other with as many layers and heads.
            task: Other pairs of the same kind. An interval needs at least 20.
            force: Go on even if the model cannot do the task, or the prompts were pooled.
            cache: A folder in which results are kept as they come, so that a stopped call resumes.

        Returns:
            The test. `.explained` is the share of the effect with only these steps live, and
            `.without` is the share with only them removed. `sc.plot` draws it.

        Example:
            >>> sc.trace(model, task[:10]).mechanism().test(model, task[10:])
        """
        recorder = EveryEdgeRecorder(model, task, self.ablation, cache=cache)
        self._check(model, task, force)
        check_able(model, task, force, cache)
        steps = list(self.steps[STEP].itertuples(index=False, name=None))

        def work(chunk: Sequence[tuple[Pair, list[str]]]) -> list[Arrays]:
            ((pair, roles),) = chunk
            (edges,) = recorder.parts([pair])
            return by_pair(edges.judge, _with_and_without(edges, steps, roles))

        items = list(zip(task.pairs, task.roles, strict=True))
        results = recorder.map("Testing a mechanism", work, items, options=steps)
        none, scores = stacked(results, "none"), scores_in(results, model, task)
        refuse_unless(force, scores.warnings_under(self.ablation, scores.clean - none))

        # Divide means and not single prompts' numbers, since a prompt may have almost no effect.
        metrics = stacked(results, "metrics")  # [prompt, with or without]
        alone, without = explained(metrics, none, scores.clean).mean(0).tolist()
        resampling = weights(len(task))
        resampled = (resampling @ (metrics[:, 0] - none)) / (resampling @ (scores.clean - none))
        low, high = interval_of(resampled).tolist()
        live, missed = float(stacked(results, "live").mean()), self._missed(model, task, cache)
        return MechanismTest(self, model.name, len(task), alone, (low, high), without, live, missed)

    def _check(self, model: Model, task: Task, force: bool) -> None:
        """Refuse a model or prompts on which these steps cannot fairly be tested."""
        if model.shape != self.shape:
            raise InputError(
                f"This mechanism is of a model with {self.shape[0]} layers of {self.shape[1]} "
                f"heads, which {model.name} is not. Test it on a model of that shape."
            )
        check_size(model, task.length)
        if absent := {*self.steps["reader"], *self.steps["read"]} - set(in_order(task.roles)):
            raise InputError(
                f"No prompt of {task.name} has the role {min(absent)!r}, which the mechanism uses. "
                "Test it on pairs that are corrupted, and named, like those it was found on."
            )
        if seen := sum(_mark(pair) in self.found_on for pair in task.pairs):
            reason = (
                f"The mechanism was found on {seen} of these {len(task)} prompts, which flatters "
                "it. Test it on others: find it on task[:10], say, and test on task[10:]."
            )
            refuse_unless(force, [reason])

    def _missed(self, model: Model, task: Task, cache: PathLike | None) -> pd.DataFrame:
        """Return the heads outside the mechanism that have the largest effects in `model`."""
        recorder = head_recorder(model)(model, task[:MISSED_PROMPTS], self.ablation, cache=cache)
        results = head_effects(recorder)
        scores = scores_in(results, model, task)
        # As in a trace, an effect is a share of what there is to explain, and positive if it helps.
        shares = -stacked(results, "effects").mean(0) / (scores.clean - scores.corrupt).mean()
        outside = [head for head in np.ndindex(self.shape) if head not in self.heads]
        table = pd.DataFrame(outside, columns=["layer", "head"])
        table["effect"] = [shares[head] for head in outside]
        largest = table[table["effect"] != 0].sort_values("effect", key=abs, ascending=False)
        return largest.head(MISSED).reset_index(drop=True)

    @checked
    def save(self, path: PathLike) -> None:
        """Write the mechanism as a JSON file, which `sc.load_mechanism` reads."""
        as_lists = {
            "steps": self.steps.to_dict("records"),
            "roles": list(self.roles.items()),  # their order matters, and an editor may sort keys
            "found_on": sorted(self.found_on),
        }
        write_json(path, {"version": VERSION} | vars(self) | as_lists)


class EveryEdgeRecorder(AttentionEdgeRecorder):
    """A step also covers attention edges that are closed on both prompts, since they may open."""

    every = True


def _with_and_without(edges: AttentionEdges, steps: Sequence[Any], roles: list[str]) -> Arrays:
    """Run one pair with only the attention edges that fit `steps` live, and with all but those."""
    layer, head, query, key = edges.places(np.arange(len(edges))).T
    names = np.array(roles)
    fits = np.zeros(len(edges), bool)
    for own_layer, own_head, reader, read in steps:
        in_head = np.flatnonzero((layer == own_layer) & (head == own_head))
        fits[in_head] |= (names[query[in_head]] == reader) & (names[key[in_head]] == read)
    live = np.flatnonzero(fits)
    states = torch.cat([edges.states([live]), edges.states_without(live)], 1)
    metrics = as_array(edges.judge.score(states))
    return {"metrics": metrics, "none": np.array([edges.none]), "live": np.array([len(live)])}


@dataclass(frozen=True, repr=False, eq=False)
class MechanismTest:
    """How a mechanism did on other prompts. Shares are of the whole model's mean effect."""

    mechanism: Mechanism
    model: str  # in which it was tested
    prompts: int
    explained: float  # with only its steps live
    interval: tuple[float, float]  # the 95% interval of that, or NaN for too few prompts
    without: float  # with everything live but its steps
    live: float  # the mean number of attention edges that fit its steps
    missed: pd.DataFrame  # layer, head and effect of the strongest heads outside it

    def __repr__(self) -> str:
        said = f"{self.headline}, with {self.live:.0f} attention edges live. "
        said += f"Without them, {self.without:.0%} is left."
        heads = [f"{h.layer}.{h.head} ({h.effect:+.0%})" for h in self.missed.itertuples()]
        return f"{said} The strongest heads outside it are {', '.join(heads)}." if heads else said

    @property
    def headline(self) -> str:
        """One sentence on what it explains."""
        low, high = self.interval
        spread = "" if np.isnan(low) else f" ({low:.0%} to {high:.0%})"
        return (
            f"In {self.model}, it explains {self.explained:.0%}{spread} on "
            f"{counted(self.prompts, 'other prompt')}"
        )

    def summary(self) -> dict[str, Any]:
        """Return its numbers as plain data."""
        numbers = {name: value for name, value in vars(self).items() if name != "mechanism"}
        return {"found_in": self.mechanism.model, "steps": len(self.mechanism)} | numbers


def pool(traces: Sequence[Any], task: Task, title: str) -> Mechanism:
    """Pool some `Trace`s of the pairs of `task` into a mechanism."""
    if not traces or not all(trace.has_twin for trace in traces):
        raise InputError(
            "A mechanism needs traces of pairs. Trace a task from load_task that the model can do."
        )
    roles = [roles_of(trace.question.pair) for trace in traces]

    # Name each attention edge's two ends by their roles, and add up those that make the same step.
    each = []
    for trace, own in zip(traces, roles, strict=True):
        names = np.array(own)
        named = trace.edges.assign(
            reader=names[trace.edges["query"]], read=names[trace.edges["key"]]
        )
        each.append(named.groupby(STEP)["effect"].sum())
    totals = pd.concat(each).groupby(STEP).agg(share="count", effect="sum")
    steps = (totals / len(traces)).reset_index()
    steps = steps[steps["share"] >= LEAST_SHARE].reset_index(drop=True)

    examples: dict[str, str] = {}
    for trace, own in zip(traces, roles, strict=True):
        examples = dict(zip(reversed(own), reversed(trace.tokens), strict=True)) | examples
    first = traces[0]
    return Mechanism(
        model=first.model,
        title=title,
        shape=first.patterns.shape[:2],
        ablation="corrupt" if first.question.references else "zero",
        steps=steps,
        roles={role: examples[role] for role in in_order(roles)},
        traces=len(traces),
        found_on=frozenset(map(_mark, task.pairs)),
    )


class _Step(BaseModel):
    layer: Whole
    head: Whole
    reader: str
    read: str
    share: Annotated[Number, Field(ge=0, le=1)]
    effect: Number


class _File(BaseModel):
    model: str
    title: str
    shape: tuple[Count, Count]
    ablation: MessageAblation
    steps: list[_Step]
    roles: list[tuple[str, str]]
    traces: Count
    found_on: frozenset[str]


@checked
def load_mechanism(path: PathLike) -> Mechanism:
    """Read a mechanism that `mechanism.save` wrote.

    A *mechanism* is what most traces of a task share. `sc.trace(model, task).mechanism()` makes it.

    Args:
        path: Its JSON file.

    Returns:
        The `Mechanism`, which can be tested and drawn as before.

    Example:
        >>> sc.load_mechanism("ioi.json").test(model, task)
    """
    record = read_json(path)
    check_version(record, VERSION, path)
    stored = validated(_File, record, path)
    layers, heads = stored.shape
    roles = dict(stored.roles)
    for step in stored.steps:
        if step.layer >= layers or step.head >= heads or {step.reader, step.read} - {*roles}:
            raise InputError(
                f"{path} has the step {step}, which fits neither its shape nor its roles."
            )
    steps = pd.DataFrame(map(dict, stored.steps), columns=list(_Step.model_fields))
    return Mechanism(
        model=stored.model,
        title=stored.title,
        shape=stored.shape,
        ablation=stored.ablation,
        steps=steps,
        roles=roles,
        traces=stored.traces,
        found_on=stored.found_on,
    )
