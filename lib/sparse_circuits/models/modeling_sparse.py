"""Gated attention for transformers. An exported model carries this file and `gates.py`.

The two files need only torch and transformers. `gates.py` defines the gates, and this file fits
them into a stock model. `SparseX` is transformers' class `X` with one of these in front of it:

1. `GatedConfig` selects the gated attention function, and tells clients the usable window.
2. `GatedModel` gives each attention layer an `edge_gate`.
3. `GatedAttention` hands that gate its inputs, and computes
   `gain * (open * softmax(scores)) @ values`.

A gate may need more of an earlier token than its key: its position, and a term of its own. These
travel as further columns of the key, so that transformers' caches keep and reorder them.
"""

import contextlib
import copy
import functools
import inspect
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from transformers.masking_utils import eager_mask

from .gates import GATES, HIDDEN, Gate

PREFIX = "Sparse"  # starts the name of a class
TYPE_PREFIX = "sparse_"  # starts a configuration's model_type
ATTENTION = "edge_gated"  # the attention function's name in transformers' registry
NOT_SCORED = -100  # the label that transformers' loss skips
STOCK_REFUSAL = (
    "this is a sparse model, and a stock class would leave out its gates. Load it with "
    "AutoModelForCausalLM.from_pretrained(..., trust_remote_code=True)."
)

logger = transformers.logging.get_logger("transformers.sparse")


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Switch autocast off, because rounded scores would open and close other attention edges."""
    with contextlib.ExitStack() as stack:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextlib.contextmanager
def weights_at_hand(gate: Any) -> Iterator[None]:
    """Fetch a gate's offloaded weights. accelerate does so by itself only for `forward`."""
    hook = getattr(gate, "_hf_hook", None)
    if hook is not None:
        hook.pre_forward(gate)
    try:
        yield
    finally:
        if hook is not None:
            hook.post_forward(gate, None)


def cache_argument(arguments: dict[str, Any]) -> str:
    """Return the name under which a call has its cache. It differs by family and by version."""
    return next((name for name in ("layer_past", "cache") if name in arguments), "past_key_values")


