"""The time and memory of `trace` on 200 tokens. `trace_sizes.py` times short prompts."""

import resource
import sys

import sparse_circuits as sc
from sparse_circuits.support.files import DATA
from sparse_circuits.support.texts import read_texts
from timing import save, timed

LONG = 200

sparse = sc.load_model("sparse-gpt2", context=LONG)
passage = next(read_texts(DATA / "evaluation_long.jsonl"))
text = sparse.tokenizer.decode(sparse.encode(passage)[1:LONG])
seconds, found = timed(lambda: sc.trace(sparse, text))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
gib = peak / (2**30 if sys.platform == "darwin" else 2**20)
long = {"tokens": len(found.tokens), "size": len(found), "stability": found.stability}
save("tracing", sparse.device, {"long": long | {"seconds": seconds, "peak_gib": gib}})
