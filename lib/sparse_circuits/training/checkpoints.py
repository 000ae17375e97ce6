"""A run's state, in one atomically written file.

No random state is stored, because every random draw is seeded by the recipe and the step.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd
import torch

from ..models.adapters import Adapter
from ..storage.files import write_text
from ..storage.tensors import read_tensors, write_tensors
from .controller import Controller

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
