"""The one attention function, for dense and for sparse models.

An *attention edge* is one query position reading one key position through one head.

1. Score each attention edge by q . k, and hide the keys that its query cannot see.
2. Take the softmax over keys. In a dense model, that is the attention pattern.
3. In a sparse model, a *gate* gives each attention edge a logit. The weights of those whose logit
   is not above 0 are set to 0. The others are not renormalised, though a gate may multiply them by
   a learned gain for each head.
4. Each head's output z is the pattern times the values.

A call such as `at("scores", x)` lets the hooks of that site read or replace `x`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .gates import HIDDEN, Gate
from .sites import NO_HOOKS, Hooks, Sites, Tape


class Projections(NamedTuple):
    """Everything that attention computes from its input. The leading axes end with pos."""

    q: Tensor  # [..., head, d_head]
    k: Tensor  # [..., kv_head, d_head]; several heads may share one key and one value
    v: Tensor  # [..., kv_head, d_head]
    # Some gates also read the layer's input, and add one number for each query and one for each key
    # to the logit that they compute from the scores.
    query_term: Tensor | None  # [..., head]
    key_term: Tensor | None  # [..., head]

    def at(self, index: Any) -> "Projections":
        """Return every field, indexed along its leading axes."""
        fields: list[Any] = [None if field is None else field[index] for field in self]
        return Projections(*fields)

    def of_keys(self) -> dict[str, Tensor]:
        """Return the fields that later positions read, by name: k, v and any key term."""
        fields = {"k": self.k, "v": self.v, "key_term": self.key_term}
        return {name: field for name, field in fields.items() if field is not None}

    def last_query(self) -> "Projections":
        """Keep only the last position's query. All keys and values stay."""
        query_term = None if self.query_term is None else self.query_term[..., -1:, :]
        return self._replace(q=self.q[..., -1:, :, :], query_term=query_term)

    def after(self, earlier: "Projections") -> "Projections":
        """Put the keys and values of `earlier` positions [prompt, pos, ...] before these.

        `self` is [variant, prompt, pos, ...], for several variants of each prompt, which all have
        the same earlier positions.
        """
        joined = {}
        for name, new in self.of_keys().items():
            shared = getattr(earlier, name)
            if name in ("k", "v"):  # match the number of heads, in case ours were ungrouped
                shared = ungrouped(shared, new.shape[-2])
            joined[name] = torch.cat([shared.expand(len(new), *shared.shape), new], 2)
        return self._replace(**joined)


class Layout(NamedTuple):
    """The positions of the queries and keys in their text, and which keys each query sees."""

    queries: Tensor  # [batch or 1, query]
    keys: Tensor  # [batch or 1, key]
    visible: Tensor  # [batch or 1, 1, query, key]

    @classmethod
    def causal(cls, length: int, device: torch.device, first_query: int = 0) -> "Layout":
        """Lay out one text, in which only the positions from `first_query` on are queries."""
        keys = torch.arange(length, device=device)[None]
        queries = keys[:, first_query:]
        return cls(queries, keys, keys[:, None, None, :] <= queries[:, None, :, None])

    @classmethod
    def joined(cls, positions: Tensor) -> "Layout":
        """Lay out rows [batch, pos] that hold several texts, each starting again at position 0."""
        text = (positions == 0).cumsum(-1)
        same_text = text[:, None, :, None] == text[:, None, None, :]
        return cls(positions, positions, same_text.tril())

    def within(self, window: int | None) -> "Layout":
        """Let each query see only the last `window` positions, its own among them."""
        if window is None:
            return self
        distance = self.queries[:, None, :, None] - self.keys[:, None, None, :]
        return self._replace(visible=self.visible & (distance < window))


