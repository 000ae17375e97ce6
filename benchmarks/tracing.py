"""The time of `trace` on 20-token prompts, and its memory on 256 tokens."""

import resource
import statistics
import sys

import sparse_circuits as sc
from timing import save, timed

PROMPTS = 3

dense = sc.load_model("gpt2")
models = {"dense": dense, "sparse": sc.load_model("sparse-gpt2-early", base=dense)}
drawn = sc.load_task("ioi", dense, n=40)
sides = ("clean", "corrupt")
of_19 = [pair.row for pair in drawn.pairs if len(pair.clean) == 19][:PROMPTS]
longer = [row | {k: row[k].replace(" a long", " a very long") for k in sides} for row in of_19]
of_20 = [sc.load_task([row], dense) for row in longer]
assert [task.length for task in of_20] == [20] * PROMPTS
rows = {}
for name, model in models.items():
    seconds = [timed(lambda m=model, t=task: sc.trace(m, t))[0] for task in of_20]
    rows[name] = {"seconds": seconds, "median_seconds": statistics.median(seconds)}
    print(name, rows[name], flush=True)

# The prompts differ from their first word on, so no position can be skipped.
filler = " The road was long and the day was hot." * 24 + " They walked on."
texts = [f" {name} set out.{filler} At last" for name in ("Mary", "John")]
texts = [text + " and" * (253 - len(dense.encode(text))) + " they found the" for text in texts]
rows["tokens"] = len(dense.encode(texts[0]))
rows["long_seconds"], _ = timed(lambda: sc.trace(dense, *texts, "Mary", "John"))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
rows["peak_gib"] = peak / (2**30 if sys.platform == "darwin" else 2**20)
print(rows)
save("tracing", dense.device, rows)
