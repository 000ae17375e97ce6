"""Long work on a list of items: with a progress bar, a cache, and a share for each process."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from ..models.model import Model
from ..support import ranks
from ..support.atomic import writable_folder
from ..support.checks import PathLike
from ..support.errors import InputError
from ..support.files import read_tensors, write_tensors
from ..support.runtime import bar, in_batches
from ..tasks.task import Task
from .code_version import code_version

Item = TypeVar("Item")
Arrays = dict[str, np.ndarray]  # the result for one item


class Store:
    """The entries of the folder `cache` that belong to one model, metric and method.

    Without a folder, or with a metric that is a user's function, it keeps nothing.
    """

    def __init__(
        self, cache: PathLike | None, model: Model, task: Task | None, method: object
    ) -> None:
        self.folder: Path | None = None
        self.key: object = None
        if cache is not None and (task is None or task.scorer.can_be_cached):
            metric = None if task is None else (task.scorer.name, task.bos)
            self.folder = writable_folder(cache)
            self.key = code_version(), model.digest, model.device.type, metric, method

    def _name(self, item: object) -> str:
        return f"{hashlib.sha256(repr((self.key, item)).encode()).hexdigest()[:32]}.safetensors"

    def get(self, item: object) -> Arrays | None:
        """Return the stored result for `item`, or None if it is missing or damaged."""
        if self.folder:
            with contextlib.suppress(InputError):
                stored, _ = read_tensors(self.folder / self._name(item))
                return {name: value.numpy().copy() for name, value in stored.items()}
        return None

    def put(self, item: object, arrays: Arrays) -> None:
        """Store the result for `item`."""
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
    """Return a result for each item. `work` computes those that the cache lacks, `chunk` at a time.

    `what` labels the progress bar. The cache is keyed by the reprs of `method` and of an item, so
    those must show everything that `work` depends on, apart from the model and the task's metric.
    """
    store = Store(cache, model, task, method)

    def do_share(mine: Sequence[Item]) -> list[Arrays]:
        """Do the items that fall to this process."""
        done = {index: found for index, item in enumerate(mine) if (found := store.get(item))}
        todo = [index for index in range(len(mine)) if index not in done]

        def do_batch(batch: slice) -> dict[int, Arrays]:
            results = work([mine[index] for index in todo[batch]])
            return dict(zip(todo[batch], results, strict=True))

        with bar(None, what, total=len(todo), smoothing=0) as progress:
            for results in in_batches(do_batch, len(todo), chunk):
                for index, arrays in results.items():
                    store.put(mine[index], arrays)
                done |= results
                progress.update(len(results))
        return [done[index] for index in range(len(mine))]

    return ranks.shared_map(do_share, items)


def stacked(results: Sequence[Arrays], name: str) -> np.ndarray:
    """Stack the array `name` of every item. A shorter last axis is filled up with NaN."""
    arrays = [found[name] for found in results]
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    width = max(array.shape[-1] for array in arrays)
    padded = np.full((len(arrays), *arrays[0].shape[:-1], width), np.nan)
    for row, array in zip(padded, arrays, strict=True):
        row[..., : array.shape[-1]] = array
    return padded
