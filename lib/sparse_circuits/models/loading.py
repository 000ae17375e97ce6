"""`load_model`: from a name, a folder or a transformers model to a checked `Model`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError

from ..errors import InputError
from ..progress import say
from ..storage.files import DATA, read_json
from .adapters import CARD, load_adapter, read_card
from .families import describe
from .hardware import check_room, pick_device, pick_dtype
from .model import Model, check_same_tokens, sharing_weights

KNOWN = read_json(DATA / "models.json")["models"]  # hub name -> label, revision, short name
ADAPTERS = DATA / "adapters"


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


def adapter_folder(model: Any) -> Path | None:
    """The folder of the adapter that `model` names, or None if it names something else."""
    if not isinstance(model, str | os.PathLike):
        return None
    for folder in (Path(model).expanduser(), ADAPTERS / model):
        if (folder / CARD).is_file():
            return folder
    return None


def base_of(adapter: Path) -> tuple[str, str | None]:
    """The hub name or folder of an adapter's dense model, and its revision."""
    base = read_card(adapter)["base"]
    inside = adapter / base["source"]
    return str(inside) if inside.is_dir() else base["source"], base["revision"]


def resolve(model: str | os.PathLike[str], revision: str | None = None) -> tuple[str, str | None]:
    """A folder's absolute path, or a model's full hub name with its pinned revision."""
    path = Path(model).expanduser()
    if (path / "config.json").is_file():
        return str(path.resolve()), None
    for name, known in KNOWN.items():
        if model in (name, known["short"]):
            return name, revision or known.get("revision")
    if (path / "checkpoint.safetensors").is_file():
        raise InputError(f"Training in {path} has not finished. Repeat its command to resume it.")
    if path.exists() or not isinstance(model, str) or model.startswith((".", "/", "~")):
        raise InputError(
            f"{path} is not a folder with a model (config.json) or an adapter ({CARD}). "
            "Check the path."
        )
    return model, revision


@contextlib.contextmanager
def explained_failures(source: str) -> Iterator[None]:
    """Turn the hub's and transformers' long errors into a cause and a way out."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)

        def caused_by(*kinds: type[BaseException]) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        shipped = ", ".join(sorted(path.parent.name for path in ADAPTERS.glob(f"*/{CARD}")))
        spelling = (
            "Check the spelling: give a hub name such as 'EleutherAI/pythia-70m', a folder, "
            f"or a shipped adapter ({shipped})."
        )
        if caused_by(hub_errors.GatedRepoError):
            why = "its repository is gated. Accept its terms on the hub, then run `hf auth login`."
        elif caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            why = f"there is no such model. {spelling}"
        elif caused_by(hub_errors.HfHubHTTPError):
            why = f"the hub does not serve it. {spelling}"
        elif caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
            why = "it is not in the local cache, and the hub cannot be reached. Connect, or give "
            why += "the path of a downloaded copy."
        elif caused_by(SafetensorError):
            why = "its weights file is cut off or damaged. Download or copy it again."
        elif "trust_remote_code" in str(error):
            why = "it would run code from its repository. If you trust that code, call "
            why += "load_model(..., trust_remote_code=True)."
        elif "model.safetensors" in str(error):
            why = "it has no safetensors weights, and pickled ones are never read. Convert them."
        else:
            why = str(error).strip().splitlines()[0]
        raise InputError(f"Cannot load {source!r}: {why}") from error


def outline(source: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The model's modules without their weights, from its configuration alone."""
    with explained_failures(source):
        config = transformers.AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=trust_remote_code
        )
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code
            )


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
