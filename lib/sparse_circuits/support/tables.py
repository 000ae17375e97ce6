"""Users' tables and running text, as people save them or give them in memory.

A table may be CSV, TSV, Excel, Parquet, JSON or JSONL. Cells of a text table stay text, so "None"
is a name and "05" keeps its zero.
"""

import csv
import functools
import io
import itertools
import os
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .checks import PathLike
from .errors import InputError
from .files import DATA, MAX_BYTES, json_values, read_bytes, read_text, write_text
from .runtime import say

MAX_ROWS = 200_000
HEADER_SEARCH = 30  # lines in which a header is looked for, below any title
SPARE_CELLS = 64  # that a row may have beyond its header, so long as they are empty
SHOWN_NAMES = 12  # how many column names a refusal lists
SHOWN_NAME_LENGTH = 40  # how many characters of each name it shows

Row = tuple[str, dict[str, Any]]  # where it stands, and its cells by normalised column name
Records = Iterable[tuple[str, Any]]  # where each stands, and what it holds
IsHeader = Callable[[Sequence[str]], bool]


@functools.lru_cache(1024)
def column_key(name: object) -> str:
    """`Wrong Answer`, `wrongAnswer` and `wrong-answer` are all `wrong_answer`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name).strip("\ufeff"))
    return re.sub(r"[\s_-]+", "_", text.strip()).lower()


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip(" \t\u00a0")
    return len(cell) == 0 if hasattr(cell, "__len__") else bool(pd.isna(cell))


def _check_count(rows: int, where: object) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{where} is over the limit of {MAX_ROWS:,} rows. Give a part of it.")


def _under_header(cells: pd.DataFrame, places: Iterable[str], where: object) -> Records:
    """The rows of a table whose first row is its header."""
    header, *rows = cells.dropna(axis=1, how="all").fillna("").to_numpy(object).tolist()
    width = int(cells.iloc[0].notna().sum())
    for place, row in zip(itertools.islice(places, 1, None), rows, strict=False):
        if beyond := [at for at in range(width, len(row)) if not is_blank(row[at])]:
            raise InputError(
                f"{where}, {place}, has {beyond[-1] + 1} cells and its header {width}. Put double "
                "quotes around text that contains the delimiter."
            )
        if row != header:  # files joined end to end repeat it
            yield place, zip(header, row, strict=True)


def _delimited(text: str, where: object, is_header: IsHeader, wanted: str) -> Records:
    lines = text.split("\n", HEADER_SEARCH)
    try:
        for skipped, line in enumerate(lines[:HEADER_SEARCH]):  # noqa: B007
            delimiter = max(",;\t|", key=line.count)
            dialect: Any = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            if is_header([*map(column_key, header := next(csv.reader([line], **dialect), []))]):
                break
        else:
            raise InputError(f"{where} starts {text[:80]!r}, and has no header with {wanted}")
        cells = pd.read_csv(
            io.StringIO("\n".join(lines[skipped:])),
            engine="python",  # the only one that refuses a stray quote
            names=range(len(header) + SPARE_CELLS),
            nrows=MAX_ROWS + 2,
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            **dialect,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"{where} cannot be read as a table ({error}). Check its double quotes, and that the "
            "file is not cut off."
        ) from None
    heights = ("".join(filter(None, row)).count("\n") + 1 for row in cells.to_numpy())
    starts = itertools.accumulate(heights, initial=skipped + 1)
    return _under_header(cells, (f"line {start}" for start in starts), where)


def _workbook(file: io.BytesIO, where: object, is_header: IsHeader, wanted: str) -> Records:
    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
        raise InputError(f"{where} unpacks to over the limit of {MAX_BYTES >> 20} MiB. Split it.")
    options = {"header": None, "dtype": object, "keep_default_na": False}
    sheets = pd.read_excel(file, None, nrows=HEADER_SEARCH + MAX_ROWS + 1, **options)
    found = {}
    for name, cells in sheets.items():
        top = cells.head(HEADER_SEARCH).iterrows()
        headers = [at for at, row in top if is_header([column_key(cell) for cell in row])]
        if headers:
            found[name] = cells.loc[headers[0] :]
    if len(found) != 1:
        raise InputError(f"{where} needs one sheet with {wanted} It has {len(found)}.")
    (cells,) = found.values()
    return _under_header(cells, (f"row {at + 1}" for at in cells.index), where)


def _records(value: Any, where: object) -> Records:
    if isinstance(value, pd.DataFrame):
        value = [
            zip(value.columns, row, strict=True) for row in value[: MAX_ROWS + 1].to_numpy(object)
        ]
    if isinstance(value, Mapping):
        lists = {column_key(k): v for k, v in value.items() if isinstance(v, list)}
        nested = [v for v in lists.values() if v and isinstance(v[0], Mapping)]
        value = lists.get("prompts", nested[0] if len(nested) == 1 else [value])
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"{where} holds no rows. Give a list of objects, one for each row.")
    return ((f"row {number}", record) for number, record in enumerate(value, 1))


def _binary(path: Path, is_header: IsHeader, wanted: str) -> Records:
    file = io.BytesIO(read_bytes(path))
    try:
        if path.suffix.lower() == ".xlsx":
            return _workbook(file, path, is_header, wanted)
        import pyarrow.parquet  # it takes a while, and only this needs it

        _check_count(pyarrow.parquet.read_metadata(file).num_rows, path)
        return _records(pd.read_parquet(file), path)
    except InputError:
        raise
    except (ValueError, OSError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, or no {path.suffix} file ({error}).") from None


def _file(path: Path, is_header: IsHeader, wanted: str) -> Records:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".parquet"):
        return _binary(path, is_header, wanted)
    text = read_text(path)
    if suffix in (".csv", ".tsv") or not (".json" in suffix or re.match(r"\s*[\[{]", text)):
        return _delimited(text, path, is_header, wanted)
    values = list(itertools.islice(json_values(text, path), MAX_ROWS + 1))
    is_row = suffix in (".jsonl", ".ndjson") and values and isinstance(values[0][1], dict)
    if len(values) == 1 and not is_row:
        return _records(values[0][1], path)
    return [(f"line {line}", value) for line, value in values]


def read_cells(
    source: Any, where: object, is_header: IsHeader, wanted: str, unnamed: Sequence[str] = ()
) -> list[Row]:
    """The non-empty rows. `is_header` knows the header, and `wanted` describes it in a refusal.

    A row may be a plain list, if `unnamed` gives the names of exactly its cells.
    """
    is_path = isinstance(source, str | os.PathLike)
    records = _file(Path(source), is_header, wanted) if is_path else _records(source, where)
    found = list(itertools.islice(records, MAX_ROWS + 1))
    _check_count(len(found), where)
    rows = []
    for place, record in found:
        if isinstance(record, list | tuple) and len(record) == len(unnamed) > 0:
            record = zip(unnamed, record, strict=True)
        if not isinstance(record, Mapping | zip):
            raise InputError(f"{where}, {place}, is {record!r:.60}. Give an object with {wanted}")
        row: dict[str, Any] = {}
        for name, cell in record.items() if isinstance(record, Mapping) else record:
            if (key := column_key(name)) and not is_blank(cell):
                if key in row:
                    raise InputError(f"{where} has two columns named {key!r}. Rename one.")
                row[key] = cell
        if row:
            rows.append((place, row))
    if not rows:
        raise InputError(f"{where} has no rows. Give at least one, with {wanted}")
    return rows


def column_names(rows: Iterable[Row]) -> list[str]:
    """Return the name of every column that has a cell in some row, in the table's order."""
    return list(dict.fromkeys(name for _, cells in rows for name in cells))


