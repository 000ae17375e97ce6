"""Refusals and warnings."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar

FORCE = "To go on anyway, give force=True (--force, -p force true)."
# Takes what would go to the terminal, in the thread that sets it: "progress" or "notes", and text.
LISTENER: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener", default=None)


class InputError(ValueError):
    """Bad input. The message names the cause and the way out."""


class NotebookError(RuntimeError):
    """A notebook failed for another reason than bad input."""


class ResultWarning(UserWarning):
    """The result is right, and there is something to know about it or its input."""


def warn(*messages: str) -> None:
    for message in messages:
        if listen := LISTENER.get():
            listen("notes", f"Warning: {message}")
        else:
            warnings.warn(message, ResultWarning, stacklevel=3)


def refuse_unless(force: bool, reasons: Sequence[str]) -> None:
    """Refuse a result that there are `reasons` not to trust."""
    if reasons and not force:
        raise InputError(f"{reasons[0]} {FORCE}")


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a `value` that is not among `choices`, and suggest the nearest."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        near = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise InputError(f"Unknown {what} {value!r:.80}.{hint} Choose from: {', '.join(choices)}.")
