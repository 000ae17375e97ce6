"""`load_model`: from a name, a folder or a transformers model to a checked `Model`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from ..core.gates import GATES, Gate
from ..support.checks import Count, Number, checked
from ..support.errors import InputError, check_choice
from ..support.runtime import (
    check_room,
    free_bytes,
    has_fast_bf16,
    own_bars,
    pick_device,
    pick_dtype,
    say,
)
from .adapter import load_adapter, read_card, trained_length
from .export import exported_tokenizer, is_exported, take_gates
from .families import describe
from .model import Model, check_same_tokens, sharing_weights
from .modeling_sparse import place_tokens
from .sources import (
    KNOWN,
    adapter_folder,
    base_of,
    explained_failures,
    fetch_weights,
    known,
    outline,
    resolve,
)

PLAIN_MODULES = (
    "torch.nn.modules.",
    "transformers.",
    "transformers_modules.",
    place_tokens.__module__,
)
NARROWEST = 512  # residual stream from which linear maps take most of the time
NOT_CAUSAL = "is not a causal language model: its tokens read later ones. Give one like GPT-2."


@torch.inference_mode(False)
@checked
def load_model(
    model: Any,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    base: Any = None,
    precision: Literal["auto", "fast", "exact"] = "exact",
    revision: str | None = None,
    context: Count | None = None,
    gate: str | None = None,
    gate_bias: Number | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a dense or a sparse model.

    `model` is a hub name, a folder, a shipped adapter such as "sparse-gpt2", a folder written by
    `sparsify` or `save_pretrained`, or a transformers model (with `tokenizer`), which is left
    unchanged. `base` gives an adapter its dense model, in any of those forms or already loaded.
    `revision` is a branch, tag or commit of a model on the hub. `context` is the longest prompt
    that the model takes, which for a sparse one is otherwise the length that it was trained on.
    `gate="paper"` is for plain weights that were trained with the paper's gate. It opens an
    attention edge where the score plus `gate_bias`, by default 0, is above 0.
    `precision="fast"` patches heads by differences in bfloat16; "auto" does so where it pays.
    """
    options = {
        "tokenizer": tokenizer,
        "device": pick_device(device),
        "dtype": pick_dtype(dtype),
        "trust_remote_code": trust_remote_code,
    }
    if gate is not None:
        check_choice("gate", gate, GATES)
    folder = adapter_folder(model)
    if revision is not None and (folder or not isinstance(model, str) or Path(model).is_dir()):
        raise InputError("revision= goes with a model's name on the hub. Leave it out.")
    if folder is None:
        if base is not None:
            raise InputError(f"base= goes with an adapter, and {model} is not one. Leave it out.")
        loaded = _whole(model, revision, **options)
        if revision not in (None, "main"):
            loaded = replace(loaded, name=f"{loaded.name} at {revision}")
    else:
        loaded = _adapted(model, folder, _base(base, folder, device, dtype, options))
    loaded = _gated(loaded, gate, gate_bias)
    if context is not None:
        loaded.check_window(context)
    say(f"Loaded {loaded.name} on {loaded.device}.")
    chosen = _precision(loaded, precision)
    return replace(loaded, context=context or loaded.context, precision=chosen)


def _precision(model: Model, asked: str) -> str:
    if not model.is_fast or model.network.dtype != torch.float32:
        if asked == "fast":
            raise InputError(
                'precision="fast" is for a model on the fast path, in float32 or bfloat16. Leave '
                "it out."
            )
        return "exact"
    copy = model.flops_per_token * (model._hf.dtype == torch.float32)  # two bytes for each weight
    if asked == "fast":
        check_room("A copy in bfloat16", copy, model.device, 'Use precision="exact".')
    if asked != "auto":
        return asked
    # In a sparse model, repeating the runs near a gate's edge eats the gain.
    pays = has_fast_bf16(model.device) and model.network.width >= NARROWEST and not model.is_sparse
    return "fast" if pays and 2 * copy <= free_bytes(model.device) else "exact"


