"""What `sc.trace` returns: a `Trace` for one prediction, and `Traces` for several."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.counts import interval_of, weights
from ..support.checks import Count, Opaque, checked
from ..support.errors import InputError
from ..tasks.task import Task
from . import story
from .curves import counted
from .given import PLACE
from .mechanisms import Mechanism, pool
from .questions import Question, runs_of


class Neuron(NamedTuple):
    """One of the neurons of an MLP step that write most of the prediction's logit."""

    number: int
    direct: float  # its direct share
    says: str  # the tokens that it promotes, if they stand out


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Opaque):
    """The attention edges that are enough for one prediction. `.describe()` tells their story.

    Attributes:
        edges: A table with a row for each attention edge, the largest `effect` first. Its column
            `without` is the result of the trace with that one row removed.
        links: A table that says which rows of `edges` depend on which.
        mlps: A table of the MLP steps: the places where the prediction needs an MLP.
        explained: The share of the effect that is there with only the trace live.
        divergence: How many nats that run is from the whole model.
        stability: The worst that the trace explains when random other attention edges are live too.
        without: The result of the whole model with all of the trace removed. It is the
            prediction's probability or, for a pair, the share that is still explained.
        probabilities: The prediction's, in the "whole" model, with only the "trace", and "without".
    """

    wanted = "a trace from sc.trace"

    model: str
    model_digest: str
    task: Task  # of this one prompt or pair
    question: Question
    tokens: list[str]  # of the clean prompt
    corrupt_tokens: list[str]  # the same, if it has no twin
    answer: str  # what the metric follows, in words
    prediction: str  # the one answer if there is one, and otherwise the top token
    probabilities: dict[str, float]
    edges: pd.DataFrame
    links: pd.DataFrame
    mlps: pd.DataFrame
    explained: float
    divergence: float
    stability: float
    without: float
    mlp_share: float  # the direct share of all MLPs together
    metrics: dict[str, float]  # with "all" attention edges live, with "none", and with the "trace"
    top: pd.DataFrame  # the likeliest tokens: run ("whole" or "trace"), token and probability
    patterns: np.ndarray  # [layer, head, query, key] of the whole model, in 16 bits
    candidates: int  # how many attention edges it was chosen from
    depends: bool  # if not, the prediction is the same whatever stands in the varied places
    needs_attention: bool  # if not, the trace is empty

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        if not self.needs_attention:
            return f"{self.model}, for {self.answer}: {story.why_empty(self)}."
        return (
            f"{self.model}: with {self.count} live, {self.explained:.0%} of {self.answer} is "
            f"explained, and the stability is {self.stability:.2f}."
        )

    @property
    def count(self) -> str:
        """Its size in words, such as "5 attention edges"."""
        return counted(len(self), "attention edge")

    @property
    def probability(self) -> float:
        """The probability that the whole model gives the prediction."""
        return self.probabilities["whole"]

    @property
    def has_twin(self) -> bool:
        return self.question.pair.has_twin

    @property
    def text(self) -> str:
        """The prompt as it was typed, or as a chat's template wrote it."""
        return self.question.text

    @property
    def varied(self) -> list[int]:
        """The positions at which other text was tried, or at which the twin differs."""
        return list(self.question.varied)

    @property
    def is_all_varied(self) -> bool:
        """Whether it explains the whole prompt, and not only some of its words."""
        if self.has_twin:
            return not self.question.references
        return "varied" not in self.edges.attrs

    @property
    def varied_text(self) -> str:
        """The varied tokens, in words."""
        if self.is_all_varied:
            return "the prompt's text"
        runs = ("".join(self.tokens[at] for at in run).strip() for run in runs_of(self.varied))
        return " and ".join(map(repr, dict.fromkeys(runs)))

    @property
    def heads(self) -> list[tuple[int, int]]:
        """Each (layer, head) in the trace, the one with the largest effects first."""
        sizes = self.edges["effect"].abs().groupby([self.edges["layer"], self.edges["head"]]).sum()
        return sizes.sort_values(ascending=False, kind="stable").index.tolist()

    @property
    def direct_links(self) -> pd.DataFrame:
        """The links that no chain of other links explains."""
        # Find all that lies downstream of each attention edge, working down from the top layer.
        links, downstream = self.links, dict[int, set[int]]()
        targets = links.groupby("source")["target"].agg(set)
        for source in sorted(targets.index, key=lambda row: -self.edges["layer"][row]):
            further = (downstream.get(target, ()) for target in targets[source])
            downstream[source] = targets[source].union(*further)

        # A link is direct if nothing downstream of its source has the same link to its target.
        causes = links.groupby(["target", "kind"])["source"].agg(set).to_dict()
        rows = zip(links["source"], links["target"], links["kind"], strict=True)
        return links.loc[[downstream[s].isdisjoint(causes[t, kind]) for s, t, kind in rows]]

    def strongest(self, count: int | None = None) -> pd.DataFrame:
        """Return the strongest rows of `edges`, in turns by `effect`, `direct` and `cost`."""
        sizes = (self.edges[column].abs() for column in ("effect", "direct", "cost"))
        orders = [
            size[size > 0].sort_values(ascending=False, kind="stable").index for size in sizes
        ]
        turns = itertools.chain(*itertools.zip_longest(*orders), self.edges.index)
        rows = [row for row in dict.fromkeys(turns) if row is not None]
        return self.edges.loc[rows[:count]]

    @checked
    def describe(self, count: Count = 12) -> str:
        """Tell the story from the lowest layer up, with the `count` strongest attention edges."""
        return story.tell(self, count)

    def summary(self) -> dict[str, Any]:
        """Return its numbers and its attention edges as plain data."""
        names = (
            "model",
            "answer",
            "probability",
            "explained",
            "divergence",
            "stability",
            "without",
        )
        on = self.edges[~self.edges["off"]] if "off" in self.edges else self.edges
        return {name: getattr(self, name) for name in (*names, "metrics", "varied")} | {
            "edges": len(on),
            "places": on[PLACE].to_numpy().tolist(),
            "mlps": self.mlps[["layer", "position", "without"]].to_numpy(object).tolist(),
        }

    def _as_traces(self) -> "Traces":
        return Traces(self.model, self.task, [self.question], [self])

    def paired(self, sparse: "Trace") -> list[list["Trace"]]:
        """Do as `Traces.paired`, so that a task of one prompt needs no other code."""
        return self._as_traces().paired(sparse._as_traces())

    def against(self, sparse: "Trace") -> dict[str, Any]:
        """Do as `Traces.against`."""
        return self._as_traces().against(sparse._as_traces())


