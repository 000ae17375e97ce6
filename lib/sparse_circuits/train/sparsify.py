"""`sparsify`: one stage of post-training in a folder that it can resume from, or several."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field

from ..analyses.quality import measure
from ..analyses.scores import score_task
from ..models.adapter import (
    CARD,
    Adapter,
    load_adapter,
    read_card,
    save_adapter,
    trained_length,
)
from ..models.identity import weights_hash
from ..models.load import check_loaded_as, load_model
from ..models.model import Model
from ..support import ranks
from ..support.checks import Number, PathLike, checked, validated
from ..support.errors import InputError, check_choice
from ..support.files import DATA, check_version, read_json, staged, writable_folder, write_json
from ..support.runtime import (
    check_room,
    device_name,
    duration,
    has_fast_bf16,
    is_out_of_memory,
    own_bars,
    say,
)
from ..support.tables import read_texts
from ..tasks.read import load_task
from .cost import training_cost
from .cost import training_flops as training_flops
from .data import POOL, Batches, rehearsal_skills
from .folder import Origin, check_same_base, claim, find_origin, read_run, resumed_settings
from .loop import CHECKPOINT, Options, State, earlier_log, make_optimiser, train
from .memory import training_bytes
from .objective import controller_after
from .recipe import Recipe, make_recipe, migrated, recipe_after

VALIDATION_SEED = 1000
MOST_MEASURED = 2048  # tokens in a row of a card's table, which the shipped text can always fill
POOL_BYTES = 6  # for each number of a pool's states: in parts, joined, and as written
PRECISIONS = {16: "bfloat16", 32: "float32", 64: "float64"}  # by the bits that a log records
SAVE_MEMORY = "Use --accumulate or --recompute, with which a run also resumes, or lower batch."
Text = Iterable[str] | PathLike | None


@checked
def sparsify(
    model: Any,
    out: PathLike,
    density: Number | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    **settings: Any,
) -> Model:
    """Post-train a dense model to use few attention edges, and return the saved sparse model.

    `settings` are the fields of `Recipe` and of `Options`, and these: `init` is an adapter to
    continue from, `text` replaces text sampled from the model, and `validation` replaces the text
    that the model is measured on. The same call resumes a stopped run, and returns at once from
    a finished one. A setting that such a call leaves out keeps its stored value.
    """
    if isinstance(model, Model):
        check_loaded_as(model, device, dtype)
    dense = model if isinstance(model, Model) else load_model(model, device=device, dtype=dtype)
    settings |= {} if density is None else {"density": density}
    folder = train_stage(dense, out, **settings)
    if dense is model:
        return load_model(folder, base=dense)
    del dense  # so that the weights are never held twice
    return load_model(folder, base=model, device=device, dtype=dtype)


@torch.inference_mode(False)
def train_stage(
    dense: Model,
    out: PathLike,
    *,
    init: PathLike | None = None,
    text: Text = None,
    validation: Text = None,
    **settings: Any,
) -> Path:
    """`sparsify`, without loading the result."""
    given = {name: settings.pop(name) for name in vars(Options()) if name in settings}
    options = validated(Options, given, "Training")
    if dense.is_sparse:
        raise InputError(f"{dense.name} is already sparse. Give its dense model, and it as init.")
    folder = Path(out).expanduser()
    run = read_run(folder)
    check_same_base(folder, run, dense.stored)
    origin, start = find_origin(folder, run, init)
    card = read_card(start) if start else {}
    recipe = recipe_after(card, resumed_settings(run, settings), dense.window)
    check_recipe(dense, recipe)
    if not (folder / CARD).exists():
        _check_memory(dense, recipe, options)
    folder, network = writable_folder(folder), dense.stored
    texts = None if validation is None else list(read_texts(validation))

    adapter = Adapter(network, recipe.gate, recipe.gate_bias, recipe.rank, recipe.seed)
    if start:
        adapter.continue_from(load_adapter(start, network))
    batches = Batches(dense, recipe, text, folder, stage=origin.stage - 1)
    identity = {
        "base": {"weights_hash": weights_hash(network)},
        "dtype": str(network.unembedding.dtype).removeprefix("torch."),
        "text": batches.text_digest,
        **asdict(recipe),
    }

    def validate() -> dict[str, float]:
        found = measure(_view(dense, adapter), texts)
        return {"validation_loss": found.loss, "validation_density": found.density}

    with claim(folder, run, json.loads(json.dumps(identity)), origin):
        if not (folder / CARD).exists():
            optimiser, log = (
                make_optimiser(adapter, recipe),
                earlier_log(start or folder, origin.stage),
            )
            state = State(adapter, optimiser, controller_after(origin.earlier, recipe), log)
            if start is None and (folder / CHECKPOINT).exists():
                state.restore(folder)
            elif start and ranks.is_first():
                state.save(folder)  # from here on, the run does not need that adapter
            _announce(dense, batches, len(state.log))
            try:
                train(state, batches, folder, options, validate)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise InputError(f"Training ran out of memory. {SAVE_MEMORY}") from error
            if ranks.is_first():
                _save(dense, state, batches, folder, origin)
            ranks.barrier()
        if "quality" not in read_card(folder):
            _complete_card(dense, folder, texts)
    return folder


def check_recipe(dense: Model, recipe: Recipe) -> None:
    """Refuse what this model or machine cannot train."""
    dense.check_window(max(recipe.lengths))
    for skill in recipe.rehearse:
        check_choice("skill to rehearse", skill, rehearsal_skills())
    if recipe.batch < ranks.world()[1]:
        raise InputError("There are more processes than rows in a batch. Raise batch.")
    tokens = min(recipe.pool, math.ceil(recipe.steps / recipe.passes)) * sum(recipe.lengths)
    needed = POOL_BYTES * tokens * dense.stored.width
    check_room("A pool of text", needed, torch.device("cpu"), "Lower pool or batch.")


def _check_memory(dense: Model, recipe: Recipe, options: Options) -> None:
    """A GPU raises an error when it is full, but a CPU's process is killed without a word."""
    if dense.device.type == "cpu":
        share = replace(options, accumulate=options.accumulate * ranks.world()[1])
        peak = training_bytes(dense._hf.config, recipe, share, dense._hf.dtype)
        held = sum(weights.nbytes for weights in dense._hf.parameters())
        check_room("Beyond the weights, training", peak - held, dense.device, SAVE_MEMORY)


