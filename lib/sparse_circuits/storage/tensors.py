"""Tensors on disk: safetensors with a versioned JSON header. Nothing is ever pickled."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ..checks import PathLike
from ..errors import InputError
from .files import check_version, parse_json, write_bytes

VERSION = 1


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(name for name in tensors if tensors[name].numel()):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: PathLike, tensors: Mapping[str, torch.Tensor], **header: Any) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"version": VERSION, "sha256": _digest(stored), **header}
    write_bytes(path, save(stored, {"sparse_circuits": json.dumps(header)}))


def read_tensors(
    path: PathLike, way_out: str = "Copy it again."
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = parse_json((file.metadata() or {}).get("sparse_circuits", "{}"), path)
            check_version(header, VERSION, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or cut off ({error}). {way_out}") from error
    if "sha256" in header and header["sha256"] != _digest(tensors):  # the first release has none
        raise InputError(f"{path} is damaged: its contents have changed. {way_out}")
    return tensors, header
