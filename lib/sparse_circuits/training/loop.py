"""The training loop."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic.dataclasses import dataclass
from torch import nn

from .. import ranks
from ..checks import Count, Whole
from ..errors import InputError
from ..models.adapters import Adapter
from ..progress import bar
from .batches import Batches
from .checkpoints import State
from .objective import Objective
from .recipe import Recipe

WARMUP = 20  # steps


def make_optimiser(adapter: Adapter, recipe: Recipe) -> torch.optim.Optimizer:
    gates = list(adapter.gates.parameters())
    groups = [
        {"params": list(adapter.updates.parameters()), "peak": recipe.rate},
        {"params": [p for p in gates if p.ndim != 2], "peak": recipe.scalar_rate},
        {"params": [p for p in gates if p.ndim == 2], "peak": recipe.vector_rate},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)


def rate_factor(recipe: Recipe, step: int) -> float:
    rising = (step + 1) / min(WARMUP, max(1.0, recipe.steps / 10))
    falling = (recipe.steps - step) / max(1.0, recipe.decay * recipe.steps)
    return min(1.0, rising, falling)


@dataclass(frozen=True)
class Options:
    """How a run is carried out. None of these changes what it learns."""

    checkpoint_every: Count = 25
    validate_every: Whole = 0
    recompute: bool = False
    accumulate: Count = 1


def train(
    state: State,
    batches: Batches,
    folder: Path,
    options: Options,
    validate: Callable[[], dict[str, float]],
) -> None:
    """Run the steps that `state` has not yet done."""
    recipe = batches.recipe
    objective = Objective(batches.network, state.adapter, recipe, options.recompute)
    first = len(state.log)
    steps = range(first, recipe.steps)
    # Recent steps set the time left: a step that gathers a pool of text takes minutes.
    progress = bar(steps, "Training", initial=first, total=recipe.steps, smoothing=0.1)
    for step in progress:
        started = time.perf_counter()
        multiplier, late_weight = state.controller.multiplier, state.controller.late_weight
        batch = batches[step]
        reading = objective.backward(batch, multiplier, step, options.accumulate, late_weight)
        norm = nn.utils.clip_grad_norm_(state.adapter.parameters(), 1.0)
        if not math.isfinite(sum(reading) + norm.item()):
            raise InputError(
                f"The loss or its gradient stopped being finite at step {step + 1}. The last good "
                f"checkpoint in {folder} is untouched. Start a new folder, at a lower rate."
            )
        for group in state.optimiser.param_groups:
            group["lr"] = group["peak"] * rate_factor(recipe, step)
        state.optimiser.step()
        state.controller.update(recipe, step, reading)

        state.log.append(
            {
                "stage": batches.stage + 1,
                "step": step + 1,
                **reading._asdict(),
                "target": state.controller.target(recipe, step),
                "multiplier": multiplier,
                "late_weight": late_weight,
                "seconds": time.perf_counter() - started,
            }
        )
        progress.set_postfix_str(f"density {reading.density:.2%}, fit {reading.fit:.2f}", False)
        if options.validate_every and (step + 1) % options.validate_every == 0:
            state.log[-1] |= validate()
        is_due = (step + 1) % options.checkpoint_every == 0 or step + 1 == recipe.steps
        if is_due and ranks.is_first():
            state.save(folder)
