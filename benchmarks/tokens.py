"""Fresh tokens per second on one thread: GPT-2's whole training loop, sampling included."""

import tempfile
from pathlib import Path

import pandas as pd
import torch

import sparse_circuits as sc
from sparse_circuits.support.runtime import has_fast_bf16
from timing import peak_flops, save

STEPS, BATCH, CONTEXT, COLUMNS = 8, 16, 64, 4500  # the last is about the loss's vocabulary

torch.set_num_threads(1)
model = sc.load_model("gpt2")
with tempfile.TemporaryDirectory() as folder:
    settings = {"steps": STEPS, "batch": BATCH, "context": CONTEXT, "passes": 1}
    sc.sparsify(model, folder, init="sparse-gpt2-2pct", **settings)
    seconds = pd.read_csv(Path(folder, "log.csv"))["seconds"].tail(STEPS)
rate = STEPS * BATCH * CONTEXT / seconds.sum()
# The teacher's pass with all its logits, the student's two passes, and the loss. Not the LoRA.
flops = 3 * model.flops_per_token + 2 * model.network.width * (model.vocab + 3 * COLUMNS)
peak = peak_flops(model.device, torch.bfloat16 if has_fast_bf16(model.device) else torch.float32)
row = {
    "tokens_per_second": rate,
    "sampling_share": (seconds.iloc[0] - seconds.median()) / seconds.sum(),
    "peak_gflops": peak / 1e9,
    "share_of_peak": rate * flops / peak,
}
print(row)
save("tokens", model.device, row)
