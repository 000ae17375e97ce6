"""The explorer: the viewer as a widget, in which a prompt is typed and attention edges switched.

Searches run in a thread, so that the first trace can be used while the second is being found.
"""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from ..analyses.trace_results import Trace
from ..analyses.traces import switched, trace
from ..models.model import Model
from ..support.atomic import new_folder
from ..support.errors import LISTENER, InputError
from ..viewer import SCRIPT, STYLE, as_data
from .publish import provenance, publish_traces

FIELDS = ("prompt", "corrupt", "answer", "wrong_answer")


class _Stopped(Exception):
    """Ends a search that nobody waits for any more."""


class Explorer(anywidget.AnyWidget):
    """`models` are shown in their order, and traced from the last, which is the sparse one."""

    _esm, _css = SCRIPT.read_text("utf-8"), STYLE.read_text("utf-8")
    asked = traitlets.Dict().tag(sync=True)  # the fields that were filled in
    panels: Any = traitlets.List().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)  # progress, notes and errors

    def __init__(self, models: Sequence[Model], settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.models, self.settings = models, settings
        self._found: dict[int, Trace] = {}  # by the model's place
        self._search: threading.Thread | None = None
        self._changing = threading.RLock()
        self.on_msg(self._obey)

    @property
    def traces(self) -> list[Trace]:
        """Those that are shown."""
        return [self._found[side] for side in sorted(self._found)]

    def _obey(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        actions: dict[str, Any] = {"trace": self.trace, "toggle": self.toggle, "stop": self.stop}
        actions |= {"restore": self.restore, "save": self.save}
        try:
            actions[message.pop("action")](**message)
        except Exception as error:  # or it would only reach a log that nobody reads
            self._report("errors", _in_words(error))

    def _report(self, kind: str, text: str) -> None:
        with self._changing:
            earlier = [each for each in self.status.get(kind, []) if each != text]
            self.status = self.status | {kind: text if kind == "progress" else [*earlier, text]}

    def _show(self, found: dict[int, Trace]) -> None:
        with self._changing:
            self._found = self._found | found
            panels = zip(sorted(self._found), as_data(self.traces), strict=True)
            self.panels = [panel | {"side": side} for side, panel in panels]

    def trace(
        self, prompt: str, corrupt: str = "", answer: str = "", wrong_answer: str = ""
    ) -> None:
        """Start on a prompt, in place of any earlier one. `wait` waits for the end."""
        typed = zip(FIELDS, (prompt, corrupt, answer, wrong_answer), strict=True)
        with self._changing:
            self.asked = {name: text for name, text in typed if text.strip(" ")}
            self._found, self.panels, self.status = {}, [], {"progress": "Starting…"}
            self._search = threading.Thread(target=self._work, args=[self.asked], daemon=True)
            self._search.start()

    def _work(self, asked: Mapping[str, str]) -> None:
        def check() -> None:
            if self._search is not threading.current_thread():
                raise _Stopped

        def listen(kind: str, text: str) -> None:
            with self._changing:
                check()
                self._report(kind, f"{model.name}: {text}" if kind == "progress" else text)

        LISTENER.set(listen)
        given = asked.get("prompt", ""), *map(asked.get, FIELDS[1:])
        options = {name: self.settings[name] for name in ("threshold", "seed", "force", "cache")}
        try:
            for side, model in reversed(list(enumerate(self.models))):
                listen("progress", "Starting…")
                try:
                    found = trace(model, *given, **options)
                except _Stopped:
                    raise
                except Exception as error:  # the other model may still have something to show
                    listen("errors", _in_words(error))
                    continue
                with self._changing:
                    check()
                    self._show({side: found})
            with self._changing:
                check()
                self._report("progress", "")
        except _Stopped:
            pass

    def wait(self) -> None:
        if search := self._search:
            search.join()

    def stop(self) -> None:
        with self._changing:
            self._search = None
            self._report("progress", "")
            self._report("notes", "The search was stopped.")

    def _switch(self, side: int, rows: set[int]) -> None:
        again = switched(self.models[side], self._found[side], sorted(rows), self.settings["seed"])
        self._show({side: again})

    def _off(self, side: int) -> set[int]:
        edges = self._found[side].edges
        return set(edges.index[edges["off"]]) if "off" in edges else set()

    def toggle(self, side: int, row: int) -> None:
        """Switch one attention edge of the trace of `models[side]` off, or on again."""
        self._switch(side, self._off(side) ^ {row})

    def restore(self) -> None:
        for side in [side for side in self._found if self._off(side)]:
            self._switch(side, set())

    def save(self) -> Path:
        """Write what is shown into a new folder."""
        with self._changing:
            if not self._found:
                raise InputError("There is no trace to save yet. Type a prompt, and press Enter.")
            traces, sources = self.traces, [provenance(self.models[n]) for n in sorted(self._found)]
        used = self.asked | {name: self.settings[name] for name in ("threshold", "seed")}
        folder = new_folder(self.settings["out"], "trace").resolve()
        publish_traces("trace", folder, traces, used, sources)
        notes = [note for note in self.status.get("notes", []) if not note.startswith("Saved in")]
        self.status = self.status | {"notes": [*notes, f"Saved in {folder}"]}
        return folder


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
