"""Read users' tables, as people save them or give them in memory, and write our own.

A table may be CSV, TSV, Excel, Parquet, JSON or JSONL. Cells of a text table stay text, so "None"
is a name and "05" keeps its zero.
"""

import csv
import functools
import io
import itertools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .checks import PathLike
from .errors import InputError
from .files import MAX_BYTES, json_values, read_bytes, read_text, write_text

MAX_ROWS = 200_000
HEADER_SEARCH = 30  # how many lines are searched for the header, which may stand below a title
SPARE_CELLS = 64  # how many empty cells a row may have beyond its header
DELIMITERS = ",;\t|"
FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet runs a cell that starts with one of these
SHOWN_NAMES = 12  # how many column names a refusal lists
SHOWN_NAME_LENGTH = 40  # how many characters of each name it shows

# A place is text for a refusal, such as "line 4" or "row 2".
Row = tuple[str, dict[str, Any]]  # a place, and its cells by normalised column name
Records = Iterable[tuple[str, Any]]  # each place, and what the source holds there
IsHeader = Callable[[Sequence[str]], bool]  # says whether these column names are the wanted ones


@functools.lru_cache(1024)
def column_key(name: object) -> str:
    """Normalise a name, so that `Wrong Answer` and `wrongAnswer` both become `wrong_answer`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name).strip("\ufeff"))
    return re.sub(r"[\s_-]+", "_", text.strip()).lower()


def is_blank(cell: Any) -> bool:
    """Return whether a cell is missing, is empty, or holds only spaces."""
    if isinstance(cell, str):
        return not cell.strip(" \t\u00a0")
    if hasattr(cell, "__len__"):
        return len(cell) == 0
    return bool(pd.isna(cell))


def _check_count(rows: int, where: object) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{where} is over the limit of {MAX_ROWS:,} rows. Give a part of it.")


def _under_header(cells: pd.DataFrame, places: Iterable[str], where: object) -> Records:
    """Yield the rows of a table whose first row is its header."""
    header, *rows = cells.dropna(axis=1, how="all").fillna("").to_numpy(object).tolist()
    width = int(cells.iloc[0].notna().sum())
    for place, row in zip(itertools.islice(places, 1, None), rows, strict=False):
        beyond = [column for column in range(width, len(row)) if not is_blank(row[column])]
        if beyond:
            raise InputError(
                f"{where}, {place}, has {beyond[-1] + 1} cells and its header {width}. Put double "
                "quotes around text that contains the delimiter."
            )
        if row != header:  # files joined end to end repeat it
            yield place, zip(header, row, strict=True)


def _dialect(line: str) -> tuple[str, bool]:
    """Return the likeliest delimiter of a header line, and whether a space follows it."""
    delimiter = max(DELIMITERS, key=line.count)
    return delimiter, f"{delimiter} " in line


def _find_header(lines: Sequence[str], is_header: IsHeader) -> tuple[int, list[str]] | None:
    """Return the index and the cells of the first line that is the wanted header, if any is."""
    for index, line in enumerate(lines):
        delimiter, has_spaces = _dialect(line)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=has_spaces), [])
        if is_header([column_key(cell) for cell in cells]):
            return index, cells
    return None


def _delimited(text: str, where: object, is_header: IsHeader, wanted: str) -> Records:
    """Read the rows of CSV or TSV text."""
    lines = text.split("\n", HEADER_SEARCH)
    try:
        found = _find_header(lines[:HEADER_SEARCH], is_header)
        if found is None:
            raise InputError(f"{where} starts {text[:80]!r}, and has no header with {wanted}")
        skipped, header = found
        delimiter, has_spaces = _dialect(lines[skipped])
        cells = pd.read_csv(
            io.StringIO("\n".join(lines[skipped:])),
            engine="python",  # the only one that refuses a stray quote
            names=range(len(header) + SPARE_CELLS),
            nrows=MAX_ROWS + 2,
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            delimiter=delimiter,
            skipinitialspace=has_spaces,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"{where} cannot be read as a table ({error}). Check its double quotes, and that the "
            "file is not cut off."
        ) from None
    # A quoted cell may span lines, so we count each row's lines to know where the next starts.
    heights = ("".join(filter(None, row)).count("\n") + 1 for row in cells.to_numpy())
    starts = itertools.accumulate(heights, initial=skipped + 1)
    return _under_header(cells, (f"line {start}" for start in starts), where)


def _workbook(file: io.BytesIO, where: object, is_header: IsHeader, wanted: str) -> Records:
    """Read the rows of the one Excel sheet that has the wanted header."""
    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
        raise InputError(f"{where} unpacks to over the limit of {MAX_BYTES >> 20} MiB. Split it.")
    sheets = pd.read_excel(
        file,
        sheet_name=None,
        nrows=HEADER_SEARCH + MAX_ROWS + 1,
        header=None,
        dtype=object,
        keep_default_na=False,
    )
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


def _rows_of_object(value: Mapping[Any, Any]) -> list[Any]:
    """Return an object's list "prompts", or its only list of objects, or else itself as a row."""
    lists = {column_key(name): item for name, item in value.items() if isinstance(item, list)}
    if "prompts" in lists:
        return lists["prompts"]
    tables = [items for items in lists.values() if items and isinstance(items[0], Mapping)]
    return tables[0] if len(tables) == 1 else [value]


