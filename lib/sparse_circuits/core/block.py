"""One layer of a transformer, described by its parts so that it fits every model family.

1. `project` normalises the residual stream, and computes each head's query, key and value.
2. `attend` lets the positions read each other, and gives each head's output z.
3. `finish` adds what the heads write to the residual stream, and then what the MLP writes.

Only step 2 mixes positions. So steps 1 and 3 take tensors with any leading axes, and a method may
put tokens from many different runs through them as one matrix.

A call such as `at("z", x)` lets the hooks of that site read or replace `x`. A sparse model's block
has a *gate*, which sets most attention weights to 0 after the softmax. Besides the scores, a gate
may read a *term* from each query's input and from each key's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .attention import Layout, Projections, attend, ungrouped
from .gates import Gate
from .modules import bias, normalise, stored_weight, weight
from .sites import NO_HOOKS, Sites

Function = Callable[[Tensor], Tensor]
# The cosines and sines of a rotary position embedding, each [..., pos, 1, rotated width].
Rotation = tuple[Tensor, Tensor] | None


def unchanged(x: Tensor) -> Tensor:
    return x


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply a rotary position embedding to queries or keys [..., pos, head, d_head]."""
    if rotation is None:
        return x
    cos, sin = rotation
    # Coordinate i is paired with coordinate i + half. Some families leave a rest unrotated.
    half = cos.shape[-1] // 2
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    cos, sin = cos[..., :half].to(x.dtype), sin[..., :half].to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


