"""Writing a figure with its data and provenance."""

import importlib.metadata
import math
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .. import __version__, ranks
from ..models.hardware import device_name
from ..models.model import Model
from ..plots import plot
from ..results.traces import Trace
from ..storage.files import (
    STAGING,
    PathLike,
    checksum,
    staged,
    writable_folder,
    write_json,
)
from ..storage.tables import write_table

VERSION = 1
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
        "hardware": device_name(model.device),
    }


def _finite(value: Any) -> Any:
    """`value` in JSON's own types. It has no NaN, so an undefined number is written as null."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records" if isinstance(value.index, pd.RangeIndex) else "index")
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def package_versions() -> dict[str, str]:
    versions = {package: importlib.metadata.version(package) for package in PACKAGES}
    return {"sparse-circuits": __version__, "python": platform.python_version(), **versions}


def publish(
    name: str,
    out: PathLike,
    figure: Figure,
    table: pd.DataFrame,
    headline: Mapping[str, Any],
    parameters: Mapping[str, Any],
    models: Sequence[Mapping[str, Any]],
) -> None:
    """Write `name` as PNG, PDF, CSV and JSON. No earlier file is replaced until all four exist."""
    if not ranks.is_first():
        return
    record = {
        "version": VERSION,
        "headline": headline,
        "parameters": parameters,
        "models": models,
        "packages": package_versions(),
    }
    with staged(output_folder(out)) as scratch:
        figure.savefig(scratch / f"{name}.png", dpi=160)
        figure.savefig(scratch / f"{name}.pdf", metadata={"CreationDate": None})
        write_table(scratch / f"{name}.csv", table)
        record["csv_sha256"] = checksum(scratch / f"{name}.csv")
        write_json(scratch / f"{name}.json", _finite(record))


def publish_traces(
    name: str,
    out: PathLike,
    traces: Sequence[Trace],
    parameters: Mapping[str, Any],
    models: Sequence[Mapping[str, Any]],
) -> None:
    table = pd.concat(trace.edges.assign(model=trace.model) for trace in traces)
    headline = {"traces": [trace.summary() for trace in traces]}
    publish(name, out, plot(traces), table, headline, parameters, models)


def output_folder(out: PathLike) -> Path:
    return writable_folder(os.environ.get(STAGING) or out)
