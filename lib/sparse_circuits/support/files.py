"""Shipped data, atomic writes, and reads that refuse a damaged or oversized file.

Tensors are stored as safetensors with a versioned JSON header. Nothing is ever pickled.
"""

import codecs
import hashlib
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from charset_normalizer import from_bytes
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from .atomic import SCRATCH as SCRATCH
from .atomic import new_folder as new_folder
from .atomic import staged as staged
from .atomic import writable_folder as writable_folder
from .atomic import write_bytes
from .checks import PathLike
from .errors import InputError, warn

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 32
ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be"]
# No Western text has these in Windows-1252: UTF-8's accents and quotes, or a word of accents only.
MISREAD = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|[\xc0-\xff]{5}")

# Names a folder that takes a notebook's files in place of its `out`. The notebook runner moves
# them to `out` once the last cell has succeeded.
STAGING = "SPARSE_CIRCUITS_STAGING"
PENDING = ".pending"  # ends the name of a folder whose files wait for their figure

# A wheel carries data/ and notebooks/ inside the package; a checkout has them at its root.
_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]
DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: PathLike, value: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def read_bytes(path: PathLike) -> bytes:
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB. Split it.")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from error


def read_text(path: PathLike) -> str:
    """A user's UTF-8, UTF-16 or Windows-1252 file, with `\\n` for every kind of line end."""
    raw = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    # Prompts can look like noise, so the threshold is one at which none is rejected for that.
    best = from_bytes(raw, cp_isolation=ENCODINGS, threshold=10, preemptive_behaviour=False).best()
    if best is None or "\0" in str(best):
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    if best.encoding == "cp1252":
        if MISREAD.search(raw):
            raise InputError(f"{path} mixes encodings, or has an uncommon one. Save it as UTF-8.")
        warn(f"{path} is not UTF-8, and was read as Windows-1252.")
    return io.TextIOWrapper(io.BytesIO(raw), best.encoding).read()


def json_values(text: str, where: object) -> Iterator[tuple[int, Any]]:
    """Each JSON value in `text`, with the line on which it starts."""
    too_deep = InputError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    decoder, next_value = json.JSONDecoder(strict=False), re.compile(r"\S")
    line, start, end = 1, 0, 0
    while found := next_value.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise InputError(f"{where} is cut off or is not valid JSON: {error}.") from None
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            nested = (v for v in level if type(v) in (dict, list))
            level = [child for v in nested for child in (v.values() if type(v) is dict else v)]
        if level:
            raise too_deep
        yield line, value


def parse_json(text: str, where: object) -> Any:
    values = list(itertools.islice(json_values(text, where), 2))
    if len(values) != 1:
        raise InputError(f"{where} is cut off or is not valid JSON: it must hold one value.")
    return values[0][1]


def read_json(path: PathLike) -> Any:
    """A JSON file that a user may have edited."""
    return parse_json(read_text(path), path)


def read_data(name: str) -> Any:
    """One of the shipped JSON files."""
    return json.loads((DATA / name).read_text("utf-8"))


def check_version(record: Any, newest: int, where: object) -> None:
    """Refuse a record of ours that has no version, or one that this release cannot know."""
    version = record.get("version") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(
            f"{where} has no valid version field, so sparse-circuits did not write it."
        )
    if version > newest:
        raise InputError(
            f"{where} has format version {version}, and this release reads up to {newest}. "
            "Upgrade sparse-circuits."
        )


TENSORS_VERSION = 1


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(name for name in tensors if tensors[name].numel()):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: PathLike, tensors: Mapping[str, torch.Tensor], **header: Any) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"version": TENSORS_VERSION, "sha256": _digest(stored), **header}
    write_bytes(path, save(stored, {"sparse_circuits": json.dumps(header)}))


def read_tensors(
    path: PathLike, way_out: str = "Copy it again."
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = parse_json((file.metadata() or {}).get("sparse_circuits", "{}"), path)
            check_version(header, TENSORS_VERSION, path)
            # Copies, because Windows cannot replace a file while a tensor maps it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or cut off ({error}). {way_out}") from error
    if "sha256" in header and header["sha256"] != _digest(tensors):  # the first release has none
        raise InputError(f"{path} is damaged: its contents have changed. {way_out}")
    return tensors, header
