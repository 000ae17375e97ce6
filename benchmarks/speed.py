"""GPT-2 small: our jobs beside their plain peers, and their share of the peak.

`python benchmarks/speed.py [patching] [heads] [training]` runs some of them.
"""

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sparse_circuits as sc
from sparse_circuits.methods.weights import HeadReader
from sparse_circuits.model.adapter import Adapter
from sparse_circuits.runtime import has_fast_bf16
from sparse_circuits.tasks.task import Task
from sparse_circuits.train.data import Batches, working_copy
from sparse_circuits.train.loop import make_optimiser
from sparse_circuits.train.objective import Objective
from sparse_circuits.train.recipe import make_recipe
from timing import against_peak, save, swap_subject, timed

PROMPTS = 20
MODEL = sc.load_model("gpt2")
(LAYERS, HEADS), WIDTH = MODEL.shape, MODEL.network.width


def patching_flops(task: Task) -> float:
    """Linear maps only, on the positions and layers that a patch can change and the metric see."""
    unit, total = 2 * WIDTH**2, 0  # a layer is 12 units: q, k, v, the output, and 8 for the MLP
    for pair in task.pairs:
        changed = len(pair.clean) - pair.first_difference
        total += (len(pair.clean) + changed) * 12 * LAYERS + HEADS * 9  # both runs; last layer
        for layer in range(LAYERS - 1):
            total += HEADS * (changed * (9 + 12 * (LAYERS - 2 - layer) + 2) + 10)
    return unit * total


@torch.no_grad()
def patching() -> dict[str, Any]:
    from peer import Peer

    ioi, bridge = sc.load_task("ioi", MODEL, n=PROMPTS), MODEL.to_transformer_lens()
    sparse = sc.load_model("sparse-gpt2-early", base=MODEL)
    heads = list(np.ndindex(MODEL.shape))

    def peer(task: Task, way: str, by_length: bool, some: Any) -> np.ndarray:
        keys = np.array([len(pair.clean) * by_length for pair in task.pairs])
        groups = [np.flatnonzero(keys == key) for key in np.unique(keys)]
        batches = [Peer(bridge, [task.pairs[i] for i in group], MODEL.device) for group in groups]
        given = [some[group] if way == "curve" else some for group in groups]
        values = [getattr(batch, way)(part) for batch, part in zip(batches, given, strict=True)]
        return np.concatenate(values)[np.concatenate(groups).argsort()]

    sc.patch_heads(MODEL, ioi[0]), peer(ioi, "hook_loop", False, heads[:1])  # warm up
    ways = [
        (way, by_length) for way in ("hook_loop", "own_function") for by_length in (False, True)
    ]
    best = min(ways, key=lambda way: timed(lambda: peer(ioi, *way, heads[::36]))[0])
    rows: dict[str, Any] = {"peer": {"way": best[0], "batched_by_length": best[1]}}

    def add(name: str, row: dict[str, float], ours: np.ndarray, theirs: Callable[[], Any]) -> None:
        seconds, values = timed(theirs)
        np.testing.assert_allclose(ours, values, atol=1e-3)
        rows[name] = row | {"peer_seconds": seconds, "speedup": seconds / row["seconds"]}
        print(name, rows[name], flush=True)

    for name, task in (("ioi", ioi), ("subject_swapped", swap_subject(ioi, MODEL))):
        row, effects = against_peak(
            functools.partial(sc.patch_heads, MODEL, task), patching_flops(task)
        )
        add(
            name,
            row,
            effects.values.reshape(PROMPTS, -1),
            functools.partial(peer, task, *best, heads),
        )
    seconds, _ = timed(lambda: sc.patch_heads(sparse, ioi))
    rows["sparse"] = {"seconds": seconds, "share_of_dense": seconds / rows["ioi"]["seconds"]}

    with tempfile.TemporaryDirectory() as cache:  # with the ranking cached, only the curve is timed
        sc.patch_heads(MODEL, ioi, cache=cache)
        seconds, curve = timed(lambda: sc.explained_effect(MODEL, ioi, cache=cache))
    kept = curve.values * curve.gains.mean() + (curve.scores.clean - curve.gains)[:, None]
    add("curve", {"seconds": seconds}, kept, lambda: peer(ioi, "curve", best[1], curve.ranks))
    return rows


@torch.no_grad()
def heads() -> dict[str, Any]:
    layer, vocab, reader = 6, MODEL.vocab, HeadReader(MODEL, first_mlp=True)
    flops = 2 * vocab * (HEADS * 64 * (vocab + 2 * WIDTH) + 8 * WIDTH**2)
    screened = MODEL.device.type == "cpu" and has_fast_bf16(MODEL.device)
    row, frame = against_peak(
        lambda: sc.head_statistics(MODEL, [(layer, h) for h in range(HEADS)]),
        flops,
        torch.bfloat16 if screened else torch.float32,
    )
    unit = torch.nn.functional.normalize(reader.unembedding, dim=1)
    values, w_out = reader.factors(layer, 0)

    def direct() -> float:  # every head costs the same this way, so one stands for the layer
        tops = [(rows @ w_out @ unit.T).argmax(1) for rows in values.split(1024)]
        return len(torch.cat(tops).unique()) / vocab

    seconds, space = timed(direct)
    np.testing.assert_allclose(frame["output_space"][0], space, atol=1e-4)
    each = row["seconds"] / HEADS
    return row | {"seconds": each, "peer_seconds": seconds, "speedup": seconds / each}


def training() -> dict[str, Any]:
    recipe, network = make_recipe({"steps": 4, "context": 64}), working_copy(MODEL)
    adapter = Adapter(network, recipe.gate, recipe.gate_bias, recipe.rank)
    objective = Objective(network, adapter, recipe, False)
    optimiser = make_optimiser(adapter, recipe)
    with tempfile.TemporaryDirectory() as folder:
        batch = Batches(MODEL, recipe, None, Path(folder), stage=0)[0]

    def steps(count: int) -> None:
        for step in range(count):
            objective.backward(batch, 0.1, step)
            optimiser.step()

    steps(1)
    trained, tokens = sum(p.numel() for p in adapter.parameters()), recipe.steps * batch.ids.numel()
    flops = tokens * (2 * MODEL.flops_per_token + 6 * trained + 6 * WIDTH * len(batch.columns))
    row, _ = against_peak(lambda: steps(recipe.steps), flops, network.unembedding.dtype)
    return row | {"seconds": row["seconds"] / recipe.steps, "tokens": batch.ids.numel()}


if __name__ == "__main__":
    for job in (patching, heads, training):
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            rows = job()
            print(job.__name__, rows, flush=True)
            save(job.__name__, MODEL.device, rows)
