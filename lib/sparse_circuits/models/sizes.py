"""A model's size, from its configuration alone. No weights are downloaded."""

from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .model import linear_flops
from .sources import KNOWN, adapter_folder, base_of, outline, resolve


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