@dataclass(frozen=True, repr=False, eq=False)
class Traces(Opaque):
    """A `Trace` for each of several predictions, or None where there was nothing to explain.

    It can be indexed, sliced and looped over like a list.
    """

    wanted = "traces from sc.trace"

    model: str
    task: Task
    questions: Sequence[Question]
    each: list[Trace | None]
    title: str = ""  # by default, the task's

    def __post_init__(self) -> None:
        object.__setattr__(self, "title", self.title or self.task.title)

    def __len__(self) -> int:
        return len(self.each)

    def __iter__(self) -> Iterator[Trace | None]:
        return iter(self.each)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.each[index]
        task, questions = self.task[index], self.questions[index]
        return replace(self, task=task, questions=questions, each=self.each[index])

    def __repr__(self) -> str:
        sizes = self.sizes[np.isfinite(self.sizes)]
        said = f"{self.model} on {self.title}: {len(sizes)} of {len(self)} traced"
        if len(sizes):
            said += f", with a median of {np.median(sizes):g} attention edges"
        if idle := sum(trace is not None and not trace.needs_attention for trace in self):
            said += f". For {idle}, attention is not needed, or the varied text does not matter"
        return f"{said}."

    @property
    def _found(self) -> list[Trace | None]:
        return [trace if trace is not None and trace.needs_attention else None for trace in self]

    @property
    def sizes(self) -> np.ndarray:
        """The size of each trace. It is NaN where there is none, or attention was not needed."""
        return np.array([np.nan if trace is None else len(trace) for trace in self._found])

    @checked
    def describe(self, count: Count = 12) -> str:
        """Tell the story of each trace in turn."""
        nothing = "There is nothing to explain: attention does not raise this answer."
        return "\n\n".join(nothing if trace is None else trace.describe(count) for trace in self)

    def heads(self) -> pd.DataFrame:
        """List each head with the share of the traces that it is in."""
        traces = [trace for trace in self._found if trace is not None]
        used = [head for trace in traces for head in trace.heads]
        counts = pd.DataFrame(used, columns=["layer", "head"]).value_counts()
        return (counts / len(traces)).rename("share").reset_index()

    def mechanism(self) -> Mechanism:
        """Pool these traces of a task's pairs into the steps that at least half of them have."""
        return pool([trace for trace in self._found if trace is not None], self.task, self.title)

    def paired(self, sparse: "Traces") -> list[list[Trace]]:
        """Return this model's trace and that of `sparse`, for each prompt that has both."""
        is_alike = isinstance(sparse, Traces) and self.task.identity == sparse.task.identity
        if not is_alike or list(self.questions) != list(sparse.questions):
            raise InputError(
                "These traces are of different prompts, or vary them differently. Give both models "
                "the same."
            )
        both = zip(self._found, sparse._found, strict=True)
        pairs = [[ours, theirs] for ours, theirs in both if ours is not None and theirs is not None]
        if not pairs:
            raise InputError(f"No prompt of {self.title} has a trace in both models. Use others.")
        return pairs

    def against(self, sparse: "Traces") -> dict[str, Any]:
        """Compare sizes with a sparse model's: geometric means and their ratio, with intervals."""
        logs = np.log([[len(ours), len(theirs)] for ours, theirs in self.paired(sparse)])
        logs = np.column_stack([logs, logs[:, 0] - logs[:, 1]])  # [prompt, dense sparse or ratio]
        lows, highs = np.exp(interval_of(weights(len(logs)) @ logs))
        row: dict[str, Any] = {"task": self.title, "prompts": len(logs)}
        names = ("dense", "sparse", "ratio")
        for name, value, low, high in zip(names, np.exp(logs.mean(0)), lows, highs, strict=True):
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        return row

    def to_frame(self) -> pd.DataFrame:
        """Return the numbers of each trace, with a row for each prediction."""
        columns: dict[str, Any] = {"task": self.title, "model": self.model, "size": self.sizes}
        numbers = ("explained", "divergence", "stability", "without", "probability", "mlp_share")
        for name in (*numbers, "candidates"):
            columns[name] = [getattr(trace, name, np.nan) for trace in self._found]
        return pd.DataFrame(columns).reset_index(names="prompt")