def _base(base: Any, adapter: Path, device: Any, dtype: Any, options: dict[str, Any]) -> Model:
    """An adapter's dense model, whose modules the adapter may then change."""
    if isinstance(base, Model):
        check_loaded_as(base, device, dtype)
        if options["tokenizer"] not in (None, base.tokenizer):
            raise InputError(f"{base.name} brings its own tokenizer. Leave tokenizer= out.")
        maps = [linear for block in base.stored.blocks for linear in block.maps.values()]
        needed = sum(weights.nbytes for linear in maps for weights in linear.parameters())
        check_room(f"A sparse model beside {base.name}", needed, base.device)
        hf = sharing_weights(base._hf)
        dense = replace(base, _hf=hf, _network=describe(hf))
    else:
        where = base_of(adapter) if base is None else (base, None)
        base = dense = _gated(_whole(*where, **options), None, None)
    if base.is_sparse:
        raise InputError(f"{base.name} is already sparse. Give its dense model as the base.")
    return dense


def _adapted(given: Any, folder: Path, dense: Model) -> Model:
    card, network = read_card(folder), load_adapter(folder, dense.stored).merged(dense.stored)
    is_namesake = KNOWN.get(dense.source, {}).get("sparse") == given
    name = f"Sparse {dense.name}" + ("" if is_namesake else f" ({folder.resolve().name})")
    context = trained_length(card)
    return replace(dense, name=name, _network=network, card=card, folder=folder, context=context)


def _gated(model: Model, gate: str | None, bias: float | None) -> Model:
    """`model` with the paper's gate, if it is asked for or if its weights are known to need it."""
    if model.is_sparse:
        if gate or bias is not None:
            raise InputError(f"{model.name} brings its own gate. Leave gate= and gate_bias= out.")
        return model
    gate = gate or known(model.source or model._hf.name_or_path).get("gate")
    if not gate:
        if bias is not None:
            raise InputError("gate_bias= goes with gate=. Give both, or neither.")
        return model
    network = model.stored
    gates = [GATES[gate](network.shape[1], network.width, float(bias or 0)) for _ in network.blocks]
    if gates[0].state_dict():
        raise InputError(
            f"The {gate} gate has learned weights, which {model.name} lacks. Train them with "
            "sparsify, or choose a gate that has none."
        )
    name = model.name if "sparse" in model.name.lower() else f"Sparse {model.name}"
    return replace(model, name=name, _network=network.with_gates(gates))


def check_loaded_as(model: Model, device: Any, dtype: Any) -> None:
    """Refuse a device or dtype that a model which is already loaded does not have."""
    place = (
        model.device
        if device in (None, "auto")
        else torch.ones(1, device=pick_device(device)).device
    )
    if place != model.device or (dtype and pick_dtype(dtype) != model._hf.dtype):
        raise InputError(
            f"{model.name} is already loaded, as {model._hf.dtype} on {model.device}. Give device= "
            "and dtype= to the load_model call that loads it, or leave them out."
        )


def _alteration(module: Any, is_root: bool) -> str:
    """What makes a module compute something that its plain weights do not show, if anything."""
    home = type(module).__module__
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    hooks = [hook for hook in hooks if getattr(hook, "__name__", "") != place_tokens.__name__]
    if hasattr(module, "_hf_hook") or any(p.is_meta for p in module.parameters(False)):
        return "has weights that are offloaded or on several devices. Load it without device_map"
    if home.startswith("peft"):
        return "has an unmerged peft adapter. Merge it with merge_and_unload"
    if any(not str(getattr(h, "__module__", "")).startswith("transformers.") for h in hooks):
        return "has a forward hook. Remove it"
    is_plain = is_root or home.startswith(PLAIN_MODULES) or isinstance(module, Gate)
    if "forward" in vars(module) or not is_plain:
        return f"has a replaced or quantised {type(module).__name__}. Load the plain model"
    return ""


def _check_config(name: str, config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{name} is quantised, and analyses need plain weights. Give the original."
        )
    if config.is_encoder_decoder:
        raise InputError(f"{name} {NOT_CAUSAL}")


