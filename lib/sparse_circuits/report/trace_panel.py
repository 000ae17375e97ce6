"""The explorer's first panel: both models' traces of a typed prompt pair."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ..analysis.tracing.trace import head_patterns, trace
from ..plots import plot
from ..storage.files import write_bytes
from ..tasks.loading import typed_pair
from .notebook import as_html
from .panel import SLIDER, WIDE, Panel, picture, show
from .publishing import publish_traces

EXAMPLE = {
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
        self.typed = prompt_fields(EXAMPLE)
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
