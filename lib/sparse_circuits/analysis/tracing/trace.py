"""`trace`: which token reads which, for one prompt pair.

A set of attention edges explains (m - m_0) / (m_all - m_0), where m is the metric with only that
set live, m_0 with none and m_all with all. A trace is the smallest set found for which that is
within 1 - threshold of 1. Overshooting does not count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...checks import PathLike, Share
from ...errors import InputError, refuse_unless, warn
from ...models.model import Model
from ...results.traces import Patterns, Trace, Traces
from ...tasks.loading import typed_pair
from ...tasks.metrics import Metric
from ...tasks.pair import Pair
from ...tasks.task import Task, check_fit
from ..chunks import Arrays, as_array, map_items
from ..entry import analysis
from ..scoring import as_scores, check_able, warn_of
from .messages import MessageAblation, Messages, check_size
from .search import Search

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


def _chosen(messages: Messages, edges: pd.DataFrame) -> np.ndarray:
    """Those of `edges` that can matter. The others change nothing, live or not."""
    every = pd.MultiIndex.from_arrays(messages.places(np.arange(len(messages.edges))).T)
    return np.flatnonzero(every.isin(pd.MultiIndex.from_frame(edges[PLACE])))


def _has_effect(metric: Metric, whole: float, gain: float) -> bool:
    """Whether attention raises the metric. The zero and sign of a user's own may mean nothing."""
    if not metric.is_signed:
        return abs(gain) >= LEAST_GAIN
    return gain >= max(LEAST_GAIN, LEAST_SHARE * abs(whole))


def _find(messages: Messages, threshold: float, edges: pd.DataFrame | None) -> Arrays:
    baseline, gain = as_array(messages.judge.baseline[0]), messages.all - messages.none
    found = {"baseline": baseline, "none": np.array(messages.none)}
    if not _has_effect(messages.judge.metric, messages.all, gain):
        return found
    live = Search(messages, threshold).run() if edges is None else _chosen(messages, edges)
    return found | {
        "metric": messages.metrics([live])[0],
        "places": messages.places(live),
        "open": (messages.patterns.flatten()[messages.edges[live]] != 0).cpu().numpy(),
        "effect": messages.scores(live, points=4)[live] / gain,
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
    explained = (metric - none) / (whole - none)
    return Trace(model.name, tokens, model.labels(pair.corrupt), answer, edges, explained, metrics)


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
    check_fit(model, task)
    check_size(model, task)
    if edges is not None:
        _check_edges(edges, model, task)
    if len(task) > 1:
        check_able(model, task, force, cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        each = (Messages(model.network, task, p, ablation, edges is not None) for p in pairs)
        return [_find(messages, threshold, edges) for messages in each]

    results = map_items(
        f"Tracing {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=1,
        method=("trace", threshold, ablation),
        task=task,
        cache=cache if edges is None else None,
    )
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
    scores = as_scores(model, task, np.stack([found["baseline"] for found in results]))
    refuse_unless(force, [*filter(None, [scores.nothing_to_explain(ablation)])])
    if len(task) == 1:  # its effect is exact, whichever answer the model prefers
        warn_of(scores.doubts)
    if None in traces:
        warn(
            f"{traces.count(None)} prompts of {task.name} have nothing to explain in {model.name}."
        )
    if len(task) == 1:
        return traces[0]
    return Traces(model.name, task.title, task.identity, traces)


@analysis
def head_patterns(model: Model, prompt: str | Task, heads: Any) -> Patterns:
    """The attention of `heads`, a list of (layer, head)s, on a text or a task's first prompt."""
    if not isinstance(prompt, str):
        check_fit(model, prompt[:1])
    ids = model.prompt_ids(prompt) if isinstance(prompt, str) else prompt.pairs[0].clean
    chosen, patterns = model.checked_heads(heads), as_array(model.patterns(ids)[0])
    return Patterns(model.name, model.labels(ids), chosen, np.stack([patterns[h] for h in chosen]))
