"""What the benchmarks share."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import sparse_circuits as sc
from sparse_circuits.models.kernels import Kernel, onednn_pays
from sparse_circuits.notebook.publish import package_versions
from sparse_circuits.support.files import write_json
from sparse_circuits.support.runtime import device_name, matmul_flops, pick_device

RESULTS = Path(__file__).parent / "results"


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    value = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, value


@torch.no_grad()
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of the fastest single product in a short trial, by either of our two kernels."""
    rate = matmul_flops.__wrapped__(device, dtype, seconds=1)
    if not onednn_pays(device, dtype):
        return rate
    linear, x = Kernel(torch.randn(1024, 1024), None, packs=True), torch.randn(1024, 1024)
    return max(rate, 2 * 1024**3 / min(timed(lambda: linear(x))[0] for _ in range(80)))


def against_peak(
    work: Callable[[], Any], flops: float, dtype: torch.dtype = torch.float32
) -> tuple[dict[str, Any], Any]:
    """Time `work`, whose necessary arithmetic is `flops`. The peak is measured on both sides."""
    device = pick_device(None)
    before = peak_flops(device, dtype)
    seconds, value = timed(work)
    peak = max(before, peak_flops(device, dtype))
    return {
        "seconds": seconds,
        "dtype": str(dtype).removeprefix("torch."),
        "peak_gflops": peak / 1e9,
        "share_of_peak": flops / seconds / peak,
    }, value


def ioi_of_length(model: Any, tokens: int, count: int) -> Any:
    """The first `count` IOI prompts of exactly that length, which no peer needs to pad."""
    task = sc.load_task("ioi", model, n=30 * count)
    pairs = [pair for pair in task.pairs if len(pair.clean) == tokens][:count]
    assert len(pairs) == count
    return replace(task, pairs=tuple(pairs))


def save(name: str, device: torch.device, rows: dict[str, Any]) -> None:
    record = {"version": 1, "hardware": device_name(device), "packages": package_versions()}
    write_json(RESULTS / f"{name}.json", record | rows)
