"""From what a user types to where the weights are, and why the hub would not give them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError

from ..errors import InputError
from ..files import DATA, read_data, read_json
from .adapter import CARD, read_card

KNOWN = read_data("models.json")["models"]  # hub name -> label, revision, short name
ADAPTERS = DATA / "adapters"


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
    if (path / "adapter_config.json").is_file():
        raise InputError(
            f"{path} holds a peft adapter, which would be ignored. Merge it with peft's "
            "merge_and_unload, and save the result in a folder of its own."
        )
    if (path / "config.json").is_file():
        return str(path.resolve()), None
    for name, known in KNOWN.items():
        if model in (name, known["short"]):
            return name, revision or known.get("revision")
    if (path / "run.json").is_file():
        raise InputError(f"Training in {path} has not finished. Repeat its command to resume it.")
    if not str(model).strip():
        raise InputError("The model's name is empty. Give a hub name, such as gpt2, or a folder.")
    if path.exists() or not isinstance(model, str) or model.startswith((".", "/", "~")):
        raise InputError(
            f"{path} is not a folder with a model (config.json) or an adapter ({CARD}). "
            "Check the path."
        )
    return model, revision


@contextlib.contextmanager
def explained_failures(source: str) -> Iterator[None]:
    """Refuse with the message of the hub or of transformers."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load {source!r}: {error}") from error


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


def check_weights(source: str, revision: str | None, config: Any) -> str | None:
    """Refuse weights that are not safetensors. Gives the commit of a model on the hub."""
    named, is_local = getattr(config, "transformers_weights", None), Path(source).is_dir()
    names = [named] if named else ["model.safetensors", "model.safetensors.index.json"]
    for name in (name for name in names if name.endswith((".safetensors", ".index.json"))):
        with explained_failures(source), contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
            if is_local:
                file = Path(source, name)
            elif try_to_load_from_cache(source, name, revision=revision) is _CACHED_NO_EXIST:
                continue
            else:
                file = Path(hf_hub_download(source, name, revision=revision))
            shards = (
                read_json(file)["weight_map"] if file.suffix == ".json" and file.exists() else {}
            )
            if file.exists() and all(shard.endswith(".safetensors") for shard in shards.values()):
                return None if is_local else file.parent.name
    raise InputError(
        f"Cannot load {source!r}: it has no safetensors weights, and pickled ones are never read. "
        "Convert them."
    )