@dataclass(frozen=True)
class Block:
    """The modules and settings of one layer."""

    norm1: nn.Module  # before attention
    norm2: nn.Module  # before the MLP
    # The linear maps by name. Attention has "q", "k" and "v", or one fused "qkv", and then "out".
    # The MLP has "up" and "down". A Llama-style MLP also has a map that its family calls "gate",
    # which has nothing to do with the gate of a sparse model.
    maps: dict[str, nn.Module]
    activation: Function  # of the MLP
    d_head: int
    scale: float  # multiplies the attention scores
    # Takes a tensor of the wanted dtype and the positions, and returns cosines and sines.
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    parallel: bool = False  # the MLP reads the layer's input, and not attention's output
    interleaved: bool = False  # "qkv" is laid out [head, qkv, d_head], not [qkv, head, d_head]
    clip: float | None = None  # a hard bound on q, k and v
    cap: float | None = None  # a soft bound on the attention scores
    window: int | None = None  # how many positions a query sees
    q_norm: Function = unchanged  # normalises each head's query
    k_norm: Function = unchanged  # normalises each head's key
    after_attention: nn.Module | None = None  # a norm on what the heads write
    after_mlp: nn.Module | None = None  # a norm on what the MLP writes
    gate: Gate | None = None  # a dense model has none

    def forward(self, resid: Tensor, layout: Layout, rotation: Rotation, at: Sites) -> Tensor:
        """Return the residual stream [..., pos, width] after this layer."""
        resid = at("resid", resid)
        inputs = at("head_inputs", resid)  # a hook may give each head an input of its own
        project = self.project if inputs.ndim == resid.ndim else self.project_apart
        z = self.attend(at("projections", project(inputs, rotation, at)), layout, at)
        return self.finish(resid, at("z", z), at)

    def project(self, resid: Tensor, rotation: Rotation, at: Sites = NO_HOOKS) -> Projections:
        """Return every head's query, key and value for the layer's input [..., width]."""
        x = normalise(self.norm1, resid, at, "attention_scale")
        q, k, v = self._prepare(self.per_head(lambda linear: linear(x)), rotation, at)
        query_term, key_term = self._gate_terms(x, x)
        return Projections(q, k, v, at("query_term", query_term), at("key_term", key_term))

    def project_apart(self, inputs: Tensor, rotation: Rotation, at: Sites) -> Projections:
        """Do as `project`, where each head's q, k and v has its own input [3, head, ..., width]."""
        x, heads = self.norm1(inputs), inputs.shape[1]
        weights, biases = self.per_head(read=weight), self.per_head(read=bias)
        # Where heads share their key and value weights, `ungrouped` gives each a copy.
        qkv = [
            torch.einsum("h...w,whd->...hd", own, ungrouped(w, heads)) + ungrouped(b, heads)
            for own, w, b in zip(x, weights, biases, strict=True)
        ]
        q, k, v = self._prepare(qkv, rotation, at)
        query_term, key_term = self._gate_terms(x[0], x[1])
        if query_term is not None and key_term is not None:
            # These are [head, ..., head]: every head's term for every head's input. Each head keeps
            # the one for its own input, which leaves [..., head].
            query_term, key_term = (t.diagonal(dim1=0, dim2=-1) for t in (query_term, key_term))
        return Projections(q, k, v, query_term, key_term)

    def attend(self, inputs: Projections, layout: Layout, at: Sites = NO_HOOKS) -> Tensor:
        """Return each head's output z, [..., pos, head, d_head]."""
        return attend(inputs, layout.within(self.window), self.gate, self.scale, self.cap, at)

    def finish(self, resid: Tensor, z: Tensor, at: Sites = NO_HOOKS) -> Tensor:
        """Return the layer's output, from its input [..., width] and z [..., head, d_head]."""
        written = self.maps["out"](z.flatten(-2))
        written = normalise(self.after_attention, written, at, "attention_output_scale")
        written = at("attention", written)
        if self.parallel:
            # Add in the order that transformers does: Pythia's large activations show rounding.
            return self.mlp(resid, at) + written + resid
        mid = resid + written
        return mid + self.mlp(mid, at)

    def mlp(self, resid: Tensor, at: Sites = NO_HOOKS) -> Tensor:
        """Return what the MLP writes, for the residual stream [..., width] that it reads."""
        x = normalise(self.norm2, at("mlp_input", resid), at, "mlp_scale")
        neurons = self.activation(at("preactivations", self.neuron_input(x)))
        if "gate" in self.maps:
            neurons = neurons * self.maps["up"](x)
        written = self.maps["down"](at("neurons", neurons))
        return at("mlp", normalise(self.after_mlp, written, at, "mlp_output_scale"))

    def per_head(self, read: Callable[[nn.Module], Tensor]) -> Sequence[Tensor]:
        """Return three tensors [..., head, d_head], for q, k and v, whether fused or not.

        `read` takes a linear map, and returns its output, its weight or its bias.
        """
        if "qkv" not in self.maps:
            return [read(self.maps[name]).unflatten(-1, (-1, self.d_head)) for name in "qkv"]
        fused = read(self.maps["qkv"])
        if self.interleaved:
            return fused.unflatten(-1, (-1, 3, self.d_head)).unbind(-2)
        return fused.unflatten(-1, (3, -1, self.d_head)).unbind(-3)

    def _gate_terms(self, queries: Tensor, keys: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return what the normalised inputs add to the gate's logits, as queries and as keys."""
        if self.gate is None:
            return None, None
        return self.gate.query_term(queries), self.gate.key_term(keys)

    def _prepare(
        self, qkv: Sequence[Tensor], rotation: Rotation, at: Sites
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take q, k and v from the linear maps to the scores: hook, clip, normalise and rotate."""
        q, k, v = (at(site, x) for site, x in zip("qkv", qkv, strict=True))
        if self.clip is not None:
            q, k, v = (x.clamp(-self.clip, self.clip) for x in (q, k, v))
        return rotate(self.q_norm(q), rotation), rotate(self.k_norm(k), rotation), v

    @property
    def heads(self) -> int:
        inputs, _ = stored_weight(self.maps["out"]).shape  # [in, out], and never a copy
        return inputs // self.d_head

    @property
    def w_out(self) -> Tensor:
        """Each head's output matrix, [head, d_head, width]."""
        return weight(self.maps["out"]).unflatten(0, (-1, self.d_head))

    @property
    def neuron_input(self) -> nn.Module:
        """The linear map whose output goes through the activation function."""
        return self.maps.get("gate", self.maps["up"])
