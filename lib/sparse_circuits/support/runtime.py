"""Where and how work runs: devices, memory, progress bars, and the mode of an analysis."""

import contextlib
import functools
import os
import platform
import re
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from tqdm.auto import tqdm as notebook_or_terminal_bar
from tqdm.std import tqdm as terminal_bar

from ..core.host import Host
from .checks import Arguments, Result, checked
from .errors import LISTENER, InputError, check_choice, warn
from .files import STAGING

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


def _silent() -> bool:
    return os.environ.get("RANK", "0") != "0"  # under torchrun, only the first process speaks


def say(message: str) -> None:
    """Tell the user something, on standard error."""
    if listen := LISTENER.get():
        listen("notes", message)
    elif not _silent():
        terminal_bar.write(message, file=sys.stderr)


def show_warnings_plainly() -> None:
    """Show only the text of a warning, without its file and line."""
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")


def _heard(items: Iterable[Any], what: str, listen: Callable[[str, str], None]) -> Iterator[Any]:
    items = list(items)
    for done, item in enumerate(items):
        listen("progress", f"{what}, {done / len(items):.0%}…")
        yield item


def bar(items: Iterable[Any] | None, what: str, **options: Any) -> Any:
    """Return a progress bar over `items`. Work that ends within a second shows none."""
    if listen := LISTENER.get():
        return terminal_bar(disable=True) if items is None else _heard(items, what, listen)
    options |= {"desc": what, "bar_format": _FORMAT, "delay": 1, "mininterval": 1}
    if STAGING in os.environ:  # papermill passes text on to its terminal, but not widgets
        return terminal_bar(items, ncols=100, **options)
    return notebook_or_terminal_bar(items, disable=_silent(), **options)


@contextlib.contextmanager
def own_bars() -> Iterator[None]:
    """Draw transformers' bars as ours are drawn. The hub's download bars stay as they are."""
    from transformers import logging  # which takes seconds

    def ours(_: Any, args: Any, options: dict[str, Any]) -> Any:
        return bar(next(iter(args), None), options.get("desc", ""), total=options.get("total"))

    earlier = logging.set_tqdm_hook(ours)
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


Value = TypeVar("Value")

CPU_BATCH_BYTES = 2**29  # a CPU gains nothing from larger batches, so memory stays flat
OTHER_BUILD = (
    "A GPU needs a CUDA build of torch: for CUDA 12.6 if it is older than a T4 or its driver is "
    "older than 580, and otherwise the default one."
)


def pick_device(device: str | torch.device | None) -> torch.device:
    """Return the device that was asked for. By default that is CUDA if possible, else the CPU."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and shutil.which("nvidia-smi"):
            warn(f"An NVIDIA GPU seems present, but torch cannot use it. {OTHER_BUILD}")
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:  # each of torchrun's has its own
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        torch.ones(1, device=device)  # runs a kernel, which a build may lack for an old GPU
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        way_out = "Use 'auto', 'cpu', 'cuda' or 'mps'."
        if "cuda" in str(device):
            way_out += f" {OTHER_BUILD}"
        cause = str(error).splitlines()[0]
        raise InputError(f"The device {device!r} is not available ({cause}). {way_out}") from error
    chosen = torch.device(device)
    if chosen.type == "cuda" and chosen.index is not None and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(chosen)  # where NCCL will look
    return chosen


def pick_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    check_choice("dtype", name, ["float32", "bfloat16", "float64"])
    return getattr(torch, name)


def has_avx512(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has instructions of its own for products in bfloat16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_avx512(device) and torch.cpu._is_avx512_bf16_supported()


CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of control groups: its limit, its use, and the prefix of its page cache's sizes.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _rooms_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under each memory limit, such as a container's or a Slurm job's."""
    listed = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for kind, path in re.findall(r"^\d+:(memory|):/(.*)$", listed, re.MULTILINE):
        limit, used, prefix = CGROUP_FILES[kind]
        for group in (CGROUPS / kind / part for part in (Path(path), *Path(path).parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group here, or no limit
                room = int((group / limit).read_text()) - int((group / used).read_text())
                stat = (group / "memory.stat").read_text()
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)$", stat, re.MULTILINE)
                yield room + sum(map(int, cached))


def free_bytes(device: torch.device) -> int:
    """Return how much more memory this process can use on `device`."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return min([int(psutil.virtual_memory().available), *_rooms_in_cgroups()])


def is_out_of_memory(error: BaseException) -> bool:
    is_said = re.search("out of memory|can't allocate memory", str(error))
    return bool(is_said) or isinstance(error, torch.OutOfMemoryError | MemoryError)


def check_room(
    what: str,
    needed: float,
    device: torch.device,
    way_out: str = "Use dtype bfloat16, a larger device or a smaller model.",
) -> None:
    """Refuse `what` before it starts, if the bytes that it needs are not free."""
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"{what} needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free on "
            f"{device}. {way_out}"
        )


def batch_size(device: torch.device, bytes_each: float) -> int:
    """Return how many items to work on at once, if each needs that many bytes."""
    budget = free_bytes(device) // 2
    if device.type != "cuda":
        budget = min(budget, CPU_BATCH_BYTES)
    return max(1, int(budget // bytes_each))


def in_batches(work: Callable[[slice], Value], count: int, size: int) -> Iterator[Value]:
    """Run `work` on slices of `range(count)`, halving them whenever memory runs out."""
    done = 0
    while done < count:
        try:
            value = work(slice(done, min(done + size, count)))
        except RuntimeError as error:
            if not is_out_of_memory(error) or size == 1:
                raise
            size = max(1, min(size, count - done) // 2)
            continue
        done += size
        yield value


@functools.cache
def matmul_flops(
    device: torch.device, dtype: torch.dtype = torch.float32, seconds: float = 0.2
) -> float:
    """Return the best rate of matrix multiplication in a short trial, for estimates of time."""
    n = 4096 if device.type == "cuda" else 1024
    matrix = torch.randn(n, n, generator=torch.Generator()).to(device, dtype)
    best, end = float("inf"), time.monotonic() + seconds
    while best == float("inf") or time.monotonic() < end:
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * n**3 / best


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = cpu_name()
    if device.type != "cpu":
        return f"{device.type} on {name}"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


class Machine(Host):
    """The core's view of one device: its free memory, and our progress bars."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if has_avx512(device):
            # The default kernel lays its weights out anew for each product, and so prefers fewer,
            # larger ones. The kernel that such a CPU uses does not.
            self.rows_in_cache = Host.rows_in_cache // 2

    def batch_size(self, bytes_each: float) -> int:
        return batch_size(self.device, bytes_each)

    def in_batches(self, work: Callable[[slice], Value], count: int, size: int) -> Iterator[Value]:
        return in_batches(work, count, size)

    def progress(self, steps: Iterable[Value], title: str) -> Iterable[Value]:
        return bar(steps, title, leave=False)


@contextlib.contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Multiply float32 matrices in float32, even if the caller has turned autocast or TF32 on."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with contextlib.ExitStack() as restore:
        for backend in backends:
            if backend.fp32_precision in ("tf32", "bf16"):
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                restore.enter_context(torch.autocast(device_type, enabled=False))
        yield


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a public call that computes, so that its result does not depend on torch's mode.

    Its arguments are checked, its arithmetic is exact, and it may take gradients.
    """
    return torch.inference_mode(False)(exact_arithmetic()(checked(function)))


def analysis(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a call as `public` does, and keep gradients only where it turns them on."""
    return torch.inference_mode(False)(torch.no_grad()(exact_arithmetic()(checked(function))))
