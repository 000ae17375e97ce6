"""`Study`: all that a notebook needs beyond the analyses."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from matplotlib.figure import Figure
from pydantic import Field, InstanceOf, SkipValidation

from ..analyses.code_version import code_version
from ..analyses.compare import compare
from ..analyses.curves import Comparison, distinct
from ..analyses.sweeps import GainCurve
from ..models.load import load_model, load_pair
from ..models.model import Model
from ..support import sets
from ..support.atomic import writable_folder
from ..support.checks import checked, validated
from ..support.errors import refuse_unless
from ..support.files import PENDING, STAGING
from ..support.tables import write_table
from ..support.texts import read_texts
from ..tasks.read import load_tasks
from ..tasks.task import Task
from .plan import KINDS, check_value, kind_of
from .prose import PUBLISHED, beside_published, caption, prepare, price, tell, verdict
from .publish import check_free, provenance, publish

Comparisons = Annotated[list[Comparison[Any]], Field(min_length=1)]
DEFAULTS = {
    "out": "runs/quick",
    "cache": None,
    "device": "auto",
    "dtype": "float32",
    "precision": "exact",
    "context": 0,
    "force": False,
    "seed": 0,
    "threshold": 0.9,
}


class Study:
    """Load the models of a notebook, cache its results, and write its figure to files.

    The notebook's *parameters* are its variables with a type hint, such as `seed: int = 0`. If it
    has none, they are the numbers, strings and lists that it has defined so far. They are read
    whenever they are needed, so a change in any cell counts.

    Args:
        name: The name of the figure's files.
        variables: The notebook's `globals()`.

    Example:
        >>> study = sc.Study("own", globals())
        >>> models = study.load("gpt2", "sparse-gpt2")
        >>> result = study.compare(*models, sc.load_task("ioi", models[0]))
        >>> study.publish(sc.plot(result), result)
    """

    published = PUBLISHED
    tell = staticmethod(tell)
    verdict = staticmethod(verdict)
    texts = staticmethod(read_texts)

    @checked
    def __init__(self, name: str, variables: SkipValidation[Mapping[str, Any]]) -> None:
        prepare()
        self.name, self._variables = name, validated(InstanceOf[Mapping], variables, "Study")
        # Running this cell again must not forget what was loaded, nor take results for parameters.
        earlier = next((value for value in variables.values() if isinstance(value, Study)), None)
        self._loaded: dict[str, Any] = earlier._loaded if earlier else {}
        annotations = variables.get("__annotations__", {})
        self._kinds: dict[str, Any] = {k: kind for k, kind in annotations.items() if kind in KINDS}
        plain = {k for k, v in variables.items() if kind_of(v) and k[0] != "_" and k != "In"}
        self._plain: set[str] = earlier._plain if earlier else set() if self._kinds else plain
        self._further: dict[str, Path] = {}  # where each file that `path` named is now
        self._is_published = False
        check_free(writable_folder(self["out"]), name)

    @property
    def parameters(self) -> dict[str, Any]:
        names = {*self._kinds, *self._plain, *DEFAULTS}
        return {
            name: check_value(name, self._kinds[name], value) if name in self._kinds else value
            for name, value in self._variables.items()
            if name in names
        }

    def __getitem__(self, name: str) -> Any:
        return (DEFAULTS | self.parameters)[name]

    def _is_parameter(self, model: str) -> bool:
        values = self.parameters.values()
        return any(model in (value if isinstance(value, list) else [value]) for value in values)

    def load(self, model: str, sparse: str | None = None) -> Any:
        """Load a model, or two that share a tokenizer, with the notebook's device and dtype."""
        options = {name: self[name] for name in ("device", "dtype", "precision")}
        options["context"] = self["context"] or None
        models = load_pair(model, sparse, **options) if sparse else [load_model(model, **options)]
        for name, loaded in zip(filter(None, (model, sparse)), models, strict=True):
            self._loaded[name] = provenance(loaded), self._is_parameter(name)
        return models if sparse else models[0]

    @property
    def models(self) -> list[dict[str, Any]]:
        """Where each loaded model came from, but for those that a parameter no longer names."""
        loaded = self._loaded.items()
        return [source for name, (source, was) in loaded if not was or self._is_parameter(name)]

    def tasks(
        self, names: Sequence[str], model: Model, n: int, metric: str = "", corruption: str = ""
    ) -> list[Task]:
        """Load `n` pairs of each task. `corruption` applies to the tasks that have it."""
        names = [names] if isinstance(names, str) else names
        protocol = self["seed"], metric, corruption
        return distinct(load_tasks(names, model, n, *protocol, force=self["force"]))

    def accept(self, result: Any) -> Any:
        """Return `result`. Refuse it if it has warnings, unless the parameter `force` is set."""
        refuse_unless(self["force"], result.warnings)
        return result

    def price(self, dense: Model, sparse: Model) -> dict[str, Any]:
        """Return what the sparse model saves and loses, on the evaluation text.

        The keys are `density`, `loss`, `dense_loss`, `kl` and `agreement`, and `text` says them.
        """
        return price(dense, sparse, self["cache"])

    def compare(self, dense: Model, sparse: Model, task: Task, **options: Any) -> Comparison[Any]:
        """Call `sc.compare` with the notebook's parameters and cache, and add the price."""
        own = {name: self[name] for name in ("threshold", "seed", "force", "cache")}
        result = compare(dense, sparse, task, **own | options)
        return replace(result, price=self.price(dense, sparse))

    def beside_published(self, results: Sequence[Comparison[Any]], figure: str = "") -> Any:
        """Return a table of `results` beside the published panels of the same titles."""
        return beside_published(figure or self.name, results)

    def stand_ins(self, names: Sequence[str] = ()) -> str:
        """Say which of `names`, or of all loaded models, stand in for a published one."""
        names = names or [source["name"] for source in self.models]
        known = self.published.get(self.name, {}).get("stand_ins", {})
        return " ".join(f"{name} stands in for {known[name]}." for name in names if name in known)

    def caption(self, results: Sequence[Comparison[Any]]) -> str:
        """Return the caption for a figure of `results`: each price, and any doubts."""
        return caption(results, [self.stand_ins()])

    def explorer(self) -> Any:
        """Return the explorer's widget, for the models of the parameters `dense` and `sparse`.

        `sparse` is one name, or a list for a menu. If it is empty, the dense model is shown alone.
        """
        from .explorer import Explorer  # only this needs anywidget

        dense, sparse = self["dense"], self.parameters.get("sparse", [])
        names = [name for name in ([sparse] if isinstance(sparse, str) else sparse) if name]

        def load(name: str | None) -> Sequence[Model]:
            return self.load(dense, name) if name else [self.load(dense)]

        return Explorer(load, names, lambda: DEFAULTS | self.parameters)

    def training_folder(self, dense: Model, **settings: Any) -> Path:
        """Return a folder in the cache that is only for these weights, settings and code."""
        key = repr((code_version(), dense.digest, sorted(settings.items())))
        return Path(self["cache"], f"training-{hashlib.sha256(key.encode()).hexdigest()[:16]}")

    def _folder(self) -> Path:
        return writable_folder(os.environ.get(STAGING) or self["out"])

    @checked
    def path(self, suffix: str) -> Path:
        """Return where to write a further file, such as `dense.json`, to go with the figure."""
        folder, name = self._folder(), f"{self.name}.{suffix}"
        if self._is_published:
            sets.check_set(folder, f"{self.name}.json", [name])
        else:
            folder = writable_folder(folder / f"{self.name}{PENDING}")
        self._further[name] = folder / name
        return folder / name

    @checked
    def publish(self, figure: Figure, results: Any, **headline: Any) -> None:
        """Write the picture, its numbers as CSV, and `headline` with the provenance as JSON.

        `results` is a comparison, a list of them, or a DataFrame.
        """
        folder, table, by_prompt = self._folder(), results, []
        if not isinstance(results, pd.DataFrame):
            results = [results] if isinstance(results, Comparison) else results
            results = distinct(validated(Comparisons, results, "publish"))
            table = pd.concat(result.to_frame() for result in results)
            headline = {"panels": {result.title: result.summary() for result in results}} | headline
            curves = [(r.title, c) for r in results for c in r.curves if isinstance(c, GainCurve)]
            by_prompt = [curve.by_prompt().assign(panel=title) for title, curve in curves]
        further = [path for path in self._further.values() if path.exists()]
        with tempfile.TemporaryDirectory() as scratch:
            own = [Path(scratch, f"{self.name}.prompts.csv")] if by_prompt else []
            for path in own:
                write_table(path, pd.concat(by_prompt))
            publish(
                self.name,
                folder,
                figure,
                table,
                headline,
                self.parameters,
                self.models,
                further + own,
            )
        for path in (path for path in further if path.parent != folder):
            path.unlink()
        with contextlib.suppress(OSError):
            (folder / f"{self.name}{PENDING}").rmdir()
        self._further, self._is_published = {p.name: folder / p.name for p in further}, True
