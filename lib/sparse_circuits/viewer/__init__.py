"""`view`: traces as a page to click through, in a file of its own or in a notebook's output."""

import base64
import hashlib
import html
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..analyses.trace_results import Trace, Traces
from ..core.links import MOST_REMOVED
from ..plots import plot
from ..support.checks import PathLike, checked
from ..support.errors import InputError
from ..support.files import write_text

SCRIPT, STYLE = (Path(__file__).with_name(f"viewer.{kind}") for kind in ("js", "css"))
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
document.querySelectorAll('[data-sc-view="{key}"]').forEach((el) => mount(el).show({data}));
</script>"""


def _packed(pattern: np.ndarray) -> str:
    """The lower triangle, as a byte for each weight's root. Only a closed attention edge is 0."""
    levels = np.ceil(255 * np.sqrt(pattern[np.tril_indices(len(pattern))].astype(float).clip(0, 1)))
    return base64.b64encode(zlib.compress(levels.astype(np.uint8).tobytes())).decode()


def _number(value: float) -> float | None:
    return float(f"{value:.4g}") if np.isfinite(value) else None


def _panel(trace: Trace, heads: set[tuple[int, int]]) -> dict[str, Any]:
    edges = trace.edges.drop(columns=["query_token", "key_token"]).to_dict("list")
    edges |= {k: [*map(_number, edges[k])] for k in ("effect", "weight", "direct", "without")}
    links = trace.links.assign(
        change=trace.links["change"].round(3),
        direct=trace.links.index.isin(trace.direct_links.index),
    )
    numbers = ("probability", "explained", "stability", "without", "mlp_share")
    words = ("model", "answer", "prediction", "tokens", "corrupt_tokens")
    flags = ("has_twin", "needs_attention")
    layers, width = trace.patterns.shape[:2]
    return {
        **{name: getattr(trace, name) for name in (*words, *flags)},
        **{name: _number(getattr(trace, name)) for name in numbers},
        "layers": layers,
        "most_read": MOST_REMOVED,
        "edges": edges,
        "links": links.to_dict("list"),
        "top": {
            run: [[row.token, _number(row.probability)] for row in rows.itertuples()]
            for run, rows in trace.top.groupby("run")
        },
        "patterns": {
            f"{layer}.{head}": _packed(trace.patterns[layer, head])
            for layer, head in sorted(heads)
            if layer < layers and head < width
        },
    }


def as_data(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    """What the script draws for one prompt. Each model has the patterns of every trace's heads."""
    heads = {head for trace in traces for head in trace.heads}
    return [_panel(trace, heads) for trace in traces]


def _text(trace: Trace, side: str = "clean") -> str:
    return str(trace.task.pairs[0].row.get(side, ""))


class View:
    """Traces of the same prompt stand side by side, and a menu chooses among prompts."""

    def __init__(self, traces: Iterable[Trace]) -> None:
        self.prompts: dict[tuple[str, str], list[Trace]] = {}
        for trace in traces:
            twin = _text(trace, "corrupt") * trace.has_twin
            self.prompts.setdefault((_text(trace), twin), []).append(trace)

    def __repr__(self) -> str:
        return "\n".join(repr(trace) for traces in self.prompts.values() for trace in traces)

    def _html(self, fallback: str) -> str:
        prompts = [
            {"text": text, "panels": as_data(own)} for (text, _), own in self.prompts.items()
        ]
        # With no "<", no prompt can end the script that holds it.
        data = json.dumps(prompts, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        key = hashlib.sha256(data.encode()).hexdigest()[:12]
        script, style = (file.read_text("utf-8") for file in (SCRIPT, STYLE))
        return EMBEDDED.format(key=key, fallback=fallback, style=style, script=script, data=data)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """The picture of the first prompt stays wherever the script does not run."""
        plot(next(iter(self.prompts.values()))).savefig(file := io.BytesIO(), format="png", dpi=90)
        picture = base64.b64encode(file.getvalue()).decode()
        image = f'<img alt="{html.escape(repr(self))}" src="data:image/png;base64,{picture}">'
        return {"text/html": self._html(image), "image/png": picture, "text/plain": repr(self)}

    @checked
    def save(self, path: PathLike) -> Path:
        """Write the view as one HTML file, which needs no Python and no network. Return its path.

        An existing file is replaced and keeps its mode. A read-only file is refused.

            sc.view(trace).save("trace.html")
        """
        (text, _), *others = self.prompts
        title = f"Traces of {len(self.prompts)} prompts" if others else f"Trace: {text[:80]}"
        body = self._html(f"<pre>{html.escape(repr(self))}\nTurn scripts on to see more.</pre>")
        write_text(path, PAGE.format(title=html.escape(title), body=body))
        return Path(path).expanduser()


def _flat(given: Any) -> Iterator[Trace]:
    if isinstance(given, Trace):
        yield given
    elif isinstance(given, Traces | list | tuple):
        for each in given.each if isinstance(given, Traces) else given:
            yield from () if each is None else _flat(each)
    else:
        raise InputError(f"view cannot take {given!r:.60}. Give what sc.trace returns, or a list.")


@checked
def view(traces: Any) -> View:
    """A trace, the traces of a task, or any lists of those."""
    if not (found := list(_flat(traces))):
        raise InputError("There is no trace to view. Give at least one.")
    return View(found)
