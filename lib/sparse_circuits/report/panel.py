"""What the explorer's panels share: a form with two models, Run and Save, and their messages."""

import functools
import io
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from matplotlib.figure import Figure

from ..errors import InputError, ResultWarning
from ..models.loading import load_pair
from ..storage.files import new_folder
from ..tasks.loading import AS_A_TASK
from ..tasks.rows import RowReader
from .notebook import as_html
from .publishing import provenance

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
                doubts = dict.fromkeys(
                    str(w.message) for w in caught if w.category is ResultWarning
                )
                self.status.value = "".join(box("Warning", doubt) for doubt in doubts)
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