def by_name(method: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    """Return the positional arguments of a call to a class's `method`, by their names."""
    _self, *names = inspect.signature(method).parameters
    return dict(zip(names, args, strict=False))


class WithKeyColumns:
    """Stands in for a cache, or for none, and appends the gate's columns to each new key."""

    def __init__(self, cache: Any, positions: Tensor, key_term: Tensor | None) -> None:
        self.cache = cache
        self.positions = positions  # [batch or 1, pos]
        self.key_term = key_term  # [batch, pos, head]

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        """Return the keys and values of all tokens so far, each [batch, kv_head, pos, column]."""
        batch, kv_heads = keys.shape[:2]
        columns = [keys, self.positions[:, None, :, None].expand(batch, kv_heads, -1, 1)]
        if self.key_term is not None:
            # Several heads may share a key, and each of them has a column of its own.
            columns.append(self.key_term.unflatten(-1, (kv_heads, -1)).transpose(1, 2))
        keys = torch.cat([each.to(keys) for each in columns], -1)
        if self.cache is None:
            return keys, values

        layers = self.cache.layers
        earlier = layers[layer].keys if layer < len(layers) else None
        lacks_columns = earlier is not None and earlier.shape[3:] not in ((), keys.shape[3:])
        if lacks_columns or isinstance(self.cache, transformers.QuantizedCache):
            raise ValueError(
                "The gate of this sparse model keeps exact numbers of its own beside each cached "
                "key. So it cannot use a quantised cache, or one that was filled or allocated "
                "elsewhere, as in prefix tuning. Use an empty cache, or prompt tuning or LoRA."
            )
        return self.cache.update(keys, values, layer, *args, **kwargs)


class GatedAttention:
    """Goes in front of a family's attention class, whose `forward` calls back `attend`."""

    edge_gate: Gate
    stock: type

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        gate, positions = self.edge_gate, kwargs["position_ids"]
        with without_autocast():
            with weights_at_hand(gate):
                query_term = gate.query_term(hidden_states)  # [batch, pos, head], or None
                key_term = gate.key_term(hidden_states)  # [batch, pos, head], or None
            if gate.reads_positions or key_term is not None:
                name = cache_argument(kwargs)
                kwargs[name] = WithKeyColumns(kwargs.get(name), positions, key_term)
            kwargs |= {"query_term": query_term, "query_positions": positions}
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]

    def attend(
        self,
        query: Tensor,  # [batch, head, query, d_head]
        key: Tensor,  # [batch, kv_head, key, d_head + the gate's columns]
        value: Tensor,  # [batch, kv_head, key, d_head]
        attention_mask: Tensor | None,  # [batch, 1, query, key]
        *,
        scaling: float,
        query_term: Tensor | None,
        query_positions: Tensor,
        softcap: float | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return z [batch, query, head, d_head], and the pattern [batch, head, query, key]."""
        # Take the gate's columns off the keys.
        d_head = query.shape[-1]
        key_positions, key_term = None, None
        if key.shape[-1] > d_head:
            key_positions = key[:, 0, :, d_head].long()  # [batch, key]
        if key.shape[-1] > d_head + 1:
            key_term = key[..., d_head + 1 :].transpose(1, 2).flatten(2)  # [batch, key, head]

        # Score every query against the keys that it can see.
        heads_per_key = query.shape[1] // key.shape[1]
        key = key[..., :d_head].repeat_interleave(heads_per_key, 1)
        value = value.repeat_interleave(heads_per_key, 1)
        scores = query @ key.mT * scaling  # [batch, head, query, key]
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if attention_mask is None:
            visible = torch.ones_like(scores[0, 0], dtype=torch.bool)
            visible = visible.tril(key.shape[2] - query.shape[2])
        elif attention_mask.dtype == torch.bool:
            visible = attention_mask
        else:
            visible = attention_mask == 0
        scores = torch.where(visible, scores, HIDDEN)

        # Keep the attention weights of the open edges only.
        is_open = self.edge_gate(scores, query_term, key_term, query_positions, key_positions)
        with weights_at_hand(self.edge_gate):
            pattern = self.edge_gate.amplify(is_open * scores.softmax(-1)).to(value.dtype)
        return (pattern @ value).transpose(1, 2).contiguous(), pattern

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Tell pickle how to make this class again, since it cannot be found by its name."""
        return _blank_attention, (self.stock,), self.__getstate__()


def _blank_attention(stock: type) -> Any:
    return object.__new__(_subclass(GatedAttention, stock))


def _attend(layer: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Let the layer use its own code, so that exports of several releases can share a process."""
    return layer.attend(*args, **kwargs)


transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, eager_mask)


def attention_layers(model: nn.Module) -> list[Any]:
    """Return the attention module of each layer, in order."""
    return [module for module in model.modules() if type(module).__name__.endswith("Attention")]


def rotary_embeddings(model: nn.Module) -> list[Any]:
    """Return the modules that compute rotary position embeddings. GPT-2 has none."""
    return [module for module in model.modules() if "Rotary" in type(module).__name__]


def place_tokens(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Count positions without the padding, and refuse what the gates would get wrong.

    This hook runs before the model's body, which is the model without its unembedding.
    """
    if body.dtype.itemsize < 4:
        raise ValueError(
            f"The gates of this sparse model would open other attention edges in {body.dtype}, "
            'and change its predictions. Load it with dtype="float32".'
        )
    given = by_name(type(body).forward, args) | kwargs
    positions = given.get("position_ids")  # [batch or 1, pos]
    if positions is None:
        new = given.get("input_ids")
        if new is None:
            new = given["inputs_embeds"]
        mask, cache = given.get("attention_mask"), given.get(cache_argument(given))
        if isinstance(mask, Tensor) and mask.ndim == 2:
            positions = (mask.long().cumsum(-1) - 1).clamp(min=0)[:, -new.shape[1] :]
        else:
            seen = 0 if cache is None else cache.get_seq_length()
            positions = seen + torch.arange(new.shape[1], device=new.device)[None]
        kwargs = kwargs | {"position_ids": positions}

    # A dry run, such as nnsight's scan, has shapes and no values.
    has_values = not (positions.is_meta or isinstance(positions, FakeTensor))
    context = body.config.max_position_embeddings
    if has_values and (length := int(positions.max()) + 1) > context:
        raise ValueError(
            f"This sparse model takes {context} tokens, and this needs {length}. Use shorter "
            f"text, or load it with sparse_context=N, for N up to {body.config.sparse_window}. "
            "It may predict badly beyond the length that its gates were trained on."
        )
    return args, kwargs


class GatedConfig:
    """Goes in front of a family's configuration class, and adds three fields.

    - `sparse` names the gate, and records how the model was trained.
    - `sparse_context` is the longest input that the model takes, or None for the whole window.
    - `sparse_window` is the window of the dense architecture.

    Clients read the longest input from `max_position_embeddings`, so that follows the context.
    """

    sparse_window: int
    max_position_embeddings: int

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sparse_context":
            if not hasattr(self, "sparse_window"):
                self.sparse_window = self.max_position_embeddings
            self.max_position_embeddings = min(value or self.sparse_window, self.sparse_window)

    def validate(self: Any) -> None:
        """Check the settings against the architecture's window, which rotary settings refer to."""
        whole = copy.copy(self)
        whole.sparse_context = None
        self.stock.validate(whole)

    @property
    def _attn_implementation(self) -> str:
        return ATTENTION

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        """Ignore the choice. Any other function, such as "sdpa", would leave the gates out."""

    def to_diff_dict(self) -> dict[str, Any]:
        """Return the contents of config.json, with a field that stops every stock class.

        A class such as GPT2LMHeadModel would load the weights and drop the gates. It takes
        `transformers_weights` for the name of the weights' file, and so fails with this text.
        """
        settings = super().to_diff_dict()  # type: ignore[misc]
        return settings | {"transformers_weights": STOCK_REFUSAL}

    @property
    def transformers_weights(self) -> None:
        return None

    @transformers_weights.setter
    def transformers_weights(self, value: Any) -> None:
        """Ignore the field, which is there for stock classes only."""

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Save the configuration and the code, with the file that really defines the gates."""
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        shutil.copyfile(inspect.getfile(Gate), Path(save_directory, "gates.py"))


class ContextIsFull(transformers.StoppingCriteria):
    """Ends generation once the longest row has as many tokens as the model takes."""

    def __init__(self, context: int, uncounted: int) -> None:
        self.context = context
        self.uncounted = uncounted  # what to add to the width of the ids to get that row's length

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        is_full = input_ids.shape[1] + self.uncounted >= self.context
        if is_full:
            logger.warning_once(
                f"Generation stopped at {self.context} tokens, which is all that this sparse "
                "model takes. A larger sparse_context in from_pretrained lets it go on."
            )
        return torch.full((len(input_ids),), is_full, device=input_ids.device)


class GatedModel:
    """Goes in front of a family's causal language model."""

    _keep_in_fp32_modules_strict = ("edge_gate",)

    def __init__(self: Any, config: Any) -> None:
        name = config.sparse["gate"]
        if name not in GATES:
            raise ValueError(f"Unknown gate {name!r}. gates.py defines: {', '.join(GATES)}.")

        # Position embeddings depend on the architecture's window, whatever the context is.
        context, config.sparse_context = config.sparse_context, None
        super().__init__(config)  # type: ignore[call-arg]
        for rotary in rotary_embeddings(self):
            rotary.config = copy.copy(config)
        config.sparse_context = context

        bias = float(config.sparse["gate_bias"])
        for attention in attention_layers(self):
            attention.__class__ = _subclass(GatedAttention, attention.__class__)
            attention.edge_gate = GATES[name](config.num_attention_heads, config.hidden_size, bias)
        for linear in self.base_model.modules():  # training gives every linear map a bias
            if isinstance(linear, nn.Linear) and linear.bias is None:
                linear.bias = nn.Parameter(linear.weight.new_zeros(linear.out_features))
        self.base_model.register_forward_pre_hook(place_tokens, with_kwargs=True)

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        """Keep the gated function. It gives the attention weights, as "eager" does."""

    def _get_static_cache_init_shape(self) -> None:
        """Let a static cache take its shape from the first keys, which have the gate's columns."""

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Generate as transformers does, and stop at the end of the context at the latest."""
        given = by_name(self.stock.generate, args) | kwargs

        # Padding takes no room in the context. Embeddings take room, though they have no ids.
        uncounted = 0
        if (mask := given.get("attention_mask")) is not None and mask.ndim == 2:
            uncounted -= int((mask == 0).sum(-1).min())
        has_ids = given.get("inputs") is not None or given.get("input_ids") is not None
        if not has_ids and given.get("inputs_embeds") is not None:
            uncounted += given["inputs_embeds"].shape[1]

        criteria = transformers.StoppingCriteriaList(given.get("stopping_criteria") or [])
        criteria.append(ContextIsFull(self.config.max_position_embeddings, uncounted))
        return self.stock.generate(self, **given | {"stopping_criteria": criteria})


def _gated_forward(stock: Any) -> Callable[..., Any]:
    """Return a model's `forward`. It keeps the stock signature, which transformers inspects."""

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(stock.forward, args) | kwargs
        labels, mask = given.get("labels"), given.get("attention_mask")
        if labels is not None and isinstance(mask, Tensor) and mask.ndim == 2:
            # Score a token only if neither it nor the token that predicts it is padding.
            is_pad = (mask[:, -labels.shape[1] :] == 0).to(labels.device)  # [batch, pos]
            follows_pad = is_pad.roll(1, -1)  # wrong at position 0, which is never scored
            given["labels"] = labels.masked_fill(is_pad | follows_pad, NOT_SCORED)
        with without_autocast():
            return stock.forward(self, **given)

    return forward


@functools.cache
def _subclass(gated: type, stock: Any) -> type:
    """Return the class `SparseX`, which is `gated` in front of transformers' class `X`."""
    bases: tuple[type, ...] = (gated, stock)
    members: dict[str, Any] = {"__module__": __name__, "stock": stock}
    if gated is GatedConfig:
        members["model_type"] = TYPE_PREFIX + stock.model_type
        members["_auto_class"] = "AutoConfig"
    if gated is GatedModel:
        # Without this base, transformers would wrap the class in one that pickle cannot find.
        bases += (transformers.GenerationMixin,)
        members["config_class"] = _subclass(GatedConfig, stock.config_class)
        members["_auto_class"] = "AutoModelForCausalLM"
        members["forward"] = _gated_forward(stock)
    return type(PREFIX + stock.__name__, bases, members)


def __getattr__(name: str) -> type:
    """Make the classes that a configuration's `auto_map` names, such as SparseGPT2LMHeadModel."""
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    stock = getattr(transformers, name.removeprefix(PREFIX))
    return _subclass(GatedConfig if name.endswith("Config") else GatedModel, stock)
