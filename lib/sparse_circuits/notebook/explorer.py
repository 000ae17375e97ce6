"""The explorer: a form with two models, and a panel for each of two questions.

One traces a typed prompt pair. The other counts the heads that a task needs.
"""

import functools
import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..curves import Comparison
from ..errors import InputError, ResultWarning
from ..files import new_folder, write_bytes
from ..methods.compare import compare
from ..methods.heads import EffectCurve
from ..methods.patterns import head_patterns
from ..methods.traces import trace
from ..model.load import load_pair
from ..plots import plot
from ..plots.style import panels, styled
from ..tables import write_table
from ..tasks.answers import RowReader
from ..tasks.read import AS_A_TASK, BUILT_IN, load_task, typed_pair
from .prose import as_html, price
from .publish import provenance, publish, publish_traces

WIDE = {"layout": {"width": "95%"}, "style": {"description_width": "8em"}}
SLIDER = {**WIDE, "continuous_update": False}
BOXES = {"Error": ("#b3261e", "#fdecea"), "Warning": ("#a86a00", "#fff6e0")}  # border, background
IN_FORM_WORDS = {  # the library's ways out, as the form offers them
    "give force=True (--force, -p force true)": "tick force",
    "Correct them, or skip them with skip_invalid=True (--skip-invalid).": "Correct them.",
    f"To compare the first tokens that differ, {RowReader.way_out}": "Choose another word.",
    f"To compare the first tokens that differ, {AS_A_TASK}": "Choose another word.",
}

load_once = functools.lru_cache(1)(load_pair)  # both panels hold the same two models


def box(kind: str, text: object) -> str:
    words = functools.reduce(lambda s, pair: s.replace(*pair), IN_FORM_WORDS.items(), str(text))
    style = "border-left: 4px solid {}; background: {}; color: black; padding: 2px 10px"
    content = as_html(f"{kind}: {words}")
    return f'<div role="alert" style="{style.format(*BOXES[kind])}">{content}</div>'


def picture() -> Any:
    return widgets.Image(layout={"max_width": "95%", "align_self": "flex-start"})


def show(image: Any, figure: Figure) -> None:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=90)
    image.value = buffer.getvalue()


class Panel:
    """Only Run starts an analysis. The controls under it redraw what it found."""

    name: str  # of the folders that it saves

    def __init__(self, parameters: Mapping[str, Any], fields: list[Any], shown: list[Any]) -> None:
        self.parameters, self.ready = parameters, False
        self.problem: InputError | None = InputError("There is no result yet. Press Run.")
        self.dense, self.sparse = (
            widgets.Text(parameters[name], description=f"{name} model", **WIDE)
            for name in ("dense", "sparse")
        )
        self.button = widgets.Button(description="Run", button_style="primary")
        self.save_button = widgets.Button(description="Save", disabled=True)
        self.status, self.note, self.progress = widgets.HTML(), widgets.HTML(), widgets.Output()
        self.results = widgets.VBox(shown, layout={"display": "none"})
        self.force = widgets.Checkbox(parameters["force"], description="force a doubtful task")
        self.fields = [self.dense, self.sparse, *fields, self.force]
        buttons = widgets.HBox([self.button, self.save_button])
        parts = [*self.fields, buttons, self.note, self.status, self.progress, self.results]
        self.view = widgets.VBox(parts)
        self.button.on_click(lambda _: self.run())
        self.save_button.on_click(lambda _: self.save())
        self.on_change(self._mark_old, *self.fields)

    def analyse(self) -> None:
        raise NotImplementedError

    def write(self, folder: Path, parameters: dict[str, Any], models: list[Any]) -> None:
        raise NotImplementedError

    def on_change(self, redraw: Callable[[], object], *controls: Any) -> None:
        for control in controls:
            control.observe(lambda _: redraw() if self.ready else None, "value")

    def _form(self) -> dict[str, Any]:
        return {field.description: field.value for field in self.fields}

    def _mark_old(self) -> None:
        is_old = self._form() != self.asked
        old = box("Warning", "This result is old: the form has changed. Press Run.")
        self.note.value, self.save_button.disabled = old * is_old, is_old

    def filled(self, field: Any) -> str:
        if not field.value.strip():
            raise InputError(f"The field “{field.description}” is empty. Fill it in.")
        return field.value

    def run(self) -> None:
        self.ready, self.problem = False, InputError("The run was stopped. Press Run.")
        self.asked, self.results.layout.display, self.save_button.disabled = (
            self._form(),
            "none",
            True,
        )
        self.status.value, self.note.value = as_html("Working…"), ""
        with self.progress, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ResultWarning)
            try:
                names = (self.filled(field).strip() for field in (self.dense, self.sparse))
                device, context = self.parameters["device"], self.parameters.get("context")
                self.models = load_once(*names, device=device, context=context or None)
                self.analyse()
                self.problem = None
                self.progress.clear_output()
            except (InputError, KeyboardInterrupt) as error:
                self.problem = error if isinstance(error, InputError) else self.problem
                self.progress.clear_output()
            finally:  # any other fault is shown with its traceback, in place of the progress
                reasons = dict.fromkeys(
                    str(w.message) for w in caught if w.category is ResultWarning
                )
                self.status.value = "".join(box("Warning", doubt) for doubt in reasons)
                if self.problem:
                    self.status.value = box("Error", self.problem)
        if not self.problem:
            self.ready, self.results.layout.display, self.save_button.disabled = True, "flex", False

    def save(self) -> Path | None:
        """Write what is shown into a new folder."""
        try:
            if self.problem:
                raise self.problem
            folder = new_folder(self.parameters["out"], self.name).resolve()
            self.write(folder, self.asked, [provenance(model) for model in self.models])
        except InputError as error:
            self.note.value = box("Error", error)
            return None
        self.note.value = as_html(f"Saved in {folder}")
        return folder


