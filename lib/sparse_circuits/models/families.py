"""Where each model family keeps the parts of a `Network`. A new family is one function here."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from ..core.block import Block, Function, unchanged
from ..core.network import Network


def _activation(name: str, module: Function) -> Function:
    """transformers spells the tanh GELU out in several steps, and torch has it as one."""
    is_tanh = name in ("gelu_new", "gelu_fast")
    return functools.partial(F.gelu, approximate="tanh") if is_tanh else module


def _gpt2(hf: Any) -> Network:
    body = hf.transformer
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
            _activation(hf.config.activation_function, layer.mlp.act),
            layer.attn.head_dim,
            layer.attn.scaling,
        )
        for layer in body.h
    )
    return Network(body.wte, body.wpe, blocks, body.ln_f, hf.lm_head.weight)


def _gpt_neox(hf: Any) -> Network:
    body = hf.gpt_neox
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
            _activation(hf.config.hidden_act, layer.mlp.act),
            layer.attention.head_size,
            layer.attention.scaling,
            body.rotary_emb,
            parallel=hf.config.use_parallel_residual,
            interleaved=True,
        )
        for layer in body.layers
    )
    unembedding = hf.get_output_embeddings().weight
    return Network(body.embed_in, None, blocks, body.final_layer_norm, unembedding)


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
            layer.self_attn.scaling,
            body.rotary_emb,
            window=getattr(layer.self_attn, "sliding_window", None),
            q_norm=getattr(layer.self_attn, "q_norm", unchanged),
            k_norm=getattr(layer.self_attn, "k_norm", unchanged),
        )
        for layer in body.layers
    )
    return Network(body.embed_tokens, None, blocks, body.norm, hf.lm_head.weight)


def _amended(network: Network, **changes: Any) -> Network:
    return replace(network, blocks=tuple(replace(block, **changes) for block in network.blocks))


def _mistral(hf: Any) -> Network:
    return _amended(_llama(hf), window=hf.config.sliding_window)


def _olmo(hf: Any) -> Network:
    return _amended(_llama(hf), clip=hf.config.clip_qkv)


def _gemma2(hf: Any) -> Network:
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
    """Its windowed layers rotate at another rate than the others, and no score is capped."""
    network, kinds = _gemma2(hf), hf.config.layer_types
    rotary = {kind: functools.partial(hf.model.rotary_emb, layer_type=kind) for kind in kinds}
    pairs = zip(network.blocks, kinds, strict=True)
    return replace(network, blocks=tuple(replace(b, rotary=rotary[k], cap=None) for b, k in pairs))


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
    """The fast path's view of a transformers model, or None if it has none."""
    family = FAMILIES.get(hf.config.model_type)
    return family(hf) if family else None
