"""Writing a figure with its data and provenance.

A figure is a set of files, `NAME.*`. `NAME.json` is its record, and lists the others with their
checksums. A new set replaces the whole of an earlier one, and never a file that we did not write.
"""

import contextlib
import importlib.metadata
import math
import platform
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .. import __version__
from ..analyses.story import Trace
from ..models.model import Model
from ..plots import plot
from ..support import ranks
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.files import (
    check_version,
    checksum,
    new_folder,
    read_json,
    staged,
    writable_folder,
    write_json,
)
from ..support.runtime import device_name, say
from ..support.tables import write_table
from ..viewer import view

VERSION = 2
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
    """A figure's record in today's version, or None if the file is not one."""
    try:
        record = read_json(path)
    except InputError:
        return None
    if not (isinstance(record, dict) and {"headline", "parameters", "models"} <= record.keys()):
        return None
    check_version(record, VERSION, path)
    if record["version"] == 1:
        was_executed = path.with_suffix(".ipynb").exists()
        suffixes = ["png", "pdf", "prompts.csv", *["ipynb", "html"] * was_executed]
        files = dict.fromkeys(f"{path.stem}.{suffix}" for suffix in suffixes)
        files[f"{path.stem}.csv"] = record.get("csv_sha256")
        record |= {"definitions": DEFINITIONS_1, "files": files}
    return record


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} would be replaced, and is not as sparse-circuits wrote it. Move it, or choose "
        "another folder for the output."
    )


def check_free(out: Path, name: str, has_page: bool = False) -> None:
    """Refuse to publish `name` over anything but an earlier figure's files."""
    if not name or Path(name).name != name:
        raise InputError(f"A figure cannot be named {name!r}. Give a name with no folder in it.")
    record, table = read_record(out / f"{name}.json"), out / f"{name}.csv"
    for path in (out / f"{name}.{suffix}" for suffix in SUFFIXES):
        if path.is_dir() or (path.exists() and record is None):
            raise _taken(path)
    if record and table.exists() and record["files"].get(table.name) not in (None, checksum(table)):
        raise _taken(table)
    page, listed = out / f"{name}.html", record["files"] if record else {}
    if has_page and page.exists() and listed.get(page.name) != checksum(page):
        raise _taken(page)


def _replace_set(scratch: Path, out: Path, name: str, record: dict[str, Any]) -> list[str]:
    """List a new set's files in its record. Gives those of the earlier set that have to go."""
    new = {p.name: checksum(p) for p in sorted(scratch.iterdir()) if p.name.startswith(f"{name}.")}
    page = out / f"{name}.html"
    is_other = page.name in new and page.is_file() and checksum(page) != new[page.name]
    check_free(out, name, has_page=is_other and f"{name}.ipynb" not in new)
    del new[f"{name}.json"]
    write_json(scratch / f"{name}.json", record | {"files": new})

    earlier = read_record(out / f"{name}.json")
    for file in () if earlier else new:
        if (out / file).exists() and Path(file).suffix not in (".ipynb", ".html"):  # the runner's
            raise _taken(out / file)
    listed = earlier["files"] if earlier else {}
    stale = [p for p in out.iterdir() if p.name in listed and p.name not in new and p.is_file()]
    if changed := [path for path in stale if checksum(path) != listed[path.name]]:
        kept = new_folder(out, f"{name}-earlier")
        for path in changed:
            shutil.copy2(path, kept)
        say(f"Files of the earlier {name} that may have been edited are now in {kept}.")
    return [path.name for path in stale]


@contextlib.contextmanager
def figure_sets(out: PathLike) -> Iterator[Path]:
    """Yield a scratch folder. The figures that are written there replace their namesakes whole."""
    folder, retired = writable_folder(out), list[str]()
    with staged(folder, retired) as scratch:
        yield scratch
        for path in sorted(scratch.glob("*.json")):
            if record := read_record(path):
                retired += _replace_set(scratch, folder, path.stem, record)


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
        "version": VERSION,
        "definitions": DEFINITIONS,
        "headline": headline,
        "parameters": parameters,
        "models": models,
        "packages": package_versions(),
    }
    with figure_sets(out) as scratch:
        for path in further:
            shutil.copy(path, scratch)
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
