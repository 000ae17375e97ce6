"""The time of `trace` on prompts of 15 tokens, and its time and memory on 200."""

import resource
import sys

import sparse_circuits as sc
from sparse_circuits.support.files import DATA
from sparse_circuits.support.texts import read_texts
from timing import save, timed

SHORT, LONG, PROMPTS = 15, 200, 3

# The long prompt comes first, and with one model loaded, so that the peak is its own.
sparse = sc.load_model("sparse-gpt2", context=LONG)
passage = next(read_texts(DATA / "evaluation_long.jsonl"))
text = sparse.tokenizer.decode(sparse.encode(passage)[1:LONG])
seconds, found = timed(lambda: sc.trace(sparse, text))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
gib = peak / (2**30 if sys.platform == "darwin" else 2**20)
long = {"tokens": len(found.tokens), "size": len(found), "stability": found.stability}
rows = {"long": long | {"seconds": seconds, "peak_gib": gib}}

pairs = sc.load_task("ioi", sparse, n=40).pairs
prompts = [pair.row["clean"] for pair in pairs if len(pair.clean) == SHORT][:PROMPTS]
for name, model in (("sparse", sparse), ("dense", sc.load_model("gpt2"))):
    rows[name] = {"seconds": [timed(lambda m=model, p=p: sc.trace(m, p))[0] for p in prompts]}
print(rows)
save("tracing", sparse.device, rows)
