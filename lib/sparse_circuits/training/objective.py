"""The training loss, and the controller that weighs fit against sparsity.

    budget gate:  KL(dense || sparse) + multiplier * log(sum of sigmoid(g))
    paper's gate: cross-entropy       + multiplier * mean of sigmoid(g)

The second is the paper's Lagrangian divided by its multiplier. Gates are hard in the forward
pass and take the gradient of sigmoid(g); the paper's gate adds logistic noise to g first.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ranks
from ..models.adapters import Adapter
from ..models.attention import Layout
from ..models.network import Network
from .batches import Batch, seed_for
from .recipe import Recipe

EMPHASIS_FLOOR = 0.05  # nats added to each token's loss, so that easy tokens keep some weight
FIRST_MULTIPLIER = {"budget": 0.05, "paper": 3.0}  # their penalties differ in scale


class Reading(NamedTuple):
    """What one step measured. Density and loss gap leave the rehearsal rows out."""

    fit: float
    density: float
    loss_gap: float


class TrainingGates:
    """Hooks that give hard gates a gradient, and count each row's open attention edges."""

    def __init__(self, recipe: Recipe, rows: Tensor, is_real: Tensor, step: int) -> None:
        self.recipe, self.rows, self.is_real, self.step = recipe, rows, is_real, step
        self.expected: dict[int, Tensor] = {}  # by layer, as is the next
        self.opened: dict[int, Tensor] = {}  # [row]

    def read(self, layer: int, logits: Tensor) -> Tensor:
        self.soft = logits.sigmoid()
        self.expected[layer] = (self.soft.sum((1, 3)) * self.is_real).sum()
        self.opened[layer] = ((logits > 0).sum((1, 3)) * self.is_real).sum(1)
        if self.recipe.gate == "paper":  # drawn for the whole batch, however it is dealt out
            seed = seed_for(self.recipe.seed, "noise", self.step, layer)
            rng = torch.Generator(logits.device).manual_seed(seed)
            shape = (self.recipe.batch, *logits.shape[1:])
            uniform = torch.rand(shape, generator=rng, device=logits.device)
            logits = logits + uniform[self.rows].logit(eps=1e-7)
            self.soft = logits.sigmoid()
        return logits

    def straight_through(self, layer: int, hard: Tensor) -> Tensor:
        return self.soft + (hard.to(self.soft.dtype) - self.soft).detach()


class Objective:
    def __init__(self, dense: Network, adapter: Adapter, recipe: Recipe, recompute: bool) -> None:
        self.adapter, self.recipe, self.heads = adapter, recipe, math.prod(dense.shape)
        self.network = replace(adapter.attached(dense), recompute=recompute)

    def terms(self, batch: Batch, rows: Tensor, step: int) -> Tensor:
        """What `rows` add to the batch's fit, density, loss gap and expected open edges."""
        network, recipe = self.network, self.recipe
        ids, positions, weights, teacher = (part[rows] for part in batch[:4])
        is_text = rows < recipe.text_rows
        gates = TrainingGates(recipe, rows, (weights > 0) | ~is_text[:, None], step)
        student = network.hidden(
            ids, Layout.packed(positions), gate_logits=gates.read, open=gates.straight_through
        )
        ours, theirs = (
            (network.unembed(states, batch.columns) + batch.offsets).log_softmax(-1)
            for states in (student, teacher)
        )  # [row, pos, column]
        following = torch.searchsorted(batch.columns, ids.roll(-1, 1))[..., None]
        has_next = positions.roll(-1, 1) > 0
        entropy, dense_entropy = (-x.gather(-1, following)[..., 0] for x in (ours, theirs))
        if recipe.gate == "paper":
            # The end of a row or sentence has no next token, so the dense output stands in for it.
            errors = torch.where(has_next, entropy, -(theirs.exp() * ours).sum(-1))
        else:
            errors = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
        stress = (errors.detach() + EMPHASIS_FLOOR) ** recipe.emphasis
        fit = (errors * weights * stress / stress.mean(1, keepdim=True)).sum() / batch.weights.sum()

        lengths = batch.weights[: recipe.text_rows].sum(1)
        pairs = self.heads * (lengths * (lengths + 1) / 2).sum()
        density = (sum(gates.opened.values()) * is_text).sum() / pairs
        gap = ((entropy - dense_entropy) * has_next * is_text[:, None]).sum() / (lengths - 1).sum()
        return torch.stack([fit, density, gap, torch.stack([*gates.expected.values()]).sum()])

    def backward(self, batch: Batch, multiplier: float, step: int, parts: int = 1) -> Reading:
        """Give the adapter the whole batch's gradient. Each process runs its rows in `parts`."""
        recipe, (process, processes) = self.recipe, ranks.world()
        mine = torch.arange(process, recipe.batch, processes, device=batch.ids.device).chunk(parts)
        totals = None
        if parts > 1:  # the penalty's slope depends on the whole batch, so that is counted first
            with torch.no_grad():
                totals = ranks.total(torch.stack([self.terms(batch, r, step) for r in mine]).sum(0))
        pairs = recipe.batch * self.heads * recipe.context * (recipe.context + 1) / 2
        self.adapter.zero_grad()
        for rows in mine:
            terms = self.terms(batch, rows, step)
            totals = ranks.total(terms) if totals is None else totals
            # Dividing by the detached total gives the gradient of log(total).
            scale = pairs if recipe.gate == "paper" else totals[3].clamp(min=1e-6)
            (terms[0] + multiplier * terms[3] / scale).backward()
        for parameter in self.adapter.parameters() if processes > 1 else ():
            assert parameter.grad is not None
            parameter.grad = ranks.total(parameter.grad)
        assert totals is not None
        return Reading(*totals[:3].tolist())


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
