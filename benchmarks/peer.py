"""Head patching in TransformerLens as a skilled user would write it: batched, without gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparse_circuits.core.metrics import Pair
from sparse_circuits.core.pairs import stack_pairs


class Peer:
    """One batch of prompts, padded on the right, with the corrupt run's z cached."""

    def __init__(self, bridge: Any, pairs: Sequence[Pair], device: torch.device) -> None:
        self.bridge = bridge
        (self.clean, corrupt), self.last = stack_pairs(pairs, device)
        self.answers = torch.tensor([p.answers + p.wrong_answers for p in pairs], device=device)
        self.names = [f"blocks.{layer}.attn.hook_z" for layer in range(len(bridge.blocks))]
        _, self.cache = bridge.run_with_cache(corrupt, names_filter=self.names)

    def metric(self, logits: Tensor) -> Tensor:
        right, wrong = logits[torch.arange(len(logits)), self.last].gather(1, self.answers).T
        return right - wrong

    def _run(self, hooks: list[Any]) -> np.ndarray:
        return self.metric(self.bridge.run_with_hooks(self.clean, fwd_hooks=hooks)).cpu().numpy()

    def hook_loop(self, heads: Sequence[tuple[int, int]]) -> np.ndarray:
        """Effects [prompt, head]."""

        def patch(z: Tensor, hook: Any, head: int) -> Tensor:
            z[:, :, head] = self.cache[hook.name][:, :, head]
            return z

        runs = [self._run([(self.names[i], functools.partial(patch, head=h))]) for i, h in heads]
        return np.stack(runs, 1) - self._run([])[:, None]
