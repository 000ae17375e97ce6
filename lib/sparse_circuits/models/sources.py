"""Find the weights that a user's name or path stands for, and download them if need be."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from ..support.errors import InputError
from ..support.files import DATA, read_data, read_json
from .adapter import CARD, read_card
from .export import is_exported, sparse_class

# For each hub name that the library knows, this holds a label, a short name and a pinned revision.
KNOWN = read_data("models.json")["models"]
ADAPTERS = DATA / "adapters"
RETIRED = {"sparse-gpt2-early": "0ec2858"}  # each name, and the last release that shipped it


def adapter_folder(model: Any) -> Path | None:
    """Return the folder of the adapter that `model` names, or None if it names something else."""
    if not isinstance(model, str | os.PathLike):
        return None
    for folder in (Path(model).expanduser(), ADAPTERS / model):
        if (folder / CARD).is_file():
            return folder
    return None


def refuse_retired(model: Any) -> None:
    """Refuse the name of an adapter that no longer ships, and say how to get its folder."""
    if release := RETIRED.get(str(model)):
        raise InputError(
            f"{model} no longer ships. In a clone of sparse-circuits, run "
            f"`git archive {release} data/adapters/{model} | tar -x --strip-components=2`. "
            f"That writes the folder {model}. Give its path."
        )


def base_of(adapter: Path) -> tuple[str, str | None]:
    """Return the hub name or folder of an adapter's dense model, and its revision."""
    base = read_card(adapter)["base"]
    inside = adapter / base["source"]  # a base may be kept in the adapter's own folder
    source = str(inside) if inside.is_dir() else base["source"]
    return source, base["revision"]


def resolve(model: str | os.PathLike[str], revision: str | None = None) -> tuple[str, str | None]:
    """Return a folder's absolute path, or a model's full hub name with its pinned revision."""
    path = Path(model).expanduser()
    if (path / "adapter_config.json").is_file():
        raise InputError(
            f"{path} holds a peft adapter, which would be ignored. Merge it with peft's "
            "merge_and_unload, and save the result in a folder of its own."
        )
    if (path / "config.json").is_file():
        return str(path.resolve()), None
    for name, record in KNOWN.items():
        if model in (name, record["short"]):
            return name, revision or record.get("revision")
    if (path / "run.json").is_file():
        raise InputError(f"Training in {path} has not finished. Repeat its command to resume it.")
    refuse_retired(model)
    if not str(model).strip():
        raise InputError("The model's name is empty. Give a hub name, such as gpt2, or a folder.")
    if path.exists() or not isinstance(model, str) or model.startswith((".", "/", "~")):
        raise InputError(
            f"{path} is not a folder with a model (config.json) or an adapter ({CARD}). "
            "Check the path."
        )
    return model, revision


def known(source: str) -> dict[str, Any]:
    """Return the entry of `KNOWN` for a model, or an empty one.

    Weights that need a gate are also recognised by their folder's name, so that a downloaded copy
    does not load as a dense model.
    """
    parts = Path(source).parts
    for name, record in KNOWN.items():
        cache_folder = f"models--{name.replace('/', '--')}"  # as the hub's cache names it
        is_copy = Path(name).name in parts[-1:] or cache_folder in parts
        if source == name or (is_copy and "gate" in record):
            return record
    return {}


@contextlib.contextmanager
def explained_failures(source: str) -> Iterator[None]:
    """Turn any error into an `InputError`. Those of the hub and transformers share no class."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load {source!r}: {error}") from error


def outline(source: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Build the model's modules without their weights, from its configuration alone."""
    with explained_failures(source):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(source, revision=revision)
        if is_exported(settings, source):
            cls = sparse_class(settings["model_type"])
            with torch.device("meta"):
                return cls(cls.config_class.from_dict(settings))
        config = transformers.AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=trust_remote_code
        )
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code
            )


def _fetch(source: str, name: str, revision: str | None) -> Path:
    """Return the local path of one of a model's files. Download it if the model is on the hub."""
    if Path(source).is_dir():
        return Path(source, name)
    return Path(hf_hub_download(source, name, revision=revision))


def fetch_weights(source: str, revision: str | None, config: Any) -> str | None:
    """Download a model's weights, and return its commit, or None for a folder.

    Only safetensors are accepted, because reading a pickle can run any code.
    """
    names = ["model.safetensors", "model.safetensors.index.json"]  # one file, or a list of shards
    if named := getattr(config, "transformers_weights", None):
        names = [named]
    unreachable = None
    with explained_failures(source):
        for name in names:
            if not name.endswith((".safetensors", ".index.json")):
                continue
            try:
                file = _fetch(source, name, revision)
            except hub_errors.RemoteEntryNotFoundError:
                continue
            except hub_errors.LocalEntryNotFoundError as error:
                unreachable = error  # we are offline, but the next name may be in the cache
                continue
            if not file.exists():
                continue
            shards: set[str] = set()
            if file.suffix == ".json":
                shards = set(read_json(file)["weight_map"].values())
            if all(shard.endswith(".safetensors") for shard in shards):
                commit = None if Path(source).is_dir() else file.parent.name
                for shard in sorted(shards):
                    _fetch(source, shard, commit)
                return commit
        if unreachable:
            raise unreachable
    raise InputError(
        f"Cannot load {source!r}: it has no safetensors weights, and pickled ones are never read. "
        "Convert them."
    )


def located(model: str) -> tuple[str, str | None]:
    """Return the source and revision of `model`, or of its base if it is an adapter."""
    adapter = adapter_folder(model)
    return resolve(*base_of(adapter)) if adapter else resolve(model)
