"""The manual agrees with the code."""

import re

import nbformat
import pytest

import reference
import refresh_notebooks
import sparse_circuits as sc
import tiny
from sparse_circuits.support.files import NOTEBOOKS


def test_the_manual_lists_every_public_name():
    manual = (tiny.ROOT / "docs" / "api.md").read_text()
    assert set(re.findall(r"\bsc\.(\w+)", manual)) == set(sc.__all__)
    assert all(getattr(sc, name).__name__ == name for name in sc.__all__)


def test_the_reference_is_what_the_docstrings_say():
    page = reference.PAGE.read_text("utf-8")
    assert page == reference.page(), "Run `python tools/reference.py`."
    assert set(re.findall(r"^## (\w+)", page, re.MULTILINE)) == set(sc.__all__)


@pytest.mark.parametrize("name", refresh_notebooks.WITH_OUTPUTS)
def test_a_notebook_has_the_outputs_of_its_present_code(name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    advice = f"Run `python tools/refresh_notebooks.py {name}`."
    assert notebook.metadata.get("executed_code") == refresh_notebooks.code_hash(notebook), advice
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output.output_type == "error" for output in outputs)
    assert not re.search(r"/(home|root|tmp|work)/|Warning|\d+%\|", str(outputs))
