"""Where each model family keeps the parts of a `Network`. A new family is one function here."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .network import Block, Function, Network


def _tanh_gelu(x: Tensor) -> Tensor:
    """x * (1 + tanh(u)) / 2 is x * sigmoid(2u), and a CPU computes a sigmoid three times faster."""
    if x.requires_grad or not x.is_cpu or x.dtype == torch.bfloat16:
        return F.gelu(x, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    return (
        torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)
    )


def _activation(name: str, module: Function) -> Function:
    return _tanh_gelu if name in ("gelu_new", "gelu_fast") else module


def _gpt2(hf: Any) -> Network:
    body, config = hf.transformer, hf.config
    blocks = tuple(
        Block(
            layer.ln_1,
            layer.ln_2,
            {
                "qkv": layer.attn.c_attn,
                "out": layer.attn.c_proj,
                "up": layer.mlp.c_fc,
                "down": layer.mlp.c_proj,
            },
            _activation(config.activation_function, layer.mlp.act),
            layer.attn.head_dim,
        )
        for layer in body.h
    )
    return Network(body.wte, body.wpe, None, blocks, body.ln_f, hf.lm_head.weight)


def _gpt_neox(hf: Any) -> Network:
    body, config = hf.gpt_neox, hf.config
    blocks = tuple(
        Block(
            layer.input_layernorm,
            layer.post_attention_layernorm,
            {
                "qkv": layer.attention.query_key_value,
                "out": layer.attention.dense,
                "up": layer.mlp.dense_h_to_4h,
                "down": layer.mlp.dense_4h_to_h,
            },
            _activation(config.hidden_act, layer.mlp.act),
            layer.attention.head_size,
            parallel=config.use_parallel_residual,
            interleaved=True,
        )
        for layer in body.layers
    )
    unembedding = hf.get_output_embeddings().weight
    return Network(body.embed_in, None, body.rotary_emb, blocks, body.final_layer_norm, unembedding)


def _llama(hf: Any) -> Network:
    body = hf.model
    blocks = tuple(
        Block(
            layer.input_layernorm,
            layer.post_attention_layernorm,
            {
                "q": layer.self_attn.q_proj,
                "k": layer.self_attn.k_proj,
                "v": layer.self_attn.v_proj,
                "out": layer.self_attn.o_proj,
                "gate": layer.mlp.gate_proj,
                "up": layer.mlp.up_proj,
                "down": layer.mlp.down_proj,
            },
            layer.mlp.act_fn,
            layer.self_attn.head_dim,
            clip=getattr(hf.config, "clip_qkv", None),
        )
        for layer in body.layers
    )
    return Network(body.embed_tokens, None, body.rotary_emb, blocks, body.norm, hf.lm_head.weight)


FAMILIES: dict[str, Callable[[Any], Network]] = {
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "qwen2": _llama,
    "olmo": _llama,
}


def describe(hf: Any) -> Network | None:
    """The fast path's view of a transformers model, or None if it has none."""
    config = hf.config
    unusual = (
        getattr(config, "use_sliding_window", False)
        or getattr(config, "scale_attn_by_inverse_layer_idx", False)
        or not getattr(config, "scale_attn_weights", True)
    )
    return None if unusual or config.model_type not in FAMILIES else FAMILIES[config.model_type](hf)
