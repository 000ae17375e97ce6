"""Notebook parameters: the annotated variables of the cell tagged `parameters`."""

import ast
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..errors import InputError, check_choice, check_count, check_share
from ..storage.files import DATA, NOTEBOOKS, read_json

FIGURES = ["explained_effect", "cumulative_mass", "head_statistics"]
PRESETS = ["quick", "full", "paper"]

KINDS = {  # the annotations that a parameter may have
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list[str]: "a list of names, such as a,b",
    list[int]: "a list of whole numbers, such as 1,2",
}


def notebook_path(name: str) -> Path:
    """A shipped notebook's file, or the user's own."""
    if name.endswith(".ipynb"):
        return Path(name)
    check_choice("figure (or .ipynb file)", name, sorted(p.stem for p in NOTEBOOKS.glob("*.ipynb")))
    return NOTEBOOKS / f"{name}.ipynb"


def run_tagged(notebook: Path, tag: str, variables: dict[str, Any]) -> dict[str, Any]:
    """`variables`, after the notebook's cells with that tag have run in them."""
    record = read_json(notebook)
    try:
        for cell in record["cells"]:
            if tag in cell["metadata"].get("tags", []):
                exec("".join(cell["source"]), variables)
    except (KeyError, TypeError, NameError, SyntaxError) as error:
        raise InputError(
            f"{notebook} must be a notebook whose {tag} cell runs alone, as plain Python: {error!r}"
        ) from error
    return variables


def kinds_among(variables: Mapping[str, Any]) -> dict[str, Any]:
    annotations = variables.get("__annotations__", {})
    return {name: kind for name, kind in annotations.items() if kind in KINDS and name in variables}


def declared(notebook: Path) -> dict[str, tuple[Any, Any]]:
    """Each parameter's annotation and default."""
    variables = run_tagged(notebook, "parameters", {})
    return {name: (kind, variables[name]) for name, kind in kinds_among(variables).items()}


def check_value(name: str, kind: Any, value: Any, strict: bool = True) -> Any:
    try:
        value = TypeAdapter(kind).validate_python(value, strict=strict)
    except ValidationError:
        raise InputError(f"The parameter {name} must be {KINDS[kind]}; got {value!r}.") from None
    if name == "threshold":
        check_share(name, value)
    elif kind is int:
        check_count(name, value, least=int(name.endswith(("prompts", "steps"))))
    elif name in ("tasks", "models") and not value:
        raise InputError(f"The parameter {name} is empty. Name at least one.")
    return value


def _from_text(name: str, kind: Any, text: str) -> Any:
    """A value typed on the command line, where a list is written a,b or ["a", "b"]."""
    value: Any = text
    if kind in (list[str], list[int]):
        value = [item.strip() for item in text.split(",") if item.strip()]
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text) if text.startswith("[") else value
    return check_value(name, kind, value, strict=False)


def plan(
    names: Sequence[str], preset: str, out: str | None, overrides: Sequence[Sequence[str]]
) -> dict[str, dict[str, Any]]:
    """Every parameter of each notebook: its default, then the preset's, then the user's."""
    check_choice("preset", preset, PRESETS)
    chosen = read_json(DATA / "presets" / f"{preset}.json")
    notebooks = {name: declared(notebook_path(name)) for name in names or FIGURES}
    every = sorted({key for known in notebooks.values() for key in known})
    for key, _ in overrides:
        check_choice("parameter", key, every)

    planned = {}
    for name, known in notebooks.items():
        values = {key: default for key, (_, default) in known.items()}
        values |= chosen["figures"].get(name, {}) | {"out": out or chosen["out"]}
        values |= {k: _from_text(k, known[k][0], text) for k, text in overrides if k in known}
        planned[name] = values
    return planned
