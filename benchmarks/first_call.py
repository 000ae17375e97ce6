"""Patching every head as a user first meets it: in a new process, with no warm-up.

The peer is a plain TransformerLens hook loop, on 20 IOI prompts of 15 tokens. Our speed-up is the
product of two factors: how much less arithmetic we do, and how much faster we do it.
"""

import functools
from typing import Any
from unittest import mock

import numpy as np
import torch

import sparse_circuits as sc
from peer import Peer
from sparse_circuits.model import kernels
from speed import MODEL, PROMPTS, patching_flops
from timing import against_peak, ioi_of_length, save, swap_subject, timed

TOKENS = 15


@torch.no_grad()
def main() -> dict[str, Any]:
    task, heads = ioi_of_length(MODEL, TOKENS, PROMPTS), list(np.ndindex(MODEL.shape))
    patch, swapped = functools.partial(sc.patch_heads, MODEL), swap_subject(task, MODEL)
    first, effects = against_peak(lambda: patch(task), patching_flops(task))
    rows = {"ioi": first}
    rows["subject_swapped"], _ = against_peak(lambda: patch(swapped), patching_flops(swapped))
    if kernels.packing_pays(MODEL.device, torch.float32):
        with mock.patch.object(kernels, "packing_pays", return_value=False):
            rows["default_kernel"], _ = against_peak(lambda: patch(task), patching_flops(task))
    sparse = sc.load_model("sparse-gpt2-early", base=MODEL)
    rows["sparse"] = {"seconds": timed(lambda: sc.patch_heads(sparse, task))[0]}

    bridge = MODEL.to_transformer_lens()
    seconds, theirs = timed(lambda: Peer(bridge, task.pairs, MODEL.device).hook_loop(heads))
    np.testing.assert_allclose(effects.values.reshape(PROMPTS, -1), theirs, atol=1e-3)
    each_token = MODEL.flops_per_token + 2 * MODEL.network.unembedding.numel()
    flops = (len(heads) + 2) * PROMPTS * TOKENS * each_token
    first |= {"peer_seconds": seconds, "speedup": seconds / first["seconds"]}
    return rows | {"less_arithmetic": flops / patching_flops(task)}


if __name__ == "__main__":
    print(found := main())
    save("first_call", MODEL.device, found)
