"""The explorer: the viewer as a widget, in which a prompt is typed and its words are clicked.

A search runs in a thread, so that each trace can be used while the next is being found:

1. Load the sparse model, if the menu chose another. Let a chat model give its answer.
2. Find a rough trace in each model, the sparse one first, since that is quicker.
3. Find the faithful traces, which take the place of the rough ones.
4. Profile each model's heads, if that has not been done yet.

Colab drops what a thread sends to the page. So the page asks for news while a search runs, and the
kernel's own thread then sends again whatever has changed. `viewer/explorer.js` is the page's half.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from ..analyses.profiles import Profiles, profile_heads
from ..analyses.questions import (
    varied_positions,
)
from ..analyses.trace_results import Trace
from ..analyses.traces import switched
from ..models.model import Model
from ..models.spans import spans_of
from ..support.atomic import new_folder
from ..support.errors import LISTENER, InputError, check_choice
from ..viewer import script, style
from ..viewer.data import Collector, Data
from .publish import provenance, publish_traces
from .requests import TOLERANCE, Request, answer_ids_of, find_trace, heading_of

SAVED = "Saved in"


class _Stopped(Exception):
    """Ends a search that nobody waits for any more."""


@dataclass
class Scene:
    """A request, and what has been found for it. A *side* is a model's place in `models`."""

    request: Request
    models: Sequence[Model]
    sparse: str | None  # the name in the menu
    settings: Mapping[str, Any]  # the notebook's parameters when the search began
    found: dict[int, Trace] = field(default_factory=dict)  # by side
    rough: set[int] = field(default_factory=set)  # the sides whose trace is a rough one


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


