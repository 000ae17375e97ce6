"""`sparsify`: one stage of post-training, in a folder that it can resume from."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from .. import ranks
from ..analysis.entry import FORMULAS
from ..analysis.quality import measure
from ..analysis.scoring import score_task
from ..errors import InputError
from ..models import adapters
from ..models.hardware import device_name, matmul_flops
from ..models.loading import load_model
from ..models.model import Model
from ..progress import duration, say
from ..storage.files import PathLike, staged, writable_folder, write_json
from ..storage.texts import read_texts
from ..tasks.loading import load_task
from .batches import POOL, Batches
from .checkpoints import CHECKPOINT, LOG, State, claim, starting_adapter
from .loop import Options, make_optimiser, train
from .objective import FIRST_MULTIPLIER, Controller
from .recipe import Recipe, make_recipe

VALIDATION_SEED = 1000
Text = Iterable[str] | PathLike | None


def sparsify(
    model: Any,
    out: PathLike,
    density: float | None = None,
    *,
    device: str | None = None,
    dtype: str | None = None,
    **settings: Any,
) -> Model:
    """Post-train a dense model to use few attention edges, and return the saved sparse model.

    `settings` are the fields of `Recipe` and of `Options`, and these: `init` is an adapter to
    continue from, `text` replaces text sampled from the model, and `validation` replaces the text
    that the model is measured on. The same call resumes a stopped run, and returns at once from
    a finished one.
    """
    dense = model if isinstance(model, Model) else load_model(model, device=device, dtype=dtype)
    folder = train_stage(dense, out, density=density, **settings)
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
    options = Options(**{k: settings.pop(k) for k in vars(Options()) if k in settings})
    start = None if init is None else starting_adapter(init, out, settings.get("rank"))
    earlier = adapters.read_card(start) if start else {}
    recipe = _recipe_after(earlier, settings)
    if dense.is_sparse:
        raise InputError(f"{dense.name} is already sparse. Give its dense model, and it as init.")
    dense.check_length(recipe.context)
    folder, texts = writable_folder(out), list(read_texts(validation))

    network, stages = dense.network, earlier.get("stages", [])
    adapter = adapters.Adapter(network, recipe.gate, recipe.gate_bias, recipe.rank, recipe.seed)
    if start:
        adapter.continue_from(adapters.load_adapter(start, network))
    batches = Batches(dense, recipe, text, folder, stage=len(stages))
    identity = {
        "base": adapters.base_fingerprint(network),
        "dtype": str(network.unembedding.dtype).removeprefix("torch."),
        "init": earlier.get("sha256"),
        "text": batches.text_digest,
        **asdict(recipe),
    }

    def validate() -> dict[str, float]:
        found = _quality(_view(dense, adapter), texts)
        return {f"validation_{name}": found[name] for name in ("loss", "density")}

    with claim(folder, json.loads(json.dumps(identity))):
        if not (folder / adapters.CARD).exists():
            fresh = math.log(FIRST_MULTIPLIER[recipe.gate])
            controller = Controller(stages[-1]["log_multiplier"] if stages else fresh)
            log = pd.read_csv(start / LOG) if start and (start / LOG).exists() else None
            state = State(adapter, make_optimiser(adapter, recipe), controller, log)
            if (folder / CHECKPOINT).exists():
                state.restore(folder)
            _announce(dense, batches, len(state.log))
            train(state, batches, folder, options, validate)
            if ranks.is_first():
                _save(dense, state, batches, folder, stages)
            ranks.barrier()
        if "quality" not in adapters.read_card(folder):
            _complete_card(dense, folder, texts, is_users=validation is not None)
    return folder


def _recipe_after(earlier: dict[str, Any], settings: dict[str, Any]) -> Recipe:
    """The recipe of a stage that continues from the card `earlier`, which may be empty."""
    inherited = {name: earlier[name] for name in ("gate", "gate_bias", "rank") if earlier}
    recipe = make_recipe(inherited | settings)
    for name, before in inherited.items():
        now = getattr(recipe, name)
        if now != before and not (name == "rank" and now and before and now > before):
            raise InputError(
                f"init has {name}={before!r}. A later stage can raise the rank, but cannot lower "
                "it or change the gate."
            )
    if recipe.batch < ranks.world()[1]:
        raise InputError("There are more processes than rows in a batch. Raise batch.")
    return recipe


def training_flops(blocks: float, unembedding: float, recipe: Recipe, sampled: bool) -> float:
    """Arithmetic of a whole run, from that of one token in the blocks and in the unembedding."""
    learning = blocks * (3 if recipe.rank is None else 2.2)
    teaching = (blocks + sampled * unembedding) / recipe.passes
    return recipe.tokens * (learning + teaching + min(3 * unembedding, 0.15 * blocks))


FORMULAS[sparsify] = lambda size, tokens, **settings: training_flops(
    size.blocks, size.unembedding, make_recipe(settings), sampled=True
)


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


def _view(dense: Model, adapter: adapters.Adapter) -> Model:
    """The sparse model, for measuring. It holds no second copy of the weights."""
    network = adapter.attached(dense.network, trainable=False)
    return replace(dense, name=f"Sparse {dense.name}", _network=network)


def _quality(model: Model, texts: list[str]) -> dict[str, Any]:
    return asdict(measure(model, texts, context=min(64, model.context)))


def _complete_card(dense: Model, folder: Path, texts: list[str], is_users: bool) -> None:
    """Measure the saved adapter: on text, and on rehearsed tasks' prompts that no figure uses."""
    card = adapters.read_card(folder)
    sparse = _view(dense, adapters.load_adapter(folder, dense.network))
    quality = _quality(sparse, texts) | {"dense_loss": _quality(dense, texts)["loss"]}
    quality["text"] = "the user's" if is_users else "the shipped evaluation text"
    quality["accuracy"] = {
        name: score_task(sparse, load_task(name, sparse, n=64, seed=VALIDATION_SEED)).accuracy
        for name in card["rehearsed"]
    }
    say("Density {density:.2%}; loss {loss:.3f}, against {dense_loss:.3f} dense.".format(**quality))
    card["quality"] = card["stages"][-1]["quality"] = quality
    if ranks.is_first():
        write_json(folder / adapters.CARD, card)
        for name in (POOL, CHECKPOINT):
            (folder / name).unlink(missing_ok=True)


def _save(
    dense: Model, state: State, batches: Batches, folder: Path, stages: list[dict[str, Any]]
) -> None:
    recipe = batches.recipe
    if dense.source is None:  # a model that came from memory has no other home
        with staged(folder / "base") as scratch:
            dense._hf.save_pretrained(scratch)
            dense.tokenizer.save_pretrained(scratch)
    hardware, processes = device_name(dense.device), ranks.world()[1]
    stage = {
        "recipe": asdict(recipe),
        "text": batches.text_digest or "sampled from the dense model",
        "tokens": recipe.tokens,
        "seconds": round(sum(row["seconds"] for row in state.log)),
        "hardware": f"{hardware}, in each of {processes} processes" if processes > 1 else hardware,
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
