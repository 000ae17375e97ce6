"""`trace`: the few attention edges that explain one prediction, or one pair's difference.

A set explains (m - m_0) / (m_all - m_0), where m is the metric with only that set live, m_0 with
none and m_all with all. A pair brings its metric. For one prompt, it is minus the KL divergence
from the whole model's prediction, and the set must keep the top token; or else it is an answer's
log probability.

A set holds if it explains within 1 - threshold of 1 alone, and within twice that when a random
share of the others is restored. A trace is the smallest set found that holds. Its stability is the
worst 1 - |1 - explained| in eight draws that the search never saw.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.metrics import Pair
from ..core.run import as_array
from ..models.model import Model
from ..support.checks import PathLike, Share, Whole
from ..support.errors import InputError, refuse_unless, warn
from ..support.runtime import analysis
from ..tasks.read import lone_prompts, typed_pair
from ..tasks.task import NO_REFERENCE, Task
from .cache import Arrays
from .given import PLACE, carried, chosen
from .messages import POINTS, AttentionEdges, MessageAblation, TraceRecorder, check_size
from .reasons import LEAST_CHANGE, removals, sayings
from .recorders import baseline_of
from .scores import check_able, check_metrics, scores_in
from .search import Search, draws
from .story import Trace, Traces

LEAST_GAIN = 1e-4  # for a pair, in the metric's units, and
LEAST_SHARE = 0.2  # as a share of the clean metric: less than either is nothing to explain
LEAST_DIVERGENCE = 0.05  # nats from the whole model with nothing live, or attention is not needed
LEAST_NATS = 0.1  # that attention adds to a lone prompt's answer, or there is nothing to explain
SEARCHING, JUDGING = 0, 1  # streams of draws, which never meet
TOP = 5  # predictions that a trace keeps


def lead_misfit(logits: Tensor, token: int) -> Tensor:
    """At most 1 where `token` is the top one, and 0 where it leads by a quarter of a logit."""
    rivals = logits.index_fill(1, logits.new_tensor([token], dtype=torch.long), -torch.inf)
    behind = rivals.amax(-1) - logits[:, token]
    return 1 + behind + 3 * behind.clamp(max=0.25)


class Tracer:
    """One prompt's attention edges, with what is to be explained by them."""

    def __init__(self, experiment: TraceRecorder, pair: Pair, every: bool = False) -> None:
        self.edges, self.pair = AttentionEdges(experiment, pair, every), pair
        self.run, self.metric = self.edges.run, experiment.task.scorer
        self.gain = self.edges.all - self.edges.none
        check_metrics(experiment.model, experiment.task, self.gain)
        self.logits = self.run.network.unembed(self.run.states[0, 0])
        self.prediction = pair.answers[0] if len(pair.answers) == 1 else int(self.logits.argmax())
        self.follows_all = not pair.has_twin and not pair.answers  # the whole distribution

    @property
    def has_effect(self) -> bool:
        if not self.pair.has_twin:
            return self.gain >= (LEAST_DIVERGENCE if self.follows_all else LEAST_NATS)
        if not self.metric.is_signed:  # the zero and sign of a user's own may mean nothing
            return abs(self.gain) >= LEAST_GAIN
        return self.gain >= max(LEAST_GAIN, LEAST_SHARE * abs(self.edges.all))

    def explained(self, states: Tensor) -> Tensor:
        return (self.run.judge.score(states)[0] - self.edges.none) / self.gain

    def probs(self, states: Tensor) -> Tensor:
        return self.run.network.unembed(states[0]).softmax(-1)

    def outcome(self, states: Tensor) -> np.ndarray:
        """What `without` reports."""
        if self.pair.has_twin:
            return as_array(self.explained(states))
        return as_array(self.probs(states)[:, self.prediction])

    def search(self, threshold: float, seed: int) -> np.ndarray:
        slack = 1 - threshold + 1e-6

        def misfit(states: Tensor, is_alone: Tensor) -> Tensor:
            allowed = torch.where(is_alone, slack, 2 * slack)
            if not self.follows_all:
                return (1 - self.explained(states)).abs() / allowed
            logits = self.run.network.unembed(states[0])
            error = -self.metric.score(self.pair, logits, self.logits) / self.gain / allowed
            # A close race in the whole model can be no clearer in a part of it.
            lead = lead_misfit(logits, self.prediction)
            return torch.where(is_alone & (lead > 1), error.maximum(lead), error)

        return Search(self.edges, misfit, np.random.default_rng([seed, SEARCHING])).run()

    def judge(self, live: np.ndarray, whole: Tensor, seed: int) -> Arrays:
        """The numbers of the set `live`. `whole` are the last states with which it is compared."""
        edges, others = self.edges, draws(np.random.default_rng([seed, JUDGING]), 2)
        alone, restored = edges.states([live]), edges.states([live] * len(others), others)
        probs = self.probs(torch.cat([whole, alone], 1))[:, : self.edges.recorder.model.vocab]
        top = probs.topk(min(TOP, probs.shape[1]))
        return {
            "metric": as_array(self.run.judge.score(alone)[0, 0]),
            "explained": as_array(self.explained(alone)[0]),
            "stability": as_array(1 - (1 - self.explained(restored)).abs().max()),
            "probability": as_array(probs[0, self.prediction]),
            "top_ids": top.indices.cpu().numpy(),
            "top_probs": as_array(top.values),
        }

    def read(self, live: np.ndarray, seed: int) -> Arrays:
        edges = self.edges
        effect = edges.gradients(live, POINTS)[live] / self.gain if len(live) else np.zeros(0)
        order = np.argsort(-abs(effect), kind="stable")
        live = live[order]
        states, links = removals(edges, live)
        each_without = np.full(len(live), np.nan)
        each_without[: states.shape[1] - 1] = self.outcome(states)[1:]
        found = {
            "places": edges.places(live),
            "effect": effect[order],
            "weight": as_array(edges.patterns.flatten()[edges.edges[live]]),
            "each_without": each_without,
            "without": self.outcome(edges.states_without(live))[0],
            "prediction": np.array(self.prediction),
            "candidates": np.array(len(edges)),
            "has_effect": np.array(self.has_effect),
        }
        said = sayings(edges, live, self.pair.answers or (self.prediction,))
        return found | links | said | self.judge(live, self.run.states[:, :1], seed)