def _announce(dense: Model, batches: Batches, done: int) -> None:
    recipe, unembedding, sampled = batches.recipe, batches.network.unembedding, batches.rows is None
    cost = training_cost(
        dense.flops_per_token,
        2 * unembedding.numel(),
        [recipe],
        dense.device,
        unembedding.dtype,
        sampled,
    )
    seconds = (1 - done / recipe.steps) * cost.seconds
    aim = f"{recipe.density:.2%} density" if recipe.density else f"a loss gap of {recipe.loss_gap}"
    say(
        f"Training {dense.name} with the {recipe.gate} gate towards {aim}: {recipe.steps:,} steps, "
        f"at most {recipe.tokens:,} tokens in rows of up to {max(recipe.lengths)}, "
        f"{cost.flops:.1e} FLOP. Estimated time: {duration(seconds)}."
    )
    is_denied = batches.precision == "float32" and has_fast_bf16(dense.device)
    say(
        f"The frozen weights are multiplied in {batches.precision}"
        + (", as there is no room for a faster copy in bfloat16." if is_denied else ".")
    )
    if recipe.rehearse:
        say(f"Rehearsing {', '.join(recipe.rehearse)}, which favours those tasks.")
    if done:
        say(f"Resuming after step {done:,}.")


def _view(dense: Model, adapter: Adapter) -> Model:
    """The sparse model, for measuring. It holds no second copy of the weights."""
    network = adapter.attached(dense.stored, trainable=False)
    return replace(dense, name=f"Sparse {dense.name}", _network=network, context=None)


def by_position(dense: Model, sparse: Model, texts: list[str] | None) -> list[dict[str, Any]]:
    """A card's table of both losses, over the trained length and at least 256 tokens."""
    trained = min(MOST_MEASURED, trained_length(sparse.card) or 0)
    context = min(dense.window, max(Recipe.context, trained))
    if texts:
        context = max(len(dense.encode(text, most=context)) for text in texts)
    ours, theirs = (measure(model, texts, context=context).spans() for model in (sparse, dense))
    return ours.assign(dense_loss=theirs["loss"]).to_dict("records")


