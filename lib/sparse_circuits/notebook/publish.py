"""Write a figure with its data and provenance.

A figure is a set of files, `NAME.*`. `NAME.json` is its record, and lists the others with their
checksums. `support/sets.py` has the rule for which files a new set may replace.
"""

import contextlib
import importlib.metadata
import math
import platform
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .. import __version__
from ..analyses.trace_results import Trace
from ..models.model import Model
from ..plots import plot
from ..support import ranks, sets
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.files import (
    write_json,
)
from ..support.runtime import device_name
from ..support.tables import write_table
from ..viewer import view

SUFFIXES = ("png", "pdf", "csv", "json")  # every figure has these files
DPI = 160

# A record says by which definitions its numbers were found. docs/methods.md explains these.
DEFINITIONS = {
    "count": "length under the threshold",
    "interval": "widened bootstrap",
    "mean": "fixed reference",
    "trace": "mean messages",
    "split": "the first prompts are judged",
}
# A record of version 1 does not state its definitions, which were these.
DEFINITIONS_1 = {
    "count": "first or lasting crossing",
    "interval": "percentile bootstrap",
    "mean": "the task's own prompts",
    "trace": "either sign",
    "split": "later prompts are judged",
}
PACKAGES = ("torch", "transformers", "transformer-lens", "numpy", "pandas", "matplotlib", "seaborn")


def provenance(model: Model) -> dict[str, Any]:
    """Return what a record says of a model: where it came from, and how it was run."""
    source = model.source
    if source and Path(source).is_absolute():  # a record should not reveal the user's folders
        source = Path(source).name
    return {
        "name": model.name,
        "source": source,
        "revision": model.revision,
        "adapter_sha256": model.card.get("sha256"),
        "precision": model.precision,
        "hardware": device_name(model.device),
    }


def _as_json(value: Any) -> Any:
    """Convert `value` to JSON's own types. JSON has no NaN, so such a number becomes null."""
    if isinstance(value, pd.DataFrame):
        has_row_names = not isinstance(value.index, pd.RangeIndex)
        value = value.to_dict("index" if has_row_names else "records")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{value!r:.60} cannot be published. Give numbers, text, lists or tables.")
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def package_versions() -> dict[str, str]:
    """Return the versions of Python, of this library, and of the packages behind its numbers."""
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"sparse-circuits": __version__, "python": platform.python_version(), **versions}


def read_record(path: Path) -> dict[str, Any] | None:
    """Return a figure's record in today's version, or None if the file is not one."""
    record = sets.read_record(path)
    if record and record["version"] == 1:
        return record | {"definitions": DEFINITIONS_1}
    return record


def check_free(out: Path, name: str, has_page: bool = False) -> None:
    """Refuse now if the figure `name` could not be published in `out` once its work is done.

    `has_page` says that the figure will come with a page, `name`.html.
    """
    if not name or Path(name).name != name:
        raise InputError(f"A figure cannot be named {name!r}. Give a name with no folder in it.")
    suffixes = [*SUFFIXES, "html"] if has_page else SUFFIXES
    sets.check_set(out, f"{name}.json", [f"{name}.{suffix}" for suffix in suffixes])


def publish(
    name: str,
    out: PathLike,
    figure: Figure,
    table: pd.DataFrame,
    headline: Mapping[str, Any],
    parameters: Mapping[str, Any],
    models: Sequence[Mapping[str, Any]],
    further: Iterable[Path] = (),
) -> None:
    """Write the figure `name` into the folder `out`, as PNG, PDF, CSV and JSON.

    The CSV file holds `table`. The JSON record holds the `headline` numbers, the `parameters` of
    the run, and the provenance of its `models`. Any `further` files are copied into the set.
    """
    if not ranks.is_first():
        return
    record = {
        "version": sets.VERSION,
        "definitions": DEFINITIONS,
        "headline": headline,
        "parameters": parameters,
        "models": models,
        "packages": package_versions(),
    }
    with sets.replacing(out, name) as scratch:
        for path in further:
            shutil.copyfile(path, scratch / path.name)
        figure.savefig(scratch / f"{name}.png", dpi=DPI)
        figure.savefig(scratch / f"{name}.pdf", metadata={"CreationDate": None})
        write_table(scratch / f"{name}.csv", table)
        write_json(scratch / f"{name}.json", _as_json(record))


def publish_traces(
    name: str,
    out: PathLike,
    traces: Sequence[Trace],
    parameters: Mapping[str, Any],
    models: Sequence[Mapping[str, Any]],
    profiles: Sequence[pd.DataFrame] = (),
) -> None:
    """Publish a figure of `traces`, with their page to click through as `name`.html.

    `profiles` are tables from `sc.profile_heads`, for the cards of that page.
    """
    table = pd.concat(t.edges.assign(model=t.model, prediction=t.prediction) for t in traces)
    if "off" in table:  # a trace without this column has no attention edge switched off
        table["off"] = table["off"].eq(True)
    headline = {"traces": [trace.summary() for trace in traces]}
    with tempfile.TemporaryDirectory() as scratch:
        page = view(traces, profiles=list(profiles)).save(Path(scratch, f"{name}.html"))
        publish(name, out, plot(traces), table, headline, parameters, models, [page])
