"""Connect the loss in `core/objective.py` to a recipe, an adapter and the processes of a run."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.network import Network
from ..core.objective import Batch, Controller, Goal, Loss, Pressure, Reading, add_gradient
from ..models.adapter import Adapter
from ..support import ranks
from .recipe import Recipe
from .seeds import seed_for


def goal_of(recipe: Recipe) -> Goal:
    """Return what the recipe asks of the controller."""
    return Goal(
        density=recipe.density,
        loss_gap=recipe.loss_gap or 0.0,
        ramp_steps=recipe.ramp * recipe.steps,
        late_budget=recipe.late_budget,
    )


def controller_after(stages: list[dict[str, Any]], recipe: Recipe) -> Controller:
    """Return a controller that starts where the last of a card's `stages` ended, if it has any."""
    last = stages[-1] if stages else {}
    integral = last.get("log_multiplier", math.log(recipe.gate_class.first_multiplier))
    late_integral = last.get("log_late_weight", 0.0) if recipe.density else 0.0
    return Controller(integral, late_integral=late_integral)


class Objective:
    """The loss of one recipe, as a function of the adapter's parameters."""

    def __init__(self, dense: Network, adapter: Adapter, recipe: Recipe, recompute: bool) -> None:
        self.adapter, self.recipe = adapter, recipe
        self.student = replace(adapter.attached(dense), recompute=recompute)
        self.loss = Loss(
            gate=recipe.gate_class,
            heads=math.prod(dense.shape),
            lengths=recipe.lengths,
            text_rows=recipe.text_rows,
            early=recipe.short,
            emphasis=recipe.emphasis,
        )

    def backward(
        self, batch: Batch, multiplier: float, step: int, parts: int = 1, late_weight: float = 1.0
    ) -> Reading:
        """Give the adapter the whole batch's gradient. Each process runs its rows in `parts`."""
        # Deal the rows out like cards, so that the long ones are spread evenly.
        process, processes = ranks.world()
        own_rows = range(process, self.recipe.batch, processes)
        groups = [own_rows[part::parts] for part in range(min(parts, len(own_rows)))]

        def uniform(layer: int, shape: torch.Size) -> Tensor:
            device = batch.ids.device
            seed = seed_for(self.recipe.seed, "noise", step, layer)
            rng = torch.Generator(device).manual_seed(seed)
            return torch.rand(shape, generator=rng, device=device)

        self.adapter.zero_grad()
        pressure = Pressure(multiplier, late_weight)
        reading = add_gradient(
            self.student, self.loss, batch, groups, pressure, uniform, ranks.total
        )
        if processes > 1:
            for parameter in self.adapter.parameters():
                assert parameter.grad is not None
                parameter.grad = ranks.total(parameter.grad)
        return reading
