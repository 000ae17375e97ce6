"""What a plan of notebooks or of training will need, from model configurations alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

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
from ..training.loop import Options
from ..training.memory import training_bytes
from ..training.recipe import make_recipe
from ..training.sparsify import training_flops
from ..training.stages import read_stages

EFFICIENCY = 0.7  # the assumed share of the device's matrix-multiply rate
WORKSPACE = 2**30  # bytes for activations, beyond the weights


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


def _held_together(parameters: Mapping[str, Any]) -> Iterator[tuple[list[str], str]]:
    """Each group of models that a shipped notebook holds at once, and what it runs on them."""
    for prefix in ("", "second_"):
        if dense := parameters.get(f"{prefix}dense"):
            prompts, tasks = (parameters.get(prefix + key) for key in ("n_prompts", "tasks"))
            work = f"{prompts} prompts" + (f" of {', '.join(tasks)}" if tasks else "")
            yield [dense, parameters[f"{prefix}sparse"]], work
    for key, count in (("models", "heads_per_layer"), ("smaller_models", "compared_per_layer")):
        for model in parameters.get(key, []):
            yield [model], f"{parameters[count] or 'all'} of each layer's heads"


def jobs(planned: Mapping[str, Mapping[str, Any]]) -> tuple[pd.DataFrame, list[str]]:
    """A row for each shipped notebook's models, and advice on any sparse one that is not named."""
    rows, advice = [], {}
    for name, parameters in planned.items():
        for models, work in () if name.endswith(".ipynb") else _held_together(parameters):
            device, dtype = pick_device(parameters["device"]), pick_dtype(parameters.get("dtype"))
            if not all(models):
                advice[models[0]] = training_advice(models[0], str(device))
            weights = sum(Size.of(model or models[0]).parameters for model in models)
            shown = " and ".join(model or "its sparse copy" for model in models)
            rows.append((name, shown, work, device, weights * dtype.itemsize + WORKSPACE))
    columns = ["figure", "models", "work", "device", "bytes"]
    return pd.DataFrame(rows, columns=columns), list(advice.values())


def describe_plan(planned: Mapping[str, Mapping[str, Any]]) -> str:
    table, advice = jobs(planned)
    table["memory"] = (table.pop("bytes") / 2**30).map("{:.1f} GiB".format)
    others = (
        f"{name} runs with " + ", ".join(f"{key}={value!r}" for key, value in parameters.items())
        for name, parameters in planned.items()
        if name not in set(table["figure"])
    )
    return "\n".join([*[table.to_string(index=False)][: len(table)], *others, *advice])


def check_feasible(planned: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a plan with a missing model, or one that cannot fit, before anything starts."""
    table, advice = jobs(planned)
    if advice:
        raise InputError(advice[0])
    for job in table.itertuples():
        check_room(f"{job.figure} on {job.models}", job.bytes, job.device)
