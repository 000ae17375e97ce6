"""A hash of the code that computes results, so that a cache never answers for other code.

The hash is of the functions and constants as this process has loaded them, and not of the files.
Those can differ: a file may be edited while a notebook runs, and the notebook may reload it or not.
Docstrings, comments and line numbers are left out.
"""

import functools
import hashlib
import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import transformers

PACKAGE = __name__.partition(".")[0]
COMPUTING = ("core", "models", "tasks", "analyses")  # the layers that decide a result
HAS_DOCSTRING = getattr(inspect, "CO_HAS_DOCSTRING", -1)  # a flag of code, since Python 3.14


def code_version() -> str:
    """Return the hash. It also covers the versions of torch and transformers."""
    described: list[object] = [torch.__version__, transformers.__version__]
    for name in _module_names():
        described.append(describe_module(importlib.import_module(name)))
    return hashlib.sha256(repr(described).encode()).hexdigest()


@functools.cache
def _module_names() -> list[str]:
    layers = [importlib.import_module(f"{PACKAGE}.{layer}") for layer in COMPUTING]
    found = (pkgutil.iter_modules(layer.__path__, f"{layer.__name__}.") for layer in layers)
    return sorted(module.name for modules in found for module in modules)


def describe_module(module: ModuleType) -> object:
    """Return plain data that stands for the module's own functions, classes and CONSTANTS.

    A constant whose name starts with an underscore may be a memo, and is left out.
    """
    described = {}
    for name, value in vars(module).items():
        is_own = getattr(value, "__module__", None) == module.__name__
        if is_own and isinstance(value, type):
            described[name] = _describe_class(value)
        elif (is_own and callable(value)) or (name.isupper() and not name.startswith("_")):
            described[name] = _describe(value)
    return sorted(described.items())


def _describe_class(cls: type) -> object:
    members = {
        name: _describe(value)
        for name, value in vars(cls).items()
        if not name.startswith("__") or isinstance(value, FunctionType)
    }
    return _describe(cls.__bases__), sorted(members.items())


def _describe(value: Any) -> object:
    """Return plain data for `value`. Of a class or of another library's object, that is a name."""
    if isinstance(value, str | bytes | int | float | slice | range | None):
        return value
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(item)) for item in value)
    if isinstance(value, Mapping):
        return [(_describe(key), _describe(item)) for key, item in value.items()]
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, CodeType):
        return _describe_code(value)
    # A decorated function, a property or a static method keeps the function that we wrote.
    for inner in ("__wrapped__", "fget", "func"):
        if hasattr(value, inner):
            return _describe(getattr(value, inner))
    if isinstance(value, FunctionType):
        return _describe((value.__code__, value.__defaults__, value.__kwdefaults__))
    if type(value).__module__.startswith(PACKAGE):
        return type(value).__qualname__, _describe(vars(value))
    return type(value).__qualname__


def _describe_code(code: CodeType) -> object:
    # In a function that was written with `def`, the first constant is the docstring.
    starts_with_docstring = not code.co_name.startswith("<") and code.co_flags & HAS_DOCSTRING
    constants = code.co_consts[1:] if starts_with_docstring else code.co_consts
    return code.co_code, code.co_names, _describe(constants)
