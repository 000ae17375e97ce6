"""Describe a transformers model as a `Network`, which is what the library's forward pass runs.

Each family keeps its norms and linear maps under names of its own. A function here points at them,
and copies no weights. To add a family, write such a function and list it in `FAMILIES`.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from ..core.block import Block, Function, unchanged
from ..core.network import Network


def _activation(name: str, module: Function) -> Function:
    """Return the MLP's activation. For the tanh GELU, torch's is faster than transformers'."""
    is_tanh = name in ("gelu_new", "gelu_fast")
    return functools.partial(F.gelu, approximate="tanh") if is_tanh else module


def _gpt2(hf: Any) -> Network:
    """GPT-2 learns its position embeddings, and computes q, k and v with one linear map."""
    body = hf.transformer
    blocks = tuple(
        Block(
            norm1=layer.ln_1,
            norm2=layer.ln_2,
            maps={
                "qkv": layer.attn.c_attn,
                "out": layer.attn.c_proj,
                "up": layer.mlp.c_fc,
                "down": layer.mlp.c_proj,
            },
            activation=_activation(hf.config.activation_function, layer.mlp.act),
            d_head=layer.attn.head_dim,
            scale=layer.attn.scaling,
        )
        for layer in body.h
    )
    return Network(body.wte, body.wpe, blocks, body.ln_f, hf.lm_head.weight)


def _gpt_neox(hf: Any) -> Network:
    """GPT-NeoX and Pythia rotate q and k, and may run attention and the MLP side by side."""
    body = hf.gpt_neox
    blocks = tuple(
        Block(
            norm1=layer.input_layernorm,
            norm2=layer.post_attention_layernorm,
            maps={
                "qkv": layer.attention.query_key_value,
                "out": layer.attention.dense,
                "up": layer.mlp.dense_h_to_4h,
                "down": layer.mlp.dense_4h_to_h,
            },
            activation=_activation(hf.config.hidden_act, layer.mlp.act),
            d_head=layer.attention.head_size,
            scale=layer.attention.scaling,
            rotary=body.rotary_emb,
            parallel=hf.config.use_parallel_residual,
            interleaved=True,
        )
        for layer in body.layers
    )
    unembedding = hf.get_output_embeddings().weight
    return Network(body.embed_in, None, blocks, body.final_layer_norm, unembedding)


def _llama(hf: Any) -> Network:
    """Llama has a gated MLP. Qwen is alike, and may add a window and norms on q and k."""
    body = hf.model
    blocks = tuple(
        Block(
            norm1=layer.input_layernorm,
            norm2=layer.post_attention_layernorm,
            maps={
                "q": layer.self_attn.q_proj,
                "k": layer.self_attn.k_proj,
                "v": layer.self_attn.v_proj,
                "out": layer.self_attn.o_proj,
                "gate": layer.mlp.gate_proj,
                "up": layer.mlp.up_proj,
                "down": layer.mlp.down_proj,
            },
            activation=layer.mlp.act_fn,
            d_head=layer.self_attn.head_dim,
            scale=layer.self_attn.scaling,
            rotary=body.rotary_emb,
            window=getattr(layer.self_attn, "sliding_window", None),
            q_norm=getattr(layer.self_attn, "q_norm", unchanged),
            k_norm=getattr(layer.self_attn, "k_norm", unchanged),
        )
        for layer in body.layers
    )
    return Network(body.embed_tokens, None, blocks, body.norm, hf.lm_head.weight)


def _amended(network: Network, **changes: Any) -> Network:
    """Return `network` with the same changes made to every block."""
    blocks = tuple(replace(block, **changes) for block in network.blocks)
    return replace(network, blocks=blocks)


def _mistral(hf: Any) -> Network:
    """Mistral is Llama with a sliding window in every layer."""
    return _amended(_llama(hf), window=hf.config.sliding_window)


def _olmo(hf: Any) -> Network:
    """OLMo is laid out as Llama is, and may clip q, k and v."""
    return _amended(_llama(hf), clip=hf.config.clip_qkv)


def _gemma2(hf: Any) -> Network:
    """Gemma 2 also normalises what attention and the MLP write, and caps scores and logits."""
    network = _llama(hf)
    blocks = tuple(
        replace(
            block,
            norm2=layer.pre_feedforward_layernorm,
            after_attention=layer.post_attention_layernorm,
            after_mlp=layer.post_feedforward_layernorm,
            cap=hf.config.attn_logit_softcapping,
        )
        for block, layer in zip(network.blocks, hf.model.layers, strict=True)
    )
    return replace(network, blocks=blocks, cap=hf.config.final_logit_softcapping)


def _gemma3(hf: Any) -> Network:
    """Gemma 3 caps no scores, and its windowed layers rotate at another rate than the others."""
    network = _gemma2(hf)
    kinds = hf.config.layer_types
    rotary = {kind: functools.partial(hf.model.rotary_emb, layer_type=kind) for kind in kinds}
    blocks = tuple(
        replace(block, rotary=rotary[kind], cap=None)
        for block, kind in zip(network.blocks, kinds, strict=True)
    )
    return replace(network, blocks=blocks)


# The keys are the `model_type` of a transformers configuration.
FAMILIES: dict[str, Callable[[Any], Network]] = {
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _llama,
    "qwen3": _llama,
    "olmo": _olmo,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
}


def describe(hf: Any) -> Network | None:
    """Return a transformers model as a `Network`, or None if its family is not listed."""
    family = FAMILIES.get(hf.config.model_type)
    return family(hf) if family else None
