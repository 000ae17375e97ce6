"""Handing a model to TransformerLens, with its gates as permanent hooks."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.attention import Layout, gated_pattern, ungrouped
from ..core.block import Block
from ..core.gates import HIDDEN
from ..core.network import Network
from ..support.errors import InputError


def _watch(point: Any, keep: Callable[[Tensor], None]) -> None:
    """Show `keep` what leaves a hook point, once every hook that a user adds has had its turn."""

    class Watched(type(point)):  # type: ignore[misc]
        def __call__(self, value: Tensor) -> Tensor:
            keep(value := super().__call__(value))
            return value

    point.__class__ = Watched


class GateHooks:
    """One layer's gate. It remembers the key term, which the key-value cache does not hold."""

    def __init__(self, block: Block, check_length: Callable[[int], None]) -> None:
        assert block.gate is not None
        self.gate, self.check_length = block.gate, check_length
        self.norm = block.norm1  # our own: compatibility mode takes the gain out of theirs
        self.seen: dict[str, Tensor] = {}
        self.key_term: Tensor | None = None

    def attach(self, layer: Any) -> None:
        """Start to watch the inputs and the scores of one of the bridge's layers."""
        points = {
            "resid": layer.ln1.hook_in,
            "query": getattr(layer.attn, "hook_q_input", None),
            "key": getattr(layer.attn, "hook_k_input", None),
            "both": getattr(layer.attn, "hook_attn_in", None),
            "scores": layer.attn.hook_attn_scores,
        }
        for name, point in points.items():
            if point is not None:
                _watch(point, functools.partial(self.seen.__setitem__, name))

    def _term(self, side: str, term: Callable[[Tensor], Tensor | None]) -> Tensor | None:
        """Return a gate's term [batch, pos, head], from what the queries or keys really read."""
        inputs = self.seen.get(side, self.seen.get("both", self.seen["resid"]))
        found = term(self.norm(inputs))
        if found is None or inputs.ndim == 3:
            return found
        # Each head, or each group that shares a key, had an input of its own.
        return ungrouped(found, found.shape[-1]).diagonal(0, -2, -1)

    def close_edges(self, pattern: Tensor, hook: Any) -> Tensor:
        """Replace the dense pattern [batch, head, query, key] by the gated one."""
        scores = self.seen["scores"]
        exact = scores.to(torch.promote_types(scores.dtype, torch.float32))
        visible = exact > HIDDEN
        queries, keys = exact.shape[-2:]
        self.check_length(int(visible[:, 0].any(1).sum(-1).max()))
        query_term = self._term("query", self.gate.query_term)
        key_term = self._term("key", self.gate.key_term)
        self.seen.clear()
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
        gated = gated_pattern(exact.clamp(min=HIDDEN), (query_term, key_term), layout, self.gate)
        return gated.to(pattern.dtype)


def _process_weights(bridge: Any, *args: Any, **options: Any) -> None:
    """Leave the value biases in place: folding them assumes that a pattern's rows sum to 1."""
    type(bridge).process_weights(bridge, *args, **options | {"fold_value_biases": False})


def _check_installs_nothing(config: Any) -> None:
    """Refuse a model for which TransformerLens would run `pip install torchvision` by itself.

    It does so for a model that also reads images or sound, and that can replace the user's torch.
    """
    if config.get_text_config() is config:
        return
    try:
        importlib.import_module("torchvision")
    except (ImportError, RuntimeError):  # the second is from a build for another torch
        raise InputError(
            f"The architecture {config.model_type!r} is multimodal, and TransformerLens needs "
            "torchvision for that. Load a text-only version of the model, or install the "
            "torchvision that fits your torch."
        ) from None


def boot(
    hf: Any, tokenizer: Any, network: Network | None, check_length: Callable[[int], None]
) -> Any:
    """Wrap `hf`, which the bridge rebuilds in place, and add the gates of `network`."""
    from transformer_lens.model_bridge import TransformerBridge  # this import takes seconds

    _check_installs_nothing(hf.config)
    hf.set_attn_implementation("eager")
    # The bridge goes by this name. A file may name a larger model than the part that was loaded.
    hf.config.architectures = [type(hf).__name__]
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
    blocks = () if network is None else network.blocks
    for layer, block in enumerate(blocks):
        if block.gate is not None:
            hooks = GateHooks(block, check_length)
            hooks.attach(bridge.blocks[layer])
            bridge.add_perma_hook(f"blocks.{layer}.attn.hook_pattern", hooks.close_edges)
            bridge.process_weights = functools.partial(_process_weights, bridge)
    return bridge.eval()
