"""`sparsify`: one stage of post-training, in a folder that it can resume from."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from .. import ranks
from ..analysis.quality import measure
from ..analysis.scoring import score_task
from ..errors import InputError, check_count
from ..models import adapters
from ..models.hardware import device_name, matmul_flops
from ..models.loading import load_model
from ..models.model import Model
from ..models.sources import adapter_folder
from ..progress import duration, say
from ..storage.files import PathLike, check_version, read_json, writable_folder, write_json
from ..tasks.loading import load_task
from .batches import POOL, Batches
from .checkpoints import CHECKPOINT, LOG, State
from .loop import make_optimiser, train
from .objective import FIRST_MULTIPLIER, Controller
from .recipe import Recipe, make_recipe

RUN = "run.json"
RUN_VERSION = 1
VALIDATION_SEED = 1000


def sparsify(
    model: Any,
    out: PathLike,
    density: float | None = None,
    *,
    init: PathLike | None = None,
    text: Iterable[str] | PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    checkpoint_every: int = 25,
    recompute: bool = False,
    **settings: Any,
) -> Model:
    """Post-train a dense model to use few attention edges, and return the saved sparse model.

    `settings` are the fields of `Recipe`. `init` is an adapter to continue from. `text` replaces
    text sampled from the model. `recompute` saves memory by activation checkpointing. The same
    call resumes a stopped run, and returns at once from a finished one.
    """
    check_count("checkpoint_every", checkpoint_every)
    start = None if init is None else adapter_folder(init)
    if init is not None and start is None:
        raise InputError(f"{init} is not an adapter. Give init a finished sparsify folder.")
    earlier = adapters.read_card(start) if start else {}
    inherited = {name: earlier[name] for name in ("gate", "gate_bias", "rank") if earlier}
    recipe = make_recipe(inherited | settings | {"density": density})
    for name, value in inherited.items():
        if getattr(recipe, name) != value:
            raise InputError(f"{init} has {name}={value!r}, which a later stage cannot change.")
    if recipe.batch < ranks.world()[1]:
        raise InputError("There are more processes than rows in a batch. Raise batch.")
    folder = writable_folder(out)

    dense = model if isinstance(model, Model) else load_model(model, device=device, dtype=dtype)
    if dense.is_sparse:
        raise InputError(f"{dense.name} is already sparse. Give its dense model, and it as init.")
    dense.check_length(recipe.context)
    if start:
        adapter = adapters.load_adapter(start, dense.network)
    else:
        adapter = adapters.Adapter(
            dense.network, recipe.gate, recipe.gate_bias, recipe.rank, recipe.seed
        )
    stages = earlier.get("stages", [])
    batches = Batches(dense, recipe, text, folder, stage=len(stages))
    identity = {
        "base": adapters.base_fingerprint(dense.network),
        "init": earlier.get("sha256"),
        "text": batches.text_digest,
        **asdict(recipe),
    }
    with _claim(folder, json.loads(json.dumps(identity))):
        if not (folder / adapters.CARD).exists():
            fresh = math.log(FIRST_MULTIPLIER[recipe.gate])
            controller = Controller(stages[-1]["log_multiplier"] if stages else fresh)
            log = pd.read_csv(start / LOG) if start and (start / LOG).exists() else None
            state = State(adapter, make_optimiser(adapter, recipe), controller, log)
            if (folder / CHECKPOINT).exists():
                state.restore(folder)
            _announce(dense, batches, len(state.log))
            train(state, batches, folder, checkpoint_every, recompute)
            if ranks.is_first():
                _save(dense, state, batches, folder, stages)
            ranks.barrier()
        sparse = load_model(folder, base=dense)
        if "quality" not in sparse.card:
            sparse.card["quality"] = sparse.card["stages"][-1]["quality"] = _quality(dense, sparse)
            if ranks.is_first():
                write_json(folder / adapters.CARD, sparse.card)
                for name in (POOL, CHECKPOINT):
                    (folder / name).unlink(missing_ok=True)
    return sparse


@contextlib.contextmanager
def _claim(folder: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for this run, unless it belongs to another."""
    if (folder / RUN).exists():
        found = read_json(folder / RUN)
        check_version(found, RUN_VERSION, folder / RUN)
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
            for leftover in folder.glob(".partial-*"):
                leftover.unlink()
            write_json(folder / RUN, {"version": RUN_VERSION, **identity})
        yield
    ranks.barrier()


def training_flops(blocks: float, unembedding: float, recipe: Recipe, sampled: bool) -> float:
    """Arithmetic of a whole run, from that of one token in the blocks and in the unembedding."""
    learning = blocks * (3 if recipe.rank is None else 2.2)
    teaching = (blocks + sampled * unembedding) / recipe.passes
    return recipe.tokens * (learning + teaching + min(3 * unembedding, 0.15 * blocks))


def _announce(dense: Model, batches: Batches, done: int) -> None:
    recipe, unembedding, sampled = batches.recipe, batches.network.unembedding, batches.rows is None
    flops = training_flops(dense.flops_per_token, 2 * unembedding.numel(), recipe, sampled)
    rate = 0.6 * matmul_flops(dense.device, unembedding.dtype) * ranks.world()[1]
    seconds = (1 - done / recipe.steps) * flops / rate
    aim = f"{recipe.density:.2%} density" if recipe.density else f"a loss gap of {recipe.loss_gap}"
    say(
        f"Training {dense.name} with the {recipe.gate} gate towards {aim}: {recipe.steps:,} steps, "
        f"{recipe.tokens:,} tokens, {flops:.1e} FLOP. Estimated time: {duration(seconds)}."
    )
    if recipe.rehearse:
        say(f"Rehearsing {', '.join(recipe.rehearse)}, which favours those tasks.")
    if done:
        say(f"Resuming after step {done:,}.")


def _quality(dense: Model, sparse: Model) -> dict[str, Any]:
    """For the card: the evaluation text, and rehearsed tasks on prompts that no figure uses."""
    before, after = (measure(model, context=min(64, dense.context)) for model in (dense, sparse))
    accuracy = {
        name: score_task(sparse, load_task(name, sparse, n=64, seed=VALIDATION_SEED)).accuracy
        for name in sparse.card["rehearsed"]
    }
    say(
        f"Density {after.density:.2%}; loss {after.loss:.3f}, against {before.loss:.3f} when dense."
    )
    return asdict(after) | {"dense_loss": before.loss, "accuracy": accuracy}


def _save(
    dense: Model, state: State, batches: Batches, folder: Path, stages: list[dict[str, Any]]
) -> None:
    recipe = batches.recipe
    if dense.source is None:  # a model that came from memory has no other home
        dense._hf.save_pretrained(folder / "base")
        dense.tokenizer.save_pretrained(folder / "base")
    stage = {
        "recipe": asdict(recipe),
        "text": batches.text_digest or "sampled from the dense model",
        "tokens": recipe.tokens,
        "seconds": round(sum(row["seconds"] for row in state.log)),
        "hardware": device_name(dense.device),
        "log_multiplier": state.controller.integral,
    }
    stages = [*stages, stage]
    card = {
        "base": {
            "source": dense.source or "base",
            "revision": dense.revision,
            "fingerprint": adapters.base_fingerprint(dense.network),
        },
        "gate": recipe.gate,
        "gate_bias": recipe.gate_bias,
        "rank": recipe.rank,
        "seed": recipe.seed,
        "tokens_seen": sum(stage["tokens"] for stage in stages),
        "rehearsed": sorted({skill for stage in stages for skill in stage["recipe"]["rehearse"]}),
        "stages": stages,
    }
    adapters.save_adapter(folder, state.adapter, card)
