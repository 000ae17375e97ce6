"""What the benchmarks share."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sparse_circuits.models.hardware import device_name
from sparse_circuits.report.publishing import package_versions
from sparse_circuits.storage.files import write_json

RESULTS = Path(__file__).parent / "results"


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    value = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, value


def save(name: str, device: torch.device, rows: dict[str, Any]) -> None:
    record = {"version": 1, "hardware": device_name(device), "packages": package_versions()}
    write_json(RESULTS / f"{name}.json", record | rows)
