"""Execute notebooks with papermill, so that a failure leaves earlier figures untouched.

A plan maps each notebook's name to its parameters. What it will need is found before it starts,
from the models' configurations alone.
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
from ..support.atomic import new_folder, writable_folder
from ..support.errors import InputError, NotebookError
from ..support.files import DATA, PENDING, STAGING, read_json
from ..support.runtime import (
    check_room,
    device_name,
    duration,
    free_bytes,
    pick_device,
    pick_dtype,
    say,
)
from ..train.cost import training_cost
from ..train.loop import Options
from ..train.memory import Size, training_bytes, without_weights
from ..train.recipe import make_recipe
from ..train.stages import read_stages
from .plan import is_shipped, notebook_path, read_notebook
from .publish import check_free

GIB = 2**30
WORKSPACE = GIB  # the bytes that activations need, beyond the weights

Plan = Mapping[str, Mapping[str, Any]]


def describe_training(dense: str, record: Mapping[str, Any], device: str, dtype: str) -> str:
    """Say what the stages of a recipe are estimated to cost, and whether they fit the device."""
    size = Size.of(dense)
    chosen = pick_device(device)
    options = Options(**record["options"])
    recipes = [make_recipe(stage) for stage in record["stages"]]
    flops, seconds = training_cost(size.blocks, size.unembedding, recipes, chosen)
    config = without_weights(dense).config
    needed = max(training_bytes(config, r, options, pick_dtype(dtype)) for r in recipes)
    free = free_bytes(chosen)
    said = (
        f"Training takes an estimated {flops:.1e} FLOP, or {duration(seconds)} at the float32 rate "
        f"of {device_name(chosen)}. With {dtype} weights it needs about {needed / GIB:.1f} GiB, "
        f"and {free / GIB:.1f} GiB is free there."
    )
    if needed > free:
        said += " --accumulate, --recompute and --dtype bfloat16 each save some."
    return said


def training_advice(dense: str, device: str) -> str:
    """Say which command trains a sparse copy of `dense`, and what it is estimated to cost."""
    source = resolve(dense)[0]
    files = (DATA / "recipes").glob("*.json")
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
    """Yield each group of models that a shipped notebook holds at once, with its work in words."""
    for prefix in ("", "second_"):
        if dense := parameters.get(f"{prefix}dense"):
            work = f"{parameters.get(f'{prefix}n_prompts', 'typed')} prompts"
            if tasks := parameters.get(f"{prefix}tasks"):
                work += f" of {', '.join(tasks)}"
            sparse = parameters.get(f"{prefix}sparse", [])  # one name, or any number of them
            yield [dense, *([sparse] if isinstance(sparse, str) else sparse)], work
    for key, count in (("models", "heads_per_layer"), ("smaller_models", "compared_per_layer")):
        for model in parameters.get(key, []):
            yield [model], f"{parameters[count] or 'all'} of each layer's heads"


def jobs(planned: Plan) -> tuple[pd.DataFrame, list[str]]:
    """Return a row for each group of models in `planned`, and advice on any that is missing."""
    rows, advice = [], {}
    for name, parameters in planned.items():
        if not is_shipped(name):
            continue
        for models, work in _held_together(parameters):
            device = pick_device(parameters["device"])
            dtype = pick_dtype(parameters.get("dtype"))
            if not all(models):  # the sparse model's name is empty
                advice[models[0]] = training_advice(models[0], str(device))
            weights = sum(Size.of(model or models[0]).parameters for model in models)
            shown = " and ".join(model or "its sparse copy" for model in models)
            rows.append((name, shown, work, device, weights * dtype.itemsize + WORKSPACE))
    columns = ["figure", "models", "work", "device", "bytes"]
    return pd.DataFrame(rows, columns=columns), list(advice.values())


def describe_plan(planned: Plan) -> str:
    """Say what each notebook would run, and how much memory it would need."""
    table, advice = jobs(planned)
    table["memory"] = (table.pop("bytes") / GIB).map("{:.1f} GiB".format)
    lines = [table.to_string(index=False)] if len(table) else []
    for name, parameters in planned.items():
        if name not in set(table["figure"]):
            settings = ", ".join(f"{key}={value!r}" for key, value in parameters.items())
            lines.append(f"{name} runs with {settings}")
    return "\n".join([*lines, *advice])


def check_feasible(planned: Plan) -> None:
    """Refuse a plan before it starts, if files are in its way or it lacks a model or memory."""
    for name, parameters in planned.items():
        out = writable_folder(parameters["out"])
        _check_output(notebook_path(name), out)
        if is_shipped(name):  # it publishes a figure of its own name
            check_free(out, name)
    table, advice = jobs(planned)
    if advice:
        raise InputError(advice[0])
    for job in table.itertuples():
        check_room(f"{job.figure} on {job.models}", job.bytes, job.device)


def download(planned: Plan) -> None:
    """Fetch the shipped notebooks' weights here, since a kernel's download bars would not show."""
    names: set[str] = set()
    for name, parameters in planned.items():
        if is_shipped(name):
            for models, _ in _held_together(parameters):
                names.update(models)
    for where in map(located, sorted(names)):
        fetch_weights(*where, outline(*where).config)


def _kernel_manager(variables: dict[str, str]) -> type:
    """Return a class that starts kernels with these further environment `variables`."""

    class OwnKernel(AsyncKernelManager):
        """Start this very Python, since the installed kernel python3 may be another one."""

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            options |= {"env": os.environ | variables, "extra_arguments": ["--log-level=CRITICAL"]}
            await super().start_kernel(**options)

    return OwnKernel


def _is_passing(output: Any) -> bool:
    """Return whether an output is a message, or a widget such as a download's progress bar."""
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return is_widget or output.get("name") == "stderr"


