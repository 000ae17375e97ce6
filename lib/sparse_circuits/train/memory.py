"""Estimate a model's size, and the memory that training it needs, without loading any weights.

One step is run on the meta device, where tensors have shapes but no values, and what it keeps for
the backward pass is added up. So the estimate follows the model's family and the recipe.
"""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ..core.attention import Layout
from ..core.network import Network
from ..core.objective import run_student
from ..core.sites import Tape
from ..models.adapter import Adapter
from ..models.families import FAMILIES
from ..models.model import linear_flops
from ..models.sources import KNOWN, located, outline
from ..support.errors import InputError
from .data import COMMON, TAIL, TOKENS_AT_ONCE
from .loop import Options
from .recipe import Recipe


def without_weights(model: str) -> Any:
    """Return the transformers model of that name, or of an adapter's base, on the meta device."""
    source, revision = located(model)
    if sizes := KNOWN.get(source, {}).get("sizes"):  # These are known without the hub.
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes))
    return outline(source, revision)


@dataclass(frozen=True)
class Size:
    """How large a model is, and what one token's forward pass costs."""

    parameters: int
    blocks: int  # FLOP for one token
    unembedding: int  # FLOP for one token

    @classmethod
    def of(cls, model: str) -> "Size":
        hf = without_weights(model)
        parameters = sum(p.numel() for p in hf.parameters())
        return cls(parameters, linear_flops(hf), 2 * hf.get_output_embeddings().weight.numel())


LOGIT_COPIES = 6  # of the student's and the teacher's, with the loss's terms and their gradient
FLOAT_BYTES = 4
TRAINED_COPIES = 4  # A trained weight has a value, a gradient, and Adam's two moments.


def _kept_for_backward(network: Network, frozen: list[Tensor], lengths: list[int]) -> int:
    """Return the bytes that autograd keeps for rows of `lengths`, beyond the `frozen` tensors."""
    storages: dict[Any, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    for length, rows in Counter(lengths).items():
        ids = torch.zeros(rows, length, dtype=torch.long, device="meta")
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            run_student(network, ids, Layout.causal(length, ids.device), draws=None)
    for weight in frozen:
        storages.pop(weight.untyped_storage(), None)
    return sum(storages.values())


def _gathering(dense: Network, recipe: Recipe) -> int:
    """Return the bytes that sampling needs: its keys and values, its logits, and its states."""
    steps = min(recipe.pool, math.ceil(recipe.steps / recipe.passes))
    projections = Tape()
    dense.hidden(torch.zeros(1, 1, dtype=torch.long, device="meta"), {"projections": projections})
    each_token = sum(p.k.numel() + p.v.numel() for p in projections.values()) + 2 * dense.width
    peak = 0
    for length, in_batch in Counter(recipe.lengths[: recipe.text_rows]).items():
        rows = min(max(1, TOKENS_AT_ONCE // length), steps * in_batch)
        peak = max(peak, FLOAT_BYTES * rows * (length * each_token + 2 * len(dense.unembedding)))
    return peak


def training_bytes(config: Any, recipe: Recipe, options: Options, dtype: torch.dtype) -> int:
    """Return the peak bytes on a device that trains alone, in a step or while it gathers text."""
    if config.model_type not in FAMILIES:
        raise InputError(f"A {config.model_type} model cannot be trained. See docs/api.md.")
    with torch.device("meta"):
        hf = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        dense = FAMILIES[config.model_type](hf.requires_grad_(False).to(dtype))
        adapter = Adapter(dense, recipe.gate, recipe.gate_bias, recipe.rank)
    weights, trained = list(hf.parameters()), list(adapter.parameters())
    held = sum(p.nbytes for p in weights) + TRAINED_COPIES * sum(p.nbytes for p in trained)

    # A step holds the activations and the logits of the batch's largest part.
    parts = min(options.accumulate, recipe.batch)
    lengths, layers = recipe.lengths[::parts], len(dense.blocks)
    state = FLOAT_BYTES * dense.width  # of one token
    kept = _kept_for_backward(adapter.attached(dense), weights + trained, lengths)
    if options.recompute:  # It keeps one layer's activations, and every layer's input.
        kept = kept // layers + layers * sum(lengths) * state
    columns = min(len(dense.unembedding), COMMON + TAIL + sum(recipe.lengths) // 4)
    logits = FLOAT_BYTES * columns * (LOGIT_COPIES * sum(lengths) + 2 * dense.width)
    teacher = recipe.batch * max(recipe.lengths) * state
    return held + max(kept + logits + teacher, _gathering(dense, recipe))
