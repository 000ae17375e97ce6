"""How large and how stable traces are, on 32 seeded predictions in ordinary text.

Each prompt is the first 14 tokens of a passage of the evaluation text. It is traced twice: with the
whole prompt varied, and with one seeded word varied. Give the models' names as arguments. Results
are added to `results/trace_sizes.csv` one at a time, so a stopped run goes on where it was.
"""

import re
import sys
import time

import numpy as np
import pandas as pd

import sparse_circuits as sc
from sparse_circuits.models.model import Model
from sparse_circuits.models.spans import spans_of
from sparse_circuits.support.runtime import device_name
from sparse_circuits.support.texts import read_texts
from timing import RESULTS

PROMPTS, TOKENS, SEED = 32, 14, 0
FILE = RESULTS / "trace_sizes.csv"


def predictions(model: Model) -> list[tuple[str, list[int]]]:
    """Return each prompt, with the positions of one of its words."""
    rng, chosen = np.random.default_rng(SEED), []
    for passage in rng.permutation(list(read_texts(None)))[:PROMPTS]:
        prompt = model.tokenizer.decode(model.encode(str(passage))[1 : 1 + TOKENS])
        words = list(re.finditer(r"\w+", prompt))
        word = words[rng.integers(len(words))]
        chosen.append((prompt, spans_of(model, prompt).covering(word.span())))
    return chosen


for name in sys.argv[1:]:
    model = sc.load_model(name)
    for number, (prompt, word) in enumerate(predictions(model)):
        for varied, vary in (("one word", word), ("whole prompt", None)):
            done = pd.read_csv(FILE).iloc[:, :3].to_numpy().tolist() if FILE.exists() else []
            if [name, varied, number] in done:
                continue
            start = time.process_time()
            trace = sc.trace(model, prompt, vary=vary, seed=SEED)
            row = {"model": name, "varied": varied, "prompt": number, "size": len(trace)}
            row |= {key: getattr(trace, key) for key in ("depends", "needs_attention", "stability")}
            row |= {key: getattr(trace, key) for key in ("explained", "divergence", "candidates")}
            row |= {"mlp_steps": len(trace.mlps), "cpu_seconds": time.process_time() - start}
            row["hardware"] = device_name(model.device)
            options = {"index": False, "float_format": "%.4g", "header": not FILE.exists()}
            pd.DataFrame([row]).to_csv(FILE, mode="a", **options)
