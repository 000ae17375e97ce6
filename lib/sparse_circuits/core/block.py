"""One layer of a transformer, described by its parts so that it fits every family.

Every family's norm is `gain * scale(x) * centre(x) + bias`. RMS norms do not centre.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .attention import Layout, Projections, attend, ungrouped
from .gates import Gate
from .sites import NO_HOOKS, Sites

Function = Callable[[Tensor], Tensor]
Rotation = tuple[Tensor, Tensor] | None  # cosines and sines, [..., 1, rotated width]


def unchanged(x: Tensor) -> Tensor:
    return x


def weight(linear: Any) -> Tensor:
    """A linear map's weight as [in, out], however the module stores it."""
    return linear.weight if type(linear).__name__ == "Conv1D" else linear.weight.T


def stored_weight(linear: Any) -> Tensor:
    """`weight` as it is stored, which is never a copy."""
    return weight(getattr(linear, "stored", linear))


def bias(linear: Any) -> Tensor:
    return torch.zeros_like(weight(linear)[0]) if linear.bias is None else linear.bias


def centre(norm: nn.Module, x: Tensor, axis: int = -1) -> Tensor:
    return x if "RMS" in type(norm).__name__ else x - x.mean(axis, keepdim=True)


def norm_scale(norm: nn.Module, x: Tensor) -> Tensor:
    """One over the root mean square of the centred input: [..., 1]."""
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    return (centre(norm, x).square().mean(-1, keepdim=True) + epsilon).rsqrt()


def gain(norm: nn.Module) -> Tensor | float:
    """Gemma stores its gain less 1, and OLMo has none."""
    stored = getattr(norm, "weight", None)
    return 1.0 if stored is None else stored + ("Gemma" in type(norm).__name__)


def fold(norm: nn.Module, matrix: Tensor) -> Tensor:
    """`matrix` [width, ...] with the centring and gain that come before it multiplied in."""
    return centre(norm, (gain(norm) * matrix.movedim(0, -1)).movedim(-1, 0), axis=0)


def normalise(norm: nn.Module | None, x: Tensor, at: Sites, site: str) -> Tensor:
    """`norm(x)`, with its scale as the hooks at `site` leave it."""
    if norm is None or site not in at.hooks:
        return x if norm is None else norm(x)
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    if (scale := at(site, own := norm_scale(norm, exact))) is own:
        return norm(x)
    shift = getattr(norm, "bias", None)
    return (gain(norm) * scale * centre(norm, exact) + (0 if shift is None else shift)).to(x.dtype)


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
    q_norm: Function = unchanged  # of each head's query
    k_norm: Function = unchanged  # of each head's key
    after_attention: nn.Module | None = None  # a norm on what the heads write
    after_mlp: nn.Module | None = None  # a norm on what the MLP writes
    gate: Gate | None = None

    def forward(self, resid: Tensor, layout: Layout, rotation: Rotation, at: Sites) -> Tensor:
        resid = at("resid", resid)
        inputs = at("head_inputs", resid)
        project = self.project if inputs.ndim == resid.ndim else self.project_apart
        z = self.attend(at("projections", project(inputs, rotation, at)), layout, at)
        return self.finish(resid, at("z", z), at)

    def project(self, resid: Tensor, rotation: Rotation, at: Sites = NO_HOOKS) -> Projections:
        x = normalise(self.norm1, resid, at, "attention_scale")
        qkv = self._position(self.per_head(lambda linear: linear(x)), rotation, at)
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
        return Projections(*self._position(qkv, rotation, at), query_term, key_term)

    def attend(self, inputs: Projections, layout: Layout, at: Sites = NO_HOOKS) -> Tensor:
        return attend(inputs, layout.within(self.window), self.gate, self.scale, self.cap, at)

    def finish(self, resid: Tensor, z: Tensor, at: Sites = NO_HOOKS) -> Tensor:
        """The layer's output, from its input [..., width] and its heads' z [..., head, d_head]."""
        written = self.maps["out"](z.flatten(-2))
        written = at(
            "attention", normalise(self.after_attention, written, at, "attention_output_scale")
        )
        if self.parallel:  # in transformers' order: Pythia's large activations show the rounding
            return self.mlp(resid, at) + written + resid
        mid = resid + written
        return mid + self.mlp(mid, at)

    def mlp(self, resid: Tensor, at: Sites = NO_HOOKS) -> Tensor:
        x = normalise(self.norm2, at("mlp_input", resid), at, "mlp_scale")
        neurons = self.activation(at("preactivations", self.neuron_input(x)))
        if "gate" in self.maps:
            neurons = neurons * self.maps["up"](x)
        written = self.maps["down"](at("neurons", neurons))
        return at("mlp", normalise(self.after_mlp, written, at, "mlp_output_scale"))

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

    def _position(
        self, qkv: Sequence[Tensor], rotation: Rotation, at: Sites
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The step between the linear maps and the scores."""
        qkv = [at(site, x) for site, x in zip("qkv", qkv, strict=True)]
        q, k, v = qkv if self.clip is None else (x.clamp(-self.clip, self.clip) for x in qkv)
        return rotate(self.q_norm(q), rotation), rotate(self.k_norm(k), rotation), v

    @property
    def heads(self) -> int:
        return len(stored_weight(self.maps["out"])) // self.d_head

    @property
    def kv_heads(self) -> int:
        """How many heads have keys and values of their own."""
        return self.per_head(stored_weight)[1].shape[-2]

    @property
    def w_out(self) -> Tensor:
        """Each head's output matrix: [head, d_head, width]."""
        return weight(self.maps["out"]).unflatten(0, (-1, self.d_head))

    @property
    def neuron_input(self) -> nn.Module:
        """The map whose output goes through the activation function."""
        return self.maps.get("gate", self.maps["up"])
