"""Decide the parameters with which each notebook will run.

A notebook's parameters are the variables that its cells tagged `parameters` assign.
"""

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

# These are the types that a parameter may have, each with the words that a refusal uses for it.
KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list[str]: "a list of names, such as a,b",
    list[int]: "a list of whole numbers, such as 1,2",
}
# This finds a type from the text of its annotation, such as "list[int]".
ANNOTATED = {kind.__name__ if isinstance(kind, type) else str(kind): kind for kind in KINDS}


class Parameter(NamedTuple):
    """A parameter as its notebook declares it."""

    kind: Any  # one of KINDS, or None for any other
    default: Any  # None if it is computed


def is_shipped(name: str) -> bool:
    """Return whether `name` stands for one of our notebooks, and not for a user's file."""
    return not name.endswith(".ipynb")


def notebook_path(name: str) -> Path:
    """Return the file of a shipped notebook, or of the user's own."""
    if not is_shipped(name):
        return Path(name).expanduser()
    shipped = sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))
    check_choice("figure (or .ipynb file)", name, shipped)
    return NOTEBOOKS / f"{name}.ipynb"


def _parameter_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]


def read_notebook(path: Path) -> Any:
    """Read a notebook, and merge its parameter cells, since papermill sets only the first."""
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
    """Return which of `KINDS` a value has, or None if it has none of them."""
    if not isinstance(value, list):
        return type(value) if type(value) in KINDS else None
    if all(type(item) is str for item in value):  # which an empty list also passes
        return list[str]
    if all(type(item) is int for item in value):
        return list[int]
    return None


def declared(path: Path) -> dict[str, Parameter]:
    """Return the parameters that a notebook declares, without running any of it.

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
    """Return `value` as a `kind`, or refuse it. Unless `strict`, text may be converted."""
    try:
        return TypeAdapter(kind).validate_python(value, strict=strict)
    except ValidationError:
        raise InputError(f"The parameter {name} must be {KINDS[kind]}; got {value!r}.") from None


def _from_text(name: str, kind: Any, text: str) -> Any:
    """Parse a value from the command line, where a list is written a,b or ["a", "b"]."""
    if kind is None:
        kinds = ", ".join(ANNOTATED)
        raise InputError(f"The parameter {name} cannot be set. Annotate it as one of: {kinds}.")
    value: Any = text
    if kind in (list[str], list[int]):
        value = [item.strip() for item in text.split(",") if item.strip()]
        if text.startswith("["):
            with contextlib.suppress(ValueError, SyntaxError):
                value = ast.literal_eval(text)
    return check_value(name, kind, value, strict=False)


def _check_shipped(name: str, value: Any) -> None:
    """Refuse a value that cannot be right for this parameter of our notebooks, before any work."""
    if name == "threshold":
        validated(Share, value, "The parameter threshold")
    elif type(value) is int:
        must_be_positive = name.endswith(("prompts", "steps"))
        validated(Count if must_be_positive else Whole, value, name)
    elif name in ("tasks", "models", "edge_methods") and not value:
        raise InputError(f"The parameter {name} is empty. Name at least one.")


def plan(
    names: Sequence[str], preset: str, out: str | None, overrides: Sequence[Sequence[str]]
) -> dict[str, dict[str, Any]]:
    """Return every parameter of each notebook in `names`, or of the three main figures.

    A preset's value replaces the notebook's default. The user's `overrides`, which are pairs of a
    name and a text, replace both.
    """
    check_choice("preset", preset, PRESETS)
    preset_values = read_data(f"presets/{preset}.json")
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
            key: parameter.default
            for key, parameter in known.items()
            if parameter.kind and parameter.default is not None
        }
        values |= preset_values["figures"].get(name, {})
        values["out"] = out or preset_values["out"]
        for key, text in overrides:
            if key in known:
                values[key] = _from_text(key, known[key].kind, text)
        if is_shipped(name):
            for key, value in values.items():
                _check_shipped(key, value)
        planned[name] = values
    return planned
