"""`trace`: which token reads which, for one prompt pair.

A set of attention edges explains (m - m_0) / (m_all - m_0), where m is the metric with only that
set live, m_0 with none and m_all with all. A trace is the smallest set found for which that is
within 1 - threshold of 1. Overshooting does not count. The search has two steps:

1. Score every attention edge, keep a part of them with the largest absolute scores, and repeat
   until nothing that small fits. Scores depend on what is live, so an attention edge that was
   dropped is still scored, and can come back.
2. Take the smallest set that fitted, and leave out its weakest attention edges one at a time, in
   exact runs. Drop as many of the least missed as can go together, and repeat.

Attention edges that work against the answer are as welcome as any. Without them, a few large ones
would reach 1 by chance, on their way far past it. Each step stops after a fixed amount of work, so
the result does not depend on the machine's speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..cache import Arrays, as_array, stacked
from ..checks import Count, PathLike, Share, checked
from ..curves import interval_of, weights
from ..errors import InputError, refuse_unless, warn
from ..model.model import Model
from ..runtime import analysis
from ..tasks.read import typed_pair
from ..tasks.task import Metric, Pair, Task
from .experiment import Experiment, check_able
from .messages import POINTS, AttentionEdges, MessageAblation, check_size
from .parts import shares


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    model: str
    tokens: list[str]  # of the clean prompt
    corrupt_tokens: list[str]
    answer: str  # what the metric compares, in words
    edges: pd.DataFrame  # layer, head, query, key, query_token, key_token, open, effect
    explained: float  # measured with only those attention edges live
    metrics: dict[str, float]  # with `all` attention edges live, with `none`, and with the `trace`

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        count = f"{len(self):,} attention edge{'s' * (len(self) != 1)}"
        return (
            f"{self.model}: with {count} live, {self.explained:.0%} of {self.answer} is explained."
        )

    @property
    def heads(self) -> list[tuple[int, int]]:
        """Each (layer, head) in the trace, the one with the largest effects first."""
        sizes = self.edges["effect"].abs().groupby([self.edges["layer"], self.edges["head"]]).sum()
        return sizes.sort_values(ascending=False, kind="stable").index.tolist()

    def summary(self) -> dict[str, Any]:
        found = {"edges": len(self), "explained": self.explained, "metrics": self.metrics}
        places = self.edges[["layer", "head", "query", "key"]].to_numpy().tolist()
        return {"model": self.model, "answer": self.answer, **found, "places": places}

    def _alone(self) -> "Traces":
        return Traces(self.model, "one prompt", [(*self.tokens, *self.corrupt_tokens)], [self])

    def paired(self, sparse: "Trace") -> list[list["Trace"]]:
        """As `Traces.paired`, so that a task of one prompt needs no other code."""
        return self._alone().paired(sparse._alone())

    def against(self, sparse: "Trace") -> dict[str, Any]:
        return self._alone().against(sparse._alone())

    @checked
    def describe(self, count: Count = 3) -> str:
        """The strongest attention edges, as sentences."""
        return " ".join(
            f"At {edge.query_token!r}, head {edge.layer}.{edge.head} "
            f"{'no longer ' * (not edge.open)}reads {edge.key_token!r} ({edge.effect:+.0%})."
            for edge in self.edges.head(count).itertuples()
        )


@dataclass(frozen=True, repr=False, eq=False)
class Traces:
    """A trace for each prompt of a task, or None where there was nothing to explain."""

    model: str
    title: str
    source: object  # the prompts and metric, which two results must share to be compared
    each: list[Trace | None]

    def __repr__(self) -> str:
        found = self.sizes[np.isfinite(self.sizes)]
        typical = f", with a median of {np.median(found):g} attention edges" if len(found) else ""
        return f"{self.model} on {self.title}: {len(found)} of {len(self.each)} traced{typical}."

    @property
    def sizes(self) -> np.ndarray:
        return np.array([np.nan if trace is None else len(trace) for trace in self.each])

    def heads(self) -> pd.DataFrame:
        """Each head, and the share of the traces that it is in."""
        traces = [trace for trace in self.each if trace is not None]
        used = pd.DataFrame([head for t in traces for head in t.heads], columns=["layer", "head"])
        return (used.value_counts() / len(traces)).rename("share").reset_index()

    def paired(self, sparse: "Traces") -> list[list[Trace]]:
        """This model's trace and that of `sparse`, for each prompt that has both."""
        if not isinstance(sparse, Traces) or self.source != sparse.source:
            raise InputError("These traces are of different prompts. Give both models the same.")
        both = zip(self.each, sparse.each, strict=True)
        pairs = [[a, b] for a, b in both if a is not None and b is not None]
        if not pairs:
            raise InputError(f"No prompt of {self.title} has a trace in both models. Use others.")
        return pairs

    def against(self, sparse: "Traces") -> dict[str, Any]:
        """Geometric mean sizes over those prompts, and their ratio, with 95% intervals."""
        logs = np.log([[len(a), len(b)] for a, b in self.paired(sparse)])
        logs = np.column_stack([logs, logs[:, 0] - logs[:, 1]])
        ends = np.exp(interval_of(weights(len(logs)) @ logs))
        row: dict[str, Any] = {"task": self.title, "prompts": len(logs)}
        names = ("dense", "sparse", "ratio")
        for name, value, low, high in zip(names, np.exp(logs.mean(0)), *ends, strict=True):
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        return row

    def to_frame(self) -> pd.DataFrame:
        explained = [np.nan if trace is None else trace.explained for trace in self.each]
        columns = {"task": self.title, "model": self.model, "size": self.sizes}
        return pd.DataFrame(columns | {"explained": explained}).reset_index(names="prompt")


