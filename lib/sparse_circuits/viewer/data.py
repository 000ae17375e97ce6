"""Traces and profiles as the plain data that the page's script draws.

An *entry* is one prompt. It has a *scene* for each question about it: for each choice of varied
words, and for each token of an answer. A scene has a *panel* for each trace.
"""

import base64
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..analyses import story
from ..analyses.profiles import Profiles
from ..analyses.trace_results import Trace
from ..core.links import MOST_REMOVED
from .words import prompt_names, token_names, varied_words, words_of

Data = dict[str, Any]
Head = tuple[int, int]
LEVELS = 63  # of a weight in a pattern, above 0; pattern.js has the same number
EXAMPLES = 3  # of a head at work
LONGEST_GAP = 70  # characters of an example, between the token that is read and its reader


def packed(content: bytes) -> str:
    """Compress `content`, and write it in letters that can stand anywhere in a page."""
    return base64.b64encode(zlib.compress(content, 9)).decode()


def _number(value: float) -> float | None:
    """Keep enough digits that the page rounds a number as the story does."""
    return float(f"{value:.5g}") if np.isfinite(value) else None


def _columns(table: pd.DataFrame) -> Data:
    """Return a table by columns, with its fractions rounded."""
    columns = table.to_dict("list")
    for name in table.select_dtypes("floating"):
        columns[name] = [_number(value) for value in columns[name]]
    return columns


def _name(label: str) -> str:
    return token_names([label])[0]


def _pattern(pattern: np.ndarray) -> tuple[float, str]:
    """Return the top of a pattern's scale, and a byte for each weight of its lower triangle.

    A byte is the root of a weight's share of that top. Only a closed attention edge gets 0.
    """
    weights = pattern[np.tril_indices(len(pattern))].astype(float).clip(0)
    top = max(1.0, round(float(weights.max()), 2))
    levels = np.ceil(LEVELS * np.sqrt((weights / top).clip(max=1)))
    return top, packed(levels.astype(np.uint8).tobytes())


def _example(read: str, reader: str, text: str) -> list[str]:
    """Cut an example into what comes before, the token that is read, the gap, and the reader."""
    before, _, after = text.partition(f"[{read}]")
    gap = after.removesuffix(reader)
    if len(gap) > LONGEST_GAP:
        half = LONGEST_GAP // 2
        gap = f"{gap[:half].rsplit(' ', 1)[0]} … {gap[-half:].split(' ', 1)[-1]}"
    return [before, read, gap, reader if after else ""]


def _profiles(table: Profiles, heads: Collection[Head]) -> Data:
    """Return the profiles of `heads`, by their names."""
    found = {}
    for row in table.to_dict("records"):
        if (head := (row["layer"], row["head"])) in heads:
            examples = table.examples(head, EXAMPLES)[["read", "reader", "text"]]
            found[f"{head[0]}.{head[1]}"] = {
                "name": row["name"],
                "share": _number(row[row["name"]]) if row["name"] else None,
                "rate": _number(row["rate"]),
                "distance": _number(row["distance"]),
                "tokens": [_name(token) for token in row["tokens"]],
                "examples": [_example(*example) for example in examples.to_numpy()],
            }
    return found


def heading(
    labels: Sequence[str],
    text: str,
    template: Collection[int],
    varied: Collection[int],
    twin: str | None = None,
) -> Data:
    """Return what stands above a scene's panels. `varied` is empty if the whole prompt is."""
    words = words_of(labels, text, template, varied)
    return {
        "text": text,
        "words": words,
        "varied": varied_words(words),
        "twin": twin,
        "off": "mean" if twin is None else "twin",  # what an attention edge sends when it is off
    }


def _marked(trace: Trace) -> list[int]:
    return [] if trace.is_all_varied else trace.varied


def heading_of(trace: Trace) -> Data:
    """Return the heading of the scene that `trace` is in."""
    twin = None
    if trace.has_twin:
        typed = str(trace.question.pair.row.get("corrupt", ""))
        words = words_of(trace.corrupt_tokens, typed, trace.question.template, ())
        twin = "".join("⋯" if word["template"] else word["text"] for word in words)
    found = heading(trace.tokens, trace.text, trace.question.template, _marked(trace), twin)
    return found if trace.question.references else found | {"off": "nothing"}


def _story(trace: Trace) -> str:
    """Return the trace's story, with each token under the name that the picture gives it."""
    told = trace.describe()
    for label, name in zip(trace.tokens, token_names(trace.tokens, trace.text), strict=True):
        told = told.replace(repr(label), repr(name))
    return told