def _find(tracer: Tracer, threshold: float, seed: int, places: pd.DataFrame | None) -> Arrays:
    found = baseline_of(tracer.run.judge) | {"none": np.array(tracer.edges.none)}
    if not tracer.has_effect:
        undefined = dict.fromkeys(("explained", "stability"), np.array(np.nan))
        return found | (tracer.read(np.arange(0), seed) | undefined if tracer.follows_all else {})
    live = tracer.search(threshold, seed) if places is None else chosen(tracer.edges, places)
    return found | tracer.read(live, seed)


def _top(model: Model, found: Arrays) -> pd.DataFrame:
    runs = np.repeat(["whole", "trace"], found["top_ids"].shape[1])
    tokens, probs = model.pieces(found["top_ids"].ravel().tolist()), found["top_probs"].ravel()
    return pd.DataFrame({"run": runs, "token": tokens, "probability": probs})


def _in_words(model: Model, task: Task, prediction: str) -> str:
    pair = task.pairs[0]
    if not task.scorer.needs_answers:
        kind = "answer" if pair.answers else "prediction"
        return task.scorer.name if pair.has_twin else f"the {kind} {prediction!r}"
    right, wrong = (
        f"{words[0]!r}" + f" to {words[-1]!r}" * (len(words) > 1)
        for words in map(model.pieces, (pair.answers, pair.wrong_answers))
    )
    return f"{right} over {wrong}"


def _legible(token: str) -> str:
    return token.strip() if token.strip() and token.isprintable() else repr(token)


def _as_trace(experiment: TraceRecorder, pair: Pair, found: Arrays) -> Trace:
    model, task = experiment.model, replace(experiment.task, pairs=(pair,), reference=NO_REFERENCE)
    tokens, edges = model.labels(pair.clean), pd.DataFrame(found["places"], columns=PLACE)
    said = (model.pieces(ids[ids >= 0].tolist()) for ids in found["says"])
    edges = edges.assign(
        query_token=[tokens[at] for at in edges["query"]],
        key_token=[tokens[at] for at in edges["key"]],
        open=found["weight"] != 0,
        effect=found["effect"],
        weight=found["weight"],
        says=[", ".join(dict.fromkeys(map(_legible, words))) for words in said],
        direct=found["direct"],
        without=found["each_without"],
    )
    edges.attrs["tokens"] = tuple(tokens)
    source, target, kind = found["links"].T
    links = {"source": source, "target": target, "kind": np.array(list(LEAST_CHANGE))[kind]}
    (prediction,) = model.pieces([int(found["prediction"])])
    metrics = {"all": found["clean"][0], "none": found["none"], "trace": found["metric"]}
    numbers = ("probability", "explained", "stability", "without", "mlp_share")
    ablation: Any = experiment.ablation_name
    return Trace(
        model=model.name,
        model_digest=model.digest,
        task=task,
        ablation=ablation,
        tokens=tokens,
        corrupt_tokens=model.labels(pair.corrupt),
        answer=_in_words(model, task, prediction),
        prediction=prediction,
        edges=edges,
        links=pd.DataFrame(links | {"change": found["change"]}),
        metrics={name: float(value) for name, value in metrics.items()},
        top=_top(model, found),
        patterns=model.patterns(pair.clean)[0].half().cpu().numpy(),
        candidates=int(found["candidates"]),
        needs_attention=bool(found["has_effect"]),
        **{name: float(found[name]) for name in numbers},
    )


