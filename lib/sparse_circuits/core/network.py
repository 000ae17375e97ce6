"""The fast path: one forward pass for every family, with hooks at the sites of `sites.py`.

Sampling runs it with a key-value cache, which also holds the gate's key term.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Layout, Projections, soft_cap
from .block import Block, Rotation, normalise
from .gates import Gate
from .sites import AXES, Hooks, Sites, compose

EVERY = slice(None)


@dataclass(frozen=True)
class Network:
    tokens: nn.Embedding
    positions: nn.Embedding | None  # where they are learned, and not rotary
    blocks: tuple[Block, ...]
    final_norm: nn.Module
    unembedding: Tensor  # [vocab, width]
    cap: float | None = None  # a soft bound on the logits
    recompute: bool = False  # keep only each layer's input for the backward pass
    to_logits: nn.Module | None = None  # a faster product with the whole unembedding
    is_widened: bool = False  # it computes in float32, on weights in bfloat16

    def run(self, resid: Tensor, layout: Layout, *hooks: Hooks, layers: slice = EVERY) -> Tensor:
        """The normalised final states, from the residual stream [..., pos, width]."""
        rotations, composed = self.rotations(layout.queries), compose(hooks)
        for layer, block in list(enumerate(self.blocks))[layers]:
            forward: Callable[..., Tensor] = block.forward
            if self.recompute:
                forward = functools.partial(checkpoint, forward, use_reentrant=False)
            resid = forward(resid, layout, rotations[layer], Sites(composed, layer))
        at = Sites(composed, len(self.blocks))
        return normalise(self.final_norm, at("final", resid), at, "final_scale")

    def hidden(self, ids: Tensor, *hooks: Hooks, layout: Layout | None = None) -> Tensor:
        """`run`, from token ids [..., pos]."""
        layout = layout or Layout.causal(ids.shape[-1], ids.device)
        return self.run(self.embed(ids, layout.queries), layout, *hooks)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        resid = self.tokens(ids)
        return resid if self.positions is None else resid + self.positions(positions)

    def rotations(self, positions: Tensor) -> list[Rotation]:
        """Each layer's rotary angles for `positions` [batch, pos]."""
        angles: dict[object, Rotation] = {None: None}
        for rotary in filter(None, {block.rotary for block in self.blocks}):
            cos, sin = rotary(self.tokens.weight[:0].to(self.dtype), positions)
            angles[rotary] = cos.unsqueeze(-2), sin.unsqueeze(-2)
        return [angles[block.rotary] for block in self.blocks]

    def unembed(self, hidden: Tensor, columns: Tensor | None = None) -> Tensor:
        """Logits in at least float32, for the whole vocabulary or only the tokens `columns`."""
        exact = torch.promote_types(hidden.dtype, torch.float32)
        rows = self.unembedding if columns is None else self.unembedding[columns]
        hidden = hidden.to(exact).contiguous()  # or torch reads the whole matrix for each prompt
        if self.to_logits and columns is None:
            logits = self.to_logits(hidden)
        elif rows.dtype == exact:
            logits = F.linear(hidden, rows)
        else:  # a part at a time, so that no exact copy of the whole matrix is held
            logits = torch.cat([F.linear(hidden, part.to(exact)) for part in rows.split(8192)], -1)
        return soft_cap(logits, self.cap)

    def with_gates(self, gates: Sequence[Gate]) -> "Network":
        pairs = zip(self.blocks, gates, strict=True)
        return replace(self, blocks=tuple(replace(b, gate=g.to(self.device)) for b, g in pairs))

    def with_maps(self, change: Callable[[int, str, nn.Module], nn.Module]) -> "Network":
        """A view in which each linear map is `change(layer, name, map)`."""
        blocks = tuple(
            replace(block, maps={name: change(layer, name, m) for name, m in block.maps.items()})
            for layer, block in enumerate(self.blocks)
        )
        return replace(self, blocks=blocks)

    @property
    def sites(self) -> list[str]:
        """The names of the sites that this network passes."""
        block = self.blocks[0]
        needs = {
            "gate_logits": block.gate,
            "open": block.gate,
            "attention_output_scale": block.after_attention,
            "mlp_output_scale": block.after_mlp,
        }
        return [site for site in AXES if needs.get(site, block) is not None]

    @property
    def device(self) -> torch.device:
        return self.unembedding.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the residual stream."""
        return torch.float32 if self.is_widened else self.tokens.weight.dtype

    @property
    def width(self) -> int:
        return self.unembedding.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """Layers, and heads in each."""
        return len(self.blocks), self.blocks[0].heads


FREE = -1  # in place of a token that is left to the model
STRIDE = 256  # tokens whose probs are added up together


class KeyValueCache:
    """A hook that adds new positions' projections to those of all earlier ones."""

    def __init__(self, length: int) -> None:
        self.length, self.start = length, 0
        self.stored: dict[tuple[int, str], Tensor] = {}

    def __call__(self, layer: int, fresh: Projections) -> Projections:
        seen = {}
        for name in ("k", "v", "key_term"):
            if (new := getattr(fresh, name)) is not None:
                if self.start == 0:  # each head's keys lie together, where attention reads them
                    shape = (len(new), new.shape[2], self.length, *new.shape[3:])
                    dtype = torch.promote_types(new.dtype, torch.float32) if new.is_cpu else None
                    self.stored[layer, name] = new.new_empty(shape, dtype=dtype).transpose(1, 2)
                seen[name] = self.stored[layer, name][:, : self.start + new.shape[1]]
                seen[name][:, self.start :] = new
        return fresh._replace(**seen)


