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


def _hook_names(bridge: Any) -> list[str]:
    return [f"blocks.{layer}.attn.hook_z" for layer in range(len(bridge.blocks))]


def head_outputs(bridge: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and z [layer, prompt, pos, head, d_head]."""
    names = _hook_names(bridge)
    logits, cache = bridge.run_with_cache(ids, names_filter=names)
    return logits, torch.stack([cache[name] for name in names])


class PlainPair:
    def __init__(self, bridge: Any, device: torch.device, task: Task, pair: Pair) -> None:
        self.bridge, self.pair = bridge, pair
        self.ids = torch.tensor([pair.clean, pair.corrupt], device=device)
        logits, z = head_outputs(bridge, self.ids)
        self.vocab = logits.shape[-1]
        self.judge = Judge(task, [pair], chosen_logits, logits[None, :, -1])
        self.z = z[:, 0], z[:, 1]  # each [layer, pos, head, d_head]

    def states(self, side: int, donor: Tensor, masks: np.ndarray) -> Tensor:
        """The last logits [run, vocab] of the clean (0) or corrupt (1) prompt under each mask."""

        def work(part: slice) -> Tensor:
            patched = torch.tensor(masks[part], device=donor.device)

            def patch(z: Tensor, hook: Any) -> Tensor:  # [run, pos, head, d_head]
                layer = hook.layer()
                return torch.where(patched[:, layer, None, :, None], donor[layer], z)

            ids = self.ids[side].expand(len(patched), -1)
            hooks = [(name, patch) for name in _hook_names(self.bridge)]
            return self.bridge.run_with_hooks(ids, fwd_hooks=hooks)[:, -1].clone()

        size = batch_size(donor.device, 8 * self.ids.shape[1] * self.vocab)
        return torch.cat(list(in_batches(work, len(masks), size)))
