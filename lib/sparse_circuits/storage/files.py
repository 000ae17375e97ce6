"""Shipped data, atomic writes, and reads that refuse a damaged or oversized file."""

import codecs
import contextlib
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

from ..errors import InputError, warn

PathLike = str | os.PathLike[str]

SCRATCH = ".partial-sparse-circuits-"  # starts the name of a folder of half-written files
MAX_BYTES = 256 * 2**20
MAX_DEPTH = 32
ENCODINGS = {"utf_8": "UTF-8", "cp1252": "Windows-1252 (cp1252)"}
ENCODINGS |= dict.fromkeys(["utf_16", "utf_16_le", "utf_16_be"], "UTF-16")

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
def staged(folder: PathLike) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` only if the block finishes."""
    target = writable_folder(folder)
    try:
        with tempfile.TemporaryDirectory(dir=target, prefix=SCRATCH) as scratch:
            yield Path(scratch).resolve()
            for path in Path(scratch).iterdir():
                path.replace(target / path.name)
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {target} ({error.strerror}). Make room there, or choose "
            "another one."
        ) from error


def write_bytes(path: PathLike, content: bytes) -> None:
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give the name of a file.")
    with staged(target.parent) as scratch, (scratch / target.name).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: PathLike, value: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def open_text(path: PathLike) -> TextIO:
    """A UTF-8, UTF-16 or Windows-1252 file, with `\\n` for every kind of line end."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB. Split it.")
        raw = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    # Prompts can look like noise, so the threshold is one at which none is rejected for that.
    match = from_bytes(raw, cp_isolation=[*ENCODINGS], threshold=10, preemptive_behaviour=False)
    if (best := match.best()) is None or "\0" in str(best):
        raise InputError(f"{file} is not a text file. Save it as UTF-8 text.")
    if best.encoding != "utf_8":
        warn(
            f"{file} is not UTF-8, and was read as {ENCODINGS[best.encoding]}. If its accents "
            "come out wrong, save it again as UTF-8."
        )
    return io.TextIOWrapper(io.BytesIO(raw), best.encoding)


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
    return parse_json(open_text(path).read(), path)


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
