"""A normalisation layer taken apart, for analyses that differentiate through it or freeze it.

Every family's is `gain * norm_scale(x) * centre(x) + bias`. RMS norms do not centre.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .gates import HIDDEN, Gate
from .sites import NO_HOOKS, Sites


def centre(norm: nn.Module, x: Tensor, axis: int = -1) -> Tensor:
    return x if "RMS" in type(norm).__name__ else x - x.mean(axis, keepdim=True)


def norm_scale(norm: nn.Module, x: Tensor) -> Tensor:
    """One over the root mean square of the centred input: [..., 1]."""
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    return (centre(norm, x).square().mean(-1, keepdim=True) + epsilon).rsqrt()


def fold(norm: nn.Module, matrix: Tensor) -> Tensor:
    """`matrix` [width, ...] with the centring and gain that come before it multiplied in."""
    gain = getattr(norm, "weight", None)
    if gain is not None:
        matrix = gain.view(-1, *[1] * (matrix.ndim - 1)) * matrix
    return centre(norm, matrix, axis=0)


# The one attention function, with its gate.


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
    def packed(cls, positions: Tensor) -> "Layout":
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


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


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
    q, k, v = (ungrouped(x, heads).transpose(-2, -3) for x in inputs[:3])  # [..., head, pos, d]
    if gate is None and cap is None and "pattern" not in at.hooks and q.shape[-2] > 1:
        leading = q.shape[:-3]
        q, k, v = (x.flatten(0, -4).to(inputs.q.dtype) for x in (q, k, v))
        z = F.scaled_dot_product_attention(q, k, v, layout.visible, scale=scale)
        return z.unflatten(0, leading).transpose(-2, -3)

    exact = torch.promote_types(q.dtype, torch.float32)  # rounded scores would tip gates
    scores = soft_cap(q.to(exact) @ k.to(exact).mT * scale, cap)
    scores = torch.where(layout.visible, scores, HIDDEN)
    pattern = gated_pattern(scores, inputs[3:], layout, gate, at) if gate else scores.softmax(-1)
    return (at("pattern", pattern).to(v.dtype) @ v).transpose(-2, -3).to(inputs.q.dtype)


# One layer of a transformer, described by its parts so that it fits every family.

Function = Callable[[Tensor], Tensor]
Rotation = tuple[Tensor, Tensor] | None  # cosines and sines, [..., 1, rotated width]


def unchanged(x: Tensor) -> Tensor:
    return x


def weight(linear: nn.Module) -> Tensor:
    """A linear map's weight as [in, out], however the module stores it."""
    stored = linear.get_parameter("weight")
    return stored if isinstance(linear, Conv1D) else stored.T


def bias(linear: Any) -> Tensor:
    return torch.zeros_like(weight(linear)[0]) if linear.bias is None else linear.bias


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotary position embedding, on the leading part of each head's vector."""
    if rotation is None:
        return x
    cos, sin = rotation
    half = cos.shape[-1] // 2
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    cos, sin = cos[..., :half].to(x.dtype), sin[..., :half].to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


