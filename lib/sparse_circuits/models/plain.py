"""The plain path: whole forward passes of the transformers model, with TransformerLens's hooks.

It serves the architectures that our own forward pass does not, and the tests use it as an oracle.
It cannot stop before the unembedding, so its "states" are logits already.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.heads import Heads, patched_nodes
from ..core.metrics import Judge
from ..core.pairs import Replacement
from ..core.sweep import Sets
from ..support.errors import InputError
from ..support.runtime import batch_size, in_batches
from .model import Model

BYTES_PER_LOGIT = 8
# The kinds of layer, as transformers names them, that have ordinary attention heads.
WITH_HEADS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def pick_logits(logits: Tensor, columns: Tensor | None = None) -> Tensor:
    """Stand in for the unembedding, where the states are logits."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if columns is None else logits[..., columns]


class Bridge:
    """A model in TransformerLens, which is booted when it is first needed."""

    def __init__(self, model: Model) -> None:
        self.model = model.in_float32()

    @functools.cached_property
    def z_hooks(self) -> list[str]:
        """The name of each layer's hook on its heads' outputs."""
        config = self.model._hf.config.get_text_config()
        names = [f"blocks.{layer}.attn.hook_z" for layer in range(self.model.shape[0])]
        is_uniform = set(getattr(config, "layer_types", None) or ()) <= WITH_HEADS
        if is_uniform and all(self.lens.get_hook_point(name) is not None for name in names):
            return names
        raise InputError(
            f"{self.model.name} (architecture {config.model_type!r}) is a hybrid: not every layer "
            "has attention heads, so they cannot be patched or ranked. score_task works on it."
        )

    @functools.cached_property
    def lens(self) -> Any:
        return self.model.to_transformer_lens()

    def record(self, ids: Tensor, sites: Sequence[str] = ("z",)) -> dict[str, Tensor]:
        """Return the heads' outputs z [layer, prompt, pos, head, d_head] on `ids` [prompt, pos]."""
        names = self.z_hooks
        _, cache = self.lens.run_with_cache(ids.to(self.model.device), names_filter=names)
        return {"z": torch.stack([cache[name] for name in names])}


class PlainHeads(Heads):
    """The heads on the prompt `ids` [pos], patched by hooks in whole forward passes."""

    def __init__(self, judge: Judge, z: Replacement, bridge: Bridge, ids: Tensor) -> None:
        super().__init__(judge, z)
        self.bridge, self.ids = bridge, ids

    def states(self, sets: Sets) -> Tensor:
        masks = torch.tensor(patched_nodes(sets, self.shape), device=self.ids.device)

        def run_batch(batch: slice) -> Tensor:
            patched = masks[batch]  # [run, layer, head]

            def patch(z: Tensor, hook: Any) -> Tensor:  # [run, pos, head, d_head]
                layer = hook.layer()
                return torch.where(patched[:, layer, None, :, None], self.z.ablated[layer], z)

            hooks = [(name, patch) for name in self.bridge.z_hooks]
            ids = self.ids.expand(len(patched), -1)
            return self.bridge.lens.run_with_hooks(ids, fwd_hooks=hooks)[:, -1].clone()

        each = BYTES_PER_LOGIT * len(self.ids) * self.bridge.model.vocab
        size = batch_size(self.ids.device, each)
        return torch.cat(list(in_batches(run_batch, len(masks), size)))[None]