def _records(value: Any, where: object) -> Records:
    """Number the rows of a table in memory: a DataFrame, a JSON object, or a list."""
    if isinstance(value, pd.DataFrame):
        rows = value[: MAX_ROWS + 1].to_numpy(object)
        value = [zip(value.columns, row, strict=True) for row in rows]
    if isinstance(value, Mapping):
        value = _rows_of_object(value)
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"{where} holds no rows. Give a list of objects, one for each row.")
    return ((f"row {number}", record) for number, record in enumerate(value, 1))


def _binary(path: Path, is_header: IsHeader, wanted: str) -> Records:
    """Read the rows of an Excel or Parquet file."""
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
    """Read the rows of a file, whose format is told from its suffix or its first character."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".parquet"):
        return _binary(path, is_header, wanted)
    text = read_text(path)
    seems_json = ".json" in suffix or re.match(r"\s*[\[{]", text)
    if suffix in (".csv", ".tsv") or not seems_json:
        return _delimited(text, path, is_header, wanted)

    # A single value is the whole table, unless it is the only row of a JSONL file.
    values = list(itertools.islice(json_values(text, path), MAX_ROWS + 1))
    is_row = suffix in (".jsonl", ".ndjson") and values and isinstance(values[0][1], dict)
    if len(values) == 1 and not is_row:
        return _records(values[0][1], path)
    return [(f"line {line}", value) for line, value in values]


def _filled_cells(record: Any, where: object) -> dict[str, Any]:
    """Return the cells of a row that are not blank, under their normalised column names."""
    row: dict[str, Any] = {}
    named_cells = record.items() if isinstance(record, Mapping) else record
    for name, cell in named_cells:
        key = column_key(name)
        if not key or is_blank(cell):
            continue
        if key in row:
            raise InputError(f"{where} has two columns named {key!r}. Rename one.")
        row[key] = cell
    return row


def read_cells(
    source: Any, where: object, is_header: IsHeader, wanted: str, unnamed: Sequence[str] = ()
) -> list[Row]:
    """Return the rows of a file or a table in memory, without its blank cells and rows.

    `where` names the source in a refusal. `is_header` finds the header of a CSV file or a sheet,
    and `wanted` describes that header in words. A row may be a plain list, if `unnamed` has a name
    for each of its cells.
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
        if row := _filled_cells(record, where):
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
    """Write CSV in which text stays text: it neither ends a row nor runs as a formula."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
        return "'" + cell if is_formula else cell

    safe = frame.map(as_text).rename(columns=as_text)
    # Python quotes a cell with "\r" only if that is part of the line end. So the rows are written
    # with "\r\n", which then becomes "\n" wherever it is outside quotes.
    text = safe.to_csv(index=False, float_format="%.6g", lineterminator="\r\n")
    write_text(path, re.sub(r'("[^"]*")|\r\n', lambda match: match[1] or "\n", text))
