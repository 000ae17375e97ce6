"""Patching every head as a user first meets it: in a new process, with no warm-up.

The peer is a plain TransformerLens hook loop in float32, on 20 IOI prompts of 15 tokens. Our two
precisions take turns in new processes, and give their medians. Each hand-made kernel is also timed
against what torch would do without it, by the best of as many turns.
"""

import contextlib
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

import sparse_circuits as sc
from peer import Peer
from sparse_circuits.models import kernels
from timing import ioi_of_length, save, timed

PROMPTS, TOKENS, FEW, TURNS = 20, 15, 3, 3
WITHOUT = {  # a kernel, and what takes it away
    "oneDNN products": (kernels, "onednn_pays", lambda *_: False),
    "packed weights": (kernels, "_pack", lambda matrix: matrix),
}


PRECISIONS = ("fast", "exact")


def first_call(precision: str) -> tuple[float, np.ndarray]:
    model = sc.load_model("gpt2", precision=precision)
    task, patch = ioi_of_length(model, TOKENS, PROMPTS), sc.patch_heads
    return timed(lambda: patch(model, task).values)


def in_both(model: Any, work: Any) -> dict[str, float]:
    return {p: timed(functools.partial(work, replace(model, precision=p)))[0] for p in PRECISIONS}


@torch.no_grad()
def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new:
        seconds, (rounded, effects, *_) = zip(*new.map(first_call, PRECISIONS * TURNS), strict=True)
    assert np.linalg.norm(rounded - effects) < 0.02 * np.linalg.norm(effects)
    rows: dict[str, Any] = {"turns": {p: seconds[n::2] for n, p in enumerate(PRECISIONS)}}
    rows["dense"] = {p: float(np.median(times)) for p, times in rows["turns"].items()}
    dense = sc.load_model("gpt2", precision="exact")
    task = ioi_of_length(dense, TOKENS, PROMPTS)

    def with_kernels(change: Any) -> float:
        with mock.patch.object(*change) if change else contextlib.nullcontext():
            return timed(lambda: sc.patch_heads(dense, task[:FEW]))[0]

    turns = [[with_kernels(c) for c in (None, *WITHOUT.values())] for _ in range(TURNS)]
    every, *others = np.min(turns, 0)
    rows["kernels"] = {name: time / every for name, time in zip(WITHOUT, others, strict=True)}
    sparse = sc.load_model("sparse-gpt2", base=dense)
    rows["sparse"] = in_both(sparse, lambda m: sc.patch_heads(m, task))
    for name, model in (("dense_curve", dense), ("sparse_curve", sparse)):
        rows[name] = in_both(
            model, lambda m: sc.explained_effect(m, task[:FEW], grid=32, force=True)
        )
    print(rows, flush=True)

    peer = Peer(dense.to_transformer_lens(), task.pairs, dense.device)
    rows["dense"]["peer"], theirs = timed(lambda: peer.hook_loop(list(np.ndindex(dense.shape))))
    np.testing.assert_allclose(effects.reshape(PROMPTS, -1), theirs, atol=1e-3)
    print(rows["dense"])
    save("patching", dense.device, rows)


if __name__ == "__main__":
    main()
