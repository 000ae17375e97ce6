"""Execute notebooks on their defaults, and keep the outputs in `notebooks/`."""

import sys

import nbformat

from sparse_circuits.notebook.execute import execute
from sparse_circuits.notebook.plan import declared, notebook_path
from sparse_circuits.support.files import NOTEBOOKS, write_text

# The explorer's output is a live widget, which a stored notebook cannot show.
names = sys.argv[1:] or [p.stem for p in sorted(NOTEBOOKS.glob("*.ipynb")) if p.stem != "explore"]
for name in names:
    parameters = {key: default for key, (_, default) in declared(notebook_path(name)).items()}
    execute(name, parameters)
    notebook = nbformat.read(f"{parameters['out']}/{name}.ipynb", as_version=4)
    notebook.cells = [
        c for c in notebook.cells if "injected-parameters" not in c.metadata.get("tags", [])
    ]
    write_text(NOTEBOOKS / f"{name}.ipynb", nbformat.writes(notebook) + "\n")
