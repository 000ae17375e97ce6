"""`sparsify`: post-train a model in a folder that it can resume from, in one stage or several."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..analyses.quality import measure
from ..models.adapter import CARD, Adapter, load_adapter, read_card
from ..models.identity import weights_hash
from ..models.load import check_loaded_as, load_model
from ..models.model import Model
from ..support import ranks
from ..support.atomic import writable_folder
from ..support.checks import Number, PathLike, validated
from ..support.errors import InputError, check_choice
from ..support.files import write_json
from ..support.runtime import check_room, duration, has_fast_bf16, is_out_of_memory, public, say
from ..support.texts import read_texts
from .card import complete_card, save_result, sparse_view
from .cost import training_cost
from .data import Batches
from .folder import Origin, check_same_base, claim, find_origin, read_run, resumed_settings
from .loop import CHECKPOINT, Options, State, earlier_log, make_optimiser, train
from .memory import training_bytes
from .objective import controller_after
from .recipe import Recipe, recipe_after
from .rehearsal import rehearsal_skills
from .text import Text

POOL_BYTES = 6  # for each number of a pool's states: in parts, joined, and as written
SAVE_MEMORY = "Use --accumulate or --recompute, with which a run also resumes, or lower batch."


@public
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

    A run can be stopped at any moment. The same call resumes it exactly, and returns at once if
    it has finished. A setting that such a call leaves out keeps its stored value.

    Args:
        model: The dense model, either loaded or as a hub name or a folder.
        out: A new or empty folder for the run, or the folder of a run to resume.
        density: The share of attention edges to leave open, such as 0.005. Without it or
            `loss_gap`, the gate's own target is used, which by default is a density of 0.003.
        device: Where to load a model that is given by name. The default is a GPU, if there is one.
        dtype: The type in which to load it: "float32", which is the default, or "bfloat16".
        **settings: Any of these, or of the further settings in docs/training.md.
            text: Passages to train on, as strings or as a text or JSONL file. The default is
                text that is sampled from the dense model.
            validation: Passages on which the result is measured, in place of the shipped text.
            init: An adapter of this model to continue from, by its name or its folder.
            gate: The name of the rule that opens attention edges.
            loss_gap: A target in nats above the dense model's loss, in place of a density.
            steps: How many steps to train for. The default is 2000.
            batch: How many sequences, or rows, a step has. The default is 10.
            context: The tokens in the longest rows. Most rows have 64. By default, the result takes
                no longer prompt. The default is 256.
            rank: The rank of the LoRA, which is 32 by default. None trains whole matrices.
            rehearse: Skills to practise during training, such as ["ioi"].
            seed: The seed of every random draw.
            accumulate: How many parts to run a batch in. More parts need less memory.
            recompute: Whether to save memory by running each layer again in the backward pass.

    Returns:
        The sparse `Model`, as `load_model(out)` gives it. Its `.card["quality"]` holds its
        density, its loss, and its KL divergence from the dense model.

    Example:
        >>> dense = sc.load_model("pythia-70m")
        >>> sparse = sc.sparsify(dense, "runs/sparse-pythia", density=0.01, steps=500)
        >>> sparse.card["quality"]["density"]
    """
    if isinstance(model, Model):
        check_loaded_as(model, device, dtype)
        dense = model
    else:
        dense = load_model(model, device=device, dtype=dtype)
    if density is not None:
        settings["density"] = density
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
    """Do what `sparsify` does, but return the folder and do not load the result."""
    # Work out the recipe, and refuse what cannot be trained before anything is written.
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

    # Set up the adapter and the text. A folder takes only the run with this identity.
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
        found = measure(sparse_view(dense, adapter), texts)
        return {"validation_loss": found.loss, "validation_density": found.density}

    # Train, save and measure. A resumed run skips whichever of these it has finished.
    as_stored = json.loads(json.dumps(identity))  # JSON turns tuples into lists.
    with claim(folder, run, as_stored, origin):
        if not (folder / CARD).exists():
            state = _first_state(adapter, recipe, folder, origin, start)
            _announce(dense, batches, len(state.log))
            try:
                train(state, batches, folder, options, validate)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise InputError(f"Training ran out of memory. {SAVE_MEMORY}") from error
            if ranks.is_first():
                save_result(dense, state, batches, folder, origin)
            ranks.barrier()
        if "quality" not in read_card(folder):
            complete_card(dense, folder, texts)
    return folder


