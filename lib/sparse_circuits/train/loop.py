"""The training loop, and its state in one atomically written file.

No random state is stored, because every random draw is seeded by the recipe and the step.
"""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd
import pydantic
import torch
from torch import nn

from ..core.objective import Controller
from ..models.adapter import Adapter
from ..support import ranks
from ..support.checks import Count, Whole
from ..support.errors import InputError
from ..support.files import read_tensors, write_tensors, write_text
from ..support.runtime import bar
from .data import Batches
from .objective import Objective, goal_of
from .recipe import Recipe

CHECKPOINT, LOG = "checkpoint.safetensors", "log.csv"
WARMUP = 20  # steps over which the learning rates rise, or a tenth of a shorter run
ADAM_BETAS = (0.9, 0.98)
LARGEST_GRADIENT = 1.0  # The gradient is clipped to this norm.


@dataclass
class State:
    """All that changes during training, and so all that a checkpoint holds."""

    adapter: Adapter
    optimiser: torch.optim.Optimizer
    controller: Controller
    earlier: pd.DataFrame  # the log of the stages before this one
    log: list[dict[str, float]] = field(default_factory=list)  # a row for each finished step

    def save(self, folder: Path) -> None:
        """Write the log and the checkpoint into `folder`."""
        tensors = {f"adapter/{name}": value for name, value in self.adapter.state_dict().items()}
        for name, parameter in self.adapter.named_parameters():
            for key, value in self.optimiser.state[parameter].items():
                tensors[f"{key}/{name}"] = value
        log = pd.concat([self.earlier, pd.DataFrame(self.log)])
        write_text(folder / LOG, log.to_csv(index=False, float_format="%.5g"))
        write_tensors(
            folder / CHECKPOINT, tensors, controller=asdict(self.controller), log=self.log
        )

    def restore(self, folder: Path) -> None:
        """Take the weights, the optimiser, the controller and the log from a checkpoint."""
        way_out = "Restore it, or delete it to train this stage from its start."
        tensors, header = read_tensors(folder / CHECKPOINT, way_out)
        names = {parameter: name for name, parameter in self.adapter.named_parameters()}
        self.adapter.load_state_dict({n: tensors[f"adapter/{n}"] for n in names.values()})

        # Adam numbers the parameters in the order of its groups. Before step 1 it has no state.
        moments = {}
        if header["log"]:
            in_order = [names[p] for group in self.optimiser.param_groups for p in group["params"]]
            for number, name in enumerate(in_order):
                keys = ("step", "exp_avg", "exp_avg_sq")
                moments[number] = {key: tensors[f"{key}/{name}"] for key in keys}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.controller, self.log = Controller(**header["controller"]), header["log"]


def earlier_log(folder: Path | None, stage: int) -> pd.DataFrame:
    """Return the rows of a folder's log that come before `stage`."""
    try:
        log = pd.read_csv(folder / LOG) if folder else pd.DataFrame()
    except (OSError, ValueError):  # An adapter works without its log.
        return pd.DataFrame()
    return log[log["stage"] < stage] if "stage" in log else log


def make_optimiser(adapter: Adapter, recipe: Recipe) -> torch.optim.Optimizer:
    """Return Adam for the adapter. Each group's "peak" is its highest learning rate."""
    groups = [{"params": list(adapter.updates.parameters()), "peak": recipe.rate}]
    for gate in adapter.gates:
        for rate, parameters in gate.parameter_groups().items():
            groups.append({"params": parameters, "peak": getattr(recipe, rate)})
    return torch.optim.AdamW(groups, betas=ADAM_BETAS, weight_decay=0.0, fused=True)


def rate_factor(recipe: Recipe, step: int) -> float:
    """Return the share of its peak that a rate has at `step`. It rises, holds, and then falls."""
    rising = (step + 1) / min(WARMUP, max(1.0, recipe.steps / 10))
    falling = (recipe.steps - step) / max(1.0, recipe.decay * recipe.steps)
    return min(1.0, rising, falling)


@pydantic.dataclasses.dataclass(frozen=True)
class Options:
    """How a run is carried out. None of these changes what it learns."""

    checkpoint_every: Count = 25  # steps
    validate_every: Whole = 0  # steps, or 0 for never
    recompute: bool = False  # Run each layer again in the backward pass, to save memory.
    accumulate: Count = 1  # parts in which a batch is run, to save memory


def train(
    state: State,
    batches: Batches,
    folder: Path,
    options: Options,
    validate: Callable[[], dict[str, float]],
) -> None:
    """Run the steps that `state` has not yet done. `validate` gives numbers for the log."""
    recipe = batches.recipe
    goal = goal_of(recipe)
    objective = Objective(batches.network, state.adapter, recipe, options.recompute)
    first = len(state.log)
    steps = range(first, recipe.steps)
    # Recent steps set the time left: a step that gathers a pool of text takes minutes.
    progress = bar(steps, "Training", initial=first, total=recipe.steps, smoothing=0.1)
    for step in progress:
        # Take the gradient. If it is not finite, stop before it reaches the weights.
        started = time.perf_counter()
        multiplier, late_weight = state.controller.pressure
        batch = batches[step]
        reading = objective.backward(batch, multiplier, step, options.accumulate, late_weight)
        norm = nn.utils.clip_grad_norm_(state.adapter.parameters(), LARGEST_GRADIENT)
        if not math.isfinite(sum(reading) + norm.item()):
            raise InputError(
                f"The loss or its gradient stopped being finite at step {step + 1}. The last good "
                f"checkpoint in {folder} is untouched. Start a new folder, at a lower rate."
            )

        # Update the weights, and then the pressure towards sparsity.
        for group in state.optimiser.param_groups:
            group["lr"] = group["peak"] * rate_factor(recipe, step)
        state.optimiser.step()
        state.controller.update(goal, step, reading)

        # Record the step. Validate and save if they are due.
        state.log.append(
            {
                "stage": batches.stage + 1,
                "step": step + 1,
                **reading._asdict(),
                "target": state.controller.target(goal, step),
                "multiplier": multiplier,
                "late_weight": late_weight,
                "bits": 8 * batches.network.unembedding.itemsize,
                "seconds": time.perf_counter() - started,
            }
        )
        progress.set_postfix_str(f"density {reading.density:.2%}, fit {reading.fit:.2f}", False)
        if options.validate_every and (step + 1) % options.validate_every == 0:
            state.log[-1] |= validate()
        is_due = (step + 1) % options.checkpoint_every == 0 or step + 1 == recipe.steps
        if is_due and ranks.is_first():
            state.save(folder)
