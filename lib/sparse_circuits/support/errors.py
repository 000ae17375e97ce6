"""The errors with which the library refuses a call, and its warnings."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar

FORCE = "To go on anyway, give force=True (--force, -p force true)."
# A thread may set a listener, which then gets all that would go to the terminal. It is called with
# the kind of message, "progress" or "notes", and with its text.
LISTENER: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener", default=None)


class InputError(ValueError):
    """Bad input. The message names the cause and the way out."""


class TokenizerSplits(InputError):
    """A built-in task needs some words to be single tokens, and this tokenizer splits them."""


class NotebookError(RuntimeError):
    """A notebook failed for another reason than bad input."""


class ResultWarning(UserWarning):
    """The result is right, and there is something to know about it or its input."""


def warn(*messages: str) -> None:
    """Raise a `ResultWarning` for each message, or tell the listener if there is one."""
    for message in messages:
        if listen := LISTENER.get():
            listen("notes", f"Warning: {message}")
        else:
            warnings.warn(message, ResultWarning, stacklevel=3)


def refuse_unless(force: bool, reasons: Sequence[str]) -> None:
    """Refuse a result if there are `reasons` not to trust it, unless the user gave `force`."""
    if reasons and not force:
        raise InputError(f"{reasons[0]} {FORCE}")


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a `value` that is not among `choices`, and suggest the nearest."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        near = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise InputError(f"Unknown {what} {value!r:.80}.{hint} Choose from: {', '.join(choices)}.")