class Explorer(anywidget.AnyWidget):
    """A widget that traces the prompts that are typed into it. `Study.explorer` makes one.

    Args:
        load: Takes a sparse model's name, or None, and returns the models to show, dense first.
        sparse: The names in the menu of sparse models. It may be empty.
        settings: Returns the notebook's parameters, as they are at that moment.
    """

    _esm, _css = script("explorer"), style()
    asked = traitlets.Dict().tag(sync=True)  # the form's fields
    offers = traitlets.Dict().tag(sync=True)  # the menu of sparse models, and whether they chat
    page = traitlets.Dict().tag(sync=True)  # what the viewer draws
    status = traitlets.Dict().tag(sync=True)  # progress, notes and errors

    def __init__(
        self,
        load: Callable[[str | None], Sequence[Model]],
        sparse: Sequence[str],
        settings: Callable[[], Mapping[str, Any]],
    ) -> None:
        super().__init__()
        self._load, self._names, self._settings = load, list(sparse), settings
        self._sparse = self._names[0] if self._names else None
        self.models = list(load(self._sparse))
        self._scene: Scene | None = None  # which is shown
        self._earlier: Scene | None = None  # which comes back if a search finds nothing
        self._profiles: dict[tuple[str, str], Profiles] = {}  # by a model's name and digest
        self._search: threading.Thread | None = None
        self._changing, self._profiling = threading.RLock(), threading.Lock()
        self._unsent: set[str] = set()  # the traits that a search has changed
        self._offer()
        self.asked = {"chat": self.offers["can_chat"]}
        self.on_msg(self._obey)

    @property
    def traces(self) -> list[Trace]:
        """The traces that are shown, in the order of `models`."""
        with self._changing:
            found = self._scene.found if self._scene else {}
            return [found[side] for side in sorted(found)]

    # Talking to the page.

    def _obey(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        actions: dict[str, Callable[..., object]] = {
            "trace": self.trace,
            "vary": self.vary,
            "token": self.token,
            "choose": self.choose,
            "stop": self.stop,
            "toggle": self.toggle,
            "restore": self.restore,
            "save": self.save,
        }
        self.send({"heard": True})
        try:
            if (action := message.pop("action")) != "poll":
                self._forget_messages()
                actions[action](**message)
        except Exception as error:  # or it would only reach a log that nobody reads
            self._report("errors", _in_words(error))
        self._send_again()

    def _set(self, name: str, value: Data) -> None:
        with self._changing:
            setattr(self, name, value)
            if threading.current_thread() is not threading.main_thread():
                self._unsent.add(name)

    def _send_again(self) -> None:
        with self._changing:
            if self._unsent:
                self.send_state(sorted(self._unsent))
                self._unsent.clear()

    def _set_status(self, **changes: Any) -> None:
        with self._changing:
            self._set("status", self.status | changes)

    def _report(self, kind: str, text: str) -> None:
        with self._changing:
            earlier = [each for each in self.status.get(kind, []) if each != text]
            self._set_status(**{kind: [*earlier, text]})

    def _forget_messages(self) -> None:
        """Drop what was said of an earlier action. Notes on the traces stay as long as those do."""
        with self._changing:
            notes = [note for note in self.status.get("notes", []) if not note.startswith(SAVED)]
            self._set_status(errors=[], notes=notes)

    def _offer(self) -> None:
        can_chat = all(model.tokenizer.chat_template for model in self.models)
        self._set("offers", {"names": self._names, "chosen": self._sparse, "can_chat": can_chat})

    def _profiles_of(self, traces: Sequence[Trace]) -> dict[str, Profiles]:
        keys = [(each.model, each.model_digest) for each in traces]
        return {key[0]: self._profiles[key] for key in keys if key in self._profiles}

    def _show(self) -> None:
        """Send the scene to the page. A model with no trace has a panel too, so nothing moves."""
        with self._changing:
            if (scene := self._scene) is None:
                return self._set("page", {})
            collector = Collector()
            drawn = dict(zip(sorted(scene.found), collector.panels(self.traces), strict=True))
            waiting = "Its trace is being found…" if self.status["progress"] else "No trace."
            panels = [
                drawn[side] | {"is_rough": side in scene.rough}
                if side in drawn
                else {"model": model.name, "waiting": waiting}
                for side, model in enumerate(scene.models)
            ]
            shown = heading_of(scene.models[0], scene.request) | {"panels": panels}
            profiles = self._profiles_of(self.traces)
            self._set("page", collector.page([{"scenes": [[shown]]}], profiles))

    # Asking.

    def trace(
        self,
        prompt: str,
        corrupt: str = "",
        answer: str = "",
        wrong_answer: str = "",
        *,
        vary: Any = None,
        chat: bool | None = None,
    ) -> None:
        """Start on a prompt, in place of any earlier one. `wait` waits for the end.

        The arguments are those of `sc.trace`, as text. With `chat`, the prompt is a question to a
        chat model. By default it is one if the models have a chat template.
        """
        chat = self.offers["can_chat"] if chat is None else chat
        optional = {"corrupt": corrupt, "answer": answer, "wrong_answer": wrong_answer}
        typed: dict[str, Any] = {name: text for name, text in optional.items() if text.strip(" ")}
        self.asked = {"prompt": prompt, **typed, "chat": chat}
        self._start(Request(prompt, **typed, chat=chat), vary)

    def _shown(self) -> Scene:
        if self._scene is None:
            raise InputError("There is no prompt yet. Type one, and press Enter.")
        return self._scene

    def vary(self, positions: Any) -> None:
        """Trace what depends on these words or positions. With none, trace the whole prompt."""
        self._start(replace(self._shown().request, vary=()), positions or None)

    def token(self, token: int) -> None:
        """Trace the token of the answer that has this number, counted from 0."""
        request = self._shown().request
        if token not in range(len(request.answer_ids)):
            raise InputError(f"The answer has no token {token!r}. Count its tokens from 0.")
        self._start(replace(request, token=token))

    def choose(self, name: str) -> None:
        """Show the sparse model of this name, which is one of the parameter `sparse`."""
        check_choice("sparse model", name, self._names)
        if self._scene is None:
            self.models, self._sparse = list(self._load(name)), name
            self._offer()
        else:
            self._start(self._scene.request, sparse=name)

    def _start(self, request: Request, vary: Any = None, sparse: str | None = None) -> None:
        try:
            heading_of(self.models[0], request)
            if vary is not None:
                spans = spans_of(self.models[0], request.wrapped(request.prompt))
                request = replace(request, vary=tuple(varied_positions(spans, vary)))
            scene = Scene(request, self.models, self._sparse, self._settings())
        except InputError as error:  # a mistake costs neither the traces nor a running search
            return self._set_status(errors=[str(error)])

        with self._changing:
            if self._scene and self._scene.found:
                self._earlier = self._scene
                # Another sparse model leaves the dense model's trace as it is.
                is_same = (request, scene.settings) == (self._scene.request, self._scene.settings)
                if sparse and is_same and 0 in self._scene.found.keys() - self._scene.rough:
                    scene.found[0] = self._scene.found[0]
            self._scene, self.status = scene, {"progress": "Starting…", "notes": [], "errors": []}
            self._show()
            self._search = threading.Thread(target=self._work, args=[scene, sparse], daemon=True)
            self._search.start()

    # Searching, in a thread.

    @contextlib.contextmanager
    def _if_wanted(self) -> Iterator[None]:
        """Let a search change what is shown, or end it if it has been stopped or replaced."""
        with self._changing:
            if self._search is not threading.current_thread():
                raise _Stopped
            yield

    @contextlib.contextmanager
    def _step(self, title: str) -> Iterator[None]:
        """Show a step's progress and its failure. Later steps may still have something to show."""

        def listen(kind: str, text: str) -> None:
            with self._if_wanted():
                if kind == "progress":
                    self._set_status(progress=f"{title}: {text}")
                else:
                    self._report(kind, text)

        with self._if_wanted():
            self._set_status(progress=f"{title}…")
        LISTENER.set(listen)
        try:
            yield
        except _Stopped:
            raise
        except Exception as error:
            listen("errors", _in_words(error))

    def _work(self, scene: Scene, sparse: str | None) -> None:
        with contextlib.suppress(_Stopped):
            sides: list[int] = []
            with self._step("Starting"):
                self._prepare(scene, sparse)
                sides = [side for side in range(len(scene.models)) if side not in scene.found]

            for is_rough in (True, False):
                for side in sides[::-1]:
                    if is_rough or side in scene.rough:
                        self._search_side(scene, side, is_rough)

            for side in sorted(scene.found, reverse=True):
                self._profile(scene, side)
            with self._if_wanted():
                self._finish()

    def _prepare(self, scene: Scene, sparse: str | None) -> None:
        """Load another sparse model, if one was chosen, and find the answer's tokens."""
        if sparse and sparse != scene.sparse:
            with self._if_wanted():
                self._set("offers", self.offers | {"chosen": sparse})
            models = list(self._load(sparse))
            with self._if_wanted():
                self.models = scene.models = models
                self._sparse = scene.sparse = sparse
                self._offer()
        request, seed = scene.request, scene.settings["seed"]
        ids = request.answer_ids or answer_ids_of(scene.models[0], request, seed)
        with self._if_wanted():
            scene.request = replace(request, answer_ids=ids)
            self._show()

    def _search_side(self, scene: Scene, side: int, is_rough: bool) -> None:
        model = scene.models[side]
        with self._step(f"{model.name}, the {'rough' if is_rough else 'faithful'} trace"):
            found = find_trace(model, scene.request, scene.settings, is_rough)
            with self._if_wanted():
                scene.found[side], self._earlier = found, None
                scene.rough.discard(side)
                if is_rough and found.needs_attention:  # an empty trace would stay empty
                    scene.rough.add(side)
                self._show()

    def _profile(self, scene: Scene, side: int) -> None:
        model = scene.models[side]
        key = model.name, scene.found[side].model_digest
        # An earlier search may still be at it. Its result is kept, though it shows nothing more.
        with self._step(f"{model.name}, profiling its heads"), self._profiling:
            if key not in self._profiles:
                self._profiles[key] = profile_heads(model, cache=scene.settings["cache"])
            with self._if_wanted():
                self._show()

    def _finish(self) -> None:
        """End a search. If it has found nothing, go back to the traces that were there before."""
        self._set_status(progress="")
        if self._earlier and not self._shown().found:
            self._scene, self._earlier = self._earlier, None
            self.models, self._sparse = list(self._scene.models), self._scene.sparse
            self._report("notes", "The traces below are the earlier ones.")
        self._offer()
        self._show()

    def wait(self) -> None:
        """Wait until the faithful traces and the heads' profiles are there."""
        while (search := self._search) and search.is_alive():
            search.join(0.5)
            self._send_again()
        self._send_again()

    def stop(self) -> None:
        """Stop the search, and keep what it has found."""
        with self._changing:
            self._search = None
            self._report("notes", "The search was stopped.")
            self._finish()

    # Switching and saving.

    def _off(self, side: int) -> set[int]:
        edges = self._shown().found[side].edges
        return set(edges.index[edges["off"]]) if "off" in edges else set()

    def _switch(self, side: int, rows: set[int]) -> None:
        scene = self._shown()
        model, seed = scene.models[side], scene.settings["seed"]
        again = switched(model, scene.found[side], sorted(rows), seed)
        with self._changing:
            scene.found[side] = again
            self._show()

    def toggle(self, side: int, row: int) -> None:
        """Switch one attention edge of the trace of `models[side]` off, or on again."""
        scene = self._shown()
        if side not in scene.found or side in scene.rough:
            raise InputError("Only a faithful trace can be switched. Wait for it, or trace again.")
        self._switch(side, self._off(side) ^ {row})

    def restore(self) -> None:
        """Switch every attention edge on again."""
        for side in [side for side in list(self._shown().found) if self._off(side)]:
            self._switch(side, set())

    def save(self) -> Path:
        """Write what is shown into a new folder, and return that."""
        with self._changing:
            if not (traces := self.traces):
                raise InputError("There is no trace to save yet. Type a prompt, and press Enter.")
            scene = self._shown()
            models = [scene.models[side] for side in sorted(scene.found)]
            rough = [scene.models[side].name for side in sorted(scene.rough)]
        asked = vars(scene.request) | {"rough": rough}
        used = {name: value for name, value in asked.items() if value}
        used |= {name: scene.settings[name] for name in ("threshold", "seed")}
        used["tolerance"] = scene.settings.get("tolerance", TOLERANCE)
        sources, profiles = list(map(provenance, models)), list(self._profiles_of(traces).values())
        folder = new_folder(self._settings()["out"], "trace").resolve()
        publish_traces("trace", folder, traces, used, sources, profiles)
        self._forget_messages()
        self._report("notes", f"{SAVED} {folder}")
        return folder
