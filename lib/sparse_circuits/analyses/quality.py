"""`measure` and `skills`: how sparse a model is, and what that costs it.

Density is the share of causal query-key pairs that are open, over all heads. It counts value
reads only: a closed key still enters the softmax, and so rescales the open ones.

A skill's effect is the mean of the metric on its clean prompts minus that on its corrupt ones.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from ..core.run import as_array
from ..models.model import Model, check_same_tokens
from ..support.checks import Count, Length, PathLike, Whole
from ..support.errors import InputError, check_choice
from ..support.files import read_data
from ..support.runtime import analysis, batch_size, say
from ..support.tables import LONG_EVALUATION, read_texts
from ..tasks.read import load_task
from .cache import Arrays, map_items, stacked
from .scores import score_task

SHORT = 64  # tokens over which a density is stated


@dataclass(frozen=True)
class Quality:
    loss: float  # next-token cross-entropy, in nats
    density: float
    edges_per_token: float  # open attention edges, over all heads
    # A row for each position that predicts a token: loss, edges_per_token, and how many texts.
    by_position: pd.DataFrame = field(repr=False, compare=False)

    def summary(self) -> dict[str, float]:
        return {"loss": self.loss, "density": self.density, "edges_per_token": self.edges_per_token}

    def spans(self) -> pd.DataFrame:
        """`by_position`, averaged over the first 64 positions and then over each doubling."""
        rows = []
        doublings = [(position // SHORT).bit_length() for position in self.by_position.index]
        for _, span in self.by_position.groupby(np.array(doublings)):
            means = span[["loss", "edges_per_token"]].mul(span["texts"], axis=0).sum()
            ends = {"first": span.index[0], "last": span.index[-1]}
            rows.append(ends | (means / span["texts"].sum()).to_dict())
        return pd.DataFrame(rows)


def _long_rows(model: Model, context: int) -> list[list[int]]:
    """The long evaluation passages. As many are joined as it takes to fill each row."""
    rows, passages = [], []
    for passage in read_texts(LONG_EVALUATION):
        passages.append(passage)
        if len(row := model.encode("\n\n".join(passages), most=context)) == context:
            rows.append(row)
            passages = []
    return rows or [row]


def _rows(model: Model, texts: Any, context: int | None) -> list[list[int]]:
    length = context or min(SHORT, model.window)
    if texts is None and length > SHORT:
        rows = _long_rows(model, length)
    else:
        rows = [model.encode(text, most=length) for text in read_texts(texts)]
    rows = [row for row in rows if len(row) > 1]
    if not rows:
        raise InputError("There is no text to measure on. Give at least one non-empty string.")
    if context and (longest := max(map(len, rows))) < context:
        raise InputError(
            f"No text reaches context={context}: the longest has {longest} tokens, with BOS. Give "
            f"longer texts, or context={longest}."
        )
    return rows


@analysis
def measure(
    model: Model,
    texts: Any = None,
    *,
    context: Length | None = None,
    cache: PathLike | None = None,
) -> Quality:
    """Loss and density on one BOS token and the first `context - 1` tokens of each text.

    `texts` holds strings, or names a text or JSONL file. The default is the shipped evaluation
    text. Without a `context`, texts are cut at 64 tokens. A sparse model may be measured past its
    trained length.
    """
    if context is not None:
        model.check_window(context)
    network, rows = model.network, _rows(model, texts, context)
    lengths = np.array([len(row) for row in rows])
    longest = int(lengths.max())

    def work(some: Sequence[list[int]]) -> list[Arrays]:
        padded = torch.tensor([row + [-1] * (longest - len(row)) for row in some]).to(model.device)
        opened = torch.zeros_like(padded)  # [text, query]

        def count(layer: int, is_open: torch.Tensor) -> None:
            opened.add_(is_open.sum((1, 3)))

        states = network.hidden(padded.clamp(min=0), {"open": count})
        logits = network.unembed(states[:, :-1]).flatten(0, 1)
        losses = F.cross_entropy(logits, padded[:, 1:].flatten(), ignore_index=-1, reduction="none")
        model.check_finite(losses)
        each = zip(some, as_array(losses.view(len(some), -1)), as_array(opened), strict=True)
        return [{"loss": a[: len(row) - 1], "opened": b[: len(row)]} for row, a, b in each]

    results = map_items(
        f"Measuring {model.name}",
        model,
        rows,
        work,
        chunk=batch_size(model.device, longest * (8 * model.vocab + 24 * model.shape[1] * longest)),
        method="measure",
        cache=cache,
    )
    losses, opened = (pd.DataFrame(stacked(results, name)) for name in ("loss", "opened"))
    heads = math.prod(model.shape)
    if not model.is_sparse:
        opened += heads * np.arange(1, longest + 1)
    by_position = {"loss": losses.mean(), "edges_per_token": opened.mean(), "texts": losses.count()}
    total = float(opened.sum().sum())
    return Quality(
        loss=float(losses.sum().sum() / (lengths - 1).sum()),
        density=total / float(heads * (lengths * (lengths + 1) / 2).sum()),
        edges_per_token=total / float(lengths.sum()),
        by_position=pd.DataFrame(by_position, index=losses.columns).rename_axis("position"),
    )


GROUPS = read_data("skills.json")
SKILLS = GROUPS["can_be_rehearsed"] + GROUPS["for_choosing"] + GROUPS["held_back"]


@analysis
def skills(
    model: Model,
    dense: Model | None = None,
    names: str | list[str] | tuple[str, ...] = tuple(SKILLS),
    n: Count = 64,
    seed: Whole = 0,
    *,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """Accuracy and effect on `n` prompts of each skill, and those of `dense` if it is given."""
    models = {"": model}
    if dense is not None:
        check_same_tokens(model, models.setdefault("dense_", dense))
    rows = []
    for name in [names] if isinstance(names, str) else names:
        check_choice("skill", name, SKILLS)
        try:
            task = load_task(name, model, n, seed)
        except InputError as error:
            if "tokenizer splits" not in str(error):
                raise
            say(f"Left out {name}: {error}")
            continue
        row: dict[str, Any] = {"skill": name, "rehearsed": name in model.card.get("rehearsed", [])}
        row["held_back"] = name in GROUPS["held_back"]
        for prefix, each in models.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*cannot do")  # the table says so
                scores = score_task(each, task, cache=cache)
            row[f"{prefix}accuracy"] = scores.accuracy
            row[f"{prefix}effect"] = float((scores.clean - scores.corrupt).mean())
        rows.append(row)
    if not rows:
        raise InputError(f"There is no skill to score on {model.name}. Name one that it can do.")
    table = pd.DataFrame(rows)
    return table if dense is None else table.assign(kept=table["effect"] / table["dense_effect"])
