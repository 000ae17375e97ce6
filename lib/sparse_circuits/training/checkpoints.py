"""A run's folder: whose it is, and its state in one atomically written file.

No random state is stored, because every random draw is seeded by the recipe and the step.
"""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import torch

from .. import ranks
from ..errors import InputError
from ..models import sources
from ..models.adapters import Adapter, read_card
from ..progress import say
from ..storage.files import PathLike, check_version, read_json, write_json, write_text
from ..storage.tensors import read_tensors, write_tensors
from .objective import Controller
from .recipe import Recipe

CHECKPOINT, LOG, RUN = "checkpoint.safetensors", "log.csv", "run.json"
RUN_VERSION = 1


@dataclass
class State:
    adapter: Adapter
    optimiser: torch.optim.Optimizer
    controller: Controller
    earlier: pd.DataFrame | None  # the log of the stages before this one
    log: list[dict[str, float]] = field(default_factory=list)  # a row for each finished step

    def save(self, folder: Path) -> None:
        tensors = {f"adapter/{name}": value for name, value in self.adapter.state_dict().items()}
        for name, parameter in self.adapter.named_parameters():
            for key, value in self.optimiser.state[parameter].items():
                tensors[f"{key}/{name}"] = value
        write_tensors(
            folder / CHECKPOINT, tensors, controller=asdict(self.controller), log=self.log
        )
        log = pd.concat([self.earlier, pd.DataFrame(self.log)])
        write_text(folder / LOG, log.to_csv(index=False, float_format="%.5g"))

    def restore(self, folder: Path) -> None:
        way_out = "Restore it, or delete it to train this stage from its start."
        tensors, header = read_tensors(folder / CHECKPOINT, way_out)
        names = {parameter: name for name, parameter in self.adapter.named_parameters()}
        self.adapter.load_state_dict({n: tensors[f"adapter/{n}"] for n in names.values()})
        in_order = (names[p] for group in self.optimiser.param_groups for p in group["params"])
        moments = {
            number: {key: tensors[f"{key}/{name}"] for key in ("step", "exp_avg", "exp_avg_sq")}
            for number, name in enumerate(in_order)
        }
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.controller, self.log = Controller(**header["controller"]), header["log"]


def starting_adapter(init: PathLike, out: PathLike, rank: int | None) -> Path:
    """The folder of the adapter that the run in `out` continues from.

    When a shipped name passes to better weights, the old ones stay as NAME-early. A run that began
    from those still gives the old name, and finds them by their checksum. A call that was written
    for them is known by its `rank`, if the better weights' is higher and so would refuse it.
    """
    start = sources.adapter_folder(init)
    if start is None:
        raise InputError(f"{init} is not an adapter. Give init a finished sparsify folder.")
    early, run = sources.adapter_folder(f"{init}-early"), Path(out).expanduser() / RUN
    if early is None or start.parent != sources.ADAPTERS:
        return start
    card = read_card(early)
    if run.exists() and read_json(run).get("init") == card["sha256"]:
        say(f"This run began from the weights that are now called {early.name}, and keeps them.")
        return early
    if rank == card["rank"] != read_card(start)["rank"]:
        say(f"{start.name} now has a rank above {rank}, so this run begins from {early.name}.")
        return early
    return start


@contextlib.contextmanager
def claim(folder: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for this run, unless it belongs to another."""
    if (folder / RUN).exists():
        check_version(found := read_json(folder / RUN), RUN_VERSION, folder / RUN)
        # An older run has the defaults of newer settings, and did not record its dtype.
        found = asdict(Recipe()) | {"dtype": identity["dtype"]} | found
        changes = [
            f"{name} was {found.get(name)!r} and is now {value!r}"
            for name, value in identity.items()
            if found.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{folder} holds a run with a different recipe: {'; '.join(changes)}. "
                "Repeat the earlier command to resume it, or choose another folder."
            )
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
    ranks.barrier()
    with contextlib.ExitStack() as held:
        if ranks.is_first():
            try:
                held.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"Another run is training in {folder}. Wait for it.") from None
            for leftover in [*folder.rglob(".partial-*"), *folder.glob(".tmp*")]:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
            write_json(folder / RUN, {"version": RUN_VERSION, **identity})
        yield
    ranks.barrier()
