"""The forward pass of a whole transformer, with hooks.

1. `embed` turns token ids into the residual stream.
2. `run` passes that through each `Block` and the final norm. We call the result the *states*.
3. `unembed` turns states into logits. It is a step of its own, because most methods need only a
   few tokens' logits at the last position, and the whole vocabulary is costly.

A `Network` owns no weights. It points to the modules of a model that was loaded elsewhere, so a
changed view of it, such as one with gates, is cheap to make. `Hooks` map the name of a place in
the pass to a function that reads or replaces the value there.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Layout, soft_cap
from .block import Block, Function, Rotation
from .gates import Gate
from .modules import normalise
from .sites import AXES, Hooks, Sites, compose

EVERY = slice(None)
TOKENS_WIDENED_AT_ONCE = 8192  # rows of a bfloat16 unembedding that are converted together


@dataclass(frozen=True)
class Network:
    """The modules of a transformer, in the order in which they run."""

    tokens: nn.Embedding
    positions: nn.Embedding | None  # None if positions are rotary, and not learned
    blocks: tuple[Block, ...]
    final_norm: nn.Module
    unembedding: Tensor  # [vocab, width]
    cap: float | None = None  # a soft bound on the logits
    recompute: bool = False  # save memory: keep only each layer's input for the backward pass
    to_logits: Function | None = None  # a faster way to multiply by the whole unembedding
    is_widened: bool = False  # it computes in float32, though its weights are kept in bfloat16

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the residual stream [..., pos, width] for token ids [..., pos]."""
        resid = self.tokens(ids)
        return resid if self.positions is None else resid + self.positions(positions)

    def run(self, resid: Tensor, layout: Layout, *hooks: Hooks, layers: slice = EVERY) -> Tensor:
        """Return the states [..., pos, width] for a residual stream of that shape.

        `layout` holds the position of each query and key, and the attention mask. With
        `layers=slice(5, None)`, `resid` is the input of layer 5, and those below are skipped.
        """
        rotations, composed = self.rotations(layout.queries), compose(hooks)
        for layer, block in list(enumerate(self.blocks))[layers]:
            forward: Callable[..., Tensor] = block.forward
            if self.recompute:
                forward = functools.partial(checkpoint, forward, use_reentrant=False)
            resid = forward(resid, layout, rotations[layer], Sites(composed, layer))
        at = Sites(composed, len(self.blocks))
        return normalise(self.final_norm, at("final", resid), at, "final_scale")

    def hidden(self, ids: Tensor, *hooks: Hooks, layout: Layout | None = None) -> Tensor:
        """Return the states for token ids [..., pos]: `embed`, and then `run`."""
        layout = layout or Layout.causal(ids.shape[-1], ids.device)
        return self.run(self.embed(ids, layout.queries), layout, *hooks)

    def unembed(self, states: Tensor, columns: Tensor | None = None) -> Tensor:
        """Return logits in at least float32: of every token, or only of the ids in `columns`."""
        exact = torch.promote_types(states.dtype, torch.float32)
        rows = self.unembedding if columns is None else self.unembedding[columns]
        states = states.to(exact).contiguous()  # or torch reads the whole matrix for each prompt
        if self.to_logits and columns is None:
            logits = self.to_logits(states)
        elif rows.dtype == exact:
            logits = F.linear(states, rows)
        else:
            # Convert a part at a time, so that no float32 copy of the whole matrix is held.
            parts = rows.split(TOKENS_WIDENED_AT_ONCE)
            logits = torch.cat([F.linear(states, part.to(exact)) for part in parts], -1)
        return soft_cap(logits, self.cap)

    def rotations(self, positions: Tensor) -> list[Rotation]:
        """Return each layer's rotary cosines and sines for `positions` [batch, pos]."""
        like = self.tokens.weight[:0].to(self.dtype)  # an empty tensor that shows the dtype
        # Most layers share one rotary embedding, so each distinct one is computed once.
        angles: dict[object, Rotation] = {None: None}
        for block in self.blocks:
            if block.rotary is not None and block.rotary not in angles:
                cos, sin = block.rotary(like, positions)
                angles[block.rotary] = cos.unsqueeze(-2), sin.unsqueeze(-2)
        return [angles[block.rotary] for block in self.blocks]

    def with_gates(self, gates: Sequence[Gate]) -> "Network":
        """Return a sparse view: each layer gets a gate, which sets most attention weights to 0."""
        pairs = zip(self.blocks, gates, strict=True)
        blocks = tuple(replace(block, gate=gate.to(self.device)) for block, gate in pairs)
        return replace(self, blocks=blocks)

    def with_maps(self, change: Callable[[int, str, Any], Any]) -> "Network":
        """Return a view in which each linear map of the blocks is `change(layer, name, map)`."""
        blocks = []
        for layer, block in enumerate(self.blocks):
            maps = {name: change(layer, name, linear) for name, linear in block.maps.items()}
            blocks.append(replace(block, maps=maps))
        return replace(self, blocks=tuple(blocks))

    @property
    def sites(self) -> list[str]:
        """The names of the places where a hook can act in this network."""
        block, absent = self.blocks[0], set[str]()
        if block.gate is None:
            absent |= {"gate_logits", "open"}
        # Some gates read a number from each token's input, its term. An empty input shows which do.
        no_tokens = self.tokens.weight[:0]
        if block.gate is None or block.gate.query_term(no_tokens) is None:
            absent |= {"query_term", "key_term"}
        if block.after_attention is None:
            absent.add("attention_output_scale")
        if block.after_mlp is None:
            absent.add("mlp_output_scale")
        return [site for site in AXES if site not in absent]

    @property
    def device(self) -> torch.device:
        return self.unembedding.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the residual stream."""
        return torch.float32 if self.is_widened else self.tokens.weight.dtype

    @property
    def width(self) -> int:
        """The size of the residual stream, which TransformerLens calls d_model."""
        return self.unembedding.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of layers, and the number of heads in each."""
        return len(self.blocks), self.blocks[0].heads
