"""What each of our two float32 kernels gains: a job's time without it, over its time with it.

`calls.py` shows what `precision="fast"` gains, and `trace_sizes.py --exact` what a search in
bfloat16 gains. A fast path is kept only if it gains a tenth on some machine.
"""

import contextlib
from typing import Any
from unittest import mock

import numpy as np

import sparse_circuits as sc
from sparse_circuits.models import kernels
from timing import ioi_of_length, save, timed

TURNS = 2
WITHOUT = {  # a kernel, and what takes it away
    "oneDNN products": (kernels, "onednn_pays", lambda *_: False),
    "packed weights": (kernels, "_pack", lambda matrix: matrix),
}

model = sc.load_model("gpt2")
task = ioi_of_length(model, 15, 2)
graph = sc.attribute_edges(model, task)


def seconds(change: Any) -> float:
    with mock.patch.object(*change) if change else contextlib.nullcontext():
        return timed(lambda: sc.faithfulness_curve(model, task, graph, force=True))[0]


turns = [[seconds(change) for change in (None, *WITHOUT.values())] for _ in range(TURNS)]
with_all, *others = np.min(turns, 0)
gains = {name: time / with_all for name, time in zip(WITHOUT, others, strict=True)}
print(gains)
save("fast_paths", model.device, {"job": "faithfulness_curve, 2 prompts", "gains": gains})
