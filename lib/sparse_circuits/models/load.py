"""`load_model` turns a name, a folder or a transformers model into a checked `Model`.

1. It loads a whole transformers model. For an adapter, that is the adapter's dense base.
2. It describes that model as a `Network`, the library's own forward pass or "fast path", and checks
   that the two give the same logits.
3. It adds the gates of an adapter, of an export, or of the argument `gate`.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from ..core.gates import GATES, Gate
from ..support.checks import Count, Number
from ..support.errors import InputError, check_choice
from ..support.runtime import (
    check_room,
    own_bars,
    pick_device,
    pick_dtype,
    public,
    say,
)
from .adapter import load_adapter, read_card, trained_length
from .export import exported_tokenizer, is_exported, take_gates
from .families import describe
from .kernels import bfloat16_pays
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

# A module from any other package may compute something that the fast path does not know of.
PLAIN_MODULES = (
    "torch.nn.modules.",
    "transformers.",
    "transformers_modules.",
    place_tokens.__module__,
)
NOT_CAUSAL = "is not a causal language model: its tokens read later ones. Give one like GPT-2."


@dataclass(frozen=True)
class _Options:
    """The arguments of `load_model` that say how to load a whole transformers model."""

    tokenizer: Any
    device: torch.device
    dtype: torch.dtype
    trust_remote_code: bool


@public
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
    """Load a dense or a sparse model, ready for every analysis.

    Args:
        model: What to load. It may be a name on the Hugging Face hub, such as "gpt2", or a sparse
            model that ships with the library, such as "sparse-gpt2". It may be a folder with a
            transformers model, or one that `sparsify` or `save_pretrained` wrote. It may also be
            a transformers model in memory, which is left unchanged.
        tokenizer: A transformers tokenizer. A model in memory needs one, and any other model
            brings its own.
        device: Where the model runs, such as "cpu" or "cuda". By default, a GPU if there is one.
        dtype: How the weights are stored: "float32" (the default), "bfloat16" or "float64".
            Analyses compute in at least float32.
        base: The dense model of an adapter, which is what `sparsify` writes. Give it in any form
            that `model` takes, or as a loaded `Model`. By default, it is the one that the adapter
            was trained on.
        precision: "exact" patches heads in full precision. "fast" computes the changes that a patch
            makes in bfloat16, if the model is dense and that saves time. It refuses a model in
            float64, or of a family that our forward pass cannot run. "auto" is like "fast", but
            leaves such a model exact.
        revision: A branch, tag or commit of a model on the hub.
        context: The most tokens that a prompt may have. By default, this is a dense model's
            window, or the length that a sparse model was trained on.
        gate: For a checkpoint that was trained with a gate elsewhere, and so looks dense: the
            gate's name. "paper" is that of Draye and others. It must be a gate without learned
            weights. A folder from `sparsify` or `save_pretrained` brings its own gate.
        gate_bias: The bias of that gate, by default 0. The paper's gate opens an attention edge
            where the attention score, before the softmax, plus this bias is above 0.
        trust_remote_code: Whether transformers may run code that comes with the model. The code
            in a folder from `save_pretrained` is never run.

    Returns:
        A `Model`. Give it to `run`, `trace`, `load_task` or any other analysis.

    Example:
        >>> dense = sc.load_model("gpt2")
        >>> sparse = sc.load_model("sparse-gpt2", base=dense)
        >>> sparse.generate("When Mary and John went to the store, John gave a drink to", 1)
    """
    options = _Options(tokenizer, pick_device(device), pick_dtype(dtype), trust_remote_code)
    if gate is not None:
        check_choice("gate", gate, GATES)
    folder = adapter_folder(model)
    is_hub_name = folder is None and isinstance(model, str) and not Path(model).is_dir()
    if revision is not None and not is_hub_name:
        raise InputError("revision= goes with a model's name on the hub. Leave it out.")

    if folder is None:
        if base is not None:
            raise InputError(f"base= goes with an adapter, and {model} is not one. Leave it out.")
        loaded = _whole(model, revision, options)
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
    """Return "fast" if it was allowed and saves time, and otherwise "exact"."""
    if not model.is_fast or model.network.dtype != torch.float32:
        if asked == "fast":
            raise InputError(
                'precision="fast" is for a model on the fast path, in float32 or bfloat16. Leave '
                "it out."
            )
        return "exact"
    # Rounding can tip a sparse model's gates, and then it is no small error.
    pays = asked != "exact" and not model.is_sparse and bfloat16_pays(model.network)
    return "fast" if pays else "exact"


def _base(base: Any, adapter: Path, device: Any, dtype: Any, options: _Options) -> Model:
    """Return an adapter's dense model, with modules that the adapter is free to change.

    `device` and `dtype` are as the user gave them, and so may be None.
    """
    if isinstance(base, Model):
        check_loaded_as(base, device, dtype)
        if options.tokenizer not in (None, base.tokenizer):
            raise InputError(f"{base.name} brings its own tokenizer. Leave tokenizer= out.")
        maps = [linear for block in base.stored.blocks for linear in block.maps.values()]
        needed = sum(weights.nbytes for linear in maps for weights in linear.parameters())
        check_room(f"A sparse model beside {base.name}", needed, base.device)
        hf = sharing_weights(base._hf)
        dense = replace(base, _hf=hf, _network=describe(hf))
    else:
        source, revision = base_of(adapter) if base is None else (base, None)
        base = dense = _gated(_whole(source, revision, options), gate=None, bias=None)
    if base.is_sparse:
        raise InputError(f"{base.name} is already sparse. Give its dense model as the base.")
    return dense


def _adapted(given: Any, folder: Path, dense: Model) -> Model:
    """Merge the adapter in `folder` into `dense`. `given` is what the user called the adapter."""
    card = read_card(folder)
    network = load_adapter(folder, dense.stored).merged(dense.stored)
    name = f"Sparse {dense.name}"
    is_shipped_namesake = KNOWN.get(dense.source, {}).get("sparse") == given
    if not is_shipped_namesake:
        name += f" ({folder.resolve().name})"
    context = trained_length(card)
    return replace(dense, name=name, _network=network, card=card, folder=folder, context=context)


def _gated(model: Model, gate: str | None, bias: float | None) -> Model:
    """Add a gate to plain weights, if it is asked for or if they are known to need one."""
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
    place = model.device
    if device not in (None, "auto"):
        place = torch.ones(1, device=pick_device(device)).device  # this turns "cuda" into "cuda:0"
    if place != model.device or (dtype and pick_dtype(dtype) != model._hf.dtype):
        raise InputError(
            f"{model.name} is already loaded, as {model._hf.dtype} on {model.device}. Give device= "
            "and dtype= to the load_model call that loads it, or leave them out."
        )


def _alteration(module: Any, is_root: bool) -> str:
    """Return why a module computes more than its weights show, and the way out, if it does."""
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
    """Refuse a quantised model, or an encoder-decoder."""
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{name} is quantised, and analyses need plain weights. Give the original."
        )
    if config.is_encoder_decoder:
        raise InputError(f"{name} {NOT_CAUSAL}")


def _check_plain(hf: Any) -> None:
    """Refuse a model with hooks, offloaded weights or replaced modules."""
    for name, module in hf.named_modules():
        if problem := _alteration(module, is_root=not name):
            raise InputError(
                f"At {name or 'its top'}, the model {problem}, or analyses would miss that."
            )


def load_pair(dense: str, sparse: str, **options: Any) -> tuple[Model, Model]:
    """Load two models that have the same tokens. `options` are those of `load_model`.

    If the second is an adapter of the first, the two share their embeddings' memory.
    """
    first = load_model(dense, **options)
    adapter = adapter_folder(sparse)
    base = None
    names_of_first = [(first.source, first.revision), (first.source, None)]
    if adapter and not first.is_sparse and base_of(adapter) in names_of_first:
        base = first
    second = load_model(sparse, base=base, **options)
    check_same_tokens(first, second)
    if second.name == first.name:
        second = replace(second, name=f"{first.name} (2)")
    return first, second


def _read(source: str, revision: str | None, options: _Options) -> tuple[Any, Any, str | None]:
    """Read a hub model or a folder. Return the transformers model, its tokenizer and its commit."""
    # Refuse what the configuration alone rules out, before any weights are downloaded.
    empty = outline(source, revision, options.trust_remote_code)
    _check_config(source, empty.config)
    needed = sum(weights.numel() for weights in empty.parameters()) * options.dtype.itemsize
    check_room(source, needed, options.device)
    commit = fetch_weights(source, revision, empty.config)

    # An export is read with the library's own classes, so that its code never runs.
    is_export = is_exported(empty.config.to_dict(), source)
    cls = type(empty) if is_export else transformers.AutoModelForCausalLM
    tokenizer = options.tokenizer
    with explained_failures(source), own_bars():
        hf, report = cls.from_pretrained(
            source,
            revision=commit,
            trust_remote_code=options.trust_remote_code,
            dtype=options.dtype,
            device_map=options.device,  # a large model then never lies whole in the host's memory
            use_safetensors=True,
            use_kernels=False,  # otherwise transformers may swap layers for code from the hub
            output_loading_info=True,
        )
        if tokenizer is None and is_export:
            tokenizer = exported_tokenizer(source, commit)
        elif tokenizer is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source,
                config=empty.config,
                revision=commit,
                trust_remote_code=options.trust_remote_code,
            )

    if report["missing_keys"]:
        raise InputError(
            f"{source} has no weights for {min(report['missing_keys'])}, which would stay "
            "random. Give a complete causal language model."
        )
    if is_export and report["unexpected_keys"]:
        raise InputError(f"The configuration of {source} does not fit its weights. Restore it.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source} has no tokenizer files. Add them, or pass tokenizer=.")
    return hf, tokenizer, commit


def _borrow(model: Any, tokenizer: Any) -> Any:
    """Check a user's transformers model, and return a copy that shares its weights."""
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise InputError(
            f"Cannot load a {type(model).__name__}. Give a hub name, a folder, or a transformers "
            "causal language model (merge any peft adapter first)."
        )
    if tokenizer is None:
        raise InputError("A transformers model needs its tokenizer: pass tokenizer= as well.")
    _check_config("This model", model.config)
    _check_plain(model)
    return sharing_weights(model)


def _whole(model: Any, revision: str | None, options: _Options) -> Model:
    """Load a model that has all of its weights: a dense model or an export, but no adapter."""
    source = None
    if isinstance(model, str | os.PathLike):
        source, revision = resolve(model, revision)
        hf, tokenizer, revision = _read(source, revision, options)
    else:
        hf, tokenizer = _borrow(model, options.tokenizer), options.tokenizer
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise InputError(f"tokenizer={tokenizer!r:.60} is not one. Give a transformers tokenizer.")

    # Make it a frozen stock model. An export's gates are set aside until the checks are done.
    gates: list[Gate] = []
    record: dict[str, Any] = {}
    if is_exported(hf.config.to_dict(), "This model"):
        gates, record = take_gates(hf)
    if getattr(hf.config, "attn_logit_softcapping", None):
        hf.set_attn_implementation("eager")  # the fused kernel leaves the cap out
    hf = hf.eval().requires_grad_(False).to(options.device)
    for parameter in hf.parameters():  # hf.to(dtype) would also round the rotary buffers
        parameter.data = parameter.data.to(options.dtype)

    # Keep the fast path only if it gives the logits that transformers gives.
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
