"""Long work, a chunk of items at a time: with progress, a cache, and a share for each process."""

import ast
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import transformers

from ..models.model import Model
from ..support import ranks
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.files import read_tensors, writable_folder, write_tensors
from ..support.runtime import bar, in_batches
from ..tasks.task import Task

Item = TypeVar("Item")
Arrays = dict[str, np.ndarray]

NOT_COMPUTING = (
    "plots",
    "viewer",
    "notebook",
    "cli.py",
    "doctor.py",
    "errors.py",
    "files.py",
    "tables.py",
)
PROSE = re.compile("[a-z] [a-z]", re.IGNORECASE)  # two words in a row, which no name or format has


class _WithoutProse(ast.NodeTransformer):
    """Drops docstrings, and empties the text of messages."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return (
            ast.Constant("") if isinstance(node.value, str) and PROSE.search(node.value) else node
        )

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        text = "".join(str(part.value) for part in node.values if isinstance(part, ast.Constant))
        return ast.Constant("") if PROSE.search(text) else node


@functools.cache
def code_version(package: Path = Path(__file__).parents[1]) -> str:
    """A hash of the code that computes results. Plots, messages, comments and layout are free."""
    digest = hashlib.sha256(f"{torch.__version__} {transformers.__version__}".encode())
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] not in NOT_COMPUTING:
            tree = _WithoutProse().visit(ast.parse(path.read_text("utf-8")))
            digest.update(ast.dump(tree).encode())
    return digest.hexdigest()


class Store:
    """The cache's entries for one model, metric and `method`. Without a folder it keeps nothing."""

    def __init__(
        self, cache: PathLike | None, model: Model, task: Task | None, method: object
    ) -> None:
        is_cached = task is None or task.scorer.can_be_cached
        self.folder = writable_folder(cache) if cache is not None and is_cached else None
        metric = task and (task.scorer.name, task.bos)
        self.key = self.folder and (code_version(), model.digest, model.device.type, metric, method)

    def _name(self, item: object) -> str:
        return f"{hashlib.sha256(repr((self.key, item)).encode()).hexdigest()[:32]}.safetensors"

    def get(self, item: object) -> Arrays | None:
        if self.folder:
            with contextlib.suppress(InputError):  # missing or damaged: computed again
                stored, _ = read_tensors(self.folder / self._name(item))
                return {name: value.numpy().copy() for name, value in stored.items()}
        return None

    def put(self, item: object, arrays: Arrays) -> None:
        if self.folder:
            tensors = {name: torch.tensor(np.array(x)) for name, x in arrays.items()}
            write_tensors(self.folder / self._name(item), tensors)


def map_items(
    what: str,
    model: Model,
    items: Sequence[Item],
    work: Callable[[Sequence[Item]], list[Arrays]],
    *,
    chunk: int,
    method: object,
    task: Task | None = None,
    cache: PathLike | None,
) -> list[Arrays]:
    """`work` on every item.

    The reprs of `method` and of an item must hold all that `work` uses, but for the task's metric.
    """
    store = Store(cache, model, task, method)

    def share(mine: Sequence[Item]) -> list[Arrays]:
        done = {index: found for index, item in enumerate(mine) if (found := store.get(item))}
        todo = [index for index in range(len(mine)) if index not in done]
        batches = in_batches(lambda part: work([mine[i] for i in todo[part]]), len(todo), chunk)
        waiting = iter(todo)
        with bar(None, what, total=len(todo), smoothing=0) as progress:
            for batch in batches:
                for arrays, index in zip(batch, waiting, strict=False):
                    done[index] = arrays
                    store.put(mine[index], arrays)
                progress.update(len(batch))
        return [done[index] for index in range(len(mine))]

    return ranks.shared_map(share, items)


def stacked(results: Sequence[Arrays], name: str) -> np.ndarray:
    """An array of each item, side by side. A last axis that is shorter is filled up with NaN."""
    arrays = [found[name] for found in results]
    if len({array.shape for array in arrays}) > 1:
        width = max(array.shape[-1] for array in arrays)
        gaps = ([(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])] for x in arrays)
        arrays = [
            np.pad(x, gap, constant_values=np.nan) for x, gap in zip(arrays, gaps, strict=True)
        ]
    return np.stack(arrays)


def as_array(values: torch.Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()
