"""The few things that every notebook needs beyond the analyses."""

import hashlib
import html
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import display

from ..analysis.chunks import code_version
from ..models.model import Model
from ..progress import show_warnings_plainly


def prepare() -> None:
    """Make warnings and tables read well."""
    show_warnings_plainly()
    warnings.filterwarnings("ignore", "Glyph .* missing from")
    pd.set_option("display.html.use_mathjax", False, "display.precision", 3)
    pd.set_option("display.max_colwidth", 160)


def cache_folder(cache: str, *parts: object) -> Path:
    """Where a notebook's training run lives. Other `parts` or other code give another."""
    key = repr((code_version(), *parts))
    return Path(cache, f"training-{hashlib.sha256(key.encode()).hexdigest()[:16]}")


def run_folder(cache: str, dense: Model, settings: Mapping[str, Any]) -> Path:
    return cache_folder(cache, dense.digest, sorted(settings.items()))


def as_html(text: object) -> str:
    """A paragraph in which `text` stays text."""
    look = 'class="mathjax_ignore tex2jax_ignore" style="white-space: pre-wrap; line-height: 1.5"'
    return f"<p {look}>{html.escape(str(text))}</p>"


def tell(*sentences: object) -> None:
    """Show prose that was computed from results."""
    text = " ".join(map(str, sentences))
    display({"text/html": as_html(text), "text/plain": text}, raw=True)
