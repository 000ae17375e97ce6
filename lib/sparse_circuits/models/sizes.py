"""A model's size, from its configuration alone. No weights are downloaded."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .model import linear_flops
from .sources import KNOWN, adapter_folder, base_of, outline, resolve


def without_weights(model: str) -> Any:
    """The transformers model of that name, or of an adapter's base, on the meta device."""
    adapter = adapter_folder(model)
    source, revision = resolve(*base_of(adapter)) if adapter else resolve(model)
    if sizes := KNOWN.get(source, {}).get("sizes"):  # the paper preset is costed offline
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes))
    return outline(source, revision)


@dataclass(frozen=True)
class Size:
    parameters: int
    blocks: int  # FLOP for one token
    unembedding: int  # FLOP for one token

    @classmethod
    def of(cls, model: str) -> "Size":
        hf = without_weights(model)
        parameters = sum(p.numel() for p in hf.parameters())
        return cls(parameters, linear_flops(hf), 2 * hf.get_output_embeddings().weight.numel())