def _check_plain(hf: Any) -> None:
    for name, module in hf.named_modules():
        if problem := _alteration(module, is_root=not name):
            raise InputError(
                f"At {name or 'its top'}, the model {problem}, or analyses would miss that."
            )


def load_pair(dense: str, sparse: str, **options: Any) -> tuple[Model, Model]:
    """Two models with one tokenizer. An adapter of the first shares its embeddings."""
    first, adapter = load_model(dense, **options), adapter_folder(sparse)
    same = [(first.source, first.revision), (first.source, None)]
    shares = adapter and not first.is_sparse and base_of(adapter) in same
    second = load_model(sparse, base=first if shares else None, **options)
    check_same_tokens(first, second)
    return first, replace(second, name=f"{first.name} (2)") if first.name == second.name else second


def _whole(
    model: Any,
    revision: str | None,
    *,
    tokenizer: Any,
    device: Any,
    dtype: Any,
    trust_remote_code: Any,
) -> Model:
    """A model that is no adapter."""
    source = None
    if isinstance(model, str | os.PathLike):
        source, revision = resolve(model, revision)
        where: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        empty = outline(source, **where)
        _check_config(source, empty.config)
        check_room(source, sum(p.numel() for p in empty.parameters()) * dtype.itemsize, device)
        where["revision"] = revision = fetch_weights(source, revision, empty.config)
        is_ours = is_exported(empty.config.to_dict(), source)
        with explained_failures(source), own_bars():
            cls = type(empty) if is_ours else transformers.AutoModelForCausalLM
            hf, report = cls.from_pretrained(
                source,
                dtype=dtype,
                device_map=device,  # so that a large model never lies whole in the host's memory
                use_safetensors=True,
                use_kernels=False,  # or transformers may swap layers for code from the hub
                output_loading_info=True,
                **where,
            )
            if tokenizer is None and is_ours:
                tokenizer = exported_tokenizer(source, revision)
            elif tokenizer is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    source, config=empty.config, **where
                )
        if report["missing_keys"]:
            raise InputError(
                f"{source} has no weights for {min(report['missing_keys'])}, which would stay "
                "random. Give a complete causal language model."
            )
        if is_ours and report["unexpected_keys"]:
            raise InputError(f"The configuration of {source} does not fit its weights. Restore it.")
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{source} has no tokenizer files. Add them, or pass tokenizer=.")
    elif not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise InputError(
            f"Cannot load a {type(model).__name__}. Give a hub name, a folder, or a transformers "
            "causal language model (merge any peft adapter first)."
        )
    elif tokenizer is None:
        raise InputError("A transformers model needs its tokenizer: pass tokenizer= as well.")
    else:
        _check_config("This model", model.config)
        _check_plain(model)
        hf = sharing_weights(model)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise InputError(f"tokenizer={tokenizer!r:.60} is not one. Give a transformers tokenizer.")

    gates, record = take_gates(hf) if is_exported(hf.config.to_dict(), "This model") else ([], {})
    if getattr(hf.config, "attn_logit_softcapping", None):
        hf.set_attn_implementation("eager")  # the fused kernel leaves the cap out
    hf = hf.eval().requires_grad_(False).to(device)
    for parameter in hf.parameters():  # not hf.to(dtype), which would round the rotary buffers
        parameter.data = parameter.data.to(dtype)
    name = Path(hf.name_or_path).name or hf.config.model_type
    name = record.get("name") or known(source or "").get("label", name)
    loaded = Model(name, tokenizer, hf, describe(hf), source, revision)
    loaded.check_finite(*hf.parameters())
    if loaded.is_fast and not loaded.agrees_with(lambda ids: hf(ids).logits):
        loaded = replace(loaded, _network=None)
    if gates:
        network, card = loaded.stored.with_gates(gates), record["card"] or {}
        return replace(loaded, _network=network, card=card, context=record["context"])
    if not loaded.is_fast:
        if not loaded.is_causal():
            raise InputError(f"{name} {NOT_CAUSAL}")
        say(
            f"The fast path cannot run {name}; head patching will use TransformerLens, more slowly."
        )
        return loaded.in_float32()
    return loaded
