"""The dry run's estimate of training memory, beside the measured peak. It needs Linux."""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import sparse_circuits as sc
from sparse_circuits.train.loop import Options
from sparse_circuits.train.memory import training_bytes, without_weights
from sparse_circuits.train.recipe import make_recipe
from sparse_circuits.train.sparsify import train_stage
from timing import save

MODEL = "pythia-410m"
SETTINGS = {"steps": 2, "context": 64}  # Adam's state exists from the second step on
RUNS = {"as it is": {}, "--accumulate 2": {"accumulate": 2}, "--recompute": {"recompute": True}}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run(options: dict[str, Any]) -> dict[str, float]:
    """The peak counts from after loading, less what the process holds apart from the weights."""
    config = without_weights(MODEL).config
    estimate = training_bytes(config, make_recipe(SETTINGS), Options(**options), torch.float32)
    model = sc.load_model(MODEL, device="cpu")
    others = resident("VmRSS") - sum(weight.nbytes for weight in model._hf.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    with tempfile.TemporaryDirectory() as folder:
        train_stage(model, folder, validation=["A short text. " * 20], **SETTINGS, **options)
    return {"estimated_gib": estimate / 2**30, "measured_gib": (resident("VmHWM") - others) / 2**30}


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    rows = {}
    for name, options in RUNS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows[name] = process.submit(run, options).result()
        print(name, rows[name], flush=True)
    save("memory", torch.device("cpu"), {"runs": rows})