def _complete_card(dense: Model, folder: Path, texts: list[str] | None) -> None:
    """Measure the saved adapter: on text, and on rehearsed tasks' prompts that no figure uses."""
    card = read_card(folder)
    sparse = replace(_view(dense, load_adapter(folder, dense.stored)), card=card)
    quality: dict[str, Any] = measure(sparse, texts, dense=dense).summary()
    quality["text"] = "the shipped evaluation text" if texts is None else "the user's"
    quality["by_position"] = by_position(dense, sparse, texts)
    quality["accuracy"] = {
        name: score_task(sparse, load_task(name, sparse, n=64, seed=VALIDATION_SEED)).accuracy
        for name in card["rehearsed"]
    }
    say("Density {density:.2%}; loss {loss:.3f}, against {dense_loss:.3f} dense.".format(**quality))
    card["quality"] = card["stages"][-1]["quality"] = quality
    if ranks.is_first():
        write_json(folder / CARD, card)
        for name in (POOL, CHECKPOINT):
            (folder / name).unlink(missing_ok=True)


def _save(dense: Model, state: State, batches: Batches, folder: Path, origin: Origin) -> None:
    recipe = batches.recipe
    if dense.source is None:  # a model that came from memory has no other home
        with staged(folder / "base") as scratch, own_bars():
            dense._hf.save_pretrained(scratch)
            dense.tokenizer.save_pretrained(scratch)
    hardware, processes = device_name(dense.device), ranks.world()[1]
    totals = batches.totals()
    stage = {
        "number": origin.stage,
        "init": origin.init,
        "recipe": asdict(recipe),
        "longest": totals.longest,
        "text": batches.text_digest or "sampled from the dense model",
        "tokens": totals.tokens,
        "seconds": round(sum(row["seconds"] for row in state.log)),
        "hardware": f"{hardware}, in each of {processes} processes" if processes > 1 else hardware,
        "precision": sorted({PRECISIONS[int(row["bits"])] for row in state.log if "bits" in row}),
        "log_multiplier": state.controller.integral,
        "log_late_weight": state.controller.late_integral,
    }
    stages = [*origin.earlier, stage]
    card = {
        "base": {
            "source": dense.source or "base",
            "revision": dense.revision,
            "weights_hash": weights_hash(dense.stored),
        },
        "gate": recipe.gate,
        "gate_bias": recipe.gate_bias,
        "rank": recipe.rank,
        "seed": recipe.seed,
        "tokens_seen": sum(stage["tokens"] for stage in stages),
        "rehearsed": sorted({skill for stage in stages for skill in stage["recipe"]["rehearse"]}),
        "stages": stages,
    }
    save_adapter(folder, state.adapter, card)


VERSION = 3


class _File(BaseModel):
    shared: dict[str, Any]
    stages: list[dict[str, Any]] = Field(min_length=1)
    options: Options = Options()


def read_stages(recipe: str) -> dict[str, Any]:
    """A shipped recipe, or a file like them, with its shared settings put into every stage."""
    path = Path(recipe)
    if not path.suffix:
        check_choice(
            "recipe (or file)", recipe, [p.stem for p in (DATA / "recipes").glob("*.json")]
        )
        path = DATA / "recipes" / f"{recipe}.json"
    record = read_json(path)
    check_version(record, VERSION, path)
    validated(_File, record, path)
    record["stages"] = [record["shared"] | stage for stage in record["stages"]]
    record["stages"] = [migrated(stage, record["version"]) for stage in record["stages"]]
    for stage in record["stages"]:
        make_recipe(stage)
    for name in record.setdefault("options", {}):
        check_choice("option of a recipe", name, vars(Options()))
    return record


def train_stages(
    dense: Model, record: dict[str, Any], out: PathLike, init: PathLike | None, **options: Any
) -> Path:
    """Train into `out/stage-1`, `out/stage-2` and so on. Returns the last stage's folder."""
    earlier: dict[str, Any] = {}
    for number, settings in enumerate(record["stages"], 1):  # refuse any before the first trains
        folder = Path(out) / f"stage-{number}"
        run = read_run(folder)
        if number == 1 and (start := find_origin(folder, run, init)[1]):
            earlier = read_card(start)
        recipe = recipe_after(earlier, resumed_settings(run, settings), dense.window)
        check_recipe(dense, recipe)
        earlier = asdict(recipe)
    for number, settings in enumerate(record["stages"], 1):
        folder = Path(out) / f"stage-{number}"
        init = train_stage(dense, folder, init=init, **record["options"] | options, **settings)
    if "runs_tried" in record and ranks.is_first():
        write_json(folder / CARD, read_card(folder) | {"runs_tried": record["runs_tried"]})
    return folder
