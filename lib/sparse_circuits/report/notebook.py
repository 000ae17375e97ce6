"""The few things that every notebook needs beyond the analyses."""

import html
import warnings

import pandas as pd
from IPython.display import display

from ..progress import show_warnings_plainly


def prepare() -> None:
    """Make warnings and tables read well."""
    show_warnings_plainly()
    warnings.filterwarnings("ignore", "Glyph .* missing from")
    pd.set_option("display.html.use_mathjax", False, "display.precision", 3)
    pd.set_option("display.max_colwidth", 160)


def as_html(text: object) -> str:
    """A paragraph in which `text` stays text."""
    look = 'class="mathjax_ignore tex2jax_ignore" style="white-space: pre-wrap; line-height: 1.5"'
    return f"<p {look}>{html.escape(str(text))}</p>"


def tell(*sentences: object) -> None:
    """Show prose that was computed from results."""
    text = " ".join(map(str, sentences))
    display({"text/html": as_html(text), "text/plain": text}, raw=True)
