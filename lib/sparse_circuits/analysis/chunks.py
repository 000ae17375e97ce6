"""Long work, a chunk of items at a time: with progress, a cache, and a share for each process."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from .. import ranks
from ..errors import InputError
from ..models.hardware import in_batches, matmul_flops
from ..models.model import Model
from ..progress import bar, duration, say
from ..storage.files import PathLike, writable_folder
from ..storage.tensors import read_tensors, write_tensors

Item = TypeVar("Item")
Arrays = dict[str, np.ndarray]

LONG = 10  # seconds, from which an estimate is printed first


@functools.cache
def code_version() -> str:
    """A hash of the code that computes results. Plots are left out, so restyling is free."""
    digest = hashlib.sha256(torch.__version__.encode())
    for package in ("models", "tasks", "analysis"):
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def announce(what: str, model: Model, flops: float) -> None:
    if flops > 1e11 and (seconds := flops / (0.7 * matmul_flops(model.device))) >= LONG:
        say(f"{what}: about {duration(seconds)}.")


def map_items(
    what: str,
    model: Model,
    items: Sequence[Item],
    work: Callable[[Sequence[Item]], list[Arrays]],
    *,
    chunk: int,
    flops_each: float,
    method: object,
    cache: PathLike | None,
) -> list[Arrays]:
    """`work` on every item. The reprs of `method` and of an item must hold all that it uses."""
    folder = None if cache is None else writable_folder(cache)

    def entry(folder: Path, item: Item) -> Path:
        key = repr((code_version(), model.digest, model.device.type, method, item))
        return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"

    def share(mine: Sequence[Item]) -> list[Arrays]:
        done: dict[int, Arrays] = {}
        if folder:
            for index, item in enumerate(mine):
                with contextlib.suppress(InputError):  # missing or damaged: computed again
                    stored, _ = read_tensors(entry(folder, item))
                    done[index] = {name: value.numpy().copy() for name, value in stored.items()}
        todo = [index for index in range(len(mine)) if index not in done]
        announce(what, model, flops_each * len(todo))
        batches = in_batches(lambda part: work([mine[i] for i in todo[part]]), len(todo), chunk)
        waiting = iter(todo)
        with bar(None, what, total=len(todo), smoothing=0) as progress:
            for batch in batches:
                for arrays, index in zip(batch, waiting, strict=False):
                    done[index] = arrays
                    if folder:
                        tensors = {name: torch.tensor(x.copy()) for name, x in arrays.items()}
                        write_tensors(entry(folder, mine[index]), tensors)
                progress.update(len(batch))
        return [done[index] for index in range(len(mine))]

    return ranks.shared_map(share, items)


def stacked(results: Sequence[Arrays], name: str) -> np.ndarray:
    return np.stack([arrays[name] for arrays in results])
