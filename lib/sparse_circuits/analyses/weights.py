"""What a head's weights do: the head as a table from tokens to logits.

A head maps a token with embedding e to the logits `e W_V W_O U`. Above layer 0, e is first
replaced by `mlp_0(norm_2(e))`. Weights are raw: nothing is folded or centred. The table has rank
d_head, so it is only ever formed tile by tile, from the factors `e W_V` and `W_O U`.

- A token's saliency is |e W_V W_O| / |e|. Input skewness is its skewness over the vocabulary.
- Output space is the share of tokens that are some token's top target, with U at unit length.
- A relation's score is the share of its pairs whose target is among the source's top k logits.
"""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.block import weight
from ..models.model import Model
from ..support.checks import Count, PathLike, Whole
from ..support.errors import InputError, check_choice, warn
from ..support.files import read_data
from ..support.runtime import analysis
from ..support.tables import read_table
from .argmax import top_targets
from .cache import Arrays, map_items, stacked

COLUMNS = ("source", "target")
SHIPPED = read_data("relations.json")["relations"]  # a lone word stands for itself twice


def _word_pairs(relation: Any) -> list[tuple[str, str]]:
    if isinstance(relation, str) and not Path(relation).suffix:
        check_choice("relation (or file)", relation, SHIPPED)
        return [(item.split(">")[0], item.split(">")[-1]) for item in SHIPPED[relation].split()]
    where = relation if isinstance(relation, str | os.PathLike) else "The relation"

    def is_header(keys: Sequence[str]) -> bool:
        return set(COLUMNS) <= set(keys)

    rows = read_table(relation, where, is_header, "the columns source and target.", COLUMNS)
    for place, row in rows:
        if not is_header(list(row)):
            raise InputError(f"{where}, {place}, needs both a source and a target word.")
    return [(str(row["source"]).strip(), str(row["target"]).strip()) for _, row in rows]


def relation_ids(model: Model, relation: Any, only_targets: bool = False) -> list[tuple[int, int]]:
    """The pairs whose words, each after a space, are one token for `model`."""
    words = _word_pairs(relation)
    if only_targets:
        words = [(target, target) for _, target in words]
    lead = len(model.encode("a"))  # tokenised in context, since some tokenizers add a space
    encoded = [[model.encode(f"a {word}")[lead:] for word in pair] for pair in words]
    pairs = [
        (source[0], target[0]) for source, target in encoded if len(source) == len(target) == 1
    ]
    if not pairs and not only_targets:
        raise InputError(
            f"No pair of this relation is two single tokens for {model.name}. Add some."
        )
    if len(pairs) < len(words) and not (isinstance(relation, str) and relation in SHIPPED):
        warn(f"Left out {len(words) - len(pairs)} of {len(words)} pairs: a word is several tokens.")
    return pairs


class HeadReader:
    """The factors of each head's table, in at least float32."""

    def __init__(self, model: Model, first_mlp: bool | str, tokens: Tensor | None = None) -> None:
        model.check_additive("Reading a head's weights")
        if first_mlp not in (True, False, "all"):
            raise InputError(f"first_mlp must be True, False or 'all'; got {first_mlp!r}.")
        self.model, self.network, self.first_mlp = model, model.network, first_mlp
        self.exact = torch.promote_types(self.network.unembedding.dtype, torch.float32)
        self.unembedding = self.network.unembedding[: model.vocab].to(self.exact)
        model.check_finite(self.unembedding)
        embedding = self.network.tokens.weight[: model.vocab]
        self._raw = embedding if tokens is None else embedding[tokens]

    @functools.cached_property
    def _through_mlp(self) -> Tensor:
        result = torch.empty_like(self._raw, dtype=self.exact)
        for rows, out in zip(self._raw.split(1024), result.split(1024), strict=True):
            out.copy_(self.network.blocks[0].mlp(rows.to(self.exact)))
        return result

    def embeddings(self, layer: int) -> Tensor:
        is_through = self.first_mlp == "all" or (layer and self.first_mlp)
        return self._through_mlp if is_through else self._raw.to(self.exact)

    def factors(self, layer: int, head: int) -> tuple[Tensor, Tensor]:
        """e W_V [token, d_head] and W_O [d_head, width]."""
        block = self.network.blocks[layer]
        w_value = block.per_head(weight)[2]  # [width, kv_head, d_head]
        shared = head * w_value.shape[1] // len(block.w_out)
        values = self.embeddings(layer) @ w_value[:, shared].to(self.exact)
        self.model.check_finite(values, block.w_out[head])
        return values, block.w_out[head].to(self.exact)

    def saliency(self, layer: int, values: Tensor, w_out: Tensor) -> Tensor:
        lengths = ((values @ (w_out @ w_out.T)) * values).sum(1).clamp(min=0).sqrt()
        return lengths / row_lengths(self.embeddings(layer))


def row_lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).clamp(min=torch.finfo(rows.dtype).tiny)


def sample_heads(model: Model, per_layer: int, seed: Whole = 0) -> list[tuple[int, int]]:
    """A seeded choice of `per_layer` heads in each layer, or all of them for 0."""
    (layers, heads), rng = model.shape, np.random.default_rng(seed)
    chosen = (sorted(rng.permutation(heads)[: per_layer or None].tolist()) for _ in range(layers))
    return [(layer, head) for layer, some in enumerate(chosen) for head in some]


