"""The plain path: patching with TransformerLens hooks, one whole forward pass for each run.

It serves the architectures that the fast path does not, and is the oracle of the tests.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.hardware import batch_size, in_batches
from ...tasks.task import Pair, Task


class PlainPair:
    def __init__(self, bridge: Any, device: torch.device, task: Task, pair: Pair) -> None:
        self.bridge, self.task, self.pair = bridge, task, pair
        self.names = [f"blocks.{layer}.attn.hook_z" for layer in range(len(bridge.blocks))]
        self.ids = torch.tensor([pair.clean, pair.corrupt], device=device)
        logits, cache = bridge.run_with_cache(self.ids, names_filter=self.names)
        self.vocab = logits.shape[-1]
        self.metrics = self._metric(logits)
        clean, corrupt = torch.stack([cache[name] for name in self.names], 1)
        self.z = clean, corrupt  # each [layer, pos, head, d_head]

    def _metric(self, logits: Tensor) -> np.ndarray:
        return self.task.from_logits(self.pair, logits[:, -1].cpu().double()).numpy()

    def run(self, side: int, donor: Tensor, masks: np.ndarray) -> np.ndarray:
        """The metric of the clean (0) or corrupt (1) prompt under each mask [layer, head]."""

        def work(part: slice) -> np.ndarray:
            patched = torch.tensor(masks[part], device=donor.device)

            def patch(z: Tensor, hook: Any) -> Tensor:  # [run, pos, head, d_head]
                layer = hook.layer()
                return torch.where(patched[:, layer, None, :, None], donor[layer], z)

            ids = self.ids[side].expand(len(patched), -1)
            hooks = [(name, patch) for name in self.names]
            return self._metric(self.bridge.run_with_hooks(ids, fwd_hooks=hooks))

        size = batch_size(donor.device, 8 * self.ids.shape[1] * self.vocab)
        return np.concatenate(list(in_batches(work, len(masks), size)))
