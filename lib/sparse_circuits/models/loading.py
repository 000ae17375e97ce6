"""`load_model`: from a name, a folder or a transformers model to a checked `Model`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import InputError
from ..progress import say
from .adapters import load_adapter, read_card
from .families import describe
from .hardware import check_room, pick_device, pick_dtype
from .model import Model, check_same_tokens, sharing_weights
from .sources import KNOWN, adapter_folder, base_of, explained_failures, outline, resolve


def load_model(
    model: Any,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    base: Any = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a dense or a sparse model.

    `model` is a hub name, a folder, a shipped adapter such as "sparse-gpt2", a folder written by
    `sparsify`, or a transformers model (with `tokenizer`), which is left unchanged. `base` gives
    an adapter its dense model, in any of those forms or already loaded, in place of its card's.
    """
    options = {
        "tokenizer": tokenizer,
        "device": pick_device(device),
        "dtype": pick_dtype(dtype),
        "trust_remote_code": trust_remote_code,
    }
    folder = adapter_folder(model)
    if folder is None:
        if base is not None:
            raise InputError(f"base= goes with an adapter, and {model} is not one. Leave it out.")
        loaded = _dense(model, None, **options)
    else:
        card = read_card(folder)
        if base is None:
            dense = _dense(*base_of(folder), **options)
        elif not isinstance(base, Model):
            dense = _dense(base, None, **options)
        elif base.is_sparse:
            raise InputError(f"{base.name} is already sparse. Give its dense model as the base.")
        else:
            hf = sharing_weights(base._hf)
            dense = replace(base, _hf=hf, _network=base._network and describe(hf))
        network = load_adapter(folder, dense.network).merged(dense.network)
        loaded = replace(dense, name=f"Sparse {dense.name}", _network=network, card=card)
    say(f"Loaded {loaded.name} on {loaded.device}.")
    return loaded


def load_pair(dense: str, sparse: str, device: str, dtype: str = "float32") -> tuple[Model, Model]:
    """Two models with one tokenizer. An adapter of the first shares its embeddings."""
    first, adapter = load_model(dense, device=device, dtype=dtype), adapter_folder(sparse)
    shares = adapter and not first.is_sparse and base_of(adapter) == (first.source, first.revision)
    second = load_model(sparse, device=device, dtype=dtype, base=first if shares else None)
    check_same_tokens(first, second)
    return first, second


def _dense(
    model: Any,
    revision: str | None,
    *,
    tokenizer: Any,
    device: Any,
    dtype: Any,
    trust_remote_code: Any,
) -> Model:
    source = None
    if isinstance(model, str | os.PathLike):
        source, revision = resolve(model, revision)
        where: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        transformers.logging.disable_progress_bar()
        weights = sum(p.numel() for p in outline(source, **where).parameters()) * dtype.itemsize
        check_room(source, weights, device)
        with explained_failures(source):
            hf, report = transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype=dtype, use_safetensors=True, output_loading_info=True, **where
            )
            if tokenizer is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
        if report["missing_keys"]:
            raise InputError(
                f"{source} has no weights for {min(report['missing_keys'])}, which would stay "
                "random. Give a complete causal language model."
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{source} has no tokenizer files. Add them, or pass tokenizer=.")
        revision = revision or getattr(hf.config, "_commit_hash", None)
    elif not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise InputError(
            f"Cannot load a {type(model).__name__}. Give a hub name, a folder, or a transformers "
            "causal language model (merge any peft adapter first)."
        )
    elif tokenizer is None:
        raise InputError("A transformers model needs its tokenizer: pass tokenizer= as well.")
    else:
        hf = sharing_weights(model)

    hf = hf.eval().requires_grad_(False).to(device)
    for parameter in hf.parameters():  # not hf.to(dtype), which would round the rotary buffers
        parameter.data = parameter.data.to(dtype)
    name = Path(hf.name_or_path).name or hf.config.model_type
    name = KNOWN.get(source, {}).get("label", name)
    loaded = Model(name, tokenizer, hf, describe(hf), source, revision)
    if loaded.is_fast and not _agrees(loaded):
        loaded = replace(loaded, _network=None)
    if not loaded.is_fast:
        say(
            f"The fast path cannot run {name}; head patching will use TransformerLens, more slowly."
        )
    return loaded


def _agrees(model: Model) -> bool:
    """Whether the fast path gives the logits of the transformers forward pass."""
    ids = (torch.arange(min(8, model.context), device=model.device)[None] * 37 + 11) % model.vocab
    theirs = model._hf(ids).logits
    if not theirs.isfinite().all():
        raise InputError(f"{model.name} gives logits that are not finite. Check its weights.")
    tolerance = 0.1 if theirs.dtype == torch.bfloat16 else 1e-3
    return bool((model.logits(ids) - theirs).abs().max() <= tolerance * theirs.abs().max())
