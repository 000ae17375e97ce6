"""Tables as people save them: CSV, TSV, JSON and JSONL files, DataFrames and lists of dicts.

Cells of a text table stay text, so "None" is a name and "05" keeps its zero.
"""

import csv
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from ..errors import InputError
from .files import PathLike, open_text, parse_json, write_text
from .texts import json_lines

MAX_ROWS = 200_000
HEADER_SEARCH = 30  # lines in which a header is looked for, below any title

Row = tuple[str, dict[str, Any]]  # where it stands, and its cells by normalised column name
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


def _delimited(file: TextIO, where: object, is_header: IsHeader, wanted: str) -> Iterator[Any]:
    top, line = list(itertools.islice(file, HEADER_SEARCH)), 1
    try:
        for (skipped, text), delimiter in itertools.product(enumerate(top), ",;\t|"):  # noqa: B007
            dialect: Any = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in text}
            if is_header([column_key(cell) for cell in next(csv.reader([text], **dialect), [])]):
                break
        else:
            start = "".join(top)[:80]
            raise InputError(f"{where} starts {start!r}, and has no header with {wanted}")
        # Rows are counted first, which is several times faster than keeping them.
        counted = csv.reader(itertools.chain(top[skipped:], file), **dialect)
        _check_count(sum(1 for _ in itertools.islice(counted, 1, MAX_ROWS + 2)), where)
        file.seek(0)
        reader = csv.reader(itertools.islice(file, skipped, None), strict=True, **dialect)
        header = next(reader)
        line = skipped + reader.line_num + 1
        for cells in reader:
            if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{where}, line {line}, has {len(cells)} cells and its header {len(header)}. "
                    f"Put double quotes around text that contains {delimiter!r}."
                )
            if cells != header:  # files joined end to end repeat it
                yield f"line {line}", zip(header, cells, strict=False)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{where}, line {line}, cannot be read as a table ({error}). "
            "Check its double quotes, and that the file is not cut off."
        ) from None


def _records(value: Any, where: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        lists = {column_key(k): v for k, v in value.items() if isinstance(v, list)}
        nested = [v for v in lists.values() if v and isinstance(v[0], Mapping)]
        value = lists.get("prompts", nested[0] if len(nested) == 1 else [value])
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"{where} holds no rows. Give a list of objects, one for each row.")
    return ((f"row {number}", record) for number, record in enumerate(value, 1))


def _file(path: Path, is_header: IsHeader, wanted: str) -> Iterator[tuple[str, Any]]:
    file, suffix = open_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _delimited(file, path, is_header, wanted)
    text = file.read()
    if suffix in (".jsonl", ".ndjson") or re.match(r"\s*\{[^\n]*\}[ \t]*\n\s*\{", text):
        return json_lines(text, path)
    if suffix == ".json" or text.lstrip().startswith(("[", "{")):
        return _records(parse_json(text, path), path)
    return _delimited(io.StringIO(text), path, is_header, wanted)


def read_table(source: Any, where: object, is_header: IsHeader, wanted: str) -> list[Row]:
    """The non-empty rows. `is_header` knows the header; `wanted` describes it in a refusal."""
    if isinstance(source, str | os.PathLike):
        records = _file(Path(source), is_header, wanted)
    elif isinstance(source, pd.DataFrame):
        cells = (zip(source.columns, row, strict=True) for row in source.to_numpy(object))
        records = _records(cells, where)
    else:
        records = _records(source, where)

    found = list(itertools.islice(records, MAX_ROWS + 1))
    _check_count(len(found), where)
    rows = []
    for place, record in found:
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


def write_table(path: PathLike, frame: pd.DataFrame) -> None:
    """Write CSV in which no text cell can be taken for a spreadsheet formula."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if is_formula else cell

    safe = frame.map(as_text).rename(columns=as_text)
    write_text(path, safe.to_csv(index=False, float_format="%.6g", lineterminator="\n"))
