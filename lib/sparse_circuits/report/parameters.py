"""Notebook parameters: read from the `parameters` cell, and checked before any work starts."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, check_choice, check_count, check_share
from ..storage.files import DATA, NOTEBOOKS, read_json

FIGURES = ["explained_effect", "cumulative_mass", "head_statistics"]
PRESETS = ["quick", "full", "paper"]

KINDS = {  # the annotations that a parameter may have
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "list[str]": "a list of names, such as a,b",
    "list[int]": "a list of whole numbers, such as 1,2",
}


def declared(notebook: Path) -> dict[str, tuple[str, Any]]:
    """Each parameter's annotation and default."""
    cells = read_json(notebook)["cells"]
    cell = next(cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    return {
        ast.unparse(line.target): (ast.unparse(line.annotation), ast.literal_eval(line.value))
        for line in ast.parse("".join(cell["source"])).body
        if isinstance(line, ast.AnnAssign) and line.value
    }


def _fits(kind: str, value: Any) -> bool:
    if kind.startswith("list"):
        return isinstance(value, list) and all(_fits(kind[5:-1], item) for item in value)
    return type(value).__name__ == kind or (kind == "float" and type(value) is int)


def check_value(name: str, kind: str, value: Any) -> Any:
    if not _fits(kind, value):
        raise InputError(f"The parameter {name} must be {KINDS[kind]}; got {value!r}.")
    if name == "threshold":
        check_share(name, value)
    elif kind == "int":
        check_count(name, value, least=int(name.endswith(("prompts", "steps"))))
    elif name in ("tasks", "models") and not value:
        raise InputError(f"The parameter {name} is empty. Name at least one.")
    return value


def from_text(kind: str, text: str) -> Any:
    """A value typed on the command line. What cannot be read stays text, for `check_value`."""
    if kind == "str":
        return text
    if kind.startswith("list") and not text.startswith("["):
        return [from_text(kind[5:-1], item.strip()) for item in text.split(",") if item.strip()]
    try:
        return ast.literal_eval(text.title() if kind == "bool" else text)
    except (ValueError, SyntaxError):
        return text


def plan(
    names: Sequence[str], preset: str, out: str | None, overrides: Sequence[Sequence[str]]
) -> dict[str, dict[str, Any]]:
    """Every parameter of each notebook: its default, then the preset's, then the user's."""
    check_choice("preset", preset, PRESETS)
    chosen = read_json(DATA / "presets" / f"{preset}.json")
    for name in names:
        check_choice("figure", name, sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")))
    notebooks = {name: declared(NOTEBOOKS / f"{name}.ipynb") for name in names or FIGURES}
    for key, _ in overrides:
        check_choice(
            "parameter", key, sorted({key for known in notebooks.values() for key in known})
        )

    planned = {}
    for name, known in notebooks.items():
        values = {key: default for key, (_, default) in known.items()}
        values |= chosen["figures"].get(name, {}) | {"out": out or chosen["out"]}
        values |= {key: from_text(known[key][0], text) for key, text in overrides if key in known}
        planned[name] = {key: check_value(key, known[key][0], values[key]) for key in values}
    return planned
