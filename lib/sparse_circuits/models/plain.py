"""The plain path: whole forward passes of the transformers model, with TransformerLens hooks.

It serves the architectures that the fast path does not, and is the oracle of the tests. Its
"states" are logits already.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.sites import Tape
from ..support.runtime import batch_size, in_batches
from .model import Model


class Plain:
    def __init__(self, model: Model) -> None:
        self.model, self.device = model.in_float32(), model.device
        self.names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.shape[0])]

    @functools.cached_property
    def bridge(self) -> Any:
        return self.model.to_transformer_lens()

    def record(self, ids: Tensor, z: Tape | None) -> Tensor:
        """The logits of `ids` [side, prompt, pos]. `z` gets each layer's head outputs."""
        if z is None:
            return self.model.logits(ids.flatten(0, 1)).unflatten(0, ids.shape[:2])
        logits, cache = self.bridge.run_with_cache(ids.flatten(0, 1), names_filter=self.names)
        z.update(enumerate(cache[name].unflatten(0, ids.shape[:2]) for name in self.names))
        return logits.unflatten(0, ids.shape[:2])

    def patched(self, ids: Tensor, donor: Tensor, masks: np.ndarray) -> Tensor:
        """One prompt's last logits [run, vocab], with the heads of each mask taking donor's z."""

        def work(part: slice) -> Tensor:
            patched = torch.tensor(masks[part], device=donor.device)

            def patch(z: Tensor, hook: Any) -> Tensor:  # [run, pos, head, d_head]
                layer = hook.layer()
                return torch.where(patched[:, layer, None, :, None], donor[layer], z)

            hooks = [(name, patch) for name in self.names]
            logits = self.bridge.run_with_hooks(ids.expand(len(patched), -1), fwd_hooks=hooks)
            return logits[:, -1].clone()

        size = batch_size(donor.device, 8 * len(ids) * self.model.vocab)
        return torch.cat(list(in_batches(work, len(masks), size)))

    def unembed(self, logits: Tensor, columns: Tensor | None = None) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits if columns is None else logits[..., columns]
