"""The interactive explorer, and its second panel: how many heads does a task need?"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..analysis.comparing import compare
from ..analysis.tracing.trace import head_patterns
from ..plots import plot
from ..plots.style import panels, styled
from ..results.curves import Comparison
from ..results.heads import EffectCurve
from ..storage.files import write_bytes
from ..storage.tables import write_table
from ..tasks.loading import BUILT_IN, load_task, typed_pair
from . import claims
from .notebook import as_html
from .panel import SLIDER, WIDE, Panel, picture, show
from .publishing import publish
from .trace_panel import TracePanel, prompt_fields

TYPED = "a typed prompt pair"
EXAMPLE = {
    "clean": "When Mary and John went to the store, John gave a drink to",
    "corrupt": "When Mary and John went to the store, Mary gave a drink to",
    "answer": "Mary",
    "wrong_answer": "John",
}


class Explorer(Panel):
    name = "heads"

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        choices = list(dict.fromkeys([*parameters["tasks"], *BUILT_IN, TYPED]))
        self.task = widgets.Dropdown(options=choices, description="task", **WIDE)
        self.count = widgets.BoundedIntText(
            parameters["n_prompts"], min=1, max=10_000, description="prompts", style=WIDE["style"]
        )
        self.typed = prompt_fields(EXAMPLE)
        for field in self.typed.values():
            shown = field.layout, "display"
            widgets.dlink((self.task, "value"), shown, lambda v: "flex" if v == TYPED else "none")
        self.threshold = widgets.FloatSlider(
            parameters["threshold"], min=0.01, max=1, step=0.01, description="threshold", **SLIDER
        )
        self.kept, self.layer, self.head, self.prompt = (
            widgets.IntSlider(description=name, **SLIDER)
            for name in ("heads kept", "layer", "head", "prompt")
        )
        self.summary, self.curves, self.attention = widgets.HTML(), picture(), picture()
        curve_part = [self.threshold, self.kept, self.summary, self.curves]
        head_part = [self.prompt, self.layer, self.head, self.attention]
        fields = [self.task, self.count, *self.typed.values()]
        super().__init__(parameters, fields, curve_part + head_part)
        self.on_change(self.draw_curves, self.threshold, self.kept)
        self.on_change(self.draw_attention, self.prompt, self.layer, self.head)

    def analyse(self) -> None:
        dense, cache = self.models[0], self.parameters["cache"]
        if self.task.value == TYPED:
            clean, corrupt, answer, wrong = self.typed.values()
            prompts = self.filled(clean), self.filled(corrupt)
            self.loaded = typed_pair(dense, *prompts, answer.value, wrong.value)
        else:
            self.loaded = load_task(
                self.task.value,
                dense,
                self.count.value,
                self.parameters["seed"],
                force=self.force.value,
            )
        result = compare(*self.models, self.loaded, force=self.force.value, cache=cache)
        self.result = replace(result, price=claims.price(*self.models, cache))
        self.kept.max = min(int(curve.x[-1]) for curve in result.curves)
        self.kept.value = min(curve.needed(self.threshold.value) for curve in result.curves)
        shape = np.min([model.shape for model in self.models], axis=0)
        self.layer.max, self.head.max = (shape - 1).tolist()
        self.prompt.max = len(self.loaded) - 1
        ranks = result.sparse.ranks.mean(0)[: shape[0], : shape[1]]
        self.layer.value, self.head.value = divmod(int(ranks.argmin()), int(shape[1]))
        self.draw_curves()
        self.draw_attention()

    def current(self) -> Comparison[EffectCurve]:
        """The comparison that is shown."""
        if self.problem:
            raise self.problem
        return replace(self.result, threshold=self.threshold.value)

    @styled
    def draw_curves(self) -> Figure:
        result, kept = replace(self.result, threshold=self.threshold.value), self.kept.value
        shares = " and ".join(f"{c.mean[kept]:.2f} in {c.model}" for c in result.curves)
        lines = [f"{result} The top {kept} heads explain {shares}.", (result.price or {})["text"]]
        self.summary.value = as_html("\n".join(lines))
        (ax,) = panels(1, 5.2, 3.8)
        ax.set_xlim(0, min(self.kept.max, max(3 * max(result.counts), kept + 1, 12)))
        ax.locator_params(axis="x", integer=True)
        figure = plot(result, ax)
        ax.axvline(kept, color="0.5", linewidth=1)
        show(self.curves, figure)
        return figure

    def draw_attention(self) -> None:
        pair, head = self.loaded[self.prompt.value], [(self.layer.value, self.head.value)]
        show(self.attention, plot([head_patterns(model, pair, head) for model in self.models]))

    def write(self, folder: Path, parameters: dict[str, Any], models: list[Any]) -> None:
        result = self.current()
        headline = {"panels": {result.title: result.summary()}}
        publish(
            "curves", folder, self.draw_curves(), result.to_frame(), headline, parameters, models
        )
        heads = (curve.heads(result.threshold).assign(model=curve.model) for curve in result.curves)
        write_table(folder / "heads.csv", pd.concat(heads))
        write_table(folder / "prompts.csv", self.loaded.to_frame())
        write_bytes(folder / "pattern.png", bytes(self.attention.value))


class Tabs(widgets.Tab):
    """Both panels, as `.traces` and `.heads`."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        traces, heads = TracePanel(parameters), Explorer(parameters)
        super().__init__([traces.view, heads.view], titles=["Read one prompt", "Count heads"])
        self.traces, self.heads = traces, heads
