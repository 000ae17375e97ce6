"""What notebooks will need, before they run. Each lists its work in a cell tagged `costs`."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.entry import FORMULAS
from ..errors import InputError
from ..models.hardware import (
    check_room,
    device_name,
    free_bytes,
    matmul_flops,
    pick_device,
    pick_dtype,
)
from ..models.sizes import Size
from ..models.sources import resolve
from ..progress import duration
from ..storage.files import DATA, read_json
from ..tasks.loading import BUILT_IN
from ..training.loop import Options
from ..training.memory import training_bytes
from ..training.recipe import make_recipe
from ..training.sparsify import training_flops
from ..training.stages import read_stages
from .parameters import notebook_path, run_tagged

EFFICIENCY = 0.7  # the assumed share of the device's matrix-multiply rate
WORKSPACE = 2**30  # bytes for activations, beyond the weights
PROMPT_TOKENS = 20  # assumed of a prompt that is not from a built-in task


@dataclass(frozen=True)
class Cost:
    models: tuple[str, ...]  # which are held at once
    formula: Any  # from one model's size to its arithmetic


def _tokens(task: str) -> float:
    """About how many tokens a prompt has from its first slot on."""
    if task not in BUILT_IN:
        return PROMPT_TOKENS
    template = read_json(DATA / "tasks" / f"{task}.json")["templates"][0]
    return len(re.findall(r"\{\w+\}|\w+|[^\w ]", template[template.index("{") :]))


def cost(
    analysis: Any, *models: str, tasks: Sequence[str] = ("",), n: float = 1, **options: Any
) -> Cost:
    """Running `analysis` with `options` on each of `models`, for `n` prompts of each task."""
    if analysis not in FORMULAS:
        raise InputError("cost takes an analysis first, such as sc.compare.")
    tokens = n * sum(map(_tokens, tasks))
    return Cost(models, functools.partial(FORMULAS[analysis], tokens=tokens, **options))


def _costs(name: str, parameters: Mapping[str, Any]) -> list[Cost]:
    """Work on a first model with an empty name is left out, as the notebook leaves it out."""
    import sparse_circuits

    variables = run_tagged(notebook_path(name), "costs", {"sc": sparse_circuits, **parameters})
    return [each for each in variables.get("costs", []) if each.models[0]]


def describe_training(dense: str, record: Mapping[str, Any], device: str, dtype: str) -> str:
    """The estimated cost of the stages of a recipe, and whether they fit the device."""
    size, chosen, options = Size.of(dense), pick_device(device), Options(**record["options"])
    recipes = [make_recipe(stage) for stage in record["stages"]]
    flops = sum(training_flops(size.blocks, size.unembedding, r, sampled=True) for r in recipes)
    needed = max(training_bytes(dense, r, options, pick_dtype(dtype)) for r in recipes)
    seconds, free = flops / EFFICIENCY / matmul_flops(chosen), free_bytes(chosen)
    said = (
        f"Training takes an estimated {flops:.1e} FLOP, or {duration(seconds)} at the float32 rate "
        f"of {device_name(chosen)}. With {dtype} weights it needs about {needed / 2**30:.1f} GiB, "
        f"and {free / 2**30:.1f} GiB is free there."
    )
    return said + " --accumulate, --recompute and --dtype bfloat16 each save some." * (
        needed > free
    )


def training_advice(dense: str, device: str) -> str:
    """The command that makes a sparse `dense`, and its estimated cost."""
    source, files = resolve(dense)[0], (DATA / "recipes").glob("*.json")
    shipped = sorted(path.stem for path in files if read_json(path)["model"] == source)
    record = read_stages(shipped[0]) if shipped else {"stages": [{}], "options": {}}
    flags = f" --recipe {shipped[0]}" if shipped else ""
    return (
        f"There is no sparse {dense} yet. Train one with\n"
        f"  sparse-circuits sparsify {dense} --out runs/sparse-{Path(dense).name}{flags}\n"
        f"and give the folder that it names as that sparse model, with -p. "
        + describe_training(dense, record, device, "float32")
    )


def estimate(planned: Mapping[str, Mapping[str, Any]]) -> tuple[pd.DataFrame, list[str]]:
    """A row for each notebook and model, and advice on each sparse model that is not named."""
    rows, advice = [], {}
    for name, parameters in planned.items():
        device, dtype = pick_device(parameters.get("device")), pick_dtype(parameters.get("dtype"))
        for each in _costs(name, parameters):
            first = each.models[0]
            if not all(each.models):
                advice[first] = training_advice(first, str(device))
            sizes = [Size.of(model or first) for model in each.models]
            flops = sum(map(each.formula, sizes))
            memory = sum(size.parameters for size in sizes) * dtype.itemsize + WORKSPACE
            rows.append((name, first, device, flops, memory, flops / matmul_flops(device)))
    table = pd.DataFrame(rows, columns=["figure", "model", "device", "flops", "bytes", "seconds"])
    totals = {"device": "first", "flops": "sum", "bytes": "max", "seconds": "sum"}
    return table.groupby(["figure", "model"], sort=False).agg(totals), list(advice.values())


def describe(planned: Mapping[str, Mapping[str, Any]]) -> str:
    table, advice = estimate(planned)
    if table.empty:
        return "These notebooks have no cell tagged costs, so there is nothing to estimate."
    seconds = table["seconds"] / EFFICIENCY
    shown = {
        "FLOP": table["flops"].map("{:.1e}".format),
        "memory": (table["bytes"] / 2**30).map("{:.1f} GiB".format),
        "time": seconds.map(duration),
    }
    total = (
        f"In all, about {duration(seconds.sum())} on {device_name(table['device'].iloc[0])}. "
        f"These are estimates, at {EFFICIENCY:.0%} of its measured float32 matrix-multiply rate."
    )
    return "\n".join([pd.DataFrame(shown).reset_index().to_string(index=False), total, *advice])


def check_feasible(planned: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a plan with a missing model, or one that cannot fit, before anything starts."""
    table, advice = estimate(planned)
    if advice:
        raise InputError(advice[0])
    for (figure, model), job in table.iterrows():
        check_room(f"{figure} on {model}", job["bytes"], job["device"])
