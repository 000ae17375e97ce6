"""A trace as its reader gets it: tables, sentences, and the summary of many."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.counts import interval_of, weights
from ..support.checks import Count, Opaque, checked
from ..support.errors import InputError
from ..tasks.task import Task
from .given import PLACE
from .messages import MessageAblation


def percent(share: float) -> str:
    """With a decimal where whole percents would show a small share as none."""
    return f"{share:.1%}" if abs(share) < 0.01 else f"{share:.0%}"


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Opaque):
    wanted = "a trace from sc.trace"

    model: str
    model_digest: str
    task: Task  # of this one prompt or pair
    ablation: MessageAblation
    tokens: list[str]  # of the clean prompt
    corrupt_tokens: list[str]  # the same, if it has no twin
    answer: str  # what the metric follows, in words
    prediction: str  # the one answer if there is one, and otherwise the top token
    probability: float  # of the prediction, in the whole model
    edges: pd.DataFrame  # strongest first; docs/api.md lists the columns
    links: pd.DataFrame  # source and target, which are rows of `edges`; kind; change
    explained: float  # measured with only those attention edges live
    stability: float  # in eight draws that the search never saw
    without: float  # the probability, or for a pair the explained effect, with only them removed
    mlp_share: float  # of the prediction's logit, written by MLPs directly
    metrics: dict[str, float]  # with `all` attention edges live, with `none`, and with the `trace`
    top: pd.DataFrame  # run ("whole" or "trace"), token, probability
    patterns: np.ndarray  # [layer, head, query, key] of the whole model, in 16 bits
    candidates: int  # attention edges from which it was chosen
    needs_attention: bool = True  # if not, it is empty

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        if not self.needs_attention:
            return f"{self.model}: attention is not needed for {self.answer}."
        return (
            f"{self.model}: with {self.count} live, {self.explained:.0%} of {self.answer} is "
            f"explained, and the stability is {self.stability:.2f}."
        )

    @property
    def count(self) -> str:
        return f"{len(self):,} attention edge{'s' * (len(self) != 1)}"

    @property
    def has_twin(self) -> bool:
        return self.task.pairs[0].has_twin

    @property
    def heads(self) -> list[tuple[int, int]]:
        """Each (layer, head) in the trace, the one with the largest effects first."""
        sizes = self.edges["effect"].abs().groupby([self.edges["layer"], self.edges["head"]]).sum()
        return sizes.sort_values(ascending=False, kind="stable").index.tolist()

    @property
    def direct_links(self) -> pd.DataFrame:
        """The links that no chain of other links explains."""
        links, later = self.links, dict[int, set[int]]()
        by_source = links.groupby("source")["target"].agg(set)
        for source in sorted(by_source.index, key=lambda row: -self.edges["layer"][row]):
            later[source] = by_source[source].union(*(later.get(n, ()) for n in by_source[source]))
        causes = links.groupby(["target", "kind"])["source"].agg(set).to_dict()
        rows = zip(links["source"], links["target"], links["kind"], strict=True)
        return links.loc[[later[s].isdisjoint(causes[t, kind]) for s, t, kind in rows]]

    def summary(self) -> dict[str, Any]:
        names = ("model", "answer", "probability", "explained", "stability", "without", "metrics")
        is_on = ~self.edges["off"] if "off" in self.edges else slice(None)
        places = self.edges[PLACE][is_on].to_numpy().tolist()
        return {name: getattr(self, name) for name in names} | {
            "edges": len(places),
            "places": places,
        }

    def _alone(self) -> "Traces":
        return Traces(self.model, "one prompt", [(*self.tokens, *self.corrupt_tokens)], [self])

    def paired(self, sparse: "Trace") -> list[list["Trace"]]:
        """As `Traces.paired`, so that a task of one prompt needs no other code."""
        return self._alone().paired(sparse._alone())

    def against(self, sparse: "Trace") -> dict[str, Any]:
        return self._alone().against(sparse._alone())

    def _word(self, at: int) -> str:
        is_repeated = self.tokens.count(self.tokens[at]) > 1
        return repr(self.tokens[at]) + f" (position {at})" * is_repeated

    def _step(self, edge: Any, links: pd.DataFrame) -> str:
        reader, read = self._word(edge.query), self._word(edge.key)
        verb = f"reads {'itself' if edge.key == edge.query else read}"
        verb = verb if edge.open else f"is closed to {read}"
        sentences = [f"In head {edge.layer}.{edge.head}, {reader} {verb} ({edge.effect:+.0%})."]
        for kind, opening in (("why", "Where it looks"), ("what", "What it carries")):
            own = links[(links["target"] == edge.Index) & (links["kind"] == kind)]
            causes = self.edges.loc[own.nlargest(3, "change")["source"]]
            names = dict.fromkeys(f"{cause.layer}.{cause.head}" for cause in causes.itertuples())
            more = f" and {len(own) - 3} more" * (len(own) > 3)
            sentences += [f"{opening} depends on {', '.join(names)}{more}."] * bool(names)
        return " ".join(sentences + [f"It says “{edge.says}”."] * bool(edge.says))

    @checked
    def describe(self, count: Count = 12) -> str:
        """The story, with a line for each of the `count` strongest attention edges, by layer."""
        opening = f"{self.model} gives {self.prediction!r} {percent(self.probability)}."
        if not self.needs_attention:
            return f"{opening} Attention is not needed: the last token alone predicts as much."
        removed = "explained effect" if self.has_twin else "probability"
        steps = self.edges.head(count).sort_values(["layer", "query", "head"]).itertuples()
        links, rest = self.direct_links, len(self) - count
        lines = [
            f"{opening} With only {self.count} live, {self.explained:.0%} of {self.answer} is "
            f"explained, and the stability is {self.stability:.2f}. With only those removed, the "
            f"{removed} is {percent(self.without)}.",
            *(self._step(edge, links) for edge in steps),
            *[f"The table has {rest:,} weaker one{'s' * (rest != 1)}."] * (rest > 0),
            f"These attention edges write {self.edges['direct'].sum():.0%} of the logit directly, "
            f"and the MLPs {self.mlp_share:.0%}.",
        ]
        return "\n".join(lines)


@dataclass(frozen=True, repr=False, eq=False)
class Traces(Opaque):
    """A trace for each prompt, or None where there was nothing to explain."""

    wanted = "traces from sc.trace"

    model: str
    title: str
    source: object  # the prompts and metric, which two results must share to be compared
    each: list[Trace | None]

    def __len__(self) -> int:
        return len(self.each)

    def __iter__(self) -> Iterator[Trace | None]:
        return iter(self.each)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, each=self.each[index], source=(self.source, repr(index)))
        return self.each[index]

    def __repr__(self) -> str:
        found = self.sizes[np.isfinite(self.sizes)]
        typical = f", with a median of {np.median(found):g} attention edges" if len(found) else ""
        idle = sum(trace is not None and not trace.needs_attention for trace in self.each)
        apart = f" Attention is not needed for {idle}." * (idle > 0)
        count = f"{len(found)} of {len(self.each)}"
        return f"{self.model} on {self.title}: {count} traced{typical}.{apart}"

    @property
    def _found(self) -> list[Trace | None]:
        return [t if t is not None and t.needs_attention else None for t in self.each]

    @property
    def sizes(self) -> np.ndarray:
        """NaN where there was nothing to explain, or attention was not needed."""
        return np.array([np.nan if trace is None else len(trace) for trace in self._found])

    def heads(self) -> pd.DataFrame:
        """Each head, and the share of the traces that it is in."""
        traces = [trace for trace in self._found if trace is not None]
        used = pd.DataFrame([head for t in traces for head in t.heads], columns=["layer", "head"])
        return (used.value_counts() / len(traces)).rename("share").reset_index()

    def paired(self, sparse: "Traces") -> list[list[Trace]]:
        """This model's trace and that of `sparse`, for each prompt that has both."""
        if not isinstance(sparse, Traces) or self.source != sparse.source:
            raise InputError("These traces are of different prompts. Give both models the same.")
        both = zip(self._found, sparse._found, strict=True)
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
        columns: dict[str, Any] = {"task": self.title, "model": self.model, "size": self.sizes}
        for name in ("explained", "stability", "without", "probability", "mlp_share", "candidates"):
            columns[name] = [getattr(trace, name, np.nan) for trace in self._found]
        return pd.DataFrame(columns).reset_index(names="prompt")
