"""Notebook parameters: the variables that the cells tagged `parameters` assign."""

import ast
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from pydantic import TypeAdapter, ValidationError

from ..support.checks import Count, Share, Whole, validated
from ..support.errors import InputError, check_choice
from ..support.files import NOTEBOOKS, read_data, read_text

FIGURES = ["explained_effect", "cumulative_mass", "head_statistics"]
PRESETS = ["quick", "full", "paper"]

KINDS = {  # the types that a parameter may have
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list[str]: "a list of names, such as a,b",
    list[int]: "a list of whole numbers, such as 1,2",
}
ANNOTATED = {kind.__name__ if isinstance(kind, type) else str(kind): kind for kind in KINDS}


class Parameter(NamedTuple):
    kind: Any  # one of KINDS, or None for any other
    default: Any  # None if it is computed


def notebook_path(name: str) -> Path:
    """A shipped notebook's file, or the user's own."""
    if name.endswith(".ipynb"):
        return Path(name).expanduser()
    check_choice("figure (or .ipynb file)", name, sorted(p.stem for p in NOTEBOOKS.glob("*.ipynb")))
    return NOTEBOOKS / f"{name}.ipynb"


def _parameter_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]


def read_notebook(path: Path) -> Any:
    """A notebook with its parameters in one cell, which is the only one that papermill sets."""
    try:
        notebook = nbformat.reads(read_text(path), as_version=4)
        cells = _parameter_cells(notebook)
    except (nbformat.reader.NotJSONError, nbformat.ValidationError, AttributeError) as error:
        raise InputError(f"{path} is not a notebook ({error}). Save it from Jupyter.") from None
    for later in cells[1:]:
        cells[0].source += "\n" + later.source
        notebook.cells.remove(later)
    return notebook


def kind_of(value: Any) -> Any:
    """The type of a parameter that has no annotation, or None if it can have none of ours."""
    kind: Any = type(value)
    if isinstance(value, list):
        kind = list[int] if value and all(type(item) is int for item in value) else list[str]
        kind = kind if kind == list[int] or all(type(item) is str for item in value) else None
    return kind if kind in KINDS else None


def declared(path: Path) -> dict[str, Parameter]:
    """The notebook's parameters. Nothing in it is run.

    Papermill's own inspection would drop any line with a second "=", such as a prompt's.
    """
    source = "".join(cell.source for cell in _parameter_cells(read_notebook(path)))
    try:
        statements = ast.parse(source).body
    except SyntaxError as error:
        raise InputError(f"The parameters of {path} must be plain Python: {error}.") from None
    found = {}
    for statement in statements:
        match statement:
            case ast.AnnAssign(target=ast.Name(name), annotation=written, value=ast.expr() as code):
                kind = ANNOTATED.get(ast.unparse(written))
            case ast.Assign(targets=[ast.Name(name)], value=code):
                kind = None
            case _:
                continue
        default = None
        with contextlib.suppress(ValueError):
            default = ast.literal_eval(code)
        found[name] = Parameter(kind or kind_of(default), default)
    return found


def check_value(name: str, kind: Any, value: Any, strict: bool = True) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value, strict=strict)
    except ValidationError:
        raise InputError(f"The parameter {name} must be {KINDS[kind]}; got {value!r}.") from None


def _from_text(name: str, kind: Any, text: str) -> Any:
    """A value typed on the command line, where a list is written a,b or ["a", "b"]."""
    if kind is None:
        kinds = ", ".join(ANNOTATED)
        raise InputError(f"The parameter {name} cannot be set. Annotate it as one of: {kinds}.")
    value: Any = text
    if kind in (list[str], list[int]):
        value = [item.strip() for item in text.split(",") if item.strip()]
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text) if text.startswith("[") else value
    return check_value(name, kind, value, strict=False)


def _check_shipped(name: str, value: Any) -> None:
    """What a parameter's name means in our own notebooks, so that a refusal precedes any work."""
    if name == "threshold":
        validated(Share, value, "The parameter threshold")
    elif type(value) is int:
        validated(Count if name.endswith(("prompts", "steps")) else Whole, value, name)
    elif name in ("tasks", "models", "edge_methods") and not value:
        raise InputError(f"The parameter {name} is empty. Name at least one.")


def plan(
    names: Sequence[str], preset: str, out: str | None, overrides: Sequence[Sequence[str]]
) -> dict[str, dict[str, Any]]:
    """Every parameter of each notebook: its default, then the preset's, then the user's."""
    check_choice("preset", preset, PRESETS)
    chosen = read_data(f"presets/{preset}.json")
    notebooks = {name: declared(notebook_path(name)) for name in names or FIGURES}
    every = sorted({key for known in notebooks.values() for key in known})
    for key, _ in overrides:
        if not every:
            raise InputError(
                f"There is no parameter {key}. Tag the cell that sets it `parameters`."
            )
        check_choice("parameter", key, every)

    planned = {}
    for name, known in notebooks.items():
        values = {
            k: each.default for k, each in known.items() if each.kind and each.default is not None
        }
        values |= chosen["figures"].get(name, {}) | {"out": out or chosen["out"]}
        values |= {k: _from_text(k, known[k].kind, text) for k, text in overrides if k in known}
        for key, value in () if name.endswith(".ipynb") else values.items():
            _check_shipped(key, value)
        planned[name] = values
    return planned