SEARCH_POINTS = 2  # masks over which a gradient is averaged
MISSES = 3  # rounds in a row without a set that fits, after which the first step ends
WORK = 20  # of the second step: exact runs times their positions, for each attention edge


def explained(messages: AttentionEdges, metrics: np.ndarray) -> np.ndarray:
    """Of each set, from its metric [1, set]."""
    return shares(metrics, np.array([messages.none]), np.array([messages.all]))[0]


class Search:
    def __init__(self, messages: AttentionEdges, threshold: float) -> None:
        self.messages, self.slack = messages, 1 - threshold + 1e-6
        self.best = np.arange(len(messages.edges))

    def explained(self, sets: list[np.ndarray]) -> np.ndarray:
        """Of each set, by an exact run. The smallest that fits is remembered."""
        values = explained(self.messages, self.messages.metrics(sets))
        fitting = [s for s, value in zip(sets, values, strict=True) if abs(value - 1) <= self.slack]
        self.best = min([self.best, *fitting], key=len)
        return values

    def run(self) -> np.ndarray:
        scores = self._shrink()
        self._trim(scores)
        return self.best

    def _shrink(self) -> np.ndarray:
        live, strength, misses = self.best, np.zeros(len(self.best)), 0
        while misses < MISSES and len(live) > 1:
            strength = strength / 2 + abs(self.messages.gradients(live, SEARCH_POINTS))
            order, before = np.argsort(-strength, kind="stable"), len(self.best)
            cuts = [0.15, 0.4] if len(live) > 1000 else [0.65, 0.75, 0.87]
            cuts = [0.45, 0.7] if len(live) == len(strength) <= 1000 else cuts  # the first cut
            sets = [order[: int(cut * len(live))] for cut in cuts]
            self.explained(sets)
            live, misses = sets[0], misses + 1 if len(self.best) == before else 0
        return strength

    def _trim(self, strength: np.ndarray) -> None:
        trials = max(24, WORK * min(len(self.best), 120) // self.messages.patterns.shape[2])
        while trials > 0:
            live = self.best[np.argsort(strength[self.best], kind="stable")]
            tried = live[: max(8, min(60, trials // 2))]
            whole, *without = self.explained([live, *(live[live != edge] for edge in tried)])
            spare = tried[np.argsort(abs(without - whole), kind="stable")]
            counts = np.unique(np.geomspace(2, max(2, len(spare)), 6).astype(int))
            self.explained([np.setdiff1d(live, spare[:count]) for count in counts])
            trials -= len(tried) + len(counts)
            if len(self.best) == len(live):
                break


PLACE = ["layer", "head", "query", "key"]
LEAST_GAIN = 1e-4  # in the metric's units, and
LEAST_SHARE = 0.2  # of the clean metric: less than either is nothing to explain


def _check_edges(edges: pd.DataFrame, model: Model, task: Task) -> None:
    if not set(PLACE) <= set(edges):
        raise InputError(f"edges must be a table with the columns {', '.join(PLACE)}.")
    length = min(len(pair.clean) for pair in task.pairs)
    for column, size in zip(PLACE, (*model.shape, length, length), strict=True):
        if len(bad := edges[column][~edges[column].isin(range(size))]):
            raise InputError(
                f"edges has the {column} {bad.tolist()[0]!r}. For this model and prompt, give "
                f"whole numbers from 0 to {size - 1}."
            )
    pairs = set(zip(edges["query"], edges["key"], strict=True))
    if any(key > query and (key, query) not in pairs for query, key in pairs):  # a square is fine
        raise InputError("edges has a key after its query, which no token can read. Swap the two.")


def _chosen(messages: AttentionEdges, edges: pd.DataFrame) -> np.ndarray:
    """Those of `edges` that can matter. The others change nothing, live or not."""
    every = pd.MultiIndex.from_arrays(messages.places(np.arange(len(messages.edges))).T)
    return np.flatnonzero(every.isin(pd.MultiIndex.from_frame(edges[PLACE])))


def _has_effect(metric: Metric, whole: float, gain: float) -> bool:
    """Whether attention raises the metric. The zero and sign of a user's own may mean nothing."""
    if not metric.is_signed:
        return abs(gain) >= LEAST_GAIN
    return gain >= max(LEAST_GAIN, LEAST_SHARE * abs(whole))


def _find(messages: AttentionEdges, threshold: float, edges: pd.DataFrame | None) -> Arrays:
    baseline, gain = as_array(messages.run.baseline[0]), messages.all - messages.none
    found = {"baseline": baseline, "none": np.array(messages.none)}
    if not _has_effect(messages.run.experiment.task.scorer, messages.all, gain):
        return found
    live = Search(messages, threshold).run() if edges is None else _chosen(messages, edges)
    return found | {
        "metric": (metric := messages.metrics([live]))[0, 0],
        "explained": explained(messages, metric)[0],
        "places": messages.places(live),
        "open": (messages.patterns.flatten()[messages.edges[live]] != 0).cpu().numpy(),
        "effect": messages.gradients(live, POINTS)[live] / gain,
    }


def _as_trace(model: Model, task: Task, pair: Pair, found: Arrays) -> Trace:
    tokens, edges = model.labels(pair.clean), pd.DataFrame(found["places"], columns=PLACE)
    edges = edges.assign(
        query_token=[tokens[at] for at in edges["query"]],
        key_token=[tokens[at] for at in edges["key"]],
        open=found["open"],
        effect=found["effect"],
    ).sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
    whole, none, metric = float(found["baseline"][0]), float(found["none"]), float(found["metric"])
    right, wrong = (
        f"{words[0]!r}" + f" to {words[-1]!r}" * (len(words) > 1) if words else ""
        for words in (pair.row["answers"], pair.row["wrong_answers"])
    )
    answer = f"{right} over {wrong}" if task.scorer.needs_answers else task.scorer.name
    metrics = {"all": whole, "none": none, "trace": metric}
    corrupt, share = model.labels(pair.corrupt), float(found["explained"])
    return Trace(model.name, tokens, corrupt, answer, edges, share, metrics)


@analysis
def trace(
    model: Model,
    task: Task | str,
    corrupt: str | None = None,
    answer: str | None = None,
    wrong_answer: str | None = None,
    *,
    threshold: Share = 0.9,
    ablation: MessageAblation = "corrupt",
    edges: pd.DataFrame | None = None,
    force: bool = False,
    cache: PathLike | None = None,
) -> Any:
    """The `Trace` of one pair, given as a task or as text. A longer task gives `Traces`.

    `ablation="zero"` explains the whole computation, and not only the difference between the
    prompts. With `edges`, a table like a trace's, that set is measured and none is searched for.
    `force` traces a task that the model cannot do, or a pair whose corrupt twin keeps the answer.
    """
    if not isinstance(task, str) and (corrupt, answer, wrong_answer) != (None, None, None):
        raise InputError("A task brings its own prompts. Give any threshold as threshold=.")
    task = typed_pair(model, task, corrupt, answer, wrong_answer) if isinstance(task, str) else task
    cache = cache if edges is None else None
    experiment = Experiment(model, task, ablation, packs=False, cache=cache)
    check_size(model, task)
    if edges is not None:
        _check_edges(edges, model, task)
    if len(task) > 1:
        check_able(model, task, force, cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        each = (AttentionEdges(experiment, pair, every=edges is not None) for pair in pairs)
        return [_find(messages, threshold, edges) for messages in each]

    results = experiment.map("Tracing", work, task.pairs, chunk=1, options=threshold)
    traces = [
        _as_trace(model, task, pair, found) if "places" in found else None
        for pair, found in zip(task.pairs, results, strict=True)
    ]
    if len(task) == 1 and traces[0] is None:
        (clean, other, _), none = results[0]["baseline"], results[0]["none"]
        raise InputError(
            f"There is nothing to explain in {model.name}: the metric is {clean:.3f} on the clean "
            f"prompt, {other:.3f} on the corrupt one, and {none:.3f} with no attention edge live. "
            "Attention must raise it. Change an earlier word that the answer depends on."
        )
    scores = experiment.scores(stacked(results, "baseline"))
    refuse_unless(force, [*filter(None, [scores.nothing_to_explain(ablation)])])
    if len(task) == 1:  # its effect is exact, whichever answer the model prefers
        warn(*scores.warnings)
    if None in traces:
        warn(
            f"{traces.count(None)} prompts of {task.name} have nothing to explain in {model.name}."
        )
    if len(task) == 1:
        return traces[0]
    return Traces(model.name, task.title, task.identity, traces)
