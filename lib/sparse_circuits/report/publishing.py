"""Writing a figure with its data and provenance, and the facts that its caption must give."""

import importlib.metadata
import math
import os
import platform
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .. import __version__, ranks
from ..analysis.explained import compare
from ..analysis.quality import measure
from ..analysis.scoring import score_task
from ..errors import InputError
from ..models.hardware import device_name
from ..models.model import Model
from ..results.curves import Comparison
from ..results.heads import EffectCurve
from ..storage.files import (
    DATA,
    STAGING,
    PathLike,
    move_files,
    read_json,
    writable_folder,
    write_json,
)
from ..storage.tables import write_table
from ..tasks.task import Task

VERSION = 1
PACKAGES = ("torch", "transformers", "transformer-lens", "numpy", "pandas", "matplotlib", "seaborn")
PUBLISHED = read_json(DATA / "published.json")


def accept(result: Any, force: bool) -> Any:
    """`result`, unless there is reason to doubt it and `force` is not set."""
    if result.doubts and not force:
        raise InputError(f"{result.doubts[0]} To go on anyway, set force (--force, -p force true).")
    return result


def checked_compare(
    dense: Model, sparse: Model, task: Task, force: bool, **options: Any
) -> Comparison[EffectCurve]:
    """`compare`, stopping before the long work if a model cannot do the task."""
    for model in (dense, sparse):
        accept(score_task(model, task, cache=options.get("cache")), force)
    result = compare(dense, sparse, task, **options)
    for curve in result.curves:
        accept(curve, force)
    return result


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


def price(dense: Model, sparse: Model, cache: PathLike | None) -> dict[str, Any]:
    """What `sparse` saves and loses against `dense`, on the evaluation text, with a sentence."""
    if not (dense.is_fast and sparse.is_fast):
        return {"text": f"The density and loss of {sparse.name} were not measured."}
    context = min(64, dense.context, sparse.context)
    before, after = (measure(model, context=context, cache=cache) for model in (dense, sparse))
    gate = f"{sparse.card['gate']} gate, " if sparse.card else ""
    rehearsed = ", ".join(sparse.card.get("rehearsed", [])) or "nothing"
    text = (
        f"{sparse.name}: {gate}density {after.density:.2%}, loss {after.loss:.2f} against "
        f"{before.loss:.2f} nats ({after.loss - before.loss:+.2f})"
        + (f"; rehearsed: {rehearsed}." if sparse.card else ".")
    )
    return asdict(after) | {"dense_loss": before.loss, "text": text}


def explained_caption(results: Sequence[Comparison[EffectCurve]], notes: Sequence[str]) -> str:
    accuracies = "; ".join(
        f"{r.title} {r.dense.scores.accuracy:.2f} / {r.sparse.scores.accuracy:.2f} "
        f"({r.dense.prompts} prompts)"
        for r in results
    )
    first = results[0].dense
    ranking = "estimated from gradients" if first.ranking == "gradient" else first.ranking
    return " ".join(
        [
            *notes,
            f"Accuracy, dense / sparse: {accuracies}.",
            f"Ranking: {ranking}. Ablation: {first.ablation}. Small type: heads needed for "
            f"{results[0].threshold:g}, dense / sparse. Bands: 95% bootstrap.",
            *(doubt for r in results for curve in r.curves for doubt in curve.doubts),
        ]
    )


def verdict(result: Comparison[Any]) -> str:
    if result.verdict == "open":
        return "These prompts cannot tell the two apart."
    return f"The sparse model needs {result.verdict}."


def beside_published(figure: str, results: Sequence[Comparison[Any]]) -> pd.DataFrame:
    rows = {}
    for result in results:
        theirs = PUBLISHED[figure]["panels"].get(result.title, {})
        rows[result.title] = {
            "published model": theirs.get("model", "none"),
            "published ratio": f"{theirs['ratio']}x" if theirs else "",
            "published dense count": theirs.get("dense", ""),
            "our model": result.dense.model,
            "our ratio": "{:.1f}x ({:.1f} to {:.1f})".format(result.ratio, *result.interval),
            "our dense count": result.counts[0],
        }
    return pd.DataFrame(rows).T


def stand_ins(figure: str, names: Sequence[str]) -> list[str]:
    """A sentence for each model that takes the place of a published one."""
    known = PUBLISHED[figure].get("stand_ins", {})
    return [f"{name} stands in for {known[name]}." for name in names if name in known]


def _finite(value: Any) -> Any:
    """JSON has no NaN, so an undefined number is written as null."""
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
    folder = output_folder(out)
    record = {
        "version": VERSION,
        "headline": headline,
        "parameters": parameters,
        "models": models,
        "packages": package_versions(),
    }
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        figure.savefig(Path(scratch, f"{name}.png"), dpi=160)
        figure.savefig(Path(scratch, f"{name}.pdf"), metadata={"CreationDate": None})
        write_table(Path(scratch, f"{name}.csv"), table)
        write_json(Path(scratch, f"{name}.json"), _finite(record))
        move_files(Path(scratch), folder)


def output_folder(out: PathLike) -> Path:
    return writable_folder(os.environ.get(STAGING) or out)
