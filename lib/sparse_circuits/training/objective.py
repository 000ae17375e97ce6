"""The training loss, and the controller that weighs fit against sparsity.

    budget gate:  KL(dense || sparse) + multiplier * log(sum of sigmoid(g))
    paper's gate: cross-entropy       + multiplier * mean of sigmoid(g)

The second is the paper's Lagrangian divided by its multiplier. Gates are hard in the forward
pass and take the gradient of sigmoid(g); the paper's gate adds logistic noise to g first.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import ranks
from ..models.adapters import Adapter
from ..models.attention import Layout, attend, is_open
from ..models.network import Block, Network, Rotation
from .batches import Batch, seed_for
from .recipe import Recipe

FIRST_MULTIPLIER = {"budget": 0.05, "paper": 3.0}  # their penalties differ in scale


class Reading(NamedTuple):
    """What one step measured. Density and loss gap leave the rehearsal rows out."""

    fit: float
    density: float
    loss_gap: float


class Objective(nn.Module):
    """This process's part of a batch's loss. The parts' mean is the loss of the whole batch."""

    def __init__(self, dense: Network, adapter: Adapter, recipe: Recipe, recompute: bool) -> None:
        super().__init__()
        self.adapter, self.recipe, self.recompute = adapter, recipe, recompute
        self.network, self.heads = adapter.attached(dense), math.prod(dense.shape)
        rank, self.processes = ranks.world()
        self.mine = slice(rank, None, self.processes)

    def _open(self, gate_logits: Tensor, noise_seed: int) -> Tensor:
        if self.recipe.gate == "paper":  # drawn for the whole batch, however it is dealt out
            rng = torch.Generator(gate_logits.device).manual_seed(noise_seed)
            shape = (self.recipe.batch, *gate_logits.shape[1:])
            uniform = torch.rand(shape, generator=rng, device=gate_logits.device)
            gate_logits = gate_logits + uniform[self.mine].logit(eps=1e-7)
        soft = gate_logits.sigmoid()
        return soft + (is_open(gate_logits).to(soft.dtype) - soft).detach()

    def _layer(
        self, block: Block, resid: Tensor, layout: Layout, rotation: Rotation, noise_seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's output, its expected open attention edges, and each row's open ones."""
        opener = functools.partial(self._open, noise_seed=noise_seed)
        z, _, logits = attend(block.project(resid, rotation), layout, block.gate, opener=opener)
        assert logits is not None
        return block.finish(resid, z), logits.sigmoid().sum(), is_open(logits).sum((1, 2, 3))

    def forward(self, batch: Batch, multiplier: float, step: int) -> tuple[Tensor, Tensor]:
        """The loss to differentiate, and the whole batch's `Reading` as a tensor."""
        network, recipe = self.network, self.recipe
        ids, positions, weights, teacher = (part[self.mine] for part in batch[:4])
        layout = Layout.packed(positions)
        resid, rotation = network.embed(ids, positions), network.rotation(positions)
        run = self._layer
        if self.recompute:
            run = functools.partial(checkpoint, run, use_reentrant=False)
        expected, opened = torch.zeros(2, device=ids.device)
        for layer, block in enumerate(network.blocks):
            noise_seed = seed_for(recipe.seed, "noise", step, layer)
            resid, soft, hard = run(block, resid, layout, rotation, noise_seed)
            expected, opened = expected + soft, opened + hard

        with torch.autocast(ids.device.type, enabled=False):
            ours, theirs = (
                (network.unembed(states, batch.columns) + batch.offsets).log_softmax(-1)
                for states in (network.final_norm(resid), teacher)
            )  # [row, pos, column]
        following = torch.searchsorted(batch.columns, ids.roll(-1, 1))[..., None]
        has_next = positions.roll(-1, 1) > 0
        entropy, dense_entropy = (-x.gather(-1, following)[..., 0] for x in (ours, theirs))
        if recipe.gate == "paper":
            # A rehearsed sentence's end has no next token, so the dense output stands in for it.
            errors = torch.where(has_next, entropy, -(theirs.exp() * ours).sum(-1))
        else:
            errors = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
        fit = (errors * weights).sum() / batch.weights.sum()

        is_text = (torch.arange(recipe.batch, device=ids.device) < recipe.text_rows)[self.mine]
        pairs = self.heads * recipe.context * (recipe.context + 1) / 2
        density = (opened * is_text).sum() / (recipe.text_rows * pairs)
        gap = ((entropy - dense_entropy) * has_next * is_text[:, None]).sum()
        gap = gap / (recipe.text_rows * (recipe.context - 1))
        totals = ranks.total(torch.stack([fit, density, gap, expected]))
        # Dividing by the detached total gives the gradient of log(total).
        scale = recipe.batch * pairs if recipe.gate == "paper" else totals[3].clamp(min=1e-6)
        return (fit + multiplier * expected / scale) * self.processes, totals[:3]


@dataclass
class Controller:
    """Moves the multiplier so that the density follows its schedule, or the loss gap holds.

    It is proportional-integral in the multiplier's logarithm. The integral alone is GECO's
    update; the proportional part damps the swings that it makes on batches this small.
    """

    integral: float
    error: float = 0.0  # smoothed; positive where the model should get sparser
    first_density: float | None = None

    @property
    def multiplier(self) -> float:
        return math.exp(self.integral + 3 * self.error)

    def target(self, recipe: Recipe, step: int) -> float:
        if recipe.density is None:
            return recipe.loss_gap or 0.0
        start = self.first_density or recipe.density
        done = min(1.0, (step + 1) / max(1.0, recipe.ramp * recipe.steps))
        return start * (recipe.density / start) ** done

    def update(self, recipe: Recipe, step: int, reading: Reading) -> None:
        if self.first_density is None:
            self.first_density = reading.density
        target = self.target(recipe, step)
        if recipe.density is None:
            error = 4 * (target - reading.loss_gap)
        else:
            error = math.log(max(reading.density, 1e-9) / target)
        self.error += 0.2 * (max(-0.5, min(0.5, error)) - self.error)
        self.integral = max(-9.0, min(5.0, self.integral + 0.1 * self.error))
