"""What a head does, read from its weights alone (MAPS; Elhelo and Geva).

A head maps a token with embedding e to the logits `e W_V W_O U`. Above layer 0, e is first
replaced by `mlp_0(norm_2(e))`. Weights are raw: nothing is folded or centred.

- A token's saliency is |e W_V W_O| / |e|. Input skewness is its skewness over the vocabulary.
- Output space is the share of tokens that are some token's top target, with U at unit length.
- A relation's score is the share of its pairs whose target is among the source's top k logits.

The vocabulary-by-vocabulary table has rank d_head, so it is only ever formed tile by tile, from
the factors `e W_V` and `W_O U`.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError, check_count
from ..models.model import Model
from ..models.network import weight
from ..storage.files import PathLike
from ..tasks.relations import relation_ids
from .argmax import top_targets
from .chunks import Arrays, map_items, stacked


class HeadReader:
    """The factors of each head's table, in at least float32."""

    def __init__(self, model: Model, first_mlp: bool, tokens: Tensor | None = None) -> None:
        self.network, self.first_mlp = model.network, first_mlp
        self.exact = torch.promote_types(self.network.unembedding.dtype, torch.float32)
        self.unembedding = self.network.unembedding[: model.vocab].to(self.exact)
        embedding = self.network.tokens.weight[: model.vocab]
        self._raw = embedding if tokens is None else embedding[tokens]

    @functools.cached_property
    def _through_mlp(self) -> Tensor:
        result = torch.empty_like(self._raw, dtype=self.exact)
        for rows, out in zip(self._raw.split(1024), result.split(1024), strict=True):
            out.copy_(self.network.blocks[0].mlp(rows))
        return result

    def embeddings(self, layer: int) -> Tensor:
        return self._through_mlp if layer and self.first_mlp else self._raw.to(self.exact)

    def factors(self, layer: int, head: int) -> tuple[Tensor, Tensor]:
        """e W_V [token, d_head] and W_O [d_head, width]."""
        block = self.network.blocks[layer]
        w_value = block.per_head(weight)[2]  # [width, kv_head, d_head]
        shared = head * w_value.shape[1] // len(block.w_out)
        values = self.embeddings(layer) @ w_value[:, shared].to(self.exact)
        return values, block.w_out[head].to(self.exact)

    def saliency(self, layer: int, values: Tensor, w_out: Tensor) -> Tensor:
        lengths = ((values @ (w_out @ w_out.T)) * values).sum(1).clamp(min=0).sqrt()
        return lengths / _lengths(self.embeddings(layer))


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).clamp(min=torch.finfo(rows.dtype).tiny)


def _checked_heads(model: Model, heads: Iterable[Any] | None) -> list[tuple[int, int]]:
    every = list(itertools.product(*map(range, model.network.shape)))
    chosen = every if heads is None else list(heads)
    for head in chosen or [None]:
        if not isinstance(head, Sequence | np.ndarray) or tuple(head) not in every:
            raise InputError(
                f"{head!r} is not a head of {model.name}. Give a list of (layer, head) pairs, "
                f"from (0, 0) to {every[-1]}."
            )
    return [(int(layer), int(head)) for layer, head in chosen]


def sample_heads(model: Model, per_layer: int, seed: int = 0) -> list[tuple[int, int]]:
    """A seeded choice of `per_layer` heads in each layer, or all of them for 0."""
    (layers, heads), rng = model.shape, np.random.default_rng(seed)
    chosen = (sorted(rng.permutation(heads)[: per_layer or None].tolist()) for _ in range(layers))
    return [(layer, head) for layer, some in enumerate(chosen) for head in some]


def _frame(model: Model, heads: list[tuple[int, int]], **columns: Any) -> pd.DataFrame:
    frame = pd.DataFrame(heads, columns=["layer", "head"]).assign(**columns)
    frame.attrs = {"model": model.name, "heads": int(np.prod(model.shape))}
    return frame


def reference_shares(model: Model) -> dict[str, float]:
    """The output space of a head that copies every capitalised word, and of one for capitals."""
    tokens = model.tokenizer.convert_ids_to_tokens(list(range(model.vocab)))
    capitalised = sum(bool(re.match("[Ġ▁ ][A-Z]", token or "")) for token in tokens)
    cities = {city for _, city in relation_ids(model, "country-capital", only_targets=True)}
    return {"global": capitalised / model.vocab, "specific": len(cities) / model.vocab}


@torch.no_grad()
def head_statistics(
    model: Model,
    heads: Iterable[tuple[int, int]] | None = None,
    *,
    first_mlp: bool = True,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """Input skewness and output space of `heads` (all by default), over the whole vocabulary."""
    chosen, reader = _checked_heads(model, heads), HeadReader(model, first_mlp)
    target_lengths = _lengths(reader.unembedding)[:, None]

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
        flops_each=2 * model.vocab**2 * model.network.blocks[0].d_head,
        method=("head statistics", first_mlp, model.vocab),
        cache=cache,
    )
    frame = _frame(
        model,
        chosen,
        input_skewness=stacked(results, "skewness"),
        output_space=stacked(results, "space"),
    )
    frame.attrs |= reference_shares(model)
    return frame


@torch.no_grad()
def salient_tokens(
    model: Model,
    head: tuple[int, int],
    tokens: int = 30,
    targets: int = 5,
    *,
    first_mlp: bool = True,
) -> pd.DataFrame:
    """The head's most salient tokens, each with its top targets."""
    check_count("tokens", tokens)
    check_count("targets", targets)
    (layer, index), reader = _checked_heads(model, [head])[0], HeadReader(model, first_mlp)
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


@torch.no_grad()
def relation_scores(
    model: Model,
    relation: Any,
    heads: Iterable[tuple[int, int]] | None = None,
    *,
    k: int | None = None,
    first_mlp: bool = True,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """How far each head promotes a relation (`score`), and how far it suppresses it.

    `relation` is a shipped one's name, a list of (source, target) words, or a table with those
    columns. `k` is 1 for a relation that copies, and otherwise 10.
    """
    chosen = _checked_heads(model, heads)
    sources, targets = torch.tensor(relation_ids(model, relation), device=model.device).T
    k = (1 if sources.equal(targets) else 10) if k is None else k
    check_count("k", k)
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
        flops_each=2
        * model.vocab
        * model.network.blocks[0].d_head
        * (model.network.width + len(sources)),
        method=("relation", sources.tolist(), targets.tolist(), k, first_mlp, model.vocab),
        cache=cache,
    )
    score, suppression = stacked(results, "scores").T
    frame = _frame(model, chosen, score=score, suppression=suppression)
    frame.attrs |= {
        "relation": Path(relation).stem if isinstance(relation, str) else "",
        "pairs": len(sources),
    }
    return frame
