"""The controller that weighs fit against sparsity.

It moves the multiplier so that the density follows its schedule, or the loss gap holds. Under a
density, it also moves the late tokens' weight, so that each has `late_budget` times as many open
attention edges as an early token.

Both are proportional-integral in their logarithm. The integral alone is GECO's update; the
proportional part damps the swings that it makes on batches this small.
"""

import math
from dataclasses import dataclass
from typing import Any

from .objective import Reading
from .recipe import Recipe

FIRST_MULTIPLIER = {"budget": 0.05, "paper": 3.0}  # their penalties differ in scale
LATE_BOUND = 1.5  # on the late weight's integral, so that neither kind of token is ever ignored


def _smoothed(before: float, error: float) -> float:
    return before + 0.2 * (max(-0.5, min(0.5, error)) - before)


@dataclass
class Controller:
    integral: float
    error: float = 0.0  # smoothed; positive where the model should get sparser
    first_density: float | None = None
    late_integral: float = 0.0
    late_error: float = 0.0  # smoothed; positive where late tokens are over their budget

    @classmethod
    def after(cls, stages: list[dict[str, Any]], recipe: Recipe) -> "Controller":
        """A controller that starts where the last of a card's `stages` ended."""
        last = stages[-1] if stages else {}
        integral = last.get("log_multiplier", math.log(FIRST_MULTIPLIER[recipe.gate]))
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
