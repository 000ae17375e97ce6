"""What each fast path gains on a job that uses it: the time without it, over the time with it.

`calls.py` shows what `precision="fast"` gains. A fast path is kept only where it gains a tenth.
"""

from unittest import mock

import sparse_circuits as sc
from sparse_circuits.analyses import traces
from sparse_circuits.models import kernels
from timing import ioi_of_length, save, timed

model, narrow = sc.load_model("gpt2"), sc.load_model("sparse-gpt2", dtype="bfloat16")
task = ioi_of_length(model, 15, 2)
graph = sc.attribute_edges(model, task)


def curve() -> None:
    sc.faithfulness_curve(model, task, graph, force=True)


def trace() -> None:
    sc.trace(narrow, "The capital of Japan is the city of", vary="Japan")


gains = {}
for name, job, taken_away in (
    ("oneDNN products", curve, (kernels, "onednn_pays", lambda *_: False)),
    ("packed weights", curve, (kernels, "_pack", lambda matrix: matrix)),
    ("a search in bfloat16", trace, (traces, "bfloat16_pays", lambda _: False)),
):
    with_it, _ = timed(job)
    with mock.patch.object(*taken_away):
        without, _ = timed(job)
    gains[name] = {"job": job.__name__, "seconds": with_it, "gain": without / with_it}
    print(name, gains[name], flush=True)
save("fast_paths", model.device, {"gains": gains})
