"""What the benchmarks share."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sparse_circuits.models.hardware import device_name, matmul_flops
from sparse_circuits.models.packing import Packed, packing_pays
from sparse_circuits.report.publishing import package_versions
from sparse_circuits.storage.files import write_json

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
    if not packing_pays(device, dtype):
        return rate
    linear, x = Packed(torch.nn.Linear(1024, 1024, bias=False)), torch.randn(1024, 1024)
    return max(rate, 2 * 1024**3 / min(timed(lambda: linear(x))[0] for _ in range(80)))


def save(name: str, device: torch.device, rows: dict[str, Any]) -> None:
    record = {"version": 1, "hardware": device_name(device), "packages": package_versions()}
    write_json(RESULTS / f"{name}.json", record | rows)