@dataclass(frozen=True)
class Block:
    """Methods take any leading axes, so rows may come from different runs."""

    norm1: nn.Module  # before attention
    norm2: nn.Module  # before the MLP
    maps: dict[str, nn.Module]  # "qkv", or "q", "k", "v"; "out"; "up", perhaps "gate"; "down"
    activation: Function
    d_head: int
    scale: float  # of the attention scores
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # as in transformers
    parallel: bool = False  # the MLP reads the layer's input, not attention's output
    interleaved: bool = False  # "qkv" is laid out [head, qkv, d_head], not [qkv, head, d_head]
    clip: float | None = None  # a bound on q, k and v
    cap: float | None = None  # a soft bound on the scores
    window: int | None = None  # how many positions a query sees
    q_norm: Function = unchanged  # in each head, as is the next
    k_norm: Function = unchanged
    after_attention: Function = unchanged  # a norm on what is written, as is the next
    after_mlp: Function = unchanged
    gate: Gate | None = None

    def forward(self, resid: Tensor, layout: Layout, rotation: Rotation, at: Sites) -> Tensor:
        resid = at("resid", resid)
        inputs = at("head_inputs", resid)
        project = self.project if inputs.ndim == resid.ndim else self.project_apart
        z = self.attend(at("projections", project(inputs, rotation, at)), layout, at)
        return self.finish(resid, at("z", z), at)

    def project(self, resid: Tensor, rotation: Rotation, at: Sites = NO_HOOKS) -> Projections:
        x = self.norm1(resid)
        qkv = self._position(at("qkv", self.per_head(lambda linear: linear(x))), rotation)
        return Projections(*qkv, *self._gate_terms(x, x))

    def project_apart(self, inputs: Tensor, rotation: Rotation, at: Sites) -> Projections:
        """`project`, with an input of its own for each q, k and v: [3, head, ..., width]."""
        x, heads = self.norm1(inputs), inputs.shape[1]
        biases = self.per_head(bias)
        qkv = [
            torch.einsum("h...w,whd->...hd", own, ungrouped(w, heads)) + ungrouped(b, heads)
            for own, w, b in zip(x, self.per_head(weight), biases, strict=True)
        ]
        terms = self._gate_terms(x[0], x[1])
        query_term, key_term = (t if t is None else t.diagonal(0, 0, -1) for t in terms)
        return Projections(*self._position(at("qkv", qkv), rotation), query_term, key_term)

    def attend(self, inputs: Projections, layout: Layout, at: Sites = NO_HOOKS) -> Tensor:
        return attend(inputs, layout.within(self.window), self.gate, self.scale, self.cap, at)

    def finish(self, resid: Tensor, z: Tensor, at: Sites = NO_HOOKS) -> Tensor:
        """The layer's output, from its input [..., width] and its heads' z [..., head, d_head]."""
        written = at("attention", self.after_attention(self.maps["out"](z.flatten(-2))))
        if self.parallel:  # in transformers' order: Pythia's large activations show the rounding
            return self.mlp(resid, at) + written + resid
        mid = resid + written
        return mid + self.mlp(mid, at)

    def mlp(self, resid: Tensor, at: Sites = NO_HOOKS) -> Tensor:
        x = self.norm2(at("mlp_input", resid))
        neurons = self.activation(self.neuron_input(x))
        if "gate" in self.maps:
            neurons = neurons * self.maps["up"](x)
        return at("mlp", self.after_mlp(self.maps["down"](at("neurons", neurons))))

    def per_head(self, read: Callable[[nn.Module], Tensor]) -> Sequence[Tensor]:
        """Apply `read` to the input maps, and cut its last axis into q, k, v [head, d_head]."""
        if "qkv" not in self.maps:
            return [read(self.maps[name]).unflatten(-1, (-1, self.d_head)) for name in "qkv"]
        fused = read(self.maps["qkv"])
        if self.interleaved:
            return fused.unflatten(-1, (-1, 3, self.d_head)).unbind(-2)
        return fused.unflatten(-1, (3, -1, self.d_head)).unbind(-3)

    def _gate_terms(self, queries: Tensor, keys: Tensor) -> tuple[Tensor | None, Tensor | None]:
        gate = self.gate
        return (None, None) if gate is None else (gate.query_term(queries), gate.key_term(keys))

    def _position(self, qkv: Sequence[Tensor], rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """The step between the linear maps and the scores."""
        q, k, v = qkv if self.clip is None else (x.clamp(-self.clip, self.clip) for x in qkv)
        return rotate(self.q_norm(q), rotation), rotate(self.k_norm(k), rotation), v

    @property
    def w_out(self) -> Tensor:
        """Each head's output matrix: [head, d_head, width]."""
        return weight(self.maps["out"]).unflatten(0, (-1, self.d_head))

    @property
    def neuron_input(self) -> nn.Module:
        """The map whose output goes through the activation function."""
        return self.maps.get("gate", self.maps["up"])