def attend(
    inputs: Projections,
    layout: Layout,
    gate: Gate | None,
    scale: float,
    cap: float | None = None,
    at: Sites = NO_HOOKS,
) -> Tensor:
    """Return each head's output z, [..., query, head, d_head].

    `scale` multiplies the scores, and `cap` is a soft bound on them. A dense model has no `gate`.
    """
    needs_pattern = gate is not None or cap is not None or at.hooks.keys() & {"scores", "pattern"}
    if not needs_pattern and inputs.q.shape[-3] > 1:  # for a single query it would be slower
        return _fused_attention(inputs, layout, scale)

    q, k, v = (x.transpose(-2, -3) for x in (inputs.q, inputs.k, inputs.v))  # [..., head, pos, d]

    # 1. Score in at least float32, since a rounded score could open or close a gate.
    exact = torch.promote_types(q.dtype, torch.float32)
    scores = soft_cap(_grouped_product(q.to(exact), k.to(exact).mT) * scale, cap)
    scores = at("scores", torch.where(layout.visible, scores, HIDDEN))  # [..., head, query, key]

    # 2 and 3. Turn the scores into weights.
    if gate is None:
        pattern = scores.softmax(-1)
    else:
        pattern = gated_pattern(scores, (inputs.query_term, inputs.key_term), layout, gate, at)

    # 4. Mix the values.
    z = _grouped_product(at("pattern", pattern).to(v.dtype), v)
    return z.transpose(-2, -3).to(inputs.q.dtype)


def gated_pattern(
    scores: Tensor,
    terms: tuple[Tensor | None, Tensor | None],
    layout: Layout,
    gate: Gate,
    at: Sites = NO_HOOKS,
) -> Tensor:
    """Return a sparse model's pattern for its `scores`. Both are [..., head, query, key].

    `terms` are the query term and the key term, as `Projections` holds them.
    """
    gate_logits = at("gate_logits", gate.edge_logits(scores, *terms, layout.queries, layout.keys))
    is_open = at("open", gate_logits > 0)
    return gate.amplify(is_open * scores.softmax(-1))  # a gate may have a gain for each head


def soft_gradients() -> Hooks:
    """Return hooks that give gates a gradient: the straight-through estimator.

    A gate is a step function of its logit g, so its true gradient is 0. Under these hooks it has
    the same value as before, and the gradient of sigmoid(g).
    """
    gate_logits = Tape()

    def soften(layer: int, is_open: Tensor) -> Tensor:
        soft = gate_logits.pop(layer).sigmoid()
        return is_open + (soft - soft.detach())

    return {"gate_logits": gate_logits, "open": soften}


def ungrouped(x: Tensor, heads: int) -> Tensor:
    """Copy shared keys or values [..., kv_head, d_head], so that each of `heads` has its own."""
    return x if x.shape[-2] == heads else x.repeat_interleave(heads // x.shape[-2], -2)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squash `x` smoothly into the range from -cap to cap, as Gemma does."""
    return x if cap is None else cap * torch.tanh(x / cap)


def _grouped_product(own: Tensor, shared: Tensor) -> Tensor:
    """Multiply [..., head, query, a] by [..., kv_head, a, b], without copying the shared heads."""
    kv_heads, queries = shared.shape[-3], own.shape[-2]
    # Treat the queries of all heads that share a key as one longer list of queries.
    stacked = own.unflatten(-3, (kv_heads, -1)).flatten(-3, -2)
    return (stacked @ shared).unflatten(-2, (-1, queries)).flatten(-4, -3)


def _fused_attention(inputs: Projections, layout: Layout, scale: float) -> Tensor:
    """Return z by torch's fused kernel, which never forms the pattern."""
    heads = inputs.q.shape[-2]
    q, k, v = (ungrouped(x, heads).transpose(-2, -3) for x in (inputs.q, inputs.k, inputs.v))
    batch_axes = q.shape[:-3]
    q, k, v = (x.flatten(0, -4).to(inputs.q.dtype) for x in (q, k, v))  # it takes one batch axis
    z = F.scaled_dot_product_attention(q, k, v, layout.visible, scale=scale)
    return z.unflatten(0, batch_axes).transpose(-2, -3)
