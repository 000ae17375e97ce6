"""Handing a model to TransformerLens, with its gates as permanent hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from ..errors import InputError
from .attention import Layout, gated_pattern
from .block import Block
from .gates import HIDDEN
from .network import Network


class GateHooks:
    """One layer's gate. It remembers the key term, which the key-value cache does not hold."""

    def __init__(self, block: Block, check_length: Callable[[int], None]) -> None:
        assert block.gate is not None
        self.gate, self.norm, self.check_length = block.gate, block.norm1, check_length
        self.key_term: Tensor | None = None

    def read_input(self, resid: Tensor, hook: Any) -> None:
        self.x = self.norm(resid)  # our own norm: compatibility mode takes the gain out of theirs

    def read_scores(self, scores: Tensor, hook: Any) -> None:
        self.scores = scores

    def close_edges(self, pattern: Tensor, hook: Any) -> Tensor:
        exact = self.scores.to(torch.promote_types(self.scores.dtype, torch.float32))
        visible = exact > HIDDEN
        queries, keys = exact.shape[-2:]
        self.check_length(int(visible[:, 0].any(1).sum(-1).max()))
        key_term = self.gate.key_term(self.x)
        if key_term is not None and keys > queries:
            if self.key_term is None or self.key_term.shape[:2] != (len(exact), keys - queries):
                raise InputError(
                    "A sparse model's key-value cache can only be extended in order, by the "
                    "bridge that filled it. Run without the cache."
                )
            key_term = torch.cat([self.key_term, key_term], 1)
        self.key_term = key_term
        # Positions count from a row's first real token, so that left padding changes nothing.
        positions = (visible.any(2)[:, 0].cumsum(-1) - 1).clamp(min=0)
        layout = Layout(positions[:, -queries:], positions, visible)
        terms = (self.gate.query_term(self.x), key_term)
        gated = gated_pattern(exact.clamp(min=HIDDEN), terms, layout, self.gate)
        return gated.to(pattern.dtype)


def _process_weights(bridge: Any, *args: Any, **options: Any) -> None:
    """Value biases stay where they are: folding them assumes that a pattern's rows sum to 1."""
    type(bridge).process_weights(bridge, *args, **options | {"fold_value_biases": False})


def boot(
    hf: Any, tokenizer: Any, network: Network | None, check_length: Callable[[int], None]
) -> Any:
    """Wrap `hf`, which the bridge rebuilds in place, and add the gates of `network`."""
    hf.set_attn_implementation("eager")
    hf.config.architectures = hf.config.architectures or [type(hf).__name__]
    try:
        bridge = TransformerBridge.boot_transformers(
            hf.name_or_path or hf.config.model_type,
            hf_model=hf,
            tokenizer=tokenizer,
            device=hf.device,
            dtype=hf.dtype,
        )
    except (ValueError, NotImplementedError) as error:
        raise InputError(
            f"TransformerLens cannot load the architecture {hf.config.model_type!r}: "
            f"{str(error).splitlines()[0]:.200} Choose another model."
        ) from error
    for layer, block in enumerate(network.blocks if network else ()):
        if block.gate is not None:
            hooks = GateHooks(block, check_length)
            bridge.add_perma_hook(f"blocks.{layer}.ln1.hook_in", hooks.read_input)
            bridge.add_perma_hook(f"blocks.{layer}.attn.hook_attn_scores", hooks.read_scores)
            bridge.add_perma_hook(f"blocks.{layer}.attn.hook_pattern", hooks.close_edges)
            bridge.process_weights = functools.partial(_process_weights, bridge)
    return bridge.eval()
