"""Checking arguments and records against their annotations. Pydantic's errors end here."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ParamSpec, TypeVar

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    validate_call,
)
from pydantic_core import PydanticCustomError, core_schema

from .errors import InputError, check_choice

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _builtin(value: Any) -> Any:
    """Turn a NumPy number into Python's own."""
    return value.item() if isinstance(value, np.generic) else value


def _path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise PydanticCustomError("path", "Give the path of a file or folder")
    return value


def _share(value: float) -> float:
    if not 0 < value <= 1:
        raise PydanticCustomError("share", "It must be above 0 and at most 1 (0.9 means 90%)")
    return value


Integer = Annotated[int, Field(strict=True), BeforeValidator(_builtin)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(_builtin)]
Whole = Annotated[Integer, Field(ge=0, lt=2**63)]
Count = Annotated[Integer, Field(ge=1, lt=2**63)]
Length = Annotated[Integer, Field(ge=2, lt=2**63)]
Grid = Annotated[Integer, Field(ge=3, le=10_000)]
Share = Annotated[Number, AfterValidator(_share)]
PathLike = Annotated[str | os.PathLike[str], BeforeValidator(_path)]


class Opaque:
    """A base for our own classes, whose instances pydantic is to pass on as they are.

    `wanted` tells a user who gave something else where to get one.
    """

    wanted = "a result of this library"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        return core_schema.custom_error_schema(
            core_schema.is_instance_schema(cls), "opaque", custom_error_message=f"Give {cls.wanted}"
        )


@contextlib.contextmanager
def refusing(where: str) -> Iterator[None]:
    """Turn a validation error into an `InputError` about its first problem."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        if problem["type"] == "literal_error":
            check_choice(name, problem["input"], re.findall("'(.*?)'", problem["ctx"]["expected"]))
        if problem["type"] == "missing":
            raise InputError(f"{where} lacks a field, {name}. Add or restore it.") from None
        value = f"{problem['input']!r:.60}"
        if name:
            value = f"{name}={value}"
        raise InputError(f"{where} cannot take {value}. {problem['msg']}.") from None


def validated(kind: Any, value: Any, where: object) -> Any:
    """Return `value` as the type `kind`, or refuse it in the name of `where`."""
    with refusing(str(where)):
        return TypeAdapter(kind).validate_python(value)


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Check each call of a public function against its annotations."""
    signature, name = inspect.signature(function), function.__name__
    config = ConfigDict(arbitrary_types_allowed=True)
    validating = functools.cache(lambda: validate_call(config=config)(function))
    extra = next((k for k, p in signature.parameters.items() if p.kind is p.VAR_KEYWORD), "")

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            takes = ", ".join(k for k in signature.parameters if k != "self")
            raise InputError(f"{name}: {error}. It takes: {takes}.") from None
        own = [given.pop("self")] if "self" in given else []
        given |= given.pop(extra, {})
        with refusing(name):
            return validating()(*own, **given)

    return call