def _nothing_to_explain(model: Model, pair: Pair, found: Arrays) -> InputError:
    (clean,), (corrupt,), none = found["clean"], found["corrupt"], found["none"]
    twin = f" {corrupt:.3f} on the corrupt one," * pair.has_twin
    advice = "Change an earlier word that the answer depends on."
    advice = advice if pair.has_twin else "Choose another answer, or give none."
    return InputError(
        f"There is nothing to explain in {model.name}: the metric is {clean:.3f} on the clean "
        f"prompt,{twin} and {none:.3f} with no attention edge live. Attention must raise it. "
        + advice
    )


def _as_task(model: Model, task: Any, corrupt: Any, answer: Any, wrong_answer: Any) -> Task:
    if isinstance(task, str):
        if corrupt is None:
            return lone_prompts(model, [task], answer, wrong_answer)
        return typed_pair(model, task, corrupt, answer, wrong_answer)
    if (corrupt, answer, wrong_answer) != (None, None, None):
        raise InputError(
            "A twin and answers go with one typed prompt, and a task brings its own prompts. Give "
            "any threshold as threshold=."
        )
    return task if isinstance(task, Task) else lone_prompts(model, task, None, None)


@analysis
def trace(
    model: Model,
    prompt: Any,
    corrupt: str | None = None,
    answer: str | None = None,
    wrong_answer: str | None = None,
    *,
    threshold: Share = 0.9,
    ablation: MessageAblation = "corrupt",
    edges: Trace | pd.DataFrame | None = None,
    seed: Whole = 0,
    force: bool = False,
    cache: PathLike | None = None,
) -> Any:
    """The `Trace` of a prompt, or of a pair. A list of prompts or a longer task gives `Traces`.

    For a pair, `ablation="zero"` explains the whole computation, and not only the difference. With
    `edges`, a trace or a table like its own, that set is measured and none is searched for. `force`
    traces a task that the model cannot do, or a pair whose corrupt twin keeps the answer.
    """
    is_one = isinstance(prompt, str) or (isinstance(prompt, Task) and len(prompt) == 1)
    task = _as_task(model, prompt, corrupt, answer, wrong_answer)
    has_twin = all(pair.has_twin for pair in task.pairs)
    table = edges.edges if isinstance(edges, Trace) else edges
    cache = cache if table is None else None
    ablation = ablation if has_twin else "zero"
    experiment = TraceRecorder(model, task, ablation, cache=cache)
    check_size(model, task)
    places = {
        pair: None if table is None else carried(table, model, model.labels(pair.clean))
        for pair in task.pairs
    }
    if has_twin and not is_one:
        check_able(model, task, force, cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        tracers = (Tracer(experiment, pair, every=table is not None) for pair in pairs)
        return [_find(tracer, threshold, seed, places[tracer.pair]) for tracer in tracers]

    results = experiment.map("Tracing", work, task.pairs, chunk=1, options=(threshold, seed))
    traces = [
        _as_trace(experiment, pair, found) if "places" in found else None
        for pair, found in zip(task.pairs, results, strict=True)
    ]
    if is_one and traces[0] is None:
        raise _nothing_to_explain(model, task.pairs[0], results[0])
    if has_twin:
        scores = scores_in(results, model, task)
        refuse_unless(force, [*filter(None, [scores.nothing_to_explain(ablation)])])
        if is_one:  # its effect is exact, whichever answer the model prefers
            warn(*scores.warnings)
    if missing := traces.count(None):
        warn(f"{missing} prompts of {task.name} have nothing to explain in {model.name}.")
    return traces[0] if is_one else Traces(model.name, task.title, task.identity, traces)


def check_own(model: Model, found: Trace) -> None:
    """Refuse a trace that was found in a model with other weights, whatever its name."""
    if model.digest != found.model_digest:
        raise InputError(
            f"This trace was found in {found.model}, with other weights than those of the model "
            "that is given with it. Give the model that it was found in."
        )


def tracer_of(model: Model, found: Trace, every: bool = False) -> Tracer:
    check_own(model, found)
    experiment = TraceRecorder(model, found.task, found.ablation)
    return Tracer(experiment, found.task.pairs[0], every)


@analysis
def switched(model: Model, found: Trace, rows: Sequence[int], seed: Whole = 0) -> Trace:
    """`found`, run again with the attention edges of `rows` off in the trace and the whole model.

    They stay in its table, marked in the column `off`. The other columns are as they were found.
    """
    tracer, is_off = tracer_of(model, found, every=True), found.edges.index.isin(rows)
    off, live = (chosen(tracer.edges, found.edges[which]) for which in (is_off, ~is_off))
    whole = tracer.edges.states_without(off)
    tracer.edges.switch_off(off)
    now = tracer.judge(live, whole, seed)
    return replace(
        found,
        edges=found.edges.assign(off=is_off),
        metrics=found.metrics | {"trace": float(now["metric"])},
        top=_top(model, now),
        explained=float(now["explained"]),
        stability=float(now["stability"]),
        probability=float(now["probability"]),
    )