def _first_state(
    adapter: Adapter, recipe: Recipe, folder: Path, origin: Origin, start: Path | None
) -> State:
    """Return the state to train from: the folder's checkpoint, or else that before step 1."""
    state = State(
        adapter=adapter,
        optimiser=make_optimiser(adapter, recipe),
        controller=controller_after(origin.earlier, recipe),
        earlier=earlier_log(start or folder, origin.stage),
    )
    if start is None and (folder / CHECKPOINT).exists():
        state.restore(folder)
    elif start and ranks.is_first():
        state.save(folder)  # From here on, the run does not need the adapter in `start`.
    return state


def check_recipe(dense: Model, recipe: Recipe) -> None:
    """Refuse what this model or machine cannot train."""
    dense.check_window(max(recipe.lengths))
    for skill in recipe.rehearse:
        check_choice("skill to rehearse", skill, rehearsal_skills())
    _, processes = ranks.world()
    if recipe.batch < processes:
        raise InputError("There are more processes than rows in a batch. Raise batch.")
    tokens = min(recipe.pool, math.ceil(recipe.steps / recipe.passes)) * sum(recipe.lengths)
    needed = POOL_BYTES * tokens * dense.stored.width
    check_room("A pool of text", needed, torch.device("cpu"), "Lower pool or batch.")


def _check_memory(dense: Model, recipe: Recipe, options: Options) -> None:
    """Refuse a run that cannot fit a CPU's memory, where it would be killed without a word."""
    if dense.device.type == "cpu":
        _, processes = ranks.world()
        share = replace(options, accumulate=options.accumulate * processes)
        peak = training_bytes(dense._hf.config, recipe, share, dense._hf.dtype)
        held = sum(weights.nbytes for weights in dense._hf.parameters())
        check_room("Beyond the weights, training", peak - held, dense.device, SAVE_MEMORY)


def _announce(dense: Model, batches: Batches, done: int) -> None:
    """Say what is about to be trained, and what the steps after the first `done` will cost."""
    recipe, unembedding = batches.recipe, batches.network.unembedding
    cost = training_cost(
        blocks=dense.flops_per_token,
        unembedding=2 * unembedding.numel(),
        recipes=[recipe],
        device=dense.device,
        dtype=unembedding.dtype,
        sampled=batches.rows is None,
    )
    seconds = (1 - done / recipe.steps) * cost.seconds
    aim = f"{recipe.density:.2%} density" if recipe.density else f"a loss gap of {recipe.loss_gap}"
    say(
        f"Training {dense.name} with the {recipe.gate} gate towards {aim}: {recipe.steps:,} steps, "
        f"at most {recipe.tokens:,} tokens in rows of up to {max(recipe.lengths)}, "
        f"{cost.flops:.1e} FLOP. Estimated time: {duration(seconds)}."
    )
    precision = f"The frozen weights are multiplied in {batches.precision}"
    if batches.precision == "float32" and has_fast_bf16(dense.device):
        precision += ", as there is no room for a faster copy in bfloat16"
    say(f"{precision}.")
    if recipe.rehearse:
        say(f"Rehearsing {', '.join(recipe.rehearse)}, which favours those tasks.")
    if done:
        say(f"Resuming after step {done:,}.")


def train_stages(
    dense: Model, record: dict[str, Any], out: PathLike, init: PathLike | None, **options: Any
) -> Path:
    """Train the stages of `record`, from `read_stages`, and return the last one's folder.

    They go into `out/stage-1`, `out/stage-2` and so on. `options` go to `train_stage`.
    """
    # Check every stage before the first one trains.
    earlier: dict[str, Any] = {}
    for number, settings in enumerate(record["stages"], 1):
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
