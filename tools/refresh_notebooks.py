"""Execute notebooks on their defaults, and keep the outputs in `notebooks/`.

Each notebook also records a hash of the code that gave its outputs. A test compares that with its
present code, and so fails if a cell was changed and not run again.
"""

import hashlib
import sys
from typing import Any

import nbformat

from sparse_circuits.notebook.execute import execute
from sparse_circuits.notebook.plan import declared, notebook_path
from sparse_circuits.support.files import NOTEBOOKS, write_text

# The explorer's output is a live widget, which a stored notebook cannot show.
WITH_OUTPUTS = [path.stem for path in sorted(NOTEBOOKS.glob("*.ipynb")) if path.stem != "explore"]


def code_hash(notebook: Any) -> str:
    """Return a hash of the code cells. White space is left out, so a formatter may move it."""
    code = "".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    return hashlib.sha256("".join(code.split()).encode()).hexdigest()[:16]


def refresh(name: str) -> None:
    parameters = {key: default for key, (_, default) in declared(notebook_path(name)).items()}
    execute(name, parameters)
    notebook = nbformat.read(f"{parameters['out']}/{name}.ipynb", as_version=4)
    notebook.cells = [
        c for c in notebook.cells if "injected-parameters" not in c.metadata.get("tags", [])
    ]
    notebook.metadata["executed_code"] = code_hash(notebook)
    write_text(NOTEBOOKS / f"{name}.ipynb", nbformat.writes(notebook) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or WITH_OUTPUTS:
        refresh(name)
