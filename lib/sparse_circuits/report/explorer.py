"""The interactive explorer: two models, one task, and controls over what is shown."""

import functools
import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import numpy as np
from matplotlib.figure import Figure

from ..errors import InputError
from ..models.loading import load_pair
from ..plots import plot
from ..plots.heads import patterns_figure
from ..results.curves import Comparison
from ..results.heads import EffectCurve
from ..tasks.loading import BUILT_IN, load_task
from .claims import checked_compare
from .notebook import as_html

TYPED = "a typed prompt pair"
EXAMPLE = {
    "clean": "When Mary and John went to the store, John gave a drink to",
    "corrupt": "When Mary and John went to the store, Mary gave a drink to",
    "answer": "Mary",
    "wrong_answer": "John",
}
WIDE = {"layout": {"width": "95%"}, "style": {"description_width": "8em"}}
SLIDER = {**WIDE, "continuous_update": False}


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


class Explorer:
    """Only the Run button starts an analysis. The sliders redraw what it found."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.parameters, self.load = parameters, functools.lru_cache(1)(load_pair)
        self.dense, self.sparse = (
            widgets.Text(parameters[name], description=name, **WIDE) for name in ("dense", "sparse")
        )
        choices = list(dict.fromkeys([*parameters["tasks"], *BUILT_IN, TYPED]))
        self.task = widgets.Dropdown(options=choices, description="task", **WIDE)
        self.typed = {k: widgets.Text(text, description=k, **WIDE) for k, text in EXAMPLE.items()}
        self.force = widgets.Checkbox(parameters["force"], description="force a doubtful task")
        self.button = widgets.Button(description="Run", button_style="primary")
        self.threshold = widgets.FloatSlider(
            parameters["threshold"], min=0.01, max=1, step=0.01, description="threshold", **SLIDER
        )
        self.kept, self.layer, self.head, self.prompt = (
            widgets.IntSlider(description=name, **SLIDER)
            for name in ("heads kept", "layer", "head", "prompt")
        )
        self.status, self.summary = widgets.HTML(), widgets.HTML()
        self.curves, self.attention = (
            widgets.Image(layout={"max_width": "95%", "align_self": "flex-start"}) for _ in range(2)
        )

        typed = widgets.VBox(list(self.typed.values()), layout={"display": "none"})
        widgets.dlink(
            (self.task, "value"),
            (typed.layout, "display"),
            lambda v: "flex" if v == TYPED else "none",
        )
        setup = [self.dense, self.sparse, self.task, typed, widgets.HBox([self.button, self.force])]
        curve_part = [self.threshold, self.kept, self.summary, self.curves]
        head_part = [self.prompt, self.layer, self.head, self.attention]
        self.results = widgets.VBox(curve_part + head_part, layout={"display": "none"})
        self.view = widgets.VBox([*setup, self.status, self.results])

        self.ready = False
        self.problem: InputError | None = None
        self.button.on_click(lambda _: self.run())
        self._on_change(self.draw_curves, self.threshold, self.kept)
        self._on_change(self.draw_attention, self.prompt, self.layer, self.head)
        self.run()

    def _on_change(self, redraw: Callable[[], None], *controls: Any) -> None:
        for control in controls:
            control.observe(lambda _: redraw() if self.ready else None, "value")

    def run(self) -> None:
        p, self.ready, self.problem = self.parameters, False, None
        self.status.value, self.results.layout.display = as_html("Working…"), "none"
        row = {name: box.value for name, box in self.typed.items()}
        source = [row] if self.task.value == TYPED else self.task.value
        try:
            self.models = self.load(self.dense.value, self.sparse.value, p["device"])
            self.loaded = load_task(source, self.models[0], p["n_prompts"], p["seed"])
            self.result = checked_compare(
                *self.models, self.loaded, self.force.value, cache=p["cache"]
            )
            curves = self.result.curves
            self.kept.max = min(int(curve.x[-1]) for curve in curves)
            self.kept.value = min(curve.needed(self.threshold.value) for curve in curves)
            shape = np.min([model.shape for model in self.models], axis=0)
            self.layer.max, self.head.max = (shape - 1).tolist()
            self.prompt.max = len(self.loaded) - 1
            ranks = curves[1].ranks.mean(0)[: shape[0], : shape[1]]
            self.layer.value, self.head.value = divmod(int(ranks.argmin()), int(shape[1]))
            self.draw_curves()
            self.draw_attention()
        except InputError as error:
            self.problem, self.status.value = error, as_html(error)
            return
        self.status.value = as_html(" ".join(doubt for curve in curves for doubt in curve.doubts))
        self.ready, self.results.layout.display = True, "flex"

    def current(self) -> Comparison[EffectCurve]:
        """The comparison that is shown."""
        if self.problem:
            raise self.problem
        return replace(self.result, threshold=self.threshold.value)

    def draw_curves(self) -> None:
        result, kept = self.current(), self.kept.value
        shares = " and ".join(f"{c.mean[kept]:.2f} in {c.model}" for c in result.curves)
        self.summary.value = as_html(f"{result} The top {kept} heads explain {shares}.")
        figure = plot(result)
        figure.axes[0].axvline(kept, color="0.5", linewidth=1)
        self.curves.value = _png(figure)

    def draw_attention(self) -> None:
        ids = self.loaded.pairs[self.prompt.value].clean
        layer, head = self.layer.value, self.head.value
        patterns = {
            f"{model.name}, head {layer}.{head}": model.patterns(ids)[0, layer, head].cpu().numpy()
            for model in self.models
        }
        self.attention.value = _png(patterns_figure(patterns, self.models[0].pieces(ids)))
