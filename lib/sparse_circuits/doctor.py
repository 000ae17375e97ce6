"""`doctor`: every analysis and some training, on tiny random models, against the CPU in float64.

It needs no network. A check that needs a missing package is skipped by name.
"""

import contextlib
import importlib.util
import io
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import sparse_circuits as sc

from .analyses.controls import with_threshold
from .analyses.recorders import CircuitRecorder
from .core.learned import mask_gradient
from .models.model import Model
from .models.sources import KNOWN
from .support import ranks
from .support.runtime import pick_device
from .tasks.task import Task

WORDS = [f"w{number}" for number in range(200)]
TINY: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 96},
    "llama": {"intermediate_size": 96, "num_key_value_heads": 2},
}
TIMED = {"gpt2": {"model_type": "gpt2"}, "7b": KNOWN["allenai/OLMo-7B-hf"]["sizes"]}
# The relative error allowed. In bfloat16, rounding also tips gates, so only gross faults show.
TOLERANCES = {"float32": 2e-3, "bfloat16": 2e-3}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Random models fail their task, and the table is all that there is to say."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        yield


def _random_model(device: Any, dtype: str, on: Any = "cpu", **sizes: Any) -> Model:
    """Its weights are drawn `on` that device, and are the same for the same one."""
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(["<s>", *WORDS])}, "<s>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    torch.manual_seed(0)
    with torch.device(on):
        config = transformers.AutoConfig.for_model(bos_token_id=0, eos_token_id=0, **sizes)
        hf = transformers.AutoModelForCausalLM.from_config(config)
    for weights in hf.parameters():
        if weights.ndim == 1:  # biases of 0 and gains of 1 would hide faults
            weights.data += 0.1 * torch.randn_like(weights)
        weights.data = weights.data.bfloat16().float()  # so that every dtype holds the same
    return sc.load_model(hf, tokenizer=tokenizer, device=device, dtype=dtype, precision="exact")


def _random_task(model: Model, pairs: int) -> Task:
    rng = np.random.default_rng(0)
    words = [rng.choice(WORDS, 30, replace=False).tolist() for _ in range(pairs)]
    rows = [
        {"clean": " ".join(w[:14]), "corrupt": " ".join(w[14:27] + w[13:14])}
        | {"answer": w[28], "wrong_answer": w[29]}
        for w in words
    ]
    return sc.load_task(rows, model)


def _curve(model: Model, task: Task) -> Any:
    curve = sc.explained_effect(model, task, ranking="random", ablation="mean", force=True)
    return curve.values * curve.gains.mean()


def _circuit(model: Model, task: Task) -> Any:
    empty = sc.attribute_edges(model, task[0]).top(0)
    kept = empty.wiring.exists & (np.random.default_rng(0).random(empty.kept.shape) < 0.7)
    circuit = replace(empty, kept=kept)
    return sc.evaluate_circuit(model, replace(task, metric="kl"), circuit, force=True).metric


@torch.no_grad()
def _mask_gradient(model: Model, task: Task) -> Any:
    """Of a fixed mask: a whole fit could take another turn on a rounding."""
    edges = CircuitRecorder(model, task).edges(task.pairs)
    return mask_gradient(edges, 0.7 * edges.wiring.exists)[0][edges.wiring.exists]


def _trace(model: Model, task: Task) -> Any:
    """Of a fixed set: a search could take another turn on a rounding."""
    places = [(0, 1, 9, 3), *((1, head, 14, key) for head in range(3) for key in range(15))]
    edges = pd.DataFrame(places, columns=["layer", "head", "query", "key"])
    found = sc.trace(model, replace(task[0], metric="kl"), edges=edges, force=True)
    return found.edges.sort_values(["layer", "head", "key"])["effect"]


def _training(model: Model, task: Task) -> Any:
    with tempfile.TemporaryDirectory() as own:
        (folder,) = ranks.shared_map(lambda mine: list(mine), [own])  # the first process's
        texts = task.to_frame()["clean"].tolist()
        sparse = sc.sparsify(
            model, Path(folder), 0.2, steps=4, batch=4, context=16, validation=texts
        )
        ranks.barrier()
    return [sparse.card["quality"][name] for name in ("loss", "density")]


def _edited(model: Model, task: Task) -> Any:
    (pair,) = task[0].pairs
    edits = [sc.ablate("z", 0, 1), sc.patch("mlp", 1, source=sc.run(model, pair.corrupt))]
    return sc.run(model, pair.clean, edits).logits.cpu()


def _fast(model: Model, task: Task) -> Any:
    is_reference = model.network.dtype == torch.float64
    own = model if is_reference else replace(model, precision="fast")
    return sc.patch_heads(own, replace(task, metric="kl")).values


