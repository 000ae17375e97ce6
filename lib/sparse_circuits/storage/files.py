"""Shipped data, atomic writes, and reads that refuse a damaged or oversized file."""

import codecs
import contextlib
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError

PathLike = str | os.PathLike[str]

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 32

# Names a folder that takes a notebook's files in place of its `out`. The notebook runner moves
# them to `out` once the last cell has succeeded.
STAGING = "SPARSE_CIRCUITS_STAGING"

# A wheel carries data/ and notebooks/ inside the package; a checkout has them at its root.
_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]
DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"


def writable_folder(path: PathLike) -> Path:
    """Create the folder and prove that it takes files, before any work depends on it."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {folder} ({error.strerror}). Choose another one."
        ) from error
    return folder


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give the name of a file.")
    scratch = writable_folder(target.parent) / f".partial-{uuid.uuid4().hex[:8]}-{target.name}"
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors would leave a file that only its owner can read
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def move_files(source: Path, target: Path) -> None:
    for path in source.iterdir():
        path.replace(target / path.name)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: PathLike, value: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def read_text(path: PathLike) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, with `\\n` for every kind of line end."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB. Split it.")
        raw = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:2]:  # UTF-16 without a byte-order mark
        encodings = ["utf-16-le" if raw[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            text = raw.decode(encoding)
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{file} is not a text file. Save it as UTF-8 text.")


def parse_json(text: str, where: object) -> Any:
    too_deep = InputError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{where} is cut off or is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        level = [child for children in nested for child in children]
    if level:
        raise too_deep
    return value


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), path)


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
