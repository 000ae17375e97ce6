"""Write files so that a failure or a kill never leaves a half-written result.

One file is written beside its place and then renamed, which is atomic. Several files take several
renames, so `staged` makes them undoable:

1. It makes a hidden scratch folder, and holds a lock there for as long as its process lives.
2. The caller writes the files into `new/` in that folder.
3. A journal lists the new files.
4. The files that they replace move to `old/`, and the new files move into place.
5. The journal is deleted. From here on, the write counts as done.

If a process is killed at step 4, its journal stays and its lock is free. The next call of
`writable_folder` sees that, and takes the moves back.

Every write refuses to replace a read-only file, and a replaced file keeps its mode.
"""

import contextlib
import itertools
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from .checks import PathLike
from .errors import InputError

SCRATCH = ".partial-sparse-circuits-"  # starts the name of a folder of half-written files
SET_SCRATCH = f"{SCRATCH}set-"  # the same for `staged`, whose folders hold the four names below
NEW, OLD, JOURNAL, LOCK = "new", "old", "journal.json", "lock"


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Create `folder`, and turn any error of the operating system into a refusal."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {folder} ({error.strerror}). Make room there, or choose "
            "another one."
        ) from error


def writable_folder(path: PathLike) -> Path:
    """Create a folder and prove that it takes files, before any work depends on it.

    This also takes back any set of files that a killed process left there half in place.
    """
    folder = Path(path).expanduser()
    with _writing_in(folder):
        tempfile.TemporaryFile(dir=folder).close()
        _undo_killed_writes(folder)
    return folder


def new_folder(parent: PathLike, name: str) -> Path:
    """Create the first of `name-1`, `name-2` and so on that does not exist yet."""
    parent = writable_folder(parent)
    for number in itertools.count(1):
        folder = parent / f"{name}-{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def check_replaceable(path: Path) -> None:
    """Refuse to write to `path` if it is a folder, a device or a read-only file."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
        raise InputError(f"{path} is {kind}. Give the name of a file.")
    # A rename ignores the mode of the file that it replaces, and so does the root user.
    if not mode & stat.S_IWUSR:
        raise InputError(f"{path} is read-only. Make it writable, or write somewhere else.")


def _keep_mode(target: Path, new: Path) -> None:
    """Give `new` the mode of the file that it will replace, if there is one."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(target, new)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write one file. A reader sees either the whole old file or the whole new one."""
    target = Path(path).expanduser()
    with _writing_in(target.parent):
        check_replaceable(target)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=SCRATCH) as scratch:
            new = Path(scratch, target.name)
            with new.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _keep_mode(target, new)
            new.replace(target)


@contextlib.contextmanager
def staged(folder: PathLike, retired: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files all move into `folder` if the block finishes.

    If the block or a move fails, `folder` stays as it was. The files named in `retired` are
    deleted along with the move. `retired` is read after the block, so the block may add to it.
    """
    target = writable_folder(folder)
    with _writing_in(target):
        scratch = Path(tempfile.mkdtemp(dir=target, prefix=SET_SCRATCH)).resolve()
        lock = filelock.FileLock(scratch / LOCK)
        lock.acquire()
        try:
            (scratch / OLD).mkdir()
            (scratch / NEW).mkdir()
            yield scratch / NEW
            _move_into_place(scratch, retired)
        finally:
            _clear_away(scratch, lock)


def _clear_away(scratch: Path, lock: filelock.BaseFileLock) -> None:
    """Undo any unfinished moves, release the `lock` that the caller holds, and delete `scratch`."""
    try:
        _undo_moves(scratch)  # if this fails, `scratch` stays, since it holds the old files
    finally:
        lock.release()
    shutil.rmtree(scratch, ignore_errors=True)


def _stamp(path: Path) -> list[int]:
    """Return a file's size and time of change, which a rename keeps and an edit does not."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _move_into_place(scratch: Path, retired: Iterable[str]) -> None:
    """Carry out steps 3 to 5 of this module's description."""
    folder = scratch.parent
    arriving = sorted(path.name for path in (scratch / NEW).iterdir())
    leaving = sorted(name for name in {*arriving, *retired} if (folder / name).exists())
    for name in leaving:
        check_replaceable(folder / name)
    for name in arriving:
        _keep_mode(folder / name, scratch / NEW / name)

    stamps = {name: _stamp(scratch / NEW / name) for name in arriving}
    write_bytes(scratch / JOURNAL, json.dumps(stamps).encode())
    for name in leaving:
        (folder / name).replace(scratch / OLD / name)
    for name in arriving:
        (scratch / NEW / name).replace(folder / name)
    (scratch / JOURNAL).unlink()


def _undo_moves(scratch: Path) -> None:
    """Take back the moves of an unfinished write. This can itself be killed and run again.

    A file that someone has edited or put in place since then stays where it is.
    """
    folder, journal = scratch.parent, scratch / JOURNAL
    if not journal.exists():
        return
    for name, stamp in json.loads(journal.read_bytes()).items():
        was_moved = not (scratch / NEW / name).exists()
        if was_moved and (folder / name).exists() and _stamp(folder / name) == stamp:
            (folder / name).replace(scratch / NEW / name)
    for path in list((scratch / OLD).iterdir()):
        if not (folder / path.name).exists():
            path.replace(folder / path.name)
    journal.unlink()


def _undo_killed_writes(folder: Path) -> None:
    """Undo and delete each staged write in `folder` whose process is no longer alive."""
    # A writer makes `new/` only once it has its lock, so a free lock here means that it is gone.
    for new in list(folder.glob(f"{SET_SCRATCH}*/{NEW}")):
        lock = filelock.FileLock(new.parent / LOCK, timeout=0)
        try:
            lock.acquire()
        except (filelock.Timeout, FileNotFoundError):  # its writer is at work, or has just finished
            continue
        _clear_away(new.parent, lock)
