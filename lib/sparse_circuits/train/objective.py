"""The training loss.

    budget gate:  KL(dense || sparse) + multiplier * log(sum of sigmoid(g))
    paper's gate: cross-entropy       + multiplier * mean of sigmoid(g)

The second is the paper's Lagrangian divided by its multiplier. Gates are hard in the forward
pass and take the gradient of sigmoid(g); the paper's gate adds logistic noise to g first.
In a long row, the attention edges of the late tokens count with a weight of their own, so that
those tokens can be held to their own budget. `Controller` moves the multiplier and that weight.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.attention import Layout
from ..core.network import Network
from ..core.sites import Hooks
from ..models.adapter import Adapter
from ..support import ranks
from .data import Batch, seed_for
from .recipe import Recipe

EMPHASIS_FLOOR = 0.05  # nats added to each token's loss, so that easy tokens keep some weight


class Reading(NamedTuple):
    """What one step measured. All but the fit leave the rehearsal rows out."""

    fit: float
    density: float  # among the early tokens
    loss_gap: float
    early_edges: float  # open attention edges for each early token
    late_edges: float  # the same for each late token, or 0 if there are none


class TrainingGates:
    """Hooks that give hard gates a gradient, and count each token's open attention edges."""

    def __init__(self, recipe: Recipe, rows: Tensor, step: int) -> None:
        self.recipe, self.rows, self.step = recipe, rows, step
        self.expected: dict[int, Tensor] = {}  # by layer: the sum of sigmoid(g), [row, pos]
        self.opened: dict[int, Tensor] = {}  # by layer: the count of open gates, [row, pos]

    @property
    def hooks(self) -> Hooks:
        return {"gate_logits": self.read, "open": self.straight_through}

    def read(self, layer: int, logits: Tensor) -> Tensor:
        self.soft = logits.sigmoid()
        self.expected[layer] = self.soft.sum((1, 3))
        self.opened[layer] = (logits > 0).sum((1, 3))
        if self.recipe.gate_class.is_noisy:  # drawn for the whole batch, however it is dealt out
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

    def terms(self, batch: Batch, rows: range, step: int, late_weight: float = 1.0) -> Tensor:
        """What `rows` add to each field of the batch's `Reading`, and last to its penalty's sum."""
        terms = []
        for length, alike in itertools.groupby(rows, self.recipe.lengths.__getitem__):
            places = torch.tensor(list(alike), device=batch.ids.device)
            terms.append(self._terms(batch, places, length, step, late_weight))
        return torch.stack(terms).sum(0)

    def _terms(
        self, batch: Batch, rows: Tensor, length: int, step: int, late_weight: float
    ) -> Tensor:
        network, recipe = self.network, self.recipe
        ids, positions, weights, teacher = (part[rows, :length] for part in batch[:4])
        gates = TrainingGates(recipe, rows, step)
        student = network.hidden(ids, gates.hooks, layout=Layout.joined(positions))
        ours, theirs = (
            (network.unembed(states, batch.columns) + batch.offsets).log_softmax(-1)
            for states in (student, teacher)
        )  # [row, pos, column]
        following = torch.searchsorted(batch.columns, ids.roll(-1, 1))[..., None]
        has_next = positions.roll(-1, 1) > 0
        entropy, dense_entropy = (-x.gather(-1, following)[..., 0] for x in (ours, theirs))
        if not recipe.gate_class.distils:
            # The end of a row or sentence has no next token, so the dense output stands in for it.
            errors = torch.where(has_next, entropy, -(theirs.exp() * ours).sum(-1))
        else:
            errors = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
        stress = (errors.detach() + EMPHASIS_FLOOR) ** recipe.emphasis
        fit = (errors * weights * stress / stress.mean(1, keepdim=True)).sum() / batch.weights.sum()

        is_text, is_late = (rows < recipe.text_rows)[:, None], positions >= recipe.short
        lengths = batch.weights[: recipe.text_rows].sum(1)
        gap = ((entropy - dense_entropy) * has_next * is_text).sum() / (lengths - 1).sum()

        opened = sum(gates.opened.values()) * (is_text & (weights > 0))
        early, late = (opened * ~is_late).sum(), (opened * is_late).sum()
        early_tokens = lengths.clamp(max=recipe.short)
        density = early / (self.heads * (early_tokens * (early_tokens + 1) / 2).sum())
        early_edges = early / early_tokens.sum()
        late_edges = late / (lengths - early_tokens).sum().clamp(min=1)

        counts = ((weights > 0) | ~is_text) * torch.where(is_late, late_weight, 1.0)
        expected = (sum(gates.expected.values()) * counts).sum()
        return torch.stack([fit, density, gap, early_edges, late_edges, expected])

    def backward(
        self, batch: Batch, multiplier: float, step: int, parts: int = 1, late_weight: float = 1.0
    ) -> Reading:
        """Give the adapter the whole batch's gradient. Each process runs its rows in `parts`."""
        recipe, (process, processes) = self.recipe, ranks.world()
        own = range(process, recipe.batch, processes)
        mine = [own[part::parts] for part in range(min(parts, len(own)))]  # long rows are spread
        totals = None
        if parts > 1:  # the penalty's gradient depends on the whole batch, so that is counted first
            with torch.no_grad():
                each = [self.terms(batch, rows, step, late_weight) for rows in mine]
            totals = ranks.total(torch.stack(each).sum(0))
        pairs = self.heads * sum(length * (length + 1) / 2 for length in recipe.lengths)
        self.adapter.zero_grad()
        for rows in mine:
            terms = self.terms(batch, rows, step, late_weight)
            totals = ranks.total(terms) if totals is None else totals
            # Dividing by the detached total gives the gradient of log(total).
            scale = totals[-1].clamp(min=1e-6) if recipe.gate_class.has_log_penalty else pairs
            (terms[0] + multiplier * terms[-1] / scale).backward()
        for parameter in self.adapter.parameters() if processes > 1 else ():
            assert parameter.grad is not None
            parameter.grad = ranks.total(parameter.grad)
        assert totals is not None
        return Reading(*totals[:-1].tolist())


