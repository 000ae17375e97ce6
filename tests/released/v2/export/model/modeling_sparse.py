"""Gated attention for transformers. An exported model carries this file, which stands alone.

`SparseX` is transformers' class `X`, a model or its configuration, with a gate in each layer. A
gate gives every query-key pair a logit g. The pair is open where g > 0, and a head's output is
`gain * (open * softmax(scores)) @ values`, not renormalised.

    paper gate:   g = score + bias
    budget gate:  g = |alpha| * (log softmax(scores) + b + u.x_query + v.x_key + c * [key is first])

A key's terms travel as further columns of that key, so that transformers' caches keep them.
"""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

PREFIX, TYPE_PREFIX = "Sparse", "sparse_"  # of a class's name, and of its model_type
ATTENTION = "gated"  # the attention function's name in transformers' register


class Gate(nn.Module):
    """Its output is 1 for an open pair and 0 for a closed one: [batch, head, query, key]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.is_learned = config.sparse["gate"] == "budget"
        self.offset = config.sparse["gate_bias"]
        heads = config.num_attention_heads
        shapes: dict[str, Any] = dict.fromkeys(["alpha", "b", "c", "gain"], (heads, 1, 1))
        shapes |= dict.fromkeys(["u", "v"], (heads, config.hidden_size))
        for name, shape in shapes.items() if self.is_learned else ():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def terms(self: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """What each token adds to g as a query, and as a key: [batch, head, pos]."""
        x, is_first = x.to(self.u.dtype), (positions == 0)[:, None]
        return (x @ self.u.T).mT, (x @ self.v.T).mT + self.c[..., 0] * is_first

    def forward(self: Any, scores: Tensor, query_term: Tensor, key_term: Tensor) -> Tensor:
        if not self.is_learned:
            return (scores + self.offset > 0).to(scores.dtype)
        log_p = scores.log_softmax(-1) + query_term[..., :, None] + key_term[..., None, :]
        return (self.alpha.abs() * (log_p + self.b) > 0).to(scores.dtype)


class WithKeyTerms:
    """Stands in for a cache, or for none, and appends the gate's terms to each new key."""

    def __init__(self, cache: Any, key_term: Tensor) -> None:
        self.cache, self.key_term = cache, key_term

    def update(self, keys: Tensor, values: Tensor, *where: Any, **options: Any) -> Any:
        columns = self.key_term.unflatten(1, (keys.shape[1], -1)).mT  # heads may share a key
        both = torch.cat([keys, columns.to(keys.dtype)], -1), values
        return both if self.cache is None else self.cache.update(*both, *where, **options)


def gated_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    softcap: float | None = None,
    query_term: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Inputs are [batch, head, pos, d]. Gives z [batch, pos, head, d], and the gated pattern."""
    gate, d_head, sharing = module.edge_gate, query.shape[-1], query.shape[1] // key.shape[1]
    key, key_term = key[..., :d_head], key[..., d_head:].mT.flatten(1, 2)
    key, value = (x.repeat_interleave(sharing, 1) for x in (key, value))
    exact = torch.promote_types(query.dtype, torch.float32)  # rounded scores would tip gates
    scores = query.to(exact) @ key.to(exact).mT * scaling
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if attention_mask is None:
        visible = torch.ones_like(scores[0, 0], dtype=torch.bool)
        visible = visible.tril(key.shape[2] - query.shape[2])
    else:
        visible = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
    scores = torch.where(visible, scores, -1e30)
    pattern = gate(scores, query_term, key_term) * scores.softmax(-1)
    pattern = (gate.gain * pattern if gate.is_learned else pattern).to(value.dtype)
    return (pattern @ value).transpose(1, 2).contiguous(), pattern


transformers.AttentionInterface.register(ATTENTION, gated_attention)
transformers.AttentionMaskInterface.register(ATTENTION, eager_mask)


def cache_argument(kwargs: dict[str, Any]) -> str:
    """The name under which a call has its cache. It differs by family, and by version."""
    return next((name for name in ("layer_past", "cache") if name in kwargs), "past_key_values")


class GatedAttention:
    """Goes in front of a family's attention class, and hands the gate its input."""

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.edge_gate.is_learned:
            query_term, key_term = self.edge_gate.terms(hidden_states, kwargs["position_ids"])
            cache = cache_argument(kwargs)
            kwargs |= {cache: WithKeyTerms(kwargs.get(cache), key_term), "query_term": query_term}
        return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]


def place_tokens(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Count positions without the padding, and refuse those that the model does not take."""
    if (positions := kwargs.get("position_ids")) is None:
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        new = next(x for x in given if x is not None)
        mask, cache = kwargs.get("attention_mask"), kwargs.get(cache_argument(kwargs))
        if isinstance(mask, Tensor) and mask.ndim == 2:
            positions = (mask.long().cumsum(-1) - 1).clamp(min=0)[:, -new.shape[1] :]
        else:
            seen = 0 if cache is None else cache.get_seq_length()
            positions = seen + torch.arange(new.shape[1], device=new.device)[None]
    context = body.config.sparse_context
    if context and not positions.is_meta and (length := int(positions.max()) + 1) > context:
        raise ValueError(
            f"This sparse model takes {context} tokens, and may predict badly beyond. To go on to "
            f"{length} or more, load it with sparse_context=N."
        )
    return args, kwargs | {"position_ids": positions}


def attention_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("Attention")]


class GatedConfig:
    """`sparse` describes the gate, and `sparse_context` is the longest input."""

    @property
    def _attn_implementation(self) -> str:
        return ATTENTION

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        """Any other function, such as "eager" or "sdpa", would leave the gates out."""


class GatedModel:
    _keep_in_fp32_modules_strict = ("edge_gate",)

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        for attention in attention_layers(self):
            attention.__class__ = _subclass(GatedAttention, attention.__class__)
            attention.edge_gate = Gate(config)
        for linear in self.base_model.modules():  # training gives every map a bias
            if isinstance(linear, nn.Linear) and linear.bias is None:
                linear.bias = nn.Parameter(linear.weight.new_zeros(linear.out_features))
        self.base_model.register_forward_pre_hook(place_tokens, with_kwargs=True)

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        """The gated function stays. It gives the attention weights, as "eager" does."""


@functools.cache
def _subclass(gated: type, stock: Any) -> type:
    members: dict[str, Any] = {"__module__": __name__, "stock": stock}
    if gated is GatedConfig:
        members |= {"model_type": TYPE_PREFIX + stock.model_type, "_auto_class": "AutoConfig"}
    if gated is GatedModel:
        members["config_class"] = _subclass(GatedConfig, stock.config_class)
        members["_auto_class"] = "AutoModelForCausalLM"
    return type(PREFIX + stock.__name__, (gated, stock), members)


def __getattr__(name: str) -> type:
    """The classes that a configuration's `auto_map` names, such as SparseGPT2LMHeadModel."""
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    stock = getattr(transformers, name.removeprefix(PREFIX))
    return _subclass(GatedConfig if name.endswith("Config") else GatedModel, stock)
