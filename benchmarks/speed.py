"""GPT-2 small: head statistics and a training step, and their share of the peak.

`python benchmarks/speed.py [heads] [training]` runs some of them.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sparse_circuits as sc
from sparse_circuits.core.maps import HeadReader
from sparse_circuits.models.adapter import Adapter
from sparse_circuits.support.runtime import has_fast_bf16
from sparse_circuits.train.data import Batches
from sparse_circuits.train.loop import make_optimiser
from sparse_circuits.train.objective import Objective
from sparse_circuits.train.precision import working_copy
from sparse_circuits.train.recipe import make_recipe
from timing import against_peak, save, timed

MODEL = sc.load_model("gpt2")
HEADS, WIDTH = MODEL.shape[1], MODEL.network.width


@torch.no_grad()
def heads() -> dict[str, Any]:
    layer, vocab, reader = 6, MODEL.vocab, HeadReader(MODEL.network, MODEL.vocab, first_mlp=True)
    flops = 2 * vocab * (HEADS * 64 * (vocab + 2 * WIDTH) + 8 * WIDTH**2)
    screened = MODEL.device.type == "cpu" and has_fast_bf16(MODEL.device)
    row, frame = against_peak(
        lambda: sc.head_statistics(MODEL, [(layer, h) for h in range(HEADS)]),
        flops,
        torch.bfloat16 if screened else torch.float32,
    )
    unit = torch.nn.functional.normalize(reader.unembedding, dim=1)
    _, values, w_out, _ = reader.table(layer, 0)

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
    for job in (heads, training):
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            rows = job()
            print(job.__name__, rows, flush=True)
            save(job.__name__, MODEL.device, rows)
