"""Executing a notebook with papermill, so that a failure leaves earlier figures untouched."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter

from ..errors import InputError, NotebookError
from ..progress import say
from ..storage.files import PENDING, STAGING, read_bytes, writable_folder
from .parameters import notebook_path, read_notebook
from .publishing import figure_sets, read_record


def _kernel_manager(**variables: str) -> type:
    class OwnKernel(AsyncKernelManager):
        """Runs this Python: an installed kernel called python3 may be another environment's."""

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            options |= {"env": os.environ | variables, "extra_arguments": ["--log-level=CRITICAL"]}
            await super().start_kernel(**options)

    return OwnKernel


def _tidy(notebook: Any) -> None:
    """Drop what belongs to this one run: paths, times, and messages on standard error."""
    for key in ("papermill", "widgets"):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.source = cell.source.rstrip()  # ruff rejects the newline that papermill adds
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def _check_free(source: Path, out: Path) -> None:
    """Refuse to replace a notebook or its page, unless they are an earlier executed copy."""
    copy, page = out / source.name, out / f"{source.stem}.html"
    is_source = copy.resolve() == source.resolve()
    is_executed = copy.is_file() and b'"injected-parameters"' in read_bytes(copy)
    has_record = read_record(out / f"{source.stem}.json") is not None
    if is_source or (copy.exists() and not is_executed):
        raise InputError(f"The executed copy would replace {copy}. Choose another --out.")
    if page.exists() and not (is_executed or has_record):
        raise InputError(f"The executed copy's page would replace {page}. Choose another --out.")


def execute(name: str, parameters: dict[str, Any]) -> None:
    """Run a notebook, and keep its files, its executed copy and its HTML in `out`."""
    source, out = notebook_path(name), writable_folder(parameters["out"])
    _check_free(source, out)
    name, failed = source.stem, out / f"{source.stem}.failed.ipynb"
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    say(f"Running {source.name}")
    with figure_sets(out) as staging:
        executed = staging / source.name
        try:
            notebook = papermill.execute_notebook(
                read_notebook(source),
                re.sub("([{}])", r"\1\1", str(executed)),  # papermill takes it for a template
                parameters,
                kernel_name="python3",
                language="python",
                kernel_manager_class=_kernel_manager(
                    **{STAGING: str(staging)}, MPLBACKEND="inline"
                ),
                progress_bar=False,
                stderr_file=sys.stderr,
            )
        except papermill.PapermillExecutionError as error:
            if error.ename == InputError.__name__:
                raise InputError(error.evalue) from None
            executed.replace(failed)
            raise NotebookError(
                f"{name} failed in cell {error.exec_count}: {error.ename}: {error.evalue}\n"
                f"The traceback is in {failed}. Earlier figures are untouched."
            ) from None
        except DeadKernelError:
            raise NotebookError(
                f"The kernel running {name} was killed, most often for lack of memory. Earlier "
                "figures are untouched, and the same command resumes from the cache."
            ) from None
        for folder in staging.glob(f"*{PENDING}"):  # further files that no figure took along
            for path in folder.iterdir():
                path.replace(staging / path.name)
            folder.rmdir()
        _tidy(notebook)
        nbformat.write(notebook := nbformat.from_dict(notebook), executed)
        page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": name}})
        executed.with_suffix(".html").write_text(page, "utf-8")
    failed.unlink(missing_ok=True)
    say(f"Wrote {out / name}.*")
