"""Tensors on disk: safetensors with a versioned JSON header. Nothing is ever pickled."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..errors import InputError
from .files import PathLike, atomic, check_version, parse_json

VERSION = 1


def write_tensors(path: PathLike, tensors: Mapping[str, torch.Tensor], **header: Any) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        save_file(packed, scratch, {"sparse_circuits": json.dumps({"version": VERSION, **header})})


def read_tensors(path: PathLike) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = parse_json((file.metadata() or {}).get("sparse_circuits", "{}"), path)
            check_version(header, VERSION, path)
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or cut off ({error}). Copy it again.") from error
