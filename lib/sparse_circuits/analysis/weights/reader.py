"""A head as a table from tokens to logits, and the choice of heads to read.

A head maps a token with embedding e to the logits `e W_V W_O U`. Above layer 0, e is first
replaced by `mlp_0(norm_2(e))`. Weights are raw: nothing is folded or centred. The table has rank
d_head, so it is only ever formed tile by tile, from the factors `e W_V` and `W_O U`.
"""

import functools
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...checks import Whole
from ...errors import InputError
from ...models.block import weight
from ...models.model import Model


class HeadReader:
    """The factors of each head's table, in at least float32."""

    def __init__(self, model: Model, first_mlp: bool | str, tokens: Tensor | None = None) -> None:
        model.check_additive("Reading a head's weights")
        if first_mlp not in (True, False, "all"):
            raise InputError(f"first_mlp must be True, False or 'all'; got {first_mlp!r}.")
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
        is_through = self.first_mlp == "all" or (layer and self.first_mlp)
        return self._through_mlp if is_through else self._raw.to(self.exact)

    def factors(self, layer: int, head: int) -> tuple[Tensor, Tensor]:
        """e W_V [token, d_head] and W_O [d_head, width]."""
        block = self.network.blocks[layer]
        w_value = block.per_head(weight)[2]  # [width, kv_head, d_head]
        shared = head * w_value.shape[1] // len(block.w_out)
        values = self.embeddings(layer) @ w_value[:, shared].to(self.exact)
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
