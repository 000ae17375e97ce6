"""Traces: the attention edges that explain one prompt pair, and summaries over many."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..checks import Count, checked
from ..errors import InputError
from .intervals import interval_of, weights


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


@dataclass(frozen=True, repr=False, eq=False)
class Patterns:
    """Some heads' attention on one prompt."""

    model: str
    tokens: list[str]
    heads: list[tuple[int, int]]
    values: np.ndarray  # [head, query, key]

    def __repr__(self) -> str:
        return f"{self.model}: the patterns of {len(self.heads)} heads on {len(self.tokens)} tokens"