def short_list(names: Sequence[str]) -> str:
    """Return the first few of `names` as text for a message, and count the others."""
    shown = ", ".join(name[:SHOWN_NAME_LENGTH] for name in names[:SHOWN_NAMES])
    if len(names) > SHOWN_NAMES:
        return f"{shown} and {len(names) - SHOWN_NAMES:,} more"
    return shown


def check_columns(rows: Sequence[Row], where: object, is_header: IsHeader, wanted: str) -> None:
    """Refuse a table that lacks the wanted columns, and say which ones it has."""
    names = column_names(rows)
    if is_header(names):
        return
    _, first_row = rows[0]
    holds_only_objects = all(isinstance(cell, Mapping) for cell in first_row.values())
    if len(rows) == 1 and (holds_only_objects or len(names) > SHOWN_NAMES):
        raise InputError(
            f"{where} is a single object, keyed by {short_list(names)}. Give a list with an "
            f"object for each row, and with {wanted}"
        )
    raise InputError(f"{where} has the columns {short_list(names)}. It needs {wanted}")


def read_table(
    source: Any, where: object, is_header: IsHeader, wanted: str, unnamed: Sequence[str] = ()
) -> list[Row]:
    """Return a table's rows as `read_cells` does, and refuse it if it lacks the wanted columns."""
    rows = read_cells(source, where, is_header, wanted, unnamed)
    check_columns(rows, where, is_header, wanted)
    return rows


