"""A run's folder: whose it is, and what it began from.

`run.json` holds the recipe and the record of the earlier stages, and the checkpoint holds their
weights. So a run resumes whatever has become of the adapter that it began from.
"""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import filelock

from ..core.network import Network
from ..models import sources
from ..models.adapter import CARD, check_base, read_card
from ..models.identity import has_weights
from ..support import ranks
from ..support.atomic import SCRATCH
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.files import check_version, read_json, read_tensors, write_json
from ..support.runtime import say
from .loop import CHECKPOINT
from .recipe import Recipe, migrated

RUN, VERSION, LOCK = "run.json", 3, ".sparse-circuits.lock"
Record = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """What a run began from. The defaults stand for the dense model."""

    init: str | None = None  # the checksum of the adapter's weights
    init_name: str | None = None  # its shipped name, or its folder
    stage: int = 1  # the number of this run
    earlier: list[Record] = field(default_factory=list)  # the stages before it, as on a card


def read_run(folder: Path) -> Record:
    """Return the folder's `run.json` in today's format, or {} if the folder has none."""
    if not (folder / RUN).exists():
        return {}
    run = read_json(folder / RUN)
    check_version(run, VERSION, folder / RUN)
    if run["version"] < 3:
        run["base"] = {"fingerprint": run.get("base")}
    return asdict(Recipe()) | migrated(run, run["version"])


def resumed_settings(run: Record, given: Record) -> Record:
    """Return the `given` settings, and the stored `run`'s value for each that they leave out."""
    if not run:
        return dict(given)
    stored = {each.name: run[each.name] for each in fields(Recipe)}
    if given.get("density") is not None or given.get("loss_gap") is not None:
        del stored["density"], stored["loss_gap"]  # A given target replaces either kind.
    return stored | given


def origin_in(adapter: Path | None) -> Origin:
    """Return the origin of a run that begins from `adapter`, or else from the dense model."""
    if adapter is None:
        return Origin()
    card = read_card(adapter)
    name = adapter.name if adapter.parent == sources.ADAPTERS else str(adapter.resolve())
    stages = card["stages"]
    last = stages[-1].get("number", len(stages)) if stages else 0
    return Origin(card["sha256"], name, last + 1, stages)


def _stages_up_to(checksum: str, adapters: list[Path]) -> list[Record] | None:
    """Return the stages behind the weights with that checksum, if some card still lists them."""
    for card in map(read_card, adapters):
        began_from = [stage.get("init") for stage in card["stages"]] + [card["sha256"]]
        if checksum in began_from:
            return card["stages"][: began_from.index(checksum)]
    return None


def _stored_origin(folder: Path, run: Record, given: Path | None) -> Origin:
    """Return the origin that `run` records. `given` is the adapter that this call names."""
    if "stage" in run:
        return Origin(**{each.name: run[each.name] for each in fields(Origin)})
    if run.get("init") is None:
        return Origin()

    # Version 1 stored only a checksum, so look for a card that lists the earlier stages.
    if (folder / CARD).exists():
        stages = read_card(folder)["stages"][:-1]
        return Origin(run["init"], None, len(stages) + 1, stages)
    shipped = [card.parent for card in sorted(sources.ADAPTERS.glob(f"*/{CARD}"))]
    earlier = _stages_up_to(run["init"], [given, *shipped] if given else shipped)
    if earlier is None:
        say("The card that this run began from is gone, so its own will list only this stage.")
    _, header = read_tensors(folder / CHECKPOINT, "Delete it to train this stage from its start.")
    return Origin(run["init"], None, header["log"][0]["stage"], earlier or [])


def find_origin(folder: Path, run: Record, init: PathLike | None) -> tuple[Origin, Path | None]:
    """Return what the run began from, and the adapter to copy if it has no weights yet."""
    given = None if init is None else sources.adapter_folder(init)
    is_finished = (folder / CARD).exists()

    # A run without weights of its own starts from `init`, or from the adapter that it named.
    if not run or not (is_finished or (folder / CHECKPOINT).exists()):
        init = init or run.get("init_name")
        given = None if init is None else sources.adapter_folder(init)
        if given is None and (init is not None or run.get("init")):
            sources.refuse_retired(init)
            raise InputError(f"init={init} is not an adapter. Give a finished sparsify folder.")
        return origin_in(given), given

    # Any other run keeps its weights. It only has to be the run that this call means.
    origin, other = _stored_origin(folder, run, given), origin_in(given)
    if init is not None and given is None and origin.init is None:
        raise InputError(f"init={init} is not an adapter, and this run had none. Leave it out.")
    if given is None or other.init == origin.init:
        return origin, None

    # `init` has other weights now. That is fine if it is the same adapter, trained further.
    is_successor = origin.earlier and other.earlier[: len(origin.earlier)] == origin.earlier
    if origin.init_name:
        is_same_call = origin.init_name == other.init_name
    else:
        is_same_call = bool(origin.init and (is_successor or not is_finished))
    if not is_same_call:
        raise InputError(
            f"{folder} holds a run with a different recipe: init was "
            f"{origin.init_name or origin.init!r} and is now {other.init_name!r}. Leave init out "
            "to resume it, or choose another folder."
        )
    say(f"{init} has other weights than this run began from. The run keeps its own.")
    return origin, None


def check_same_base(folder: Path, run: Record, network: Network) -> None:
    """Refuse a dense `network` that the run in `folder`, if there is one, did not begin with."""
    if (folder / CARD).exists():
        check_base(folder, network)
    elif run and not has_weights(network, run.get("base") or {}):
        raise InputError(
            f"The run in {folder} was trained on other weights than this model's. Give the model "
            "that it began with to resume it, or choose another folder."
        )


@contextlib.contextmanager
def claim(folder: Path, run: Record, identity: Record, origin: Origin) -> Iterator[None]:
    """Hold the folder for the run with that `identity`, unless it belongs to another."""
    if run:
        found = {"dtype": identity["dtype"]} | run  # Version 1 may not have stored a dtype.
        changes = [
            f"{name} was {found.get(name)!r} and is now {value!r}"
            for name, value in identity.items()
            if name != "base" and found.get(name) != value  # `check_same_base` compares weights
        ]
        if changes:
            raise InputError(
                f"{folder} holds a run with a different recipe: {'; '.join(changes)}. "
                "Repeat the earlier command to resume it, or choose another folder."
            )
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files. Choose a new or empty folder.")

    # The first process takes the lock, clears what a killed run left, and records the run.
    ranks.barrier()
    with contextlib.ExitStack() as held:
        if ranks.is_first():
            try:
                held.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
            except filelock.Timeout:
                raise InputError(f"Another run is training in {folder}. Wait for it.") from None
            for leftover in [*folder.glob(f"{SCRATCH}*/"), *folder.glob(f"base/{SCRATCH}*/")]:
                shutil.rmtree(leftover)
            if not (folder / CARD).exists():  # The record of a finished run stays as it is.
                write_json(folder / RUN, {"version": VERSION, **identity, **asdict(origin)})
        yield
    ranks.barrier()
