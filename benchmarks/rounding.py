"""How far each precision and dtype is from float32 arithmetic on the same weights.

The results do not depend on whether the processor is fast at bfloat16.
"""

from dataclasses import replace

import numpy as np

import sparse_circuits as sc
from timing import save

MODELS, PROMPTS, CURVE_PROMPTS = ("gpt2", "sparse-gpt2", "pythia-160m", "smollm2"), 3, 2

rows = []
for name in MODELS:
    for dtype in ("float32", "bfloat16"):
        model = sc.load_model(name, dtype=dtype, precision="exact")
        task = sc.load_task("ioi", model, PROMPTS)
        each = {"reference": model.in_float32()}
        each |= {} if model.is_sparse else {"fast": replace(model, precision="fast")}
        each |= {"exact": model} if dtype == "bfloat16" else {}
        effects = {key: sc.patch_heads(one, task).values for key, one in each.items()}
        options = {"ranking": "random", "grid": 16, "force": True}
        few = task[:CURVE_PROMPTS]
        curves = {key: sc.explained_effect(one, few, **options) for key, one in each.items()}
        truth, curve = effects.pop("reference"), curves.pop("reference")
        for precision, found in curves.items():
            _, ours, theirs = np.intersect1d(found.x, curve.x, return_indices=True)
            row = {"model": model.name, "dtype": dtype, "precision": precision}
            row["effects"] = np.linalg.norm(effects[precision] - truth) / np.linalg.norm(truth)
            rows.append(row | {"curve": abs(found.mean[ours] - curve.mean[theirs]).max()})
            print(rows[-1], flush=True)
save("rounding", model.device, {"rows": rows})