def _panel(trace: Trace) -> Data:
    edges = trace.edges.drop(columns=["query_token", "key_token"])
    edges = edges.assign(stand_ins=story.has_stand_ins(trace))
    # A large trace has thousands of links. Sorted, and without their sizes, they compress well.
    links = trace.links.assign(direct=trace.links.index.isin(trace.direct_links.index))
    links = links.drop(columns="change").sort_values(["kind", "source", "target"])
    mlps = _columns(trace.mlps.drop(columns="token"))
    mlps["neurons"] = [
        [[neuron.number, _number(neuron.direct), neuron.says] for neuron in neurons]
        for neurons in mlps["neurons"]
    ]
    is_switched = "off" in edges and edges["off"].any()
    row_sums = trace.patterns.sum(-1, dtype=np.float32)
    numbers = ("explained", "stability", "divergence", "without", "mlp_share")
    return {
        **{name: _number(getattr(trace, name)) for name in numbers},
        "model": trace.model,
        "layers": len(trace.patterns),
        "sums_to_one": bool(np.allclose(row_sums, 1, atol=0.02)),
        "has_twin": trace.has_twin,
        "depends": trace.depends,
        "needs_attention": trace.needs_attention,
        "contrast": trace.answer if trace.task.scorer.needs_answers else "",
        "prediction": _name(trace.prediction),
        "probabilities": {run: _number(value) for run, value in trace.probabilities.items()},
        "top": {
            run: [[_name(row.token), _number(row.probability)] for row in rows[:3].itertuples()]
            for run, rows in trace.top.groupby("run")
        },
        "tokens": prompt_names(trace.tokens, trace.text),
        "corrupt_tokens": prompt_names(trace.corrupt_tokens, trace.text),
        "template": sorted(trace.question.template),
        "varied": _marked(trace),
        "most_removed": MOST_REMOVED,
        "edges": _columns(edges),
        "strongest": trace.strongest().index.tolist(),
        "links": _columns(links),
        "mlps": mlps,
        "story": "" if is_switched else _story(trace),
    }


class Collector:
    """Makes panels, and keeps what several of them share: patterns, and the heads in use."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[str, tuple[int, ...]], Data] = {}  # by weights and prompt
        self._heads: dict[str, set[Head]] = {}  # by the model's name

    def panels(self, traces: Sequence[Trace]) -> list[Data]:
        """Return the panels of one scene. Each model has the patterns of every trace's heads."""
        heads, panels = {head for trace in traces for head in trace.heads}, []
        for trace in traces:
            key = trace.model_digest, trace.question.pair.clean
            patterns = self._patterns.setdefault(key, {})
            for layer, head in sorted(heads & set(np.ndindex(trace.patterns.shape[:2]))):
                if (name := f"{layer}.{head}") not in patterns:
                    patterns[name] = _pattern(trace.patterns[layer, head])
            self._heads.setdefault(trace.model, set()).update(trace.heads)
            panels.append(_panel(trace) | {"patterns": list(self._patterns).index(key)})
        return panels

    def page(self, entries: list[Data], profiles: Mapping[str, Profiles]) -> Data:
        """Return all that the script needs, with only the profiles of the heads that it shows."""
        own = {
            model: _profiles(profiles[model], heads)
            for model, heads in self._heads.items()
            if model in profiles
        }
        return {"entries": entries, "patterns": list(self._patterns.values()), "profiles": own}


def _continues(later: Trace, first: Trace) -> bool:
    """Return whether `later` is of a later token of the answer that `first` begins."""
    ours, theirs = later.question, first.question
    if later.has_twin or first.has_twin or not (ours.pair.answers and theirs.pair.answers):
        return False
    start, length = theirs.pair.clean + theirs.pair.answers, len(theirs.pair.clean)
    return (
        later.model_digest == first.model_digest
        and ours.pair.clean[: len(start)] == start
        and ours.references[0][:length] == theirs.references[0]
    )


# The traces of each scene, by the varied characters and then by the text that precedes the token.
Scenes = dict[tuple[int, ...], dict[str, list[Trace]]]


def grouped(traces: Iterable[Trace]) -> dict[tuple[str, str | None], Scenes]:
    """Sort traces into entries, by their prompt and its twin, and then into scenes."""
    entries: dict[tuple[str, str | None], Scenes] = {}
    first = None
    for trace in traces:
        if first is None or not _continues(trace, first):
            first = trace
        above = heading_of(first)
        # Characters, unlike positions, mean the same under every tokenizer.
        marks = [word["varied"] for word in above["words"] for c in word["text"] if not c.isspace()]
        varied = tuple(np.flatnonzero(marks).tolist())
        scenes = entries.setdefault((first.text, above["twin"]), {}).setdefault(varied, {})
        scenes.setdefault(trace.text, []).append(trace)
    return entries


def as_data(
    traces: Sequence[Trace],
    profiles: Mapping[str, Profiles],
    opens_on: Mapping[str, str],
    notes: Mapping[str, str],
) -> Data:
    """Return the data of a whole page. `opens_on` and `notes` are keyed by a prompt's text."""
    collector, entries = Collector(), []
    for (text, _), variants in grouped(traces).items():
        scenes = [
            [heading_of(own[0]) | {"panels": collector.panels(own)} for own in tokens.values()]
            for tokens in variants.values()
        ]
        entries.append({"scenes": scenes, "opens_on": opens_on.get(text), "note": notes.get(text)})
    return collector.page(entries, profiles)
