"""Replace a set of output files, such as a figure's, without losing anything of the user's.

Each set has a record: a JSON file that holds a checksum of each of the other files, and one of its
own content. A figure's record is `NAME.json`. What a notebook writes apart from its figures is
listed in `NAME.executed.json`.

A new set replaces the whole of the earlier one. One rule covers every file that it would replace
or delete, the record included:

- If a record has the file's present checksum, the file is as we wrote it, and it may go.
- If a record names the file but has no checksum for it, we cannot tell. Older records are like
  that. The file may go, and a copy is kept in the folder `NAME-earlier-N`.
- Any other file was written or edited by someone else, and the new set is refused.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from .atomic import check_replaceable, new_folder, staged, writable_folder
from .checks import PathLike
from .errors import InputError
from .files import check_version, checksum, read_bytes, read_json, write_json
from .runtime import say

Record = dict[str, Any]

VERSION = 2
EXECUTED = ".executed.json"  # ends the name of the record of a notebook's other files
FIGURE_FIELDS = {"headline", "parameters", "models"}  # tell a figure's record from other JSON
SUFFIXES_1 = ("png", "pdf", "prompts.csv", "dense.json", "sparse.json")  # version 1 listed none


def _own_checksum(record: Record) -> str:
    """Return the checksum of everything in a record but the field that stores this checksum."""
    content = {field: value for field, value in record.items() if field != "sha256"}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def write_record(path: Path, record: Record, files: Iterable[Path]) -> None:
    """Write `record` with the checksum of each of `files`, and with one of its own content."""
    record = record | {"files": {file.name: checksum(file) for file in sorted(files)}}
    write_json(path, record | {"sha256": _own_checksum(record)})


def _files_of_version_1(path: Path, record: Record) -> dict[str, str | None]:
    """Return the files that a version 1 figure may have. Only its table has a checksum."""
    suffixes = list(SUFFIXES_1)
    notebook = path.with_suffix(".ipynb")
    if notebook.is_file() and b'"injected-parameters"' in read_bytes(notebook):  # papermill's tag
        suffixes += ["ipynb", "html"]
    files: dict[str, str | None] = {f"{path.stem}.{suffix}": None for suffix in suffixes}
    return files | {f"{path.stem}.csv": record.get("csv_sha256")}


def read_record(path: Path) -> Record | None:
    """Return the record at `path`, with its `files`, or None if the file is not a record."""
    try:
        record = read_json(path)
    except InputError:
        return None
    fields = {"notebook"} if path.name.endswith(EXECUTED) else FIGURE_FIELDS
    if not isinstance(record, dict) or not fields <= record.keys():
        return None
    check_version(record, VERSION, path)
    if record["version"] == 1:
        return record | {"files": _files_of_version_1(path, record)}
    return record


def _listed_by(path: Path) -> dict[str, str | None]:
    """Return the checksum, or None, of each file in the set of the record at `path`.

    The record itself is among them. One that is missing or was edited lists nothing.
    """
    record = read_record(path)
    if record is None or not isinstance(record.get("files"), dict):
        return {}
    if "sha256" not in record:
        return record["files"] | {path.name: None}
    if record["sha256"] != _own_checksum(record):
        return {}
    return record["files"] | {path.name: checksum(path)}


def check_set(
    out: Path, record_name: str, names: Iterable[str], unchanged: Container[str] = ()
) -> dict[Path, bool]:
    """Apply this module's rule to a new set in `out`, and refuse it if it would lose a file.

    `names` are the files that the set will write beside its record. Those in `unchanged` will be
    written with the content that they have now, so nothing of them can be lost.

    Return each file that has to go, and whether a copy of it must be kept.
    """
    earlier = _listed_by(out / record_name)
    listings = [earlier, *map(_listed_by, out.glob(f"*{EXECUTED}"))]
    if record_name.endswith(EXECUTED):  # the notebook may have drawn a figure in an earlier run
        listings.append(_listed_by(out / f"{record_name.removesuffix(EXECUTED)}.json"))

    # A record is text that anyone may have written, so only its names that are in `out` count.
    earlier_names = sorted(earlier.keys() & set(os.listdir(out)))
    needs_copy: dict[Path, bool] = {}
    foreign = []
    for name in dict.fromkeys([record_name, *names, *earlier_names]):
        path = out / name
        if not os.path.lexists(path):
            continue
        recorded = [listing[name] for listing in listings if name in listing]
        if path.is_file() and (name in unchanged or checksum(path) in recorded):
            needs_copy[path] = False
        elif path.is_file() and None in recorded:
            needs_copy[path] = True
        else:
            foreign.append(name)

    if foreign:
        raise InputError(
            f"{out / foreign[0]} would be replaced, and is not as sparse-circuits wrote it. "
            f"Choose another folder for the output, or move away {', '.join(foreign)}."
        )
    for path in needs_copy:
        check_replaceable(path)
    return needs_copy


def _record_sets(scratch: Path, name: str) -> dict[str, list[Path]]:
    """List every file of `scratch` in a record. Return the files under each record's name."""
    unlisted = {path for path in scratch.iterdir() if path.is_file()}
    sets = {}
    # Longer names go first, so that the figure `a` does not take the files of the figure `a.b`.
    for path in sorted(scratch.glob("*.json"), key=lambda path: -len(path.name)):
        if record := read_record(path):
            own = {file for file in unlisted if file.name.startswith(f"{path.stem}.")}
            unlisted -= own
            sets[path.name] = sorted(own - {path})
            write_record(path, record, sets[path.name])
    if unlisted:
        path = scratch / f"{name}{EXECUTED}"
        sets[path.name] = sorted(unlisted)
        write_record(path, {"version": VERSION, "notebook": name}, unlisted)
    return sets


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and checksum(old) == checksum(new)


@contextlib.contextmanager
def replacing(out: PathLike, name: str) -> Iterator[Path]:
    """Yield an empty folder. The sets that are written there replace their namesakes in `out`.

    `name` is that of the figure or the notebook which writes them.
    """
    folder = writable_folder(out)
    retired: list[str] = []
    with staged(folder, retired) as scratch:
        yield scratch
        needs_copy: dict[Path, bool] = {}
        for record_name, files in _record_sets(scratch, name).items():
            unchanged = [file.name for file in files if _is_same(file, folder / file.name)]
            needs_copy |= check_set(folder, record_name, [file.name for file in files], unchanged)
        retired += [path.name for path in needs_copy]

        if any(needs_copy.values()):
            kept = new_folder(folder, f"{name}-earlier")
            for path, is_needed in needs_copy.items():
                if is_needed:
                    shutil.copy2(path, kept)
            say(f"Files of the earlier {name} that may have been edited are now in {kept}.")
