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
    layers: int
    heads: int  # in each layer
    vocab: int
    d_head: int

    @classmethod
    def of(cls, model: str) -> "Size":
        hf = without_weights(model)
        config, (vocab, width) = (
            hf.config.get_text_config(),
            hf.get_output_embeddings().weight.shape,
        )
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        parameters = sum(p.numel() for p in hf.parameters())
        return cls(
            parameters, linear_flops(hf), 2 * vocab * width, layers, heads, vocab, width // heads
        )
