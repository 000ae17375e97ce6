"""The fast path: a family-neutral layer loop over a transformers model's leaf modules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .attention import Attention, Layout, Projections, attend
from .gates import Gate

Function = Callable[[Tensor], Tensor]
Rotation = tuple[Tensor, Tensor] | None  # cosines and sines, [..., 1, rotated width]


def weight(linear: nn.Module) -> Tensor:
    """A linear map's weight as [in, out], however the module stores it."""
    stored = linear.get_parameter("weight")
    return stored if isinstance(linear, Conv1D) else stored.T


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
    """One layer. Methods take any leading axes, so rows may come from different runs."""

    norm1: nn.Module
    norm2: nn.Module
    maps: dict[str, nn.Module]  # "qkv", or "q", "k", "v"; "out"; "up", perhaps "gate"; "down"
    activation: Function
    d_head: int
    parallel: bool = False  # the MLP reads the layer's input, not attention's output
    interleaved: bool = False  # "qkv" is laid out [head, qkv, d_head], not [qkv, head, d_head]
    clip: float | None = None  # a bound on q, k and v
    gate: Gate | None = None

    def per_head(self, read: Callable[[nn.Module], Tensor]) -> Sequence[Tensor]:
        """Apply `read` to the input maps, and cut its last axis into q, k, v [head, d_head]."""
        if "qkv" not in self.maps:
            return [read(self.maps[name]).unflatten(-1, (-1, self.d_head)) for name in "qkv"]
        fused = read(self.maps["qkv"])
        if self.interleaved:
            return fused.unflatten(-1, (-1, 3, self.d_head)).unbind(-2)
        return fused.unflatten(-1, (3, -1, self.d_head)).unbind(-3)

    def position(self, qkv: Sequence[Tensor], rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """The step between the linear maps and the scores: clip, then rotate q and k."""
        q, k, v = qkv if self.clip is None else (x.clamp(-self.clip, self.clip) for x in qkv)
        return rotate(q, rotation), rotate(k, rotation), v

    def project(self, resid: Tensor, rotation: Rotation) -> Projections:
        x = self.norm1(resid)
        return self.assemble(self.per_head(lambda linear: linear(x)), x, rotation)

    def assemble(self, qkv: Sequence[Tensor], x: Tensor, rotation: Rotation) -> Projections:
        """Attention's inputs, from the linear maps' outputs and the normalised input `x`."""
        q, k, v = self.position(qkv, rotation)
        if self.gate is None:
            return Projections(q, k, v, None, None)
        return Projections(q, k, v, self.gate.query_term(x), self.gate.key_term(x))

    @property
    def w_out(self) -> Tensor:
        """Each head's output matrix: [head, d_head, width]."""
        return weight(self.maps["out"]).unflatten(0, (-1, self.d_head))

    @property
    def neuron_input(self) -> nn.Module:
        """The map whose output goes through the activation function."""
        return self.maps.get("gate", self.maps["up"])

    def neurons(self, resid: Tensor) -> Tensor:
        x = self.norm2(resid)
        active = self.activation(self.neuron_input(x))
        return active * self.maps["up"](x) if "gate" in self.maps else active

    def mlp(self, resid: Tensor) -> Tensor:
        return self.maps["down"](self.neurons(resid))

    def finish(self, resid: Tensor, z: Tensor) -> Tensor:
        """The layer's output, from its input [..., width] and its heads' z [..., head, d_head]."""
        written = self.maps["out"](z.flatten(-2))
        if self.parallel:  # in transformers' order: Pythia's large activations show the rounding
            return self.mlp(resid) + written + resid
        mid = resid + written
        return mid + self.mlp(mid)


@dataclass(frozen=True)
class Step:
    """What one layer did in a forward pass."""

    projections: Projections
    attention: Attention
    resid: Tensor  # the layer's output


@dataclass(frozen=True)
class Network:
    tokens: nn.Embedding
    positions: nn.Embedding | None  # learned positions, or
    rotary: nn.Module | None  # rotary ones
    blocks: tuple[Block, ...]
    final_norm: nn.Module
    unembedding: Tensor  # [vocab, width]

    @property
    def device(self) -> torch.device:
        return self.unembedding.device

    @property
    def width(self) -> int:
        return self.unembedding.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """Layers, and heads in each."""
        return len(self.blocks), len(self.blocks[0].w_out)

    def with_gates(self, gates: Sequence[Gate]) -> "Network":
        pairs = zip(self.blocks, gates, strict=True)
        return replace(self, blocks=tuple(replace(b, gate=g.to(self.device)) for b, g in pairs))

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        resid = self.tokens(ids)
        return resid if self.positions is None else resid + self.positions(positions)

    def rotation(self, positions: Tensor) -> Rotation:
        """The rotary angles for `positions` [batch, pos]."""
        if self.rotary is None:
            return None
        cos, sin = self.rotary(self.unembedding, positions)
        return cos.unsqueeze(-2), sin.unsqueeze(-2)

    def steps(
        self, ids: Tensor, layout: Layout | None = None, *, need_pattern: bool = False
    ) -> Iterator[Step]:
        """The forward pass on `ids` [batch, pos], a layer at a time."""
        layout = layout or Layout.causal(ids.shape[1], ids.device)
        resid, rotation = self.embed(ids, layout.keys), self.rotation(layout.keys)
        for block in self.blocks:
            projections = block.project(resid, rotation)
            attention = attend(projections, layout, block.gate, need_pattern=need_pattern)
            resid = block.finish(resid, attention.z)
            yield Step(projections, attention, resid)

    def hidden(self, ids: Tensor, layout: Layout | None = None) -> Tensor:
        """The normalised final states, [batch, pos, width]."""
        for step in self.steps(ids, layout):
            resid = step.resid
        return self.final_norm(resid)

    def unembed(self, hidden: Tensor, columns: Tensor | None = None) -> Tensor:
        """Logits in at least float32, for the whole vocabulary or only the tokens `columns`."""
        exact = torch.promote_types(hidden.dtype, torch.float32)
        if columns is None:
            return F.linear(hidden, self.unembedding).to(exact)
        return F.linear(hidden.to(exact), self.unembedding[columns].to(exact))