def head_frame(model: Model, heads: list[tuple[int, int]], **columns: Any) -> pd.DataFrame:
    frame = pd.DataFrame(heads, columns=["layer", "head"]).assign(**columns)
    frame.attrs = {"model": model.name, "heads": int(np.prod(model.shape))}
    return frame


@analysis
def salient_tokens(
    model: Model,
    head: Any,
    tokens: Count = 30,
    targets: Count = 5,
    *,
    first_mlp: bool | str = True,
) -> pd.DataFrame:
    """The head's most salient tokens, each with its top targets."""
    (layer, index), reader = model.checked_heads([head])[0], HeadReader(model, first_mlp)
    values, w_out = reader.factors(layer, index)
    saliency, sources = reader.saliency(layer, values, w_out).topk(min(tokens, model.vocab))
    tops = (values[sources] @ w_out @ reader.unembedding.T).topk(min(targets, model.vocab)).indices
    return pd.DataFrame(
        {
            "token": model.pieces(sources),
            "saliency": saliency.cpu().numpy(),
            "targets": [model.pieces(row) for row in tops],
        }
    )


@analysis
def relation_scores(
    model: Model,
    relation: Any,
    heads: Any = None,
    *,
    k: Count | None = None,
    first_mlp: bool | str = True,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """How far each head promotes a relation (`score`), and how far it suppresses it.

    `relation` is a shipped one's name, a list of (source, target) words, or a table with those
    columns. `k` is 1 for a relation that copies, and otherwise 10.
    """
    chosen = model.checked_heads(heads)
    sources, targets = torch.tensor(relation_ids(model, relation), device=model.device).T
    k = (1 if sources.equal(targets) else 10) if k is None else k
    reader = HeadReader(model, first_mlp, sources)

    def work(layer: int, head: int) -> Arrays:
        values, w_out = reader.factors(layer, head)
        outputs, found = w_out @ reader.unembedding.T, []
        for some, wanted in zip(values.split(64), targets.split(64), strict=True):
            logits = some @ outputs
            own = logits.gather(1, wanted[:, None])
            # The (k + 1)th from each end is strictly beyond: ties count against the target.
            ends = [
                (sign * logits).topk(min(k + 1, model.vocab)).values[:, -1:] for sign in (1, -1)
            ]
            found.append(torch.cat([own > ends[0], -own > ends[1]], 1))
        return {"scores": torch.cat(found).cpu().double().mean(0).numpy()}

    results = map_items(
        f"Scoring a relation, {model.name}",
        model,
        chosen,
        lambda part: [work(*head) for head in part],
        chunk=1,
        method=("relation", sources.tolist(), targets.tolist(), k, first_mlp, model.vocab),
        cache=cache,
    )
    score, suppression = stacked(results, "scores").T
    frame = head_frame(model, chosen, score=score, suppression=suppression)
    frame.attrs |= {
        "relation": Path(relation).stem if isinstance(relation, str | Path) else "",
        "pairs": len(sources),
    }
    return frame


def reference_shares(model: Model) -> dict[str, float]:
    """The output space of a head that copies every capitalised word, and of one for capitals."""
    tokens = model.tokenizer.convert_ids_to_tokens(list(range(model.vocab)))
    capitalised = sum(bool(re.match("[Ġ▁ ][A-Z]", token or "")) for token in tokens)
    cities = {city for _, city in relation_ids(model, "country-capital", only_targets=True)}
    return {"global": capitalised / model.vocab, "specific": len(cities) / model.vocab}


@analysis
def head_statistics(
    model: Model,
    heads: Any = None,
    *,
    per_layer: Whole = 0,
    seed: Whole = 0,
    first_mlp: bool | str = True,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """Input skewness and output space over the whole vocabulary.

    Without `heads`, it takes a seeded choice of `per_layer` heads in each layer, or all for 0.
    """
    heads = sample_heads(model, per_layer, seed) if heads is None else heads
    chosen, reader = model.checked_heads(heads), HeadReader(model, first_mlp)
    target_lengths = row_lengths(reader.unembedding)[:, None]

    def work(layer: int, head: int) -> Arrays:
        values, w_out = reader.factors(layer, head)
        saliency = reader.saliency(layer, values, w_out).cpu().double()
        spread = saliency - saliency.mean()
        skewness = spread.pow(3).mean() / spread.square().mean() ** 1.5
        reached = top_targets(values, reader.unembedding @ w_out.T / target_lengths).unique()
        return {"skewness": skewness.numpy(), "space": np.array(len(reached) / model.vocab)}

    results = map_items(
        f"Reading heads, {model.name}",
        model,
        chosen,
        lambda part: [work(*head) for head in part],
        chunk=1,
        method=("head statistics", first_mlp, model.vocab),
        cache=cache,
    )
    frame = head_frame(
        model,
        chosen,
        input_skewness=stacked(results, "skewness"),
        output_space=stacked(results, "space"),
    )
    frame.attrs |= reference_shares(model)
    return frame
