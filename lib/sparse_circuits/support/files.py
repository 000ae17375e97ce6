"""Read and write text, JSON and tensors, and find the data that ships with the library.

A read refuses a file that is damaged or oversized. A write is atomic, as `atomic.py` describes.
Tensors are stored as safetensors with a versioned JSON header, and nothing is ever pickled.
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

from .atomic import write_bytes
from .checks import PathLike
from .errors import InputError, warn

MAX_BYTES = 256 * 2**20  # the largest file that is read whole
MAX_DEPTH = 32  # how deeply JSON may be nested
TENSORS_VERSION = 1

ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be"]
# Prompts can look like noise, so we allow far more of it than charset-normalizer would.
NOISE_ALLOWED = 10
# These bytes show that a file is not really Windows-1252. They are UTF-8's accents and quotes, or
# five accented letters in a row, which no Western word has.
MISREAD = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|[\xc0-\xff]{5}")

# The notebook runner sets this environment variable to a folder that takes a notebook's files in
# place of its `out`. It moves them to `out` once the last cell has succeeded.
STAGING = "SPARSE_CIRCUITS_STAGING"
PENDING = ".pending"  # ends the name of a folder whose files wait for their figure

# A wheel carries data/ and notebooks/ inside the package; a checkout has them at its root.
_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]
DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"


def checksum(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: PathLike, text: str) -> None:
    """Write `text` as UTF-8, atomically."""
    write_bytes(path, text.encode())


def write_json(path: PathLike, value: Any, indent: int | None = 1) -> None:
    """Write `value` as standard JSON, which has no NaN or infinity."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n")


def read_bytes(path: PathLike) -> bytes:
    """Return a file's bytes. Refuse a file that cannot be read, or is over `MAX_BYTES`."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB. Split it.")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from error


def read_text(path: PathLike) -> str:
    """Read a UTF-8, UTF-16 or Windows-1252 file, and turn each line end into a newline."""
    raw = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    guesses = from_bytes(
        raw, cp_isolation=ENCODINGS, threshold=NOISE_ALLOWED, preemptive_behaviour=False
    )
    best = guesses.best()
    if best is None or "\0" in str(best):
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    if best.encoding == "cp1252":
        if MISREAD.search(raw):
            raise InputError(f"{path} mixes encodings, or has an uncommon one. Save it as UTF-8.")
        warn(f"{path} is not UTF-8, and was read as Windows-1252.")
    return io.TextIOWrapper(io.BytesIO(raw), best.encoding).read()


def _is_too_deep(value: Any) -> bool:
    """Return whether a JSON value is nested more than `MAX_DEPTH` levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for parent in level:
            if isinstance(parent, dict):
                children.extend(parent.values())
            elif isinstance(parent, list):
                children.extend(parent)
        level = children
    return bool(level)


def json_values(text: str, where: object) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in `text`, after the number of the line on which it starts.

    `where` names the text in a refusal.
    """
    too_deep = InputError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    decoder = json.JSONDecoder(strict=False)
    not_a_space = re.compile(r"\S")
    line = 1
    start = end = 0  # where the latest value stands in the text
    while found := not_a_space.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise InputError(f"{where} is cut off or is not valid JSON: {error}.") from None
        if _is_too_deep(value):
            raise too_deep
        yield line, value


def parse_json(text: str, where: object) -> Any:
    """Return the one JSON value that `text` must hold. `where` names it in a refusal."""
    values = list(itertools.islice(json_values(text, where), 2))
    if len(values) != 1:
        raise InputError(f"{where} is cut off or is not valid JSON: it must hold one value.")
    _, value = values[0]
    return value


def read_json(path: PathLike) -> Any:
    """Read a JSON file that a user may have edited."""
    return parse_json(read_text(path), path)


def read_data(name: str) -> Any:
    """Read one of the JSON files that ship with the library."""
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


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """Return one checksum of the bytes of all `tensors`."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if tensors[name].numel():  # an empty tensor cannot be viewed as bytes
            digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: PathLike, tensors: Mapping[str, torch.Tensor], **header: Any) -> None:
    """Write `tensors` with a JSON header, which holds a version, a checksum and `header`."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"version": TENSORS_VERSION, "sha256": _digest(stored), **header}
    write_bytes(path, save(stored, {"sparse_circuits": json.dumps(header)}))


def read_tensors(
    path: PathLike, way_out: str = "Copy it again."
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the tensors and the header that `write_tensors` stored.

    If the file is missing or damaged, the refusal ends with the sentence `way_out`.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            header = parse_json(metadata.get("sparse_circuits", "{}"), path)
            check_version(header, TENSORS_VERSION, path)
            # We take copies, because Windows cannot replace a file while a tensor maps it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or cut off ({error}). {way_out}") from error
    # Files of the first release have no checksum.
    if "sha256" in header and header["sha256"] != _digest(tensors):
        raise InputError(f"{path} is damaged: its contents have changed. {way_out}")
    return tensors, header
