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


@dataclass
class State:
    adapter: Adapter
    optimiser: torch.optim.Optimizer
    controller: Controller
    earlier: pd.DataFrame  # the log of the stages before this one
    log: list[dict[str, float]] = field(default_factory=list)  # a row for each finished step

    def save(self, folder: Path) -> None:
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
        way_out = "Restore it, or delete it to train this stage from its start."
        tensors, header = read_tensors(folder / CHECKPOINT, way_out)
        names = {parameter: name for name, parameter in self.adapter.named_parameters()}
        self.adapter.load_state_dict({n: tensors[f"adapter/{n}"] for n in names.values()})
        in_order = (names[p] for group in self.optimiser.param_groups for p in group["params"])
        moments = {
            number: {key: tensors[f"{key}/{name}"] for key in ("step", "exp_avg", "exp_avg_sq")}
            for number, name in enumerate(in_order)
            if header["log"]  # before the first step there are none
        }
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.controller, self.log = Controller(**header["controller"]), header["log"]


def earlier_log(folder: Path | None, stage: int) -> pd.DataFrame:
    """The rows of a folder's log that come before `stage`."""
    try:
        log = pd.read_csv(folder / LOG) if folder else pd.DataFrame()
    except (OSError, ValueError):  # an adapter works without its log
        return pd.DataFrame()
    return log[log["stage"] < stage] if "stage" in log else log


WARMUP = 20  # steps


def make_optimiser(adapter: Adapter, recipe: Recipe) -> torch.optim.Optimizer:
    groups = [{"params": list(adapter.updates.parameters()), "peak": recipe.rate}]
    for gate in adapter.gates:
        for rate, parameters in gate.parameter_groups().items():
            groups.append({"params": parameters, "peak": getattr(recipe, rate)})
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)


def rate_factor(recipe: Recipe, step: int) -> float:
    rising = (step + 1) / min(WARMUP, max(1.0, recipe.steps / 10))
    falling = (recipe.steps - step) / max(1.0, recipe.decay * recipe.steps)
    return min(1.0, rising, falling)


@pydantic.dataclasses.dataclass(frozen=True)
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
    goal = goal_of(recipe)
    objective = Objective(batches.network, state.adapter, recipe, options.recompute)
    first = len(state.log)
    steps = range(first, recipe.steps)
    # Recent steps set the time left: a step that gathers a pool of text takes minutes.
    progress = bar(steps, "Training", initial=first, total=recipe.steps, smoothing=0.1)
    for step in progress:
        started = time.perf_counter()
        multiplier, late_weight = state.controller.pressure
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
        state.controller.update(goal, step, reading)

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
