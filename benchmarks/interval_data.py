"""Each single prompt's results on 128 prompts of the GPT-2 tasks, for `intervals.py` to draw from.

It takes some hours on one core, and resumes from its cache. Name parts to run only those.
"""

import sys

import numpy as np
import torch

import sparse_circuits as sc
from sparse_circuits.models.model import Model
from sparse_circuits.support.files import write_tensors
from sparse_circuits.tasks.task import Task
from timing import RESULTS

PROMPTS, GRID, CACHE = 128, 32, "runs/cache"
TASKS = ["greater-than", "ioi"]
MASS_POINTS = 160  # of each curve, on a geometric grid, which keeps the file small

dense = sc.load_model("gpt2", precision="exact")
models = {"dense": dense, "sparse": sc.load_model("sparse-gpt2", base=dense)}
tasks = {name: sc.load_task(name, dense, PROMPTS) for name in TASKS}
Arrays = dict[str, np.ndarray]


def heads(model: Model, task: Task) -> Arrays:
    found = {}
    for ablation in ("mean", "corrupt"):
        curve = sc.explained_effect(model, task, ablation=ablation, grid=GRID, cache=CACHE)
        found |= {f"heads, {ablation}/x": curve.x, f"heads, {ablation}/sums": curve.values}
    return found


def mass(model: Model, task: Task) -> Arrays:
    result, found = sc.mediation(model, task.to_frame()["clean"], cache=CACHE), {}
    for curve in (result.edges, result.heads):
        sums = np.zeros((curve.prompts, len(curve.x)))
        np.add.at(sums, curve.prompt, curve.values)
        kept = np.unique(np.geomspace(1, len(curve.x), MASS_POINTS).round().astype(int)) - 1
        found |= {f"mass, {curve.unit}/x": curve.x[kept], f"mass, {curve.unit}/sums": sums[:, kept]}
    return found


for part in (heads, mass):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        tensors = {
            f"{name}/{side}/{key}": torch.tensor(values, dtype=torch.float32)
            for name, task in tasks.items()
            for side, model in models.items()
            for key, values in part(model, task).items()
        }
        write_tensors(RESULTS / f"prompts_{part.__name__}.safetensors", tensors)
