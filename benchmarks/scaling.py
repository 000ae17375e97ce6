"""Time and peak memory with ten times the prompts. Each job has a process of its own."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import sparse_circuits as sc
from timing import save, timed

# The task, and the smaller count of prompts; for the head statistics, of heads.
JOBS = {
    "patch_heads": ("greater-than", 20),
    "attribute_edges": ("greater-than", 100),
    "head_statistics": ("", 2),
}


def run(job: str, count: int) -> dict[str, float]:
    model = sc.load_model("gpt2", device="cpu", precision="exact")
    task = JOBS[job][0]
    given = sc.load_task(task, model, n=count) if task else [(6, head) for head in range(count)]
    loaded = psutil.Process().memory_info().rss
    seconds, _ = timed(lambda: getattr(sc, job)(model, given))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return {
        "count": count,
        "seconds": seconds,
        "peak_gib": peak / 2**30,
        "beyond_loading_gib": (peak - loaded) / 2**30,
    }


if __name__ == "__main__":
    for job in sys.argv[1:] or JOBS:
        task, count = JOBS[job]
        runs = []
        for size in (count, 10 * count) if task else (count,):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs.append(process.submit(run, job, size).result())
        print(job, runs, flush=True)
        save(f"scaling_{job}", torch.device("cpu"), {"task": task, "runs": runs})
