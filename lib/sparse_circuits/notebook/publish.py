"""Writing a figure with its data and provenance.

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
from ..analyses.story import Trace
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

SUFFIXES = ("png", "pdf", "csv", "json")  # which every figure has
DEFINITIONS = {  # by which a figure's numbers were found; docs/methods.md has today's
    "count": "length under the threshold",
    "interval": "widened bootstrap",
    "mean": "fixed reference",
    "trace": "must hold",
    "split": "the first prompts are judged",
}
DEFINITIONS_1 = {  # those of version 1, which did not record them
    "count": "first or lasting crossing",
    "interval": "percentile bootstrap",
    "mean": "the task's own prompts",
    "trace": "either sign",
    "split": "later prompts are judged",
}
PACKAGES = ("torch", "transformers", "transformer-lens", "numpy", "pandas", "matplotlib", "seaborn")


def provenance(model: Model) -> dict[str, Any]:
    source = model.source and (
        Path(model.source).name if Path(model.source).is_absolute() else model.source
    )
    return {
        "name": model.name,
        "source": source,
        "revision": model.revision,
        "adapter_sha256": model.card.get("sha256"),
        "precision": model.precision,
        "hardware": device_name(model.device),
    }


def _finite(value: Any) -> Any:
    """`value` in JSON's own types. It has no NaN, so an undefined number is written as null."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records" if isinstance(value.index, pd.RangeIndex) else "index")
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{value!r:.60} cannot be published. Give numbers, text, lists or tables.")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def package_versions() -> dict[str, str]:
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
    """Write `name` as PNG, PDF, CSV and JSON, with copies of any `further` files."""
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
        figure.savefig(scratch / f"{name}.png", dpi=160)
        figure.savefig(scratch / f"{name}.pdf", metadata={"CreationDate": None})
        write_table(scratch / f"{name}.csv", table)
        write_json(scratch / f"{name}.json", _finite(record))


def publish_traces(
    name: str,
    out: PathLike,
    traces: Sequence[Trace],
    parameters: Mapping[str, Any],
    models: Sequence[Mapping[str, Any]],
) -> None:
    """A figure of `traces`, with their page as `name`.html."""
    table = pd.concat(trace.edges.assign(model=trace.model) for trace in traces)
    if "off" in table:
        table["off"] = table["off"].eq(True)
    headline = {"traces": [trace.summary() for trace in traces]}
    with tempfile.TemporaryDirectory() as scratch:
        page = view(traces).save(Path(scratch, f"{name}.html"))
        publish(name, out, plot(traces), table, headline, parameters, models, [page])
