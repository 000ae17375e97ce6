"""The one attention function, shared by training, patching, mediation and circuits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .gates import Gate

HIDDEN = -1e30  # the score of a key that a query cannot see; finite, so that gradients stay so

Opener = Callable[[Tensor], Tensor]  # gate logits -> 1 for an open attention edge, 0 for a closed


class Projections(NamedTuple):
    """What attention reads from its input. Leading axes are [batch, pos], or [row]."""

    q: Tensor  # [..., head, d_head]
    k: Tensor  # [..., kv_head, d_head]
    v: Tensor  # [..., kv_head, d_head]
    query_term: Tensor | None  # [..., head], for the gate
    key_term: Tensor | None  # [..., head], for the gate

    def at(self, index: Any) -> "Projections":
        """Every field, indexed along its leading axes."""
        fields: list[Any] = [x if x is None else x[index] for x in self]
        return Projections(*fields)


class Layout(NamedTuple):
    """Where the queries and keys stand, and which keys each query sees."""

    queries: Tensor  # [batch or 1, query] positions
    keys: Tensor  # [batch or 1, key] positions
    visible: Tensor  # [batch or 1, 1, query, key]

    @classmethod
    def causal(cls, length: int, device: torch.device, first_query: int = 0) -> "Layout":
        keys = torch.arange(length, device=device)[None]
        queries = keys[:, first_query:]
        return cls(queries, keys, keys[:, None, None, :] <= queries[:, None, :, None])

    @classmethod
    def packed(cls, positions: Tensor) -> "Layout":
        """Rows that hold several texts end to end; each starts again at position 0."""
        text = (positions == 0).cumsum(-1)
        same_text = text[:, None, :, None] == text[:, None, None, :]
        return cls(positions, positions, same_text.tril())


class Attention(NamedTuple):
    z: Tensor  # [batch, query, head, d_head]
    pattern: Tensor | None  # [batch, head, query, key], after the gate
    gate_logits: Tensor | None  # the same shape


def ungrouped(x: Tensor, heads: int) -> Tensor:
    """A copy of a shared key or value head [..., kv_head, d_head] for each of its query heads."""
    return x if x.shape[-2] == heads else x.repeat_interleave(heads // x.shape[-2], -2)


def is_open(gate_logits: Tensor) -> Tensor:
    return gate_logits > 0


def gated_pattern(
    scores: Tensor,
    terms: tuple[Tensor | None, Tensor | None],
    layout: Layout,
    gate: Gate,
    opener: Opener = is_open,
) -> tuple[Tensor, Tensor]:
    """The pattern and gate logits for masked `scores`, all [batch, head, query, key]."""
    log_p = scores.log_softmax(-1)
    query_term, key_term = terms
    if query_term is not None and key_term is not None:
        log_p = log_p + query_term.mT[..., :, None] + key_term.mT[..., None, :]
    gate_logits = gate.logits(scores, log_p, layout.queries, layout.keys)
    return gate.amplify(opener(gate_logits) * scores.softmax(-1)), gate_logits


def attend(
    inputs: Projections,
    layout: Layout,
    gate: Gate | None,
    *,
    need_pattern: bool = False,
    opener: Opener = is_open,
) -> Attention:
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])  # [batch, head, pos, d_head]
    group = q.shape[1] // k.shape[1]  # query heads that share one key and value head
    if gate is None and not need_pattern:
        z = F.scaled_dot_product_attention(q, k, v, layout.visible, enable_gqa=group > 1)
        return Attention(z.transpose(1, 2), None, None)

    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = torch.where(layout.visible, scores * q.shape[-1] ** -0.5, HIDDEN)
    if gate is None:
        pattern, gate_logits = scores.softmax(-1), None
    else:
        pattern, gate_logits = gated_pattern(scores, inputs[3:], layout, gate, opener)
    return Attention((pattern.to(v.dtype) @ v).transpose(1, 2), pattern, gate_logits)
