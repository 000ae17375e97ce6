"""`measure` and `skills`: how sparse a model is, and what that costs it.

Density is the share of causal query-key pairs that are open, over all heads. It counts value
reads only: a closed key still enters the softmax, and so rescales the open ones.

A skill's effect is the mean of the metric on its clean prompts minus that on its corrupt ones.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.run import as_array
from ..models.kernels import on_best_kernel
from ..models.model import Model, check_same_tokens
from ..support.checks import Count, Length, PathLike, Whole
from ..support.errors import InputError, TokenizerSplits, check_choice
from ..support.files import read_data
from ..support.runtime import analysis, batch_size, say
from ..support.texts import LONG_EVALUATION, read_texts
from ..tasks.read import load_task
from .cache import Arrays, map_items, stacked
from .score_task import score_task

SHORT = 64  # tokens over which a density is stated


@dataclass(frozen=True)
class Quality:
    """What `measure` found."""

    loss: float  # next-token cross-entropy, in nats
    density: float
    edges_per_token: float  # open attention edges, over all heads
    # A row for each position that predicts a token: loss, edges_per_token, and how many texts.
    by_position: pd.DataFrame = field(repr=False, compare=False)
    # These three compare the model with a dense one. They are None unless that was given.
    dense_loss: float | None = None  # the dense model's loss on the same text
    kl: float | None = None  # the mean of KL(dense || model), in nats
    agreement: float | None = None  # the share of positions at which both top tokens are the same

    def summary(self) -> dict[str, float]:
        """Return every number that was measured, by its name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, float)}

    def spans(self) -> pd.DataFrame:
        """Average `by_position` over the first 64 positions, and then over each doubling."""
        rows = []
        doublings = [(position // SHORT).bit_length() for position in self.by_position.index]
        for _, span in self.by_position.groupby(np.array(doublings)):
            means = span[["loss", "edges_per_token"]].mul(span["texts"], axis=0).sum()
            ends = {"first": span.index[0], "last": span.index[-1]}
            rows.append(ends | (means / span["texts"].sum()).to_dict())
        return pd.DataFrame(rows)


def _long_rows(model: Model, context: int) -> list[list[int]]:
    """Return rows of the long evaluation passages. Each joins as many as it takes to fill it."""
    rows, passages = [], []
    for passage in read_texts(LONG_EVALUATION):
        passages.append(passage)
        if len(row := model.encode("\n\n".join(passages), most=context)) == context:
            rows.append(row)
            passages = []
    return rows or [row]


def _rows(model: Model, texts: Any, context: int | None) -> list[list[int]]:
    """Return the token ids of each text that has a token to predict, cut at `context`."""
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


def _losses(logits: Tensor, row: list[int]) -> Tensor:
    """Return the cross-entropy at each position that predicts a token of `row`: [pos]."""
    return F.cross_entropy(logits, torch.tensor(row[1:], device=logits.device), reduction="none")


def _against_dense(logits: Tensor, dense_logits: Tensor, row: list[int]) -> dict[str, Tensor]:
    """Compare two models' logits [pos, vocab] on one row. Each result has the shape [pos]."""
    # Two models with one tokenizer may pad their vocabularies to different sizes.
    shared = min(logits.shape[-1], dense_logits.shape[-1])
    log_p = logits[:, :shared].log_softmax(-1)
    dense_log_p = dense_logits[:, :shared].to(logits).log_softmax(-1)
    return {
        "dense_loss": _losses(dense_logits, row),
        "kl": (dense_log_p.exp() * (dense_log_p - log_p)).sum(-1),
        "agreement": log_p.argmax(-1) == dense_log_p.argmax(-1),
    }


def _measure_rows(
    model: Model, dense: Model | None, rows: Sequence[list[int]], length: int
) -> list[Arrays]:
    """Measure each position of some rows, which are run together, padded to `length`."""
    ids = torch.tensor([row + [0] * (length - len(row)) for row in rows], device=model.device)
    opened = torch.zeros_like(ids)  # [text, query]; it stays 0 in a model without gates

    def count(layer: int, is_open: Tensor) -> None:  # [text, head, query, key]
        opened.add_(is_open.sum((1, 3)))

    network = on_best_kernel(model.network)
    states = network.hidden(ids, {"open": count})
    logits = network.unembed(states[:, :-1])  # [text, pos, vocab]
    if dense is not None:
        dense_network = on_best_kernel(dense.network)
        dense_states = dense_network.hidden(ids.to(dense.device))
        dense_logits = dense_network.unembed(dense_states[:, :-1])

    results = []
    for text, row in enumerate(rows):
        own = (text, slice(len(row) - 1))  # the positions that predict a token, and not padding
        found = {"loss": _losses(logits[own], row), "opened": opened[text, : len(row)]}
        model.check_finite(found["loss"])
        if dense is not None:
            found |= _against_dense(logits[own], dense_logits[own], row)
            dense.check_finite(found["dense_loss"])
        results.append({name: as_array(values) for name, values in found.items()})
    return results


@analysis
def measure(
    model: Model,
    texts: Any = None,
    *,
    dense: Model | None = None,
    context: Length | None = None,
    cache: PathLike | None = None,
) -> Quality:
    """Measure how well a model predicts text, and how many of its attention edges are open.

    Each text is read as one BOS token and its first `context - 1` tokens.

    Args:
        model: A dense or a sparse model. It may be measured past its trained length.
        texts: A list of strings, or the path of a text or JSONL file. The default is the shipped
            evaluation text.
        dense: A model with the same tokenizer, to compare the predictions with.
        context: How many tokens to read, the BOS token included. At least one text must be that
            long. Without it, texts are cut at 64 tokens.
        cache: A folder that keeps each text's result, so that a repeated call is fast.

    Returns:
        A `Quality`. `.loss` is the next-token cross-entropy in nats, `.density` is the share of
        attention edges that are open, and `.edges_per_token` is their number for each token.
        `.by_position` and `.spans()` are tables by position. With `dense`, there are three more
        means over the predicted positions: `.dense_loss`, `.kl`, which is KL(dense || model) in
        nats, and `.agreement`, the share at which both models have the same top token.

    Example:
        >>> dense = sc.load_model("gpt2")
        >>> quality = sc.measure(sc.load_model("sparse-gpt2", base=dense), dense=dense)
        >>> quality.density, quality.kl, quality.agreement
    """
    if context is not None:
        model.check_window(context)
    heads = math.prod(model.shape)
    rows = _rows(model, texts, context)
    lengths = np.array([len(row) for row in rows])
    longest = int(lengths.max())

    method: object = "measure"
    bytes_per_token = 8 * model.vocab + 24 * model.shape[1] * longest  # logits, and attention
    if dense is not None:
        check_same_tokens(model, dense)
        dense.check_window(longest)
        bytes_per_token += 4 * dense.vocab
        if cache is not None:
            method = ("measure", dense.digest, dense.device.type)
    results = map_items(
        f"Measuring {model.name}",
        model,
        rows,
        lambda some: _measure_rows(model, dense, some, longest),
        chunk=batch_size(model.device, longest * bytes_per_token),
        method=method,
        cache=cache,
    )

    def mean(name: str) -> float:
        return float(np.concatenate([found[name] for found in results]).mean())

    # Both tables are [text, pos], with NaN past the end of a text.
    losses = pd.DataFrame(stacked(results, "loss"))
    opened = pd.DataFrame(stacked(results, "opened"))
    if not model.is_sparse:  # Every query reads all keys up to its own.
        opened += heads * np.arange(1, longest + 1)
    by_position = {"loss": losses.mean(), "edges_per_token": opened.mean(), "texts": losses.count()}
    total = float(opened.sum().sum())
    quality = Quality(
        loss=mean("loss"),
        density=total / float(heads * (lengths * (lengths + 1) / 2).sum()),
        edges_per_token=total / float(lengths.sum()),
        by_position=pd.DataFrame(by_position, index=losses.columns).rename_axis("position"),
    )
    if dense is None:
        return quality
    return replace(
        quality, dense_loss=mean("dense_loss"), kl=mean("kl"), agreement=mean("agreement")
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
    """Score a model on the built-in tasks, to find a behaviour that it has lost.

    A skill whose words the model's tokenizer splits is left out, with a note.

    Args:
        model: The model to score.
        dense: A model with the same tokenizer, which is scored on the same prompts.
        names: The name of a skill, such as "ioi", or a list of them. The default is all.
        n: How many prompts of each skill to use.
        seed: The seed that draws the prompts.
        cache: A folder that keeps each prompt's result, so that a repeated call is fast.

    Returns:
        A DataFrame with a row for each `skill`. `effect` is the mean metric on the clean prompts
        minus that on the corrupt ones, and `accuracy` is that of `score_task`. `rehearsed` says
        whether training practised the skill, and `held_back` marks the skills that we never looked
        at when we chose the shipped models. With `dense`, there are also `dense_accuracy`,
        `dense_effect`, and `kept`, which is `effect / dense_effect`.

    Example:
        >>> dense = sc.load_model("gpt2")
        >>> sparse = sc.load_model("sparse-gpt2", base=dense)
        >>> sc.skills(sparse, dense, ["ioi", "induction"], n=16)
    """
    models = {"": model}  # by the prefix of their columns
    if dense is not None:
        check_same_tokens(model, dense)
        models["dense_"] = dense
    if isinstance(names, str):
        names = [names]

    rows = []
    for name in names:
        check_choice("skill", name, SKILLS)
        try:
            task = load_task(name, model, n, seed)
        except TokenizerSplits as error:
            say(f"Left out {name}: {error}")
            continue
        row: dict[str, Any] = {"skill": name, "rehearsed": name in model.card.get("rehearsed", [])}
        row["held_back"] = name in GROUPS["held_back"]
        for prefix, each in models.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*cannot do")  # The table shows that.
                scores = score_task(each, task, cache=cache)
            row[f"{prefix}accuracy"] = scores.accuracy
            row[f"{prefix}effect"] = float((scores.clean - scores.corrupt).mean())
        rows.append(row)
    if not rows:
        raise InputError(f"There is no skill to score on {model.name}. Name one that it can do.")
    table = pd.DataFrame(rows)
    return table if dense is None else table.assign(kept=table["effect"] / table["dense_effect"])
