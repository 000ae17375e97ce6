"""Write a finished run's adapter, and the card that says how it was trained and how good it is."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..analyses.quality import measure
from ..analyses.score_task import score_task
from ..models.adapter import CARD, Adapter, load_adapter, read_card, save_adapter, trained_length
from ..models.identity import weights_hash
from ..models.model import Model
from ..support import ranks
from ..support.atomic import staged
from ..support.files import write_json
from ..support.runtime import device_name, own_bars, say
from ..tasks.read import load_task
from .data import POOL, Batches
from .folder import Origin
from .loop import CHECKPOINT, State
from .recipe import Recipe

VALIDATION_SEED = 1000  # of the rehearsed tasks' prompts, which no figure uses
VALIDATION_PROMPTS = 64
MOST_MEASURED = 2048  # tokens in a row of a card's table, which the shipped text can always fill
PRECISIONS = {16: "bfloat16", 32: "float32", 64: "float64"}  # by the bits that a log records


def sparse_view(dense: Model, adapter: Adapter) -> Model:
    """Return the sparse model, for measuring. It holds no second copy of the weights."""
    network = adapter.attached(dense.stored, trainable=False)
    return replace(dense, name=f"Sparse {dense.name}", _network=network, context=None)


def _stage_record(dense: Model, state: State, batches: Batches, origin: Origin) -> dict[str, Any]:
    """Return what a card says about the stage that has just finished."""
    hardware = device_name(dense.device)
    _, processes = ranks.world()
    if processes > 1:
        hardware += f", in each of {processes} processes"
    totals = batches.totals()
    return {
        "number": origin.stage,
        "init": origin.init,
        "recipe": asdict(batches.recipe),
        "longest": totals.longest,
        "text": batches.text_digest or "sampled from the dense model",
        "tokens": totals.tokens,
        "seconds": round(sum(row["seconds"] for row in state.log)),
        "hardware": hardware,
        "precision": sorted({PRECISIONS[int(row["bits"])] for row in state.log if "bits" in row}),
        "log_multiplier": state.controller.integral,
        "log_late_weight": state.controller.late_integral,
    }


def save_result(dense: Model, state: State, batches: Batches, folder: Path, origin: Origin) -> None:
    """Write the adapter, with a card that lacks only its quality."""
    if dense.source is None:  # A model that came from memory has no other home.
        with staged(folder / "base") as scratch, own_bars():
            dense._hf.save_pretrained(scratch)
            dense.tokenizer.save_pretrained(scratch)
    recipe = batches.recipe
    stages = [*origin.earlier, _stage_record(dense, state, batches, origin)]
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


def by_position(dense: Model, sparse: Model, texts: list[str] | None) -> list[dict[str, Any]]:
    """Return a card's table of both losses, over the trained length and at least 256 tokens."""
    trained = min(MOST_MEASURED, trained_length(sparse.card) or 0)
    context = min(dense.window, max(Recipe.context, trained))
    if texts:  # The user's texts may all be shorter.
        context = max(len(dense.encode(text, most=context)) for text in texts)
    sparse_spans = measure(sparse, texts, context=context).spans()
    dense_spans = measure(dense, texts, context=context).spans()
    return sparse_spans.assign(dense_loss=dense_spans["loss"]).to_dict("records")


def complete_card(dense: Model, folder: Path, texts: list[str] | None) -> None:
    """Add the saved adapter's quality to its card, and delete what only a resume would need."""
    card = read_card(folder)
    sparse = replace(sparse_view(dense, load_adapter(folder, dense.stored)), card=card)
    quality: dict[str, Any] = measure(sparse, texts, dense=dense).summary()
    quality["text"] = "the shipped evaluation text" if texts is None else "the user's"
    quality["by_position"] = by_position(dense, sparse, texts)
    quality["accuracy"] = {}
    for name in card["rehearsed"]:
        task = load_task(name, sparse, n=VALIDATION_PROMPTS, seed=VALIDATION_SEED)
        quality["accuracy"][name] = score_task(sparse, task).accuracy
    say(
        f"Density {quality['density']:.2%}; loss {quality['loss']:.3f}, against "
        f"{quality['dense_loss']:.3f} dense."
    )

    card["quality"] = card["stages"][-1]["quality"] = quality
    if ranks.is_first():
        write_json(folder / CARD, card)
        for name in (POOL, CHECKPOINT):
            (folder / name).unlink(missing_ok=True)
