"""The core works with nothing else of the library, and imports only torch and NumPy."""

import ast
import subprocess
import sys

import tiny

PROGRAM = """
import sys

import numpy as np
import torch
from torch import nn

from sparse_circuits.core.block import Block
from sparse_circuits.core.heads import HEAD_SITES, heads_of, order_heads
from sparse_circuits.core.metrics import METRICS, Pair
from sparse_circuits.core.network import Network
from sparse_circuits.core.pairs import Ablation, PairRun
from sparse_circuits.core.sweep import keep_top, sweep

torch.set_grad_enabled(False)
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
sizes = {"qkv": (8, 24), "out": (8, 8), "up": (8, 16), "down": (16, 8)}
blocks = tuple(
    Block(nn.LayerNorm(8), nn.LayerNorm(8), {k: nn.Linear(*v) for k, v in sizes.items()},
          torch.relu, d_head=4, scale=0.5)
    for _ in range(2)
)
embeddings = nn.Embedding(9, 8), nn.Embedding(4, 8)
network = Network(*embeddings, blocks, nn.LayerNorm(8), torch.randn(9, 8))
pair = Pair(clean=(0, 1, 2, 3), corrupt=(0, 5, 2, 3), answers=(6,), wrong_answers=(7,))
run = PairRun(network, [pair], METRICS["logit-diff"], Ablation(), HEAD_SITES, whole=True)
(heads,) = heads_of(run)
effects = heads.effects(np.arange(4))


def patch_head_0_1(layer, z):
    if layer == 0:
        z[0, :, 1] = run.values["z"][0][1, 0, :, 1]


logits = network.unembed(network.hidden(torch.tensor([pair.clean]), {"z": patch_head_0_1}))[0, -1]
assert np.isclose(effects[1], float(logits[6] - logits[7] - run.judge.baseline.clean))

order = order_heads(effects, heads.changes())
curve = sweep(lambda ks: keep_top(heads, order, ks), most=4)
assert curve.sizes.tolist() == [0, 1, 2, 3, 4]
assert np.allclose(curve.values[0, [0, -1]], [0, 1])
assert np.allclose(curve.gains, run.judge.baseline.clean - run.judge.baseline.corrupt)
print(*{name.split(".")[1] for name in sys.modules if name.startswith("sparse_circuits.")})
"""


def test_head_patching_and_a_sweep_need_only_the_core():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["core"]


def test_the_core_imports_only_torch_numpy_and_the_standard_library():
    imported = set()
    for path in (tiny.ROOT / "lib" / "sparse_circuits" / "core").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"numpy", "torch"}
