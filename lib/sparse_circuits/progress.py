"""Progress bars and notices, on standard error."""

import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm as notebook_or_terminal_bar
from tqdm.std import tqdm as terminal_bar

from .storage.files import STAGING

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


def _silent() -> bool:
    return os.environ.get("RANK", "0") != "0"  # under torchrun, only the first process speaks


def say(message: str) -> None:
    if not _silent():
        terminal_bar.write(message, file=sys.stderr)


def show_warnings_plainly() -> None:
    """For the command and the notebooks: a warning's text, without a file name and line."""
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")


def bar(items: Iterable[Any] | None, what: str, **options: Any) -> Any:
    """A bar with the time left. Work that ends within a second shows none."""
    options |= {"desc": what, "bar_format": _FORMAT, "delay": 1, "mininterval": 1}
    if STAGING in os.environ:  # papermill passes text on to its terminal, but not widgets
        return terminal_bar(items, ncols=100, **options)
    return notebook_or_terminal_bar(items, disable=_silent(), **options)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