def _tidy(notebook: Any) -> None:
    """Drop what belongs to this one run: paths, times, messages and widgets."""
    for key in ("papermill", "widgets"):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.source = cell.source.rstrip()  # ruff rejects the newline that papermill adds
            cell.outputs = [output for output in cell.outputs if not _is_passing(output)]


def _check_output(source: Path, out: Path) -> None:
    """Refuse now if the executed copy of `source`, or an earlier run's file, cannot be replaced."""
    copies = [source.name, f"{source.stem}.html"]
    has_figure = sets.read_record(out / f"{source.stem}.json") is not None
    record_name = f"{source.stem}.json" if has_figure else f"{source.stem}{sets.EXECUTED}"
    sets.check_set(out, record_name, copies)


def _run_cells(source: Path, parameters: dict[str, Any], staging: Path, out: Path) -> Any:
    """Run every cell with its files going to `staging`, and return the executed notebook."""
    name = source.stem
    executed = staging / source.name
    try:
        return papermill.execute_notebook(
            read_notebook(source),
            re.sub("([{}])", r"\1\1", str(executed)),  # papermill takes the path for a template
            parameters,
            kernel_name="python3",
            language="python",
            kernel_manager_class=_kernel_manager({STAGING: str(staging), "MPLBACKEND": "inline"}),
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


def _collect_pending(staging: Path) -> None:
    """Move up the files from `Study.path` that no figure took along."""
    for folder in staging.glob(f"*{PENDING}"):
        for path in folder.iterdir():
            path.replace(staging / path.name)
        folder.rmdir()


def _write_copies(notebook: Any, path: Path) -> None:
    """Write an executed notebook to `path`, and its HTML beside it."""
    _tidy(notebook)
    notebook = nbformat.from_dict(notebook)
    nbformat.write(notebook, path)
    page = path.with_suffix(".html")
    if not page.exists():  # the notebook may have written a page of its own
        text, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": path.stem}})
        page.write_text(text, "utf-8")


def execute(name: str, parameters: dict[str, Any]) -> None:
    """Run a notebook, and keep its files, its executed copy and its HTML in `parameters["out"]`.

    `name` is a shipped notebook's name, or the path of an .ipynb file.
    """
    source = notebook_path(name)
    out = writable_folder(parameters["out"])
    _check_output(source, out)
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    say(f"Running {source.name}")
    with sets.replacing(out, source.stem) as staging:
        notebook = _run_cells(source, parameters, staging, out)
        _collect_pending(staging)
        _write_copies(notebook, staging / source.name)
    say(f"Wrote {out / source.stem}.*")
