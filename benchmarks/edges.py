"""GPT-2 on IOI: how fast circuit edges are ranked, and how good the default learned ranking is.

`python benchmarks/edges.py [gradients] [learning]` runs one of them. With AUTO_CIRCUIT_PYTHON set
to a Python that has auto-circuit, the first also times that on the same prompts.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sparse_circuits as sc
from sparse_circuits.analyses import learned
from sparse_circuits.analyses.attribution import START_PAIRS, STEPS
from sparse_circuits.analyses.recorders import CircuitRecorder
from sparse_circuits.core.circuit_edges import wiring_of
from sparse_circuits.core.learned import mask_gradient
from timing import against_peak, ioi_of_length, save

MODEL = sc.load_model("gpt2", precision="exact")
PASS = MODEL.flops_per_token  # for one token, as are the next
MIXING = 2 * wiring_of(MODEL.network).size * MODEL.network.width  # one product for each edge
EAP_IG = (2 + 2 * STEPS) * PASS + MIXING
UPDATE = 2 * PASS + MIXING  # the few kept circuit edges are not counted, nor are the baselines
SIZE, FITTED, JUDGED = 800, 400, 128


@torch.no_grad()
def gradients() -> dict[str, Any]:
    task = ioi_of_length(MODEL, 15, 20)
    tokens, exact = task.changed * len(task), sc.attribute_edges(MODEL, task, "eap")
    eap_ig, _ = against_peak(lambda: sc.attribute_edges(MODEL, task), tokens * EAP_IG)

    batches = learned.Batches(CircuitRecorder(MODEL, task), 0)
    bases, kept = [batches[update] for update in range(20)], exact.top(SIZE).kept
    mask_gradient(bases[0], kept)  # packs the weights, once for a whole fit
    flops = len(bases) * learned.PAIRS * task.changed * UPDATE
    update, _ = against_peak(lambda: [mask_gradient(base, kept) for base in bases], flops)
    rows = {"eap_ig": eap_ig, "update": update | {"seconds": update["seconds"] / len(bases)}}

    if python := os.environ.get("AUTO_CIRCUIT_PYTHON"):
        pairs = [[p.clean, p.corrupt, p.answers, p.wrong_answers] for p in task.pairs]
        given = json.dumps({"pairs": pairs, "steps": STEPS, "batch": learned.PAIRS})
        command = [python, Path(__file__).with_name("peer_edges.py")]
        peer = json.loads(subprocess.check_output(command, input=given, text=True).splitlines()[-1])
        ours = np.sort(abs(exact.scores[exact.wiring.exists]))
        np.testing.assert_allclose(ours, peer["sorted_eap_scores"], atol=1e-3)
        for name, row in rows.items():
            row |= {"peer_seconds": peer[name], "speedup": peer[name] / row["seconds"]}
    return rows


def learning() -> dict[str, Any]:
    """The whole default fit. The other half of the prompts judges it, as in the notebook."""
    task = sc.load_task("ioi", MODEL, n=2 * FITTED)
    fitting, judging = task[::2], task[1::2][:JUDGED]
    each = START_PAIRS * EAP_IG + FITTED * 2 * PASS + learned.UPDATES * learned.PAIRS * UPDATE
    row, graph = against_peak(
        lambda: sc.attribute_edges(MODEL, fitting, "learned"), fitting.changed * each
    )
    gradient = sc.attribute_edges(MODEL, fitting[:32])
    circuits = {
        "EAP-IG, by absolute score": gradient.top(SIZE),
        "EAP-IG, by signed score": gradient.top(SIZE, signed=True),
        "learned": graph.top(SIZE),
    }
    found = {name: asdict(sc.evaluate_circuit(MODEL, judging, c)) for name, c in circuits.items()}
    return row | {"circuits": found}


if __name__ == "__main__":
    for job in (gradients, learning):
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            rows = job()
            print(job.__name__, rows, flush=True)
            save(job.__name__, MODEL.device, rows)
