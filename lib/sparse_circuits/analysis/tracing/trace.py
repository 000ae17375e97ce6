"""`trace`: which token reads which, for one prompt pair.

A set of attention edges explains (m - m_0) / (m_all - m_0), where m is the metric with only that
set live, m_0 with none and m_all with all. A trace is the smallest set found for which that is
within 1 - threshold of 1. Overshooting does not count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError, check_share, warn
from ...models.model import Model
from ...results.traces import Patterns, Trace, Traces
from ...storage.files import PathLike
from ...tasks.loading import typed_pair
from ...tasks.pair import Pair
from ...tasks.task import Task, check_fit
from ..chunks import Arrays, as_array, map_items
from ..entry import analysis, passes
from ..scoring import as_scores, warn_of
from .messages import Messages
from .search import Search

PLACE = ["layer", "head", "query", "key"]
PASSES = 150  # about as much work as the search is, in runs of the prompt
LEAST_GAIN = 1e-4  # in the metric's units, and
LEAST_SHARE = 0.2  # of the clean metric: less than either is nothing to explain


def _chosen(messages: Messages, edges: pd.DataFrame) -> np.ndarray:
    """Those of `edges` that can matter. The others change nothing, live or not."""
    if not isinstance(edges, pd.DataFrame) or not set(PLACE) <= set(edges):
        raise InputError(f"edges must be a table with the columns {', '.join(PLACE)}.")
    every = pd.MultiIndex.from_arrays(messages.places(np.arange(len(messages.edges))).T)
    return np.flatnonzero(every.isin(pd.MultiIndex.from_frame(edges[PLACE])))


def _find(messages: Messages, threshold: float, edges: pd.DataFrame | None) -> Arrays:
    baseline, gain = as_array(messages.judge.baseline[0]), messages.all - messages.none
    found = {"baseline": baseline, "none": np.array(messages.none)}
    if abs(gain) < max(LEAST_GAIN, LEAST_SHARE * abs(messages.all) * (baseline[2] >= 0)):
        return found
    live = Search(messages, threshold).run() if edges is None else _chosen(messages, edges)
    return found | {
        "metric": messages.metrics([live])[0],
        "places": messages.places(live),
        "open": (messages.patterns.flatten()[messages.edges[live]] != 0).cpu().numpy(),
        "effect": messages.scores(live, points=4)[live] / gain,
    }


def _as_trace(model: Model, task: Task, pair: Pair, found: Arrays) -> Trace:
    tokens, edges = model.pieces(pair.clean), pd.DataFrame(found["places"], columns=PLACE)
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
    return Trace(model.name, tokens, model.pieces(pair.corrupt), answer, edges, explained, metrics)


@analysis(passes(PASSES))
def trace(
    model: Model,
    task: Task | str,
    corrupt: str | None = None,
    answer: str | None = None,
    wrong_answer: str | None = None,
    *,
    threshold: float = 0.9,
    ablation: str = "corrupt",
    edges: pd.DataFrame | None = None,
    cache: PathLike | None = None,
) -> Any:
    """The `Trace` of one pair, given as a task or as text. A longer task gives `Traces`.

    `ablation="zero"` explains the whole computation, and not only the difference between the
    prompts. With `edges`, a table like a trace's, that set is measured and none is searched for.
    """
    check_share("threshold", threshold)
    if not isinstance(task, str) and (corrupt, answer, wrong_answer) != (None, None, None):
        raise InputError("A task brings its own prompts. Give any threshold as threshold=.")
    task = typed_pair(model, task, corrupt, answer, wrong_answer) if isinstance(task, str) else task
    check_fit(model, task)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        each = (Messages(model.network, task, p, ablation, edges is not None) for p in pairs)
        return [_find(messages, threshold, edges) for messages in each]

    results = map_items(
        f"Tracing {task.name}, {model.name}",
        model,
        task.pairs,
        work,
        chunk=1,
        passes=PASSES * task.changed,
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
            "Change an earlier word that the answer depends on."
        )
    warn_of(as_scores(model, task, np.stack([found["baseline"] for found in results])).doubts)
    if None in traces:
        warn(
            f"{traces.count(None)} prompts of {task.name} have nothing to explain in {model.name}."
        )
    if len(task) == 1:
        return traces[0]
    return Traces(
        model.name, task.title, [pair.clean + pair.corrupt for pair in task.pairs], traces
    )


@analysis(passes(1))
def head_patterns(model: Model, prompt: str | Task, heads: Any) -> Patterns:
    """The attention of `heads`, a list of (layer, head)s, on a text or a task's first prompt."""
    ids = model.encode(prompt) if isinstance(prompt, str) else prompt.pairs[0].clean
    chosen, patterns = model.checked_heads(heads), as_array(model.patterns(ids)[0])
    return Patterns(model.name, model.pieces(ids), chosen, np.stack([patterns[h] for h in chosen]))