TRACE_EXAMPLE = {
    "clean": 'The opposite of "large" is "',
    "corrupt": 'The opposite of "hot" is "',
    "answer": "small",
    "wrong_answer": "cold",
}


def prompt_fields(example: Mapping[str, str]) -> dict[str, Any]:
    labels = {"clean": "clean prompt", "corrupt": "corrupt prompt", "wrong_answer": "wrong answer"}
    fields = {k: widgets.Text(v, description=labels.get(k, k), **WIDE) for k, v in example.items()}
    fields["answer"].placeholder = "leave empty for the top token on the clean prompt"
    fields["wrong_answer"].placeholder = "leave empty for the top token on the corrupt prompt"
    return fields


class TracePanel(Panel):
    name = "trace"

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.typed = prompt_fields(TRACE_EXAMPLE)
        self.summary, self.picture, self.attention = widgets.HTML(), picture(), picture()
        self.edge = widgets.Dropdown(description="attention edge", **WIDE)
        self.off = widgets.Checkbox(description="switch this attention edge off")
        self.layer, self.head = (
            widgets.IntSlider(description=n, **SLIDER) for n in ("layer", "head")
        )
        shown = [self.picture, self.edge, self.off, self.summary, self.layer, self.head]
        super().__init__(parameters, list(self.typed.values()), [*shown, self.attention])
        self.on_change(self.choose_edge, self.edge)
        self.on_change(self.switch, self.off)
        self.on_change(self.draw_attention, self.layer, self.head)

    def analyse(self) -> None:
        clean, corrupt, answer, wrong = self.typed.values()
        prompts = self.filled(clean), self.filled(corrupt)
        self.task = typed_pair(self.models[0], *prompts, answer.value, wrong.value)
        options = {name: self.parameters[name] for name in ("threshold", "cache")}
        options["force"] = self.force.value
        self.found = [trace(model, self.task, **options) for model in self.models]
        self.shown, self.switched_off = list(self.found), set[tuple[int, int]]()
        self.layer.max, self.head.max = (
            min(n) - 1 for n in zip(*(m.shape for m in self.models), strict=True)
        )
        self.edge.options = [
            (
                f"{found.model}: head {e.layer}.{e.head}, {e.query_token!r} ({e.query}) reads "
                f"{e.key_token!r} ({e.key}), {e.effect:+.0%}",
                (side, e.Index),
            )
            for side, found in reversed(list(enumerate(self.found)))
            for e in found.edges.itertuples()
        ]
        self.edge.index = 0
        self.choose_edge()
        self.draw_traces()

    def choose_edge(self) -> None:
        side, row = self.edge.value
        was_ready, self.ready = self.ready, False  # three controls move, and one picture is drawn
        self.layer.value, self.head.value = self.found[side].edges.loc[row, ["layer", "head"]]
        self.off.value, self.ready = self.edge.value in self.switched_off, was_ready
        self.draw_attention()

    def switch(self) -> None:
        self.switched_off ^= {self.edge.value}
        side = self.edge.value[0]
        live = self.found[side].edges.drop([row for s, row in self.switched_off if s == side])
        self.shown[side] = trace(self.models[side], self.task, edges=live, force=True)
        self.draw_traces()

    def draw_traces(self) -> None:
        lines = (
            f"{t} Its lead in logits is {t.metrics['trace']:.2f}, against {t.metrics['all']:.2f} "
            f"with every attention edge live and {t.metrics['none']:.2f} with none."
            for t in self.shown
        )
        self.summary.value = as_html("\n".join(lines))
        show(self.picture, plot(self.shown))

    def draw_attention(self) -> None:
        head = [(self.layer.value, self.head.value)]
        show(self.attention, plot([head_patterns(m, self.task, head) for m in self.models]))

    def write(self, folder: Path, parameters: dict[str, Any], models: list[Any]) -> None:
        parameters = parameters | {"threshold": self.parameters["threshold"]}
        publish_traces("trace", folder, self.shown, parameters, models)
        write_bytes(folder / "pattern.png", bytes(self.attention.value))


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
        self.result = replace(result, price=price(*self.models, cache))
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
