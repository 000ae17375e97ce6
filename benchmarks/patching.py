"""Patching every head as a user first meets it: in a new process, with no warm-up.

The peer is a plain TransformerLens hook loop in float32, on 20 IOI prompts of 15 tokens. Each of
our hand-made kernels is also timed against what torch would do without it.
"""

import contextlib
import functools
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import sparse_circuits as sc
from peer import Peer
from sparse_circuits.model import families, kernels
from timing import ioi_of_length, save, timed

PROMPTS, TOKENS, FEW = 20, 15, 5
WITHOUT = {  # a kernel, and what takes it away
    "oneDNN products": (kernels, "packing_pays", lambda *_: False),
    "packed weights": (kernels, "_pack", lambda matrix: matrix),
    "GELU by a sigmoid": (families, "_tanh_gelu", functools.partial(F.gelu, approximate="tanh")),
}


def in_both(model: Any, work: Any) -> tuple[dict[str, float], Any, Any]:
    """The seconds in each precision, with no warm-up for the fast one, and both results."""
    (fast, rounded), (exact, values) = (
        timed(functools.partial(work, replace(model, precision=name))) for name in ("fast", "exact")
    )
    return {"fast": fast, "exact": exact}, rounded, values


@torch.no_grad()
def main() -> None:
    dense = sc.load_model("gpt2", precision="exact")
    task, rows = ioi_of_length(dense, TOKENS, PROMPTS), {}
    rows["dense"], rounded, effects = in_both(dense, lambda m: sc.patch_heads(m, task).values)
    assert np.linalg.norm(rounded - effects) < 0.02 * np.linalg.norm(effects)
    sparse = sc.load_model("sparse-gpt2", base=dense)
    rows["sparse"], *_ = in_both(sparse, lambda m: sc.patch_heads(m, task))
    for name, model in (("dense_curve", dense), ("sparse_curve", sparse)):
        rows[name], *_ = in_both(model, lambda m: sc.explained_effect(m, task[:FEW], grid=32))

    def with_kernels(patch: Any) -> float:
        with patch:
            model = sc.load_model("gpt2", precision="exact")
            return timed(lambda: sc.patch_heads(model, task[:FEW]))[0]

    every = with_kernels(contextlib.nullcontext())
    rows["kernels"] = {k: with_kernels(mock.patch.object(*v)) / every for k, v in WITHOUT.items()}
    print(rows, flush=True)

    peer = Peer(dense.to_transformer_lens(), task.pairs, dense.device)
    rows["dense"]["peer"], theirs = timed(lambda: peer.hook_loop(list(np.ndindex(dense.shape))))
    np.testing.assert_allclose(effects.reshape(PROMPTS, -1), theirs, atol=1e-3)
    print(rows["dense"])
    save("patching", dense.device, rows)


if __name__ == "__main__":
    main()
