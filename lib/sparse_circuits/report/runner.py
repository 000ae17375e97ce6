"""Executing a notebook with papermill, so that a failure leaves earlier figures untouched."""

import contextlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter

from ..errors import InputError, NotebookError
from ..progress import RELAY, say
from ..storage.files import NOTEBOOKS, STAGING, move_files, writable_folder, write_json, write_text


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def _relayed(path: Path) -> Iterator[None]:
    """Copy to the terminal whatever the kernel appends to `path`."""
    path.touch()
    finished = threading.Event()

    def copy() -> None:
        with path.open(encoding="utf-8", newline="") as progress:
            is_last = False
            while not is_last:
                is_last = finished.wait(0.2)
                print(progress.read(), end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=copy)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _tidy(notebook: Any) -> None:
    """Drop what belongs to this one run: paths, times, and messages on standard error."""
    for key in ("papermill", "widgets"):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.source = cell.source.rstrip()  # ruff rejects the newline that papermill adds
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def execute(name: str, parameters: dict[str, Any]) -> None:
    """Run the notebook `name`, and keep its files, its executed copy and its HTML in `out`."""
    out = writable_folder(parameters["out"])
    failed = out / f"{name}.failed.ipynb"
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    say(f"Running {name}.ipynb")
    with (
        tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as staged,
        tempfile.TemporaryDirectory() as private,
    ):
        staging, executed, relay = (
            Path(staged).resolve(),
            Path(private, "run.ipynb"),
            Path(private, "log"),
        )
        # A kernel of our own: an installed "python3" may belong to another environment.
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel = {
            "argv": [*command, "--log-level=ERROR"],
            "language": "python",
            "display_name": "Python 3",
        }
        write_json(Path(private, "kernels", "python3", "kernel.json"), kernel)
        variables = {RELAY: str(relay), STAGING: str(staging), "JUPYTER_PATH": private}
        try:
            with _environment(**variables, MPLBACKEND="inline"), _relayed(relay):
                notebook = papermill.execute_notebook(
                    NOTEBOOKS / f"{name}.ipynb",
                    executed,
                    parameters,
                    kernel_name="python3",
                    progress_bar=False,
                )
        except papermill.PapermillExecutionError as error:
            if error.ename == InputError.__name__:
                raise InputError(error.evalue) from None
            write_text(failed, executed.read_text(encoding="utf-8"))
            raise NotebookError(
                f"{name} failed in cell {error.exec_count}: {error.ename}: {error.evalue}\n"
                f"The traceback is in {failed}. Earlier figures are untouched."
            ) from None
        except DeadKernelError:
            raise NotebookError(
                f"The kernel running {name} was killed, most often for lack of memory. Earlier "
                "figures are untouched, and the same command resumes from the cache."
            ) from None
        _tidy(notebook)
        notebook = nbformat.from_dict(notebook)
        write_text(staging / f"{name}.ipynb", nbformat.writes(notebook) + "\n")
        page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": name}})
        write_text(staging / f"{name}.html", page)
        move_files(staging, out)
    failed.unlink(missing_ok=True)
    say(f"Wrote {out / name}.*")
