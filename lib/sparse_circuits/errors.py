"""Refusals, warnings, and checks of simple arguments."""

import difflib
import numbers
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and the way out."""


class NotebookError(RuntimeError):
    """A notebook failed for another reason than bad input."""


class ResultWarning(UserWarning):
    """The result was computed, but may not mean what it seems to."""


def warn(message: str) -> None:
    warnings.warn(message, ResultWarning, stacklevel=3)


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a `value` that is not among `choices`, and suggest the nearest."""
    choices = list(choices)
    if value not in choices:
        near = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise InputError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def check_count(what: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number, at least {least}; got {value!r}.")


def check_share(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise InputError(f"{what} must be above 0 and at most 1 (0.9 means 90%); got {value!r}.")
