"""What a head's weights do, with no prompt: MAPS, by Elhelo and Geva (2024).

A head is read as a table from tokens to logits. If it attended only to a token with the embedding
e, it would add `e W_V W_O U` to the logits, where W_V and W_O are its value and output matrices
and U is the unembedding. We call that token the *source*, and a token whose logit it raises a
*target*. The weights are taken raw: no norm is folded in, and nothing is centred.

1. Above layer 0, e is replaced by MLP_0(norm(e)), with no residual added. In many models, that
   first MLP acts as a part of the embedding.
2. A token's *saliency* is |e W_V W_O| / |e|. A head's *input skewness* is the skewness of the
   saliency over the vocabulary. It is high if the head responds to a few tokens above all.
3. A head's *output space* is the share of tokens that are the top target of some source. For this,
   each token's vector in U is scaled to length 1.
4. A *relation*, such as country to capital, is a list of (source, target) pairs. Its *score* is
   the share of pairs whose target is among the k largest logits of their source.

The whole table would have vocabulary x vocabulary entries. It is never formed: everything is
computed from its two thin factors.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .argmax import top_targets
from .modules import weight
from .network import Network

TOKENS_AT_ONCE = 1024  # that go through the first MLP together
PAIRS_AT_ONCE = 64  # of a relation, whose logits are held together


class HeadTable(NamedTuple):
    """One head's table of logits, which is `values @ w_out @ unembedding.T`."""

    embeddings: Tensor  # [source, width]: e
    values: Tensor  # [source, d_head]: e W_V
    w_out: Tensor  # [d_head, width]: W_O
    unembedding: Tensor  # [target, width]: U, transposed

    def saliency(self) -> Tensor:
        """Return each source's saliency."""
        # |v W_O|^2 is v (W_O W_O^T) v^T, which needs no vector as wide as the residual stream.
        squares = ((self.values @ (self.w_out @ self.w_out.T)) * self.values).sum(1)
        return squares.clamp(min=0).sqrt() / row_lengths(self.embeddings)

    def input_skewness(self) -> float:
        """Return the skewness of the saliency over all sources."""
        saliency = self.saliency().cpu().double()
        spread = saliency - saliency.mean()
        return float(spread.pow(3).mean() / spread.square().mean() ** 1.5)

    def output_space(self, screen: bool = False) -> float:
        """Return the share of targets that are some source's top one.

        If `screen`, bfloat16 first rules out targets that surely lose. The result stays exact.
        """
        targets = self.unembedding @ self.w_out.T / row_lengths(self.unembedding)[:, None]
        reached = top_targets(self.values, targets, screen=screen).unique()
        return len(reached) / len(targets)

    def logits(self, sources: Tensor) -> Tensor:
        """Return the table's rows [source, target] for the indices `sources`."""
        return self.values[sources] @ self.w_out @ self.unembedding.T

    def relation_scores(self, targets: Tensor, k: int) -> Tensor:
        """Return two shares: of sources whose target is among their top k, and their bottom k.

        `targets` [source] holds each source's own target. A tie counts against the target.
        """
        outputs = self.w_out @ self.unembedding.T  # [d_head, target]
        rank = min(k + 1, len(self.unembedding))
        found = []
        for values, wanted in zip(
            self.values.split(PAIRS_AT_ONCE), targets.split(PAIRS_AT_ONCE), strict=True
        ):
            logits = values @ outputs
            own = logits.gather(1, wanted[:, None])
            # A target is among the top k if it is strictly above the logit in place k + 1.
            is_promoted = own > logits.topk(rank).values[:, -1:]
            is_suppressed = own < logits.topk(rank, largest=False).values[:, -1:]
            found.append(torch.cat([is_promoted, is_suppressed], 1))
        return torch.cat(found).cpu().double().mean(0)


class HeadReader:
    """Makes the table of any head of `network`, in at least float32.

    Only the first `vocab` tokens count, since an embedding may have unused rows after those.
    `sources` are the token ids to read, by default all. `first_mlp` says for which heads step 1 is
    taken: True for those above layer 0, False for none, and "all" for all.
    """

    def __init__(
        self, network: Network, vocab: int, first_mlp: bool | str, sources: Tensor | None = None
    ) -> None:
        self.network, self.first_mlp = network, first_mlp
        self.dtype = torch.promote_types(network.unembedding.dtype, torch.float32)
        self.unembedding = network.unembedding[:vocab].to(self.dtype)
        embeddings = network.tokens.weight[:vocab]
        self._raw = embeddings if sources is None else embeddings[sources]

    @functools.cached_property
    def _through_mlp(self) -> Tensor:
        """What the first MLP writes for each raw embedding, [source, width]."""
        written = torch.empty_like(self._raw, dtype=self.dtype)
        for start in range(0, len(written), TOKENS_AT_ONCE):
            some = slice(start, start + TOKENS_AT_ONCE)
            written[some] = self.network.blocks[0].mlp(self._raw[some].to(self.dtype))
        return written

    def table(self, layer: int, head: int) -> HeadTable:
        """Return the table of that head."""
        takes_mlp = self.first_mlp == "all" or (self.first_mlp and layer > 0)
        embeddings = self._through_mlp if takes_mlp else self._raw.to(self.dtype)

        block = self.network.blocks[layer]
        _, _, w_values = block.per_head(read=weight)  # W_Q, W_K and W_V [width, kv_head, d_head]
        kv_head = head * w_values.shape[1] // block.heads  # several heads may share their W_V
        values = embeddings @ w_values[:, kv_head].to(self.dtype)
        return HeadTable(embeddings, values, block.w_out[head].to(self.dtype), self.unembedding)


def row_lengths(rows: Tensor) -> Tensor:
    """Return the length of each row. It is never 0, so that one can divide by it."""
    return torch.linalg.vector_norm(rows, dim=1).clamp(min=torch.finfo(rows.dtype).tiny)
