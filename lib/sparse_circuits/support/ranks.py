"""Sharing work between the processes that `torchrun` starts. All of it also works alone."""

import atexit
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Item = TypeVar("Item")
Value = TypeVar("Value")


def world() -> tuple[int, int]:
    """Return this process's rank, and the number of processes. The first call joins them."""
    launched = "MASTER_ADDR" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1
    if launched and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(dist.destroy_process_group)
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def is_first() -> bool:
    return world()[0] == 0


def barrier() -> None:
    """Wait until every process has come this far."""
    total(torch.zeros(1))  # torch's own barrier would pick a GPU, wanted or not


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of every process's `tensor`, with no gradient."""
    tensor = tensor.detach().clone()
    if world()[1] > 1:
        dist.all_reduce(tensor)
    return tensor


def shared_map(work: Callable[[Sequence[Item]], list[Value]], items: Sequence[Item]) -> list[Value]:
    """Deal `items` out to the processes, and give every process all the values, in order."""
    rank, size = world()
    mine = work(items[rank::size])
    if size == 1:
        return mine
    parts: list[Any] = [None] * size
    dist.all_gather_object(parts, mine)
    return [parts[i % size][i // size] for i in range(len(items))]
