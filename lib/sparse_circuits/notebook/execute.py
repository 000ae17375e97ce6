"""Executing notebooks with papermill, so that a failure leaves earlier figures untouched.

What a plan will need is found beforehand, from model configurations alone.
"""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter

from ..models.sources import fetch_weights, located, outline, resolve
from ..support import sets
from ..support.errors import InputError, NotebookError
from ..support.files import DATA, PENDING, STAGING, new_folder, read_json, writable_folder
from ..support.runtime import (
    check_room,
    device_name,
    duration,
    free_bytes,
    matmul_flops,
    pick_device,
    pick_dtype,
    say,
)
from ..train.loop import Options
from ..train.memory import Size, training_bytes, without_weights
from ..train.recipe import make_recipe
from ..train.sparsify import read_stages, training_flops
from .plan import notebook_path, read_notebook
from .publish import check_free

EFFICIENCY = 0.7  # the assumed share of the device's matrix-multiply rate
WORKSPACE = 2**30  # bytes for activations, beyond the weights


def describe_training(dense: str, record: Mapping[str, Any], device: str, dtype: str) -> str:
    """The estimated cost of the stages of a recipe, and whether they fit the device."""
    size, chosen, options = Size.of(dense), pick_device(device), Options(**record["options"])
    recipes = [make_recipe(stage) for stage in record["stages"]]
    flops = sum(training_flops(size.blocks, size.unembedding, r, sampled=True) for r in recipes)
    config = without_weights(dense).config
    needed = max(training_bytes(config, r, options, pick_dtype(dtype)) for r in recipes)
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
    """Refuse a plan before it starts, if files are in its way or it lacks a model or memory."""
    for name, parameters in planned.items():
        out = writable_folder(parameters["out"])
        _check_output(notebook_path(name), out)
        if not name.endswith(".ipynb"):  # a shipped notebook publishes a figure of its own name
            check_free(out, name)
    table, advice = jobs(planned)
    if advice:
        raise InputError(advice[0])
    for job in table.itertuples():
        check_room(f"{job.figure} on {job.models}", job.bytes, job.device)


def download(planned: Mapping[str, Mapping[str, Any]]) -> None:
    """Fetch the shipped notebooks' weights here, since a kernel's download bars would not show."""
    shipped = (values for name, values in planned.items() if not name.endswith(".ipynb"))
    names = {model for values in shipped for held, _ in _held_together(values) for model in held}
    for where in map(located, sorted(names)):
        fetch_weights(*where, outline(*where).config)


def _kernel_manager(**variables: str) -> type:
    class OwnKernel(AsyncKernelManager):
        """Runs this Python: an installed kernel called python3 may be another environment's."""

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            options |= {"env": os.environ | variables, "extra_arguments": ["--log-level=CRITICAL"]}
            await super().start_kernel(**options)

    return OwnKernel


def _tidy(notebook: Any) -> None:
    """Drop what belongs to this one run: paths, times, and messages on standard error."""
    for key in ("papermill", "widgets"):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.source = cell.source.rstrip()  # ruff rejects the newline that papermill adds
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def _check_output(source: Path, out: Path) -> None:
    """Refuse now if the executed copy of `source`, or an earlier run's file, cannot be replaced."""
    copies = [source.name, f"{source.stem}.html"]
    has_figure = sets.read_record(out / f"{source.stem}.json") is not None
    record_name = f"{source.stem}.json" if has_figure else f"{source.stem}{sets.EXECUTED}"
    sets.check_set(out, record_name, copies)


def execute(name: str, parameters: dict[str, Any]) -> None:
    """Run a notebook, and keep its files, its executed copy and its HTML in `out`."""
    source, out = notebook_path(name), writable_folder(parameters["out"])
    _check_output(source, out)
    name = source.stem
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    say(f"Running {source.name}")
    with sets.replacing(out, name) as staging:
        executed = staging / source.name
        try:
            notebook = papermill.execute_notebook(
                read_notebook(source),
                re.sub("([{}])", r"\1\1", str(executed)),  # papermill takes it for a template
                parameters,
                kernel_name="python3",
                language="python",
                kernel_manager_class=_kernel_manager(
                    **{STAGING: str(staging)}, MPLBACKEND="inline"
                ),
                progress_bar=False,
                stderr_file=sys.stderr,
            )
        except papermill.PapermillExecutionError as error:
            if error.ename == InputError.__name__:
                raise InputError(error.evalue) from None
            failed = executed.replace(new_folder(out, f"{name}-failed") / source.name)
            raise NotebookError(
                f"{name} failed in cell {error.exec_count}: {error.ename}: {error.evalue}\n"
                f"The traceback is in {failed}. Earlier figures are untouched."
            ) from None
        except DeadKernelError:
            raise NotebookError(
                f"The kernel running {name} was killed, most often for lack of memory. Earlier "
                "figures are untouched, and the same command resumes from the cache."
            ) from None
        for folder in staging.glob(f"*{PENDING}"):  # further files that no figure took along
            for path in folder.iterdir():
                path.replace(staging / path.name)
            folder.rmdir()
        _tidy(notebook)
        nbformat.write(notebook := nbformat.from_dict(notebook), executed)
        if not (page := executed.with_suffix(".html")).exists():  # the notebook may have its own
            text, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": name}})
            page.write_text(text, "utf-8")
    say(f"Wrote {out / name}.*")
