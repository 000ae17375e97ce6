"""`Study`: all that a notebook needs beyond the analyses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..models.loading import load_model, load_pair
from ..models.model import Model
from ..models.sources import adapter_folder
from ..results.curves import Comparison, distinct
from ..results.heads import GainCurve
from ..results.ratios import ratio_table
from ..storage.files import writable_folder
from ..storage.tables import write_table
from ..storage.texts import read_texts, sentences
from ..tasks.loading import load_tasks
from ..tasks.task import Task
from ..training.toy import FILES, score_endings, train_toy
from . import claims, notebook, publishing
from .parameters import check_value, kinds_among

DEFAULTS = {
    "out": "runs/quick",
    "cache": None,
    "device": "auto",
    "dtype": "float32",
    "context": 0,
    "force": False,
    "seed": 0,
}


class Study:
    """One figure's parameters, cache, provenance and output: `sc.Study("name", globals())`.

    Parameters are the notebook's annotated variables. They are read whenever they are needed, so
    a change in any cell counts.
    """

    published = claims.PUBLISHED
    published_heads = staticmethod(claims.published_heads)
    published_roles = staticmethod(claims.published_roles)
    tell = staticmethod(notebook.tell)
    verdict = staticmethod(claims.verdict)
    ratio_table = staticmethod(ratio_table)
    texts = staticmethod(read_texts)
    sentences = staticmethod(sentences)
    score_endings = staticmethod(score_endings)

    def __init__(self, name: str, variables: Mapping[str, Any]) -> None:
        notebook.prepare()
        self.name, self._variables, self._kinds = name, variables, kinds_among(variables)
        # What was loaded, by the name given. Running this cell again must not forget it.
        earlier = (value for value in variables.values() if isinstance(value, Study))
        self._loaded: dict[str, Any] = next((study._loaded for study in earlier), {})
        writable_folder(self["out"])

    @property
    def parameters(self) -> dict[str, Any]:
        return {k: check_value(k, kind, self._variables[k]) for k, kind in self._kinds.items()}

    def __getitem__(self, name: str) -> Any:
        return (DEFAULTS | self.parameters)[name]

    def _is_parameter(self, model: str) -> bool:
        values = self.parameters.values()
        return any(model in (value if isinstance(value, list) else [value]) for value in values)

    def load(self, model: str, sparse: str | None = None) -> Any:
        """A model, or a pair that shares a tokenizer, on the notebook's device and dtype."""
        options = {"device": self["device"], "dtype": self["dtype"]}
        options["context"] = self["context"] or None
        models = load_pair(model, sparse, **options) if sparse else [load_model(model, **options)]
        for name, loaded in zip(filter(None, (model, sparse)), models, strict=True):
            self._loaded[name] = publishing.provenance(loaded), self._is_parameter(name)
        return models if sparse else models[0]

    @property
    def models(self) -> list[dict[str, Any]]:
        """Where each loaded model came from, but for those that a parameter no longer names."""
        loaded = self._loaded.items()
        return [source for name, (source, was) in loaded if not was or self._is_parameter(name)]

    def tasks(
        self, names: Sequence[str], model: Model, n: int, metric: str = "", corruption: str = ""
    ) -> list[Task]:
        """`n` prompts of each task, under titles that differ. `corruption` is for any with it."""
        return distinct(load_tasks(names, model, n, self["seed"], metric, corruption))

    def accept(self, result: Any) -> Any:
        """`result`, unless there is reason to doubt it and the parameter `force` is not set."""
        return claims.accept(result, self["force"])

    def price(self, dense: Model, sparse: Model) -> dict[str, Any]:
        """`density`, `loss` and `dense_loss` on the evaluation text, and those as a `text`."""
        return claims.price(dense, sparse, self["cache"])

    def compare(self, dense: Model, sparse: Model, task: Task, **options: Any) -> Comparison[Any]:
        """`sc.compare`, cached and with its price. It stops early if a model fails the task."""
        options = {k: v for k, v in self.parameters.items() if k in ("threshold", "seed")} | options
        result = claims.checked_compare(
            dense, sparse, task, self["force"], cache=self["cache"], **options
        )
        return replace(result, price=self.price(dense, sparse))

    def beside_published(self, results: Sequence[Comparison[Any]], figure: str = "") -> Any:
        return claims.beside_published(figure or self.name, results)

    def stand_ins(self, names: Sequence[str] = ()) -> str:
        """A sentence for each model, of `names` or of all loaded, that replaces a published one."""
        names = names or [source["name"] for source in self.models]
        return " ".join(claims.stand_ins(self.name, names))

    def caption(self, results: Sequence[Comparison[Any]]) -> str:
        """What a figure of `results` shows, with each sparse model's price and any doubts."""
        first, prices = results[0], {r.sparse.model: r.price for r in results if r.price}
        parts = [
            f"{name}: density {p['density']:.2%}, loss {p['loss'] - p['dense_loss']:+.2f} nats."
            for name, p in prices.items()
            if "density" in p
        ]
        units = " or ".join(dict.fromkeys(r.dense.unit for r in results))
        parts += [
            self.stand_ins(),
            f"Small type: {units} needed for {first.threshold:g}, dense / sparse.",
            "Bands: 95% intervals over prompts.",
            *(
                doubt
                for r in results
                for curve in r.curves
                for doubt in getattr(curve, "doubts", ())
            ),
        ]
        return " ".join(filter(None, parts))

    def explorer(self) -> Any:
        """The explorer's widget, with its panels `.traces` and `.heads`."""
        from .explorer import Tabs  # only this needs ipywidgets

        return Tabs(self.parameters)

    def training_folder(self, dense: Model, **settings: Any) -> Path:
        """A folder in the cache, which other weights, settings or code do not share."""
        return notebook.run_folder(self["cache"], dense, settings)

    def toy_model(
        self, texts: Sequence[str], layers: int, heads: int, steps: int, seed: int
    ) -> Model:
        """A toy transformer, trained from scratch on `texts` and kept in the cache."""
        folder = notebook.cache_folder(self["cache"], texts, layers, heads, steps, seed) / "toy"
        if not all((folder / name).exists() for name in FILES):
            train_toy(texts, folder, layers, heads, steps, seed)
        return self.load(str(folder))

    @staticmethod
    def adapter_table(adapter: Any, name: str = "log") -> pd.DataFrame:
        """A table that is stored with an adapter, or an empty one if it has none of that name."""
        path = Path(adapter_folder(adapter) or adapter, f"{name}.csv")
        return pd.read_csv(path) if path.exists() else pd.DataFrame()

    def path(self, suffix: str) -> Path:
        """Where to write a further file of this figure, such as `dense.json`."""
        return publishing.output_folder(self["out"]) / f"{self.name}.{suffix}"

    def publish(
        self, figure: Figure, results: pd.DataFrame | Sequence[Comparison[Any]], **headline: Any
    ) -> None:
        """Write the picture, its numbers as CSV, and `headline` with the provenance as JSON."""
        table = results
        if not isinstance(results, pd.DataFrame):
            results = distinct(results)
            table = pd.concat(result.to_frame() for result in results)
            headline = {"panels": {result.title: result.summary() for result in results}} | headline
            curves = [(r.title, c) for r in results for c in r.curves if isinstance(c, GainCurve)]
            if curves:
                by_prompt = pd.concat(curve.by_prompt().assign(panel=t) for t, curve in curves)
                write_table(self.path("prompts.csv"), by_prompt)
        publishing.publish(
            self.name, self["out"], figure, table, headline, self.parameters, self.models
        )
