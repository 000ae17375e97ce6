"""Progress bars and notices. They go to standard error, or to the terminal that runs papermill."""

import functools
import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any, TextIO

from tqdm.auto import tqdm as notebook_or_terminal_bar
from tqdm.std import tqdm as terminal_bar

# Names a file that takes all progress. The notebook runner relays it to its own terminal,
# which keeps bars out of the executed notebook.
RELAY = "SPARSE_CIRCUITS_PROGRESS"

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


@functools.cache
def _open(path: str) -> TextIO:
    return open(path, "a", encoding="utf-8", newline="")


def _silent() -> bool:
    return os.environ.get("RANK", "0") != "0"  # under torchrun, only the first process speaks


def say(message: str) -> None:
    if not _silent():
        stream = _open(os.environ[RELAY]) if os.environ.get(RELAY) else sys.stderr
        terminal_bar.write(message, file=stream)
        stream.flush()


def show_warnings_plainly() -> None:
    """For the command and the notebooks: a warning's text, without a file name and line."""
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")


def bar(items: Iterable[Any] | None, what: str, **options: Any) -> Any:
    """A bar with the time left. Work that ends within a second shows none."""
    options |= {"desc": what, "bar_format": _FORMAT, "delay": 1, "mininterval": 1}
    if os.environ.get(RELAY):
        return terminal_bar(items, file=_open(os.environ[RELAY]), ncols=100, **options)
    return notebook_or_terminal_bar(items, disable=_silent(), **options)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
