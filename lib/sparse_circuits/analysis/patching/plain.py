"""The plain path: patching with TransformerLens hooks, one whole forward pass for each run.

It serves the architectures that the fast path does not, and is the oracle of the tests.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.hardware import batch_size, in_batches
from ...tasks.pair import Pair
from ...tasks.task import Task
from ..judge import Judge, chosen_logits


class PlainPair:
    def __init__(self, bridge: Any, device: torch.device, task: Task, pair: Pair) -> None:
        self.bridge, self.pair = bridge, pair
        self.names = [f"blocks.{layer}.attn.hook_z" for layer in range(len(bridge.blocks))]
        self.ids = torch.tensor([pair.clean, pair.corrupt], device=device)
        logits, cache = bridge.run_with_cache(self.ids, names_filter=self.names)
        self.vocab = logits.shape[-1]
        self.judge = Judge(task, [pair], chosen_logits, logits[None, :, -1])
        clean, corrupt = torch.stack([cache[name] for name in self.names], 1)
        self.z = clean, corrupt  # each [layer, pos, head, d_head]

    def states(self, side: int, donor: Tensor, masks: np.ndarray) -> Tensor:
        """The last logits [run, vocab] of the clean (0) or corrupt (1) prompt under each mask."""

        def work(part: slice) -> Tensor:
            patched = torch.tensor(masks[part], device=donor.device)

            def patch(z: Tensor, hook: Any) -> Tensor:  # [run, pos, head, d_head]
                layer = hook.layer()
                return torch.where(patched[:, layer, None, :, None], donor[layer], z)

            ids = self.ids[side].expand(len(patched), -1)
            hooks = [(name, patch) for name in self.names]
            return self.bridge.run_with_hooks(ids, fwd_hooks=hooks)[:, -1].clone()

        size = batch_size(donor.device, 8 * self.ids.shape[1] * self.vocab)
        return torch.cat(list(in_batches(work, len(masks), size)))
