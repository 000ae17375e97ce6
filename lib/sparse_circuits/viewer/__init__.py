"""`view`: traces as a page to click through, in a file of its own or in a notebook's output."""

import base64
import hashlib
import html
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..analyses.profiles import Profiles
from ..analyses.trace_results import Trace, Traces
from ..plots import plot
from ..support.checks import PathLike, checked
from ..support.errors import InputError, check_choice
from ..support.files import write_text
from .data import as_data, grouped, packed

FOLDER = Path(__file__).parent
MODULES = ("text", "layout", "picture", "pattern", "card", "panel", "header", "viewer")
PAGE = """<!doctype html>
<html lang="en" style="color-scheme: light dark">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>{title}</title>
<body>{body}</body>
</html>
"""
EMBEDDED = """<div data-sc-view="{key}" class="mathjax_ignore tex2jax_ignore">{fallback}</div>
<style>{style}</style>
<script type="module">{script}
showPacked('[data-sc-view="{key}"]', "{data}", {options});
</script>"""


def script(*further: str) -> str:
    """Join the viewer's modules, and any `further` ones, into one that imports nothing."""
    sources = ((FOLDER / f"{name}.js").read_text("utf-8") for name in (*MODULES, *further))
    return re.sub(r"^import [^;]*;\n|^export (?!default)", "", "\n".join(sources), flags=re.M)


def style() -> str:
    """Return the viewer's style sheet."""
    return (FOLDER / "viewer.css").read_text("utf-8")


class View:
    """A page of traces, which `sc.view` makes. A notebook shows it, and `.save(path)` writes it."""

    def __init__(
        self,
        traces: Sequence[Trace],
        profiles: Mapping[str, Profiles],
        opens_on: Mapping[str, str],
        notes: Mapping[str, str],
    ) -> None:
        self.traces, self.profiles, self.opens_on, self.notes = traces, profiles, opens_on, notes

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.traces))

    def _html(self, fallback: str, has_links: bool) -> str:
        # Packed data is small, and no prompt in it can end the script that holds it.
        plain = as_data(self.traces, self.profiles, self.opens_on, self.notes)
        data = packed(json.dumps(plain, separators=(",", ":"), allow_nan=False).encode())
        return EMBEDDED.format(
            key=hashlib.sha256(data.encode()).hexdigest()[:12],
            fallback=fallback,
            style=style(),
            script=script(),
            data=data,
            options=json.dumps({"hasLinks": has_links}),
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """Show the page in a notebook. A picture of its first scene stays where no script runs."""
        (text, _twin), variants = next(iter(grouped(self.traces).items()))
        first = next(iter(next(iter(variants.values())).values()))
        if text in self.opens_on:
            first = [first[0], *(t for t in first[1:] if t.model == self.opens_on[text])]
        plot(first).savefig(file := io.BytesIO(), format="png", dpi=90)
        picture = base64.b64encode(file.getvalue()).decode()
        said = html.escape("\n".join(map(repr, first)))
        image = f'<img alt="{said}" src="data:image/png;base64,{picture}">'
        page = self._html(image, has_links=False)  # the address is the notebook's own
        return {"text/html": page, "image/png": picture, "text/plain": repr(self)}

    @checked
    def save(self, path: PathLike) -> Path:
        """Write the view as one HTML file, which needs no Python and no network. Return its path.

        An existing file is replaced and keeps its mode. A read-only file is refused.

            sc.view(trace).save("trace.html")
        """
        (text, _), *others = grouped(self.traces)
        title = f"Traces of {1 + len(others)} prompts" if others else f"Trace: {text[:80]}"
        fallback = f"<pre>{html.escape(repr(self))}\nTurn scripts on to see more.</pre>"
        body = self._html(fallback, has_links=True)
        write_text(path, PAGE.format(title=html.escape(title), body=body))
        return Path(path).expanduser()


def _flat(given: Any) -> Iterator[Trace]:
    if isinstance(given, Trace):
        yield given
    elif isinstance(given, Traces | list | tuple):
        for each in given:
            if each is not None:
                yield from _flat(each)
    else:
        raise InputError(f"view cannot take {given!r:.60}. Give what sc.trace returns, or a list.")


def _by_model(profiles: Any, traces: Sequence[Trace]) -> dict[str, Profiles]:
    """Return each table of profiles under the name of its model."""
    tables: dict[str, Profiles] = {}
    for table in profiles if isinstance(profiles, list | tuple) else [profiles]:
        if not isinstance(table, Profiles) or "model" not in table.attrs:
            raise InputError(
                f"profiles cannot be {table!r:.60}. Give what sc.profile_heads returns, or a list."
            )
        name = table.attrs["model"]
        digests = {trace.model_digest for trace in traces if trace.model == name}
        if not digests:
            raise InputError(f"No trace is of {name}. Give the profiles of the traces' models.")
        if name in tables or len(digests) > 1:
            raise InputError(
                f"Two models or tables have the name {name}, so they cannot be matched. Give one "
                "table for each name, and view models of the same name apart."
            )
        tables[name] = table
    return tables


@checked
def view(
    traces: Any,
    *,
    profiles: Any = None,
    opens_on: Mapping[str, str] | None = None,
    notes: Mapping[str, str] | None = None,
) -> View:
    """Make a page on which to click through traces.

    Different models' traces of one prediction stand side by side. Menus choose among prompts, among
    the words that were varied, and among the tokens of an answer.

    Args:
        traces: What `sc.trace` returns, or any lists of those.
        profiles: A table from `sc.profile_heads`, or a list with one for each model. A click on an
            arrow then also shows what its head does on other text. The page keeps only the heads
            that it shows.
        opens_on: A dict from a prompt's text to the `.name` of the model to show beside the first.
            A menu then offers the others. By default all models are shown at once.
        notes: A dict from a prompt's text to a sentence to show with it.

    Returns:
        The page. A notebook shows it, and `.save(path)` writes it as one HTML file.

    Example:
        >>> trace = sc.trace(model, "The capital of Japan is the city of", vary="Japan")
        >>> sc.view(trace, profiles=sc.profile_heads(model)).save("trace.html")
    """
    if not (found := list(_flat(traces))):
        raise InputError("There is no trace to view. Give at least one.")
    opens_on, notes = opens_on or {}, notes or {}
    texts = dict.fromkeys(trace.text for trace in found)
    for text in (*opens_on, *notes):
        check_choice("prompt", text, texts)
    for text, model in opens_on.items():
        check_choice("model", model, dict.fromkeys(t.model for t in found if t.text == text))
    return View(found, _by_model([] if profiles is None else profiles, found), opens_on, notes)
