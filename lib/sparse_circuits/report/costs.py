"""What a preset will need, from model configurations alone. No weights are downloaded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ..errors import InputError
from ..models.hardware import check_room, device_name, matmul_flops, pick_device, pick_dtype
from ..models.model import linear_flops
from ..models.sources import KNOWN, adapter_folder, base_of, outline, resolve
from ..progress import duration
from ..storage.files import DATA, read_json
from ..training.recipe import make_recipe
from ..training.sparsify import training_flops
from ..training.stages import read_stages

EFFICIENCY = 0.7  # the assumed share of the device's matrix-multiply rate
WORKSPACE = 2**30  # bytes for activations, beyond the weights
CHANGED_TOKENS = {"greater-than": 6, "ioi": 15, "agreement": 6, "induction": 10}  # otherwise 42


@dataclass(frozen=True)
class Size:
    parameters: int
    blocks: int  # FLOP for one token
    unembedding: int  # FLOP for one token
    layers: int
    heads: int  # in each layer
    vocab: int
    d_head: int

    @classmethod
    def of(cls, model: str) -> "Size":
        adapter = adapter_folder(model)
        source, revision = resolve(*base_of(adapter)) if adapter else resolve(model)
        if sizes := KNOWN.get(source, {}).get("sizes"):  # the paper preset is costed offline
            with torch.device("meta"):
                hf = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes))
        else:
            hf = outline(source, revision)
        config, (vocab, width) = (
            hf.config.get_text_config(),
            hf.get_output_embeddings().weight.shape,
        )
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        parameters = sum(p.numel() for p in hf.parameters())
        return cls(
            parameters, linear_flops(hf), 2 * vocab * width, layers, heads, vocab, width // heads
        )


def _jobs(name: str, p: Mapping[str, Any]) -> Iterator[tuple[str, list[Size], float]]:
    """Each job's label, the models that it holds at once, and its arithmetic."""
    if name == "head_statistics":
        compared = [(p["sparse"], p["compared_per_layer"])] if p["sparse"] else []
        for model, per_layer in [(model, p["heads_per_layer"]) for model in p["models"]] + compared:
            size = Size.of(model)
            heads = size.layers * min(per_layer or size.heads, size.heads)
            yield model, [size], heads * 2 * size.vocab**2 * size.d_head
        return
    for prefix in ("", "second_"):
        if not p.get(f"{prefix}dense"):
            continue
        dense, prompts = p[f"{prefix}dense"], p[f"{prefix}n_prompts"]
        pair = [Size.of(dense), Size.of(p[f"{prefix}sparse"] or dense)]
        size, heads = pair[0], pair[0].layers * pair[0].heads
        flops = 100 * 64 * (size.blocks + size.unembedding)  # measuring loss and density
        if name == "explained_effect":
            ranking = 8 if p["ranking"] == "gradient" else heads / 2
            curve = p["grid"] + 20 if p["grid"] else heads / 2
            tokens = sum(CHANGED_TOKENS.get(task, 42) for task in p[f"{prefix}tasks"])
            flops += round(prompts * tokens * (ranking + curve) * size.blocks)
        else:
            passes = {"cumulative_mass": 16, "robustness": 10 * heads}.get(name, 100)  # roughly
            flops += prompts * 20 * passes * size.blocks  # over a 20-token prompt
        yield dense, pair, 2 * flops


def training_advice(dense: str, device: str) -> str:
    """The command that makes a sparse `dense`, and its estimated cost."""
    size, source = Size.of(dense), resolve(dense)[0]
    files = (DATA / "recipes").glob("*.json")
    shipped = sorted(path.stem for path in files if read_json(path)["model"] == source)
    recipes = [make_recipe(s) for s in (read_stages(shipped[0])["stages"] if shipped else [{}])]
    flops = sum(training_flops(size.blocks, size.unembedding, r, sampled=True) for r in recipes)
    chosen, out = pick_device(device), f"runs/sparse-{Path(dense).name}"
    seconds = flops / EFFICIENCY / matmul_flops(chosen)
    options = f" --recipe {shipped[0]} --dtype bfloat16 --recompute" if shipped else ""
    return (
        f"There is no sparse {dense} yet. Train one with\n"
        f"  sparse-circuits sparsify {dense} --out {out}{options}\n"
        f"(an estimated {flops:.1e} FLOP, or {duration(seconds)} in float32 on "
        f"{device_name(chosen)}), then give the folder that it names with -p second_sparse."
    )


def lacks_sparse(parameters: Mapping[str, Any]) -> bool:
    return bool(parameters.get("second_dense") and not parameters["second_sparse"])


def estimate(planned: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    rows = []
    for name, parameters in planned.items():
        device, dtype = pick_device(parameters["device"]), pick_dtype(parameters.get("dtype"))
        for model, sizes, flops in _jobs(name, parameters):
            memory = sum(size.parameters for size in sizes) * dtype.itemsize + WORKSPACE
            seconds = flops / EFFICIENCY / matmul_flops(device)
            rows.append((name, model, device, flops, memory, seconds))
    return pd.DataFrame(rows, columns=["figure", "model", "device", "flops", "bytes", "seconds"])


def describe(planned: Mapping[str, Mapping[str, Any]]) -> str:
    table = estimate(planned)
    shown = table[["figure", "model"]].assign(
        FLOP=table["flops"].map("{:.1e}".format),
        memory=(table["bytes"] / 2**30).map("{:.1f} GiB".format),
        time=table["seconds"].map(duration),
    )
    total = (
        f"In all, about {duration(table['seconds'].sum())} on {device_name(table['device'][0])}. "
        f"These are estimates, at {EFFICIENCY:.0%} of its measured float32 matrix-multiply rate."
    )
    advice = [
        training_advice(p["second_dense"], p["device"]) for p in planned.values() if lacks_sparse(p)
    ]
    return "\n".join([shown.to_string(index=False), total, *advice])


def check_feasible(planned: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a plan with a missing model, or one that cannot fit, before anything starts."""
    for parameters in planned.values():
        if lacks_sparse(parameters):
            raise InputError(training_advice(parameters["second_dense"], parameters["device"]))
    for job in estimate(planned).to_dict("records"):
        check_room(f"{job['figure']} on {job['model']}", job["bytes"], job["device"])