class Check(NamedTuple):
    compared: str
    numbers: Callable[[Model, Task], Any]


ON_ANY = {  # these run on a dense and on a gated model
    "score_task": Check("the clean metrics", lambda m, t: sc.score_task(m, t).clean),
    "measure": Check("the loss", lambda m, t: sc.measure(m, t.to_frame()["clean"]).loss),
    "run": Check("logits under two edits", _edited),
    "patch_heads": Check(
        "effects on KL", lambda m, t: sc.patch_heads(m, replace(t, metric="kl")).values
    ),
    "fast patching": Check("the same, by differences in bfloat16", _fast),
    "patch_layers": Check("effects of MLPs", lambda m, t: sc.patch_layers(m, t[:2], "mlp").values),
    "patch_paths": Check(
        "effects through values",
        lambda m, t: sc.patch_paths(m, t[:2], [(2, 0), (2, 1)], "v").values,
    ),
    "explained_effect": Check("the curve of a random ranking", _curve),
    "trace": Check("effects in a fixed set, with no search", _trace),
    "attribute_edges": Check("EAP-IG scores", lambda m, t: sc.attribute_edges(m, t).scores),
    "evaluate_circuit": Check("the metric of a random circuit", _circuit),
    "learned mask": Check("one gradient, with no fit", _mask_gradient),
    "mediation": Check(
        "mass by head", lambda m, t: sc.mediation(m, t.to_frame()["clean"]).heads.mean
    ),
}
ON_DENSE = {
    "head_statistics": Check("output space", lambda m, t: sc.head_statistics(m)["output_space"]),
    "sparsify": Check("loss and density after four steps", _training),
    "to_transformer_lens": Check(
        "head effects by its hooks", lambda m, t: sc.patch_heads(m, t[:2], plain=True).values
    ),
}
MIXED = {"fast patching": 0.02, "sparsify": 0.02}  # errors allowed to products in bfloat16
NEEDS = {"to_transformer_lens": "transformer_lens"}


def _outcomes(device: torch.device) -> Iterator[tuple[str, str, Any]]:
    """Each check's name, a dtype, and a relative error or the exception that it raised."""
    for family, sizes in FAMILIES.items():
        sizes = TINY | sizes | {"vocab_size": len(WORDS) + 1}
        setups = [("cpu", "float64"), *((device, dtype) for dtype in TOLERANCES)]
        dense = [
            _random_model(*s, model_type=family, initializer_range=0.1, **sizes) for s in setups
        ]
        task, gated = _random_task(dense[0], 4), [with_threshold(model, 0.05) for model in dense]
        for each, checks in ((dense, ON_ANY | ON_DENSE), (gated, ON_ANY)):
            for name, (_, check) in checks.items():
                if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
                    continue
                expected = np.asarray(check(each[0], task), float)
                for dtype, model in zip(TOLERANCES, each[1:], strict=True):
                    try:
                        error = np.linalg.norm(np.asarray(check(model, task), float) - expected)
                        yield name, dtype, error / np.linalg.norm(expected)
                    except Exception as fault:  # a report of all faults helps more than the first
                        yield name, dtype, fault


def examine(device: str) -> tuple[pd.DataFrame, bool]:
    """A row for each check, with its worst result in each dtype, and whether all passed."""
    found: dict[tuple[str, str], list[Any]] = {}
    with _quietly():
        for name, dtype, outcome in _outcomes(pick_device(device)):
            found.setdefault((name, dtype), []).append(outcome)

    def verdict(name: str, dtype: str) -> str:
        if (name, dtype) not in found:
            return f"skipped: no {NEEDS[name]}"
        if faults := [x for x in found[name, dtype] if isinstance(x, Exception)]:
            return f"FAILED: {faults[0]!r:.100}"
        worst = np.max(found[name, dtype])
        allowed = MIXED.get(name, TOLERANCES[dtype])
        return f"{'ok' if worst <= allowed else 'FAILED'} (error {worst:.0e})"

    table = pd.DataFrame({d: {n: verdict(n, d) for n in ON_ANY | ON_DENSE} for d in TOLERANCES})
    has_failed = table.map(lambda cell: cell.startswith("FAILED")).any(axis=None)
    table["compared with float64 on the CPU"] = [c.compared for c in (ON_ANY | ON_DENSE).values()]
    return table, not has_failed


def time_patching(size: str, device: str, precision: str = "exact", pairs: int = 4) -> float:
    """Seconds for each 15-token pair, to patch every head of a random model of that size."""
    chosen = pick_device(device)
    model = _random_model(chosen, "float32", on=chosen, **TIMED[size])
    model = replace(model, precision=precision)
    task, start = _random_task(model, pairs), time.perf_counter()
    with _quietly():
        sc.patch_heads(model, task)
    return (time.perf_counter() - start) / pairs