def _draw(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """Invert the distribution function: first over strides of tokens, then within one."""
    if temperature == 0:
        return logits.argmax(-1)
    probs = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature).exp_()
    strides = F.pad(probs, (0, -probs.shape[1] % STRIDE)).unflatten(1, (-1, STRIDE))
    ends = F.pad(strides.sum(-1).cumsum(-1), (1, 0))
    wanted = uniform * ends[:, -1:]
    stride = torch.searchsorted(ends, wanted).clamp(min=1) - 1
    within = strides.take_along_dim(stride[..., None], 1)[:, 0].cumsum(-1)
    left = (wanted - ends.gather(1, stride)).minimum(within[:, -1:])
    return (STRIDE * stride + torch.searchsorted(within, left))[:, 0]


def _next_logits(network: Network, states: Tensor) -> Tensor:
    """In training's copy, as fast as the weights allow: rounding does a sample no harm."""
    if network.is_widened:
        return network.unembed(states)
    logits = F.linear(states.to(network.unembedding.dtype), network.unembedding)
    return soft_cap(logits.float(), network.cap)


@torch.no_grad()
def sample(
    network: Network,
    prompts: Tensor,
    length: int,
    temperature: float,
    rng: torch.Generator,
    given: int | None = None,
    hooks: Callable[[int], Sequence[Hooks]] = lambda first: (),
    is_cached: bool = True,
) -> tuple[Tensor, Tensor]:
    """Extend `prompts` [batch, pos] to `length` tokens. Also gives the final hidden states.

    After their first `given` tokens, prompts may be padded with FREE. `hooks(first)` are those of
    a pass that starts at position `first`. Unless `is_cached`, every pass starts at 0.
    """
    ids = F.pad(prompts, (0, length - prompts.shape[1]), value=FREE)
    draws = torch.rand(length, len(ids), 1, generator=rng).to(ids.device)
    cache, states = KeyValueCache(length), list[Tensor]()
    for stop in range(given or prompts.shape[1], length + 1):
        layout = Layout.causal(stop, ids.device, first_query=cache.start)
        each: list[Hooks] = [*hooks(cache.start), {"projections": cache}]
        fresh = network.hidden(ids[:, cache.start : stop], *each, layout=layout)
        states = [*states, fresh] if is_cached else [fresh]
        cache.start = stop if is_cached else 0
        if stop < length:
            drawn = _draw(_next_logits(network, states[-1][:, -1]), temperature, draws[stop])
            ids[:, stop] = torch.where(ids[:, stop] == FREE, drawn, ids[:, stop])
    return ids, torch.cat(states, 1)