LATE_BOUND = 1.5  # on the late weight's integral, so that neither kind of token is ever ignored


def _smoothed(before: float, error: float) -> float:
    return before + 0.2 * (max(-0.5, min(0.5, error)) - before)


@dataclass
class Controller:
    """The controller that weighs fit against sparsity.

    It moves the multiplier so that the density follows its schedule, or the loss gap holds. Under
    a density, it also moves the late tokens' weight, so that each has `late_budget` times as many
    open attention edges as an early token.

    Both are proportional-integral in their logarithm. The integral alone is GECO's update; the
    proportional part damps the swings that it makes on batches this small.
    """

    integral: float
    error: float = 0.0  # smoothed; positive where the model should get sparser
    first_density: float | None = None
    late_integral: float = 0.0
    late_error: float = 0.0  # smoothed; positive where late tokens are over their budget

    @classmethod
    def after(cls, stages: list[dict[str, Any]], recipe: Recipe) -> "Controller":
        """A controller that starts where the last of a card's `stages` ended."""
        last = stages[-1] if stages else {}
        integral = last.get("log_multiplier", math.log(recipe.gate_class.first_multiplier))
        late = last.get("log_late_weight", 0.0) if recipe.density else 0.0
        return cls(integral, late_integral=late)

    @property
    def multiplier(self) -> float:
        return math.exp(self.integral + 3 * self.error)

    @property
    def late_weight(self) -> float:
        return math.exp(self.late_integral + 3 * self.late_error)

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
        self.error = _smoothed(self.error, error)
        self.integral = max(-9.0, min(5.0, self.integral + 0.1 * self.error))

        if recipe.density is not None and reading.early_edges and reading.late_edges:
            excess = reading.late_edges / (recipe.late_budget * reading.early_edges)
            self.late_error = _smoothed(self.late_error, math.log(excess))
            moved = self.late_integral + 0.05 * self.late_error
            self.late_integral = max(-LATE_BOUND, min(LATE_BOUND, moved))
