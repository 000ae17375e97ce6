"""Patching with the hooks of other libraries, as a skilled user would write it.

Each peer runs without gradients, and puts a whole layer's variants of all prompts into one batch.
`Lens` uses TransformerLens. `Plain` puts torch's hooks on transformers' GPT-2, and unembeds only
the last position. That is all that nnsight does underneath, so nnsight cannot be faster.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparse_circuits.core.pairs import stack_pairs
from sparse_circuits.models.model import Model, sharing_weights
from sparse_circuits.tasks.task import Task

Place = tuple[str, int]  # "z" or "resid", and a layer
Changes = Mapping[Place, Callable[[Tensor], Tensor]]


class Peer:
    """Its methods take a task whose prompts all have one length, and give arrays like ours."""

    name: str

    def __init__(self, model: Model) -> None:
        self.layers, self.heads = model.shape
        self.device = model.device

    def last_logits(self, ids: Tensor, changes: Changes) -> Tensor:
        """Run `ids` [row, pos], with the value at each place replaced by what its change gives."""
        raise NotImplementedError

    def _metric(self, task: Task, ids: Tensor, changes: Changes, variants: int = 1) -> np.ndarray:
        """Return the logit difference, [variant, prompt]."""
        logits = self.last_logits(ids.repeat(variants, 1), changes)
        answers = torch.tensor([p.answers + p.wrong_answers for p in task.pairs]).to(self.device)
        right, wrong = logits.gather(1, answers.repeat(variants, 1)).T
        return (right - wrong).view(variants, -1).cpu().numpy()

    def _recorded(self, task: Task, ids: Tensor, site: str) -> tuple[np.ndarray, dict[int, Tensor]]:
        """Return the metric of `ids`, and each layer's value at `site`."""
        seen: dict[int, Tensor] = {}
        keep = {(site, n): functools.partial(seen.setdefault, n) for n in range(self.layers)}
        return self._metric(task, ids, keep), seen

    def _effects(self, task: Task, site: str, holds_others: bool = False) -> np.ndarray:
        """Patch each head of "z", or each position of "resid". Return [prompt, layer, part]."""
        (clean, corrupt), _ = stack_pairs(task.pairs, self.device)
        baseline, own = self._recorded(task, clean, site)
        _, twin = self._recorded(task, corrupt, site)
        axis = 2 if site == "z" else 1
        parts = own[0].shape[axis]

        def patch(layer: int, value: Tensor) -> Tensor:
            variants = value.unflatten(0, (parts, -1)).clone()
            for part, variant in enumerate(variants):
                variant.select(axis, part).copy_(twin[layer].select(axis, part))
            return variants.flatten(0, 1)

        def hold(layer: int, _: Tensor) -> Tensor:
            return own[layer].repeat(parts, 1, 1, 1)

        effects = []
        for layer in range(self.layers):
            later = range(layer + 1, self.layers) if holds_others else ()
            changes = {(site, above): functools.partial(hold, above) for above in later}
            changes[site, layer] = functools.partial(patch, layer)
            effects.append(self._metric(task, clean, changes, parts) - baseline)
        return np.stack(effects).transpose(2, 0, 1)

    def patch_heads(self, task: Task) -> np.ndarray:
        return self._effects(task, "z")

    def patch_paths(self, task: Task) -> np.ndarray:
        return self._effects(task, "z", holds_others=True)

    def patch_layers(self, task: Task) -> np.ndarray:
        return self._effects(task, "resid")

    def score(self, task: Task, head: tuple[int, int] | None = None) -> np.ndarray:
        """Return the clean and the corrupt metric, with `head` patched at the last position."""
        (clean, corrupt), _ = stack_pairs(task.pairs, self.device)
        on_twins, twin = self._recorded(task, corrupt, "z")

        def patch(layer: int, index: int, z: Tensor) -> Tensor:
            z[:, -1, index] = twin[layer][:, -1, index]
            return z

        changes = {("z", head[0]): functools.partial(patch, *head)} if head else {}
        return np.concatenate([self._metric(task, clean, changes), on_twins])


class Lens(Peer):
    name = "TransformerLens"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.bridge = model.to_transformer_lens()

    def last_logits(self, ids: Tensor, changes: Changes) -> Tensor:
        points = {"z": "attn.hook_z", "resid": "hook_in"}
        hooks = [
            (f"blocks.{layer}.{points[site]}", lambda value, hook, change=change: change(value))
            for (site, layer), change in changes.items()
        ]
        return self.bridge.run_with_hooks(ids, fwd_hooks=hooks)[:, -1]


class Plain(Peer):
    name = "transformers"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.hf = sharing_weights(model._hf)

    def last_logits(self, ids: Tensor, changes: Changes) -> Tensor:
        def before(site: str, change: Any, _: Any, inputs: tuple[Tensor, ...]) -> Any:
            value, *rest = inputs
            shown = value.unflatten(-1, (self.heads, -1)) if site == "z" else value
            return change(shown).reshape(value.shape), *rest

        with contextlib.ExitStack() as hooks:
            for (site, layer), change in changes.items():
                block = self.hf.transformer.h[layer]
                module = block.attn.c_proj if site == "z" else block
                hook = functools.partial(before, site, change)
                hooks.enter_context(module.register_forward_pre_hook(hook))
            return self.hf(ids, logits_to_keep=1, use_cache=False).logits[:, -1]
