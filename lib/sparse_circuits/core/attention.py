"""The one attention function, with its gate."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .gates import HIDDEN, Gate
from .sites import NO_HOOKS, Hooks, Sites, Tape


class Projections(NamedTuple):
    """What attention reads from its input. Leading axes are [..., pos], or [row]."""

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
    def joined(cls, positions: Tensor) -> "Layout":
        """Rows that hold several texts end to end; each starts again at position 0."""
        text = (positions == 0).cumsum(-1)
        same_text = text[:, None, :, None] == text[:, None, None, :]
        return cls(positions, positions, same_text.tril())

    def within(self, window: int | None) -> "Layout":
        """Each query sees only the last `window` positions, its own among them."""
        if window is None:
            return self
        distance = self.queries[:, None, :, None] - self.keys[:, None, None, :]
        return self._replace(visible=self.visible & (distance < window))


def ungrouped(x: Tensor, heads: int) -> Tensor:
    """A copy of a shared key or value head [..., kv_head, d_head] for each of its query heads."""
    return x if x.shape[-2] == heads else x.repeat_interleave(heads // x.shape[-2], -2)


def _by_group(own: Tensor, shared: Tensor) -> Tensor:
    """[..., head, query, a] times [..., kv_head, a, b], with no copy of the shared heads."""
    stacked = own.unflatten(-3, (shared.shape[-3], -1)).flatten(-3, -2)
    return (stacked @ shared).unflatten(-2, (-1, own.shape[-2])).flatten(-4, -3)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def soft_gradients() -> Hooks:
    """Hooks that leave gates hard, and give each the gradient of sigmoid(g)."""
    gate_logits = Tape()

    def soften(layer: int, is_open: Tensor) -> Tensor:
        soft = gate_logits.pop(layer).sigmoid()
        return is_open + (soft - soft.detach())

    return {"gate_logits": gate_logits, "open": soften}


def gated_pattern(
    scores: Tensor,
    terms: tuple[Tensor | None, Tensor | None],
    layout: Layout,
    gate: Gate,
    at: Sites = NO_HOOKS,
) -> Tensor:
    """The pattern for masked `scores`, both [..., head, query, key]."""
    log_p = scores.log_softmax(-1)
    query_term, key_term = terms
    if query_term is not None and key_term is not None:
        log_p = log_p + query_term.mT[..., :, None] + key_term.mT[..., None, :]
    gate_logits = at("gate_logits", gate.logits(scores, log_p, layout.queries, layout.keys))
    return gate.amplify(at("open", gate_logits > 0) * scores.softmax(-1))


def attend(
    inputs: Projections,
    layout: Layout,
    gate: Gate | None,
    scale: float,
    cap: float | None = None,
    at: Sites = NO_HOOKS,
) -> Tensor:
    """z [..., query, head, d_head]. The pattern is only formed where something needs it."""
    heads = inputs.q.shape[-2]
    is_plain = gate is None and cap is None and not at.hooks.keys() & {"scores", "pattern"}
    if is_plain and inputs.q.shape[-3] > 1:
        q, k, v = (ungrouped(x, heads).transpose(-2, -3) for x in inputs[:3])
        leading = q.shape[:-3]
        q, k, v = (x.flatten(0, -4).to(inputs.q.dtype) for x in (q, k, v))
        z = F.scaled_dot_product_attention(q, k, v, layout.visible, scale=scale)
        return z.unflatten(0, leading).transpose(-2, -3)

    q, k, v = (x.transpose(-2, -3) for x in inputs[:3])  # [..., head, pos, d_head]
    exact = torch.promote_types(q.dtype, torch.float32)  # rounded scores would tip gates
    scores = soft_cap(_by_group(q.to(exact), k.to(exact).mT) * scale, cap)
    scores = at("scores", torch.where(layout.visible, scores, HIDDEN))
    pattern = gated_pattern(scores, inputs[3:], layout, gate, at) if gate else scores.softmax(-1)
    return _by_group(at("pattern", pattern).to(v.dtype), v).transpose(-2, -3).to(inputs.q.dtype)