def write_table(path: PathLike, frame: pd.DataFrame) -> None:
    """Write CSV in which no text cell can be taken for a spreadsheet formula."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if is_formula else cell

    safe = frame.map(as_text).rename(columns=as_text)
    # Python quotes a cell with "\r" only if that is part of the line end. So the rows are written
    # with "\r\n", which then becomes "\n" wherever it is outside quotes.
    text = safe.to_csv(index=False, float_format="%.6g", lineterminator="\r\n")
    write_text(path, re.sub(r'("[^"]*")|\r\n', lambda match: match[1] or "\n", text))


EVALUATION = DATA / "evaluation.jsonl"
LONG_EVALUATION = DATA / "evaluation_long.jsonl"


def tidy(text: str) -> str:
    """Undo what editors do unseen: accents split from their letters, and no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def _passages(path: Path) -> Iterable[Any]:
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        values = (
            value if isinstance(value, list) else [value] for _, value in json_values(text, path)
        )
        return itertools.chain.from_iterable(values)
    if path.suffix.lower() in (".json", ".csv", ".tsv"):
        raise InputError(f"{path} would be read as prose. Give a .txt or a .jsonl file.")
    text = re.sub(r"(?<![ \t])[ \t]+\n", "\n", text.strip())
    paragraphs = re.split(r"\n{2,}", text)
    passages = paragraphs if paragraphs[1:] else text.split("\n")
    how = "between blank lines" if paragraphs[1:] else "one on each line"
    lines = len(text.splitlines())
    say(f"Read {len(passages):,} passages from the {lines:,} lines of {path}: {how}.")
    return (passage.strip() for passage in passages)


def read_texts(source: Iterable[Any] | PathLike | None) -> Iterator[str]:
    """Non-empty passages, lazily. None stands for the shipped evaluation text.

    A JSONL file has a string, or an object with "text", on each line. A text file has passages
    between blank lines or, if it has no blank line, one on each line.
    """
    source = EVALUATION if source is None else source
    if isinstance(source, str | os.PathLike):
        if not os.path.exists(os.path.expanduser(source)):
            raise InputError(
                f"There is no file {str(source)[:80]!r}. Give the path of a text or JSONL file, "
                "or a list of strings."
            )
        source = _passages(Path(source))
    elif isinstance(source, pd.DataFrame | Mapping):
        if "text" not in source:
            raise InputError("A table of texts needs a column named text. Or give that column.")
        source = [source["text"]] if isinstance(source["text"], str) else source["text"]
    if not isinstance(source, Iterable):
        raise InputError(f"{source!r:.60} is no text. Give a list of strings, or a file's path.")
    for number, item in enumerate(source, 1):
        text = item.get("text") if isinstance(item, Mapping) else item
        if not isinstance(text, str):
            raise InputError(
                f'Text number {number} is neither a string nor an object with a "text" string: '
                f"{item!r:.80}"
            )
        if text.strip():
            yield tidy(text)
