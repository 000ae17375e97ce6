"""Read running text, from a file or from memory, as a sequence of passages."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from .checks import PathLike
from .errors import InputError
from .files import DATA, json_values, read_text
from .runtime import say

EVALUATION = DATA / "evaluation.jsonl"
LONG_EVALUATION = DATA / "evaluation_long.jsonl"


def tidy(text: str) -> str:
    """Undo what editors do unseen: accents split from their letters, and no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def _json_passages(text: str, path: Path) -> Iterator[Any]:
    """Yield the value on each line of a JSONL file, or its items if it is a list."""
    for _, value in json_values(text, path):
        if isinstance(value, list):
            yield from value
        else:
            yield value


def _passages(path: Path) -> Iterable[Any]:
    """Split a file into passages. For plain text, also tell the user how it was split."""
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return _json_passages(text, path)
    if path.suffix.lower() in (".json", ".csv", ".tsv"):
        raise InputError(f"{path} would be read as prose. Give a .txt or a .jsonl file.")

    # Drop the spaces at the end of each line, so that a line of spaces counts as blank.
    text = re.sub(r"(?<![ \t])[ \t]+\n", "\n", text.strip())
    paragraphs = re.split(r"\n{2,}", text)
    if len(paragraphs) > 1:
        passages, how = paragraphs, "between blank lines"
    else:
        passages, how = text.split("\n"), "one on each line"
    lines = len(text.splitlines())
    say(f"Read {len(passages):,} passages from the {lines:,} lines of {path}: {how}.")
    return (passage.strip() for passage in passages)


def read_texts(source: Iterable[Any] | PathLike | None) -> Iterator[str]:
    """Yield each passage of `source` that is not empty, reading no further than is asked for.

    `source` is a path, some strings, or a table with a column "text". None stands for the
    evaluation text that ships with the library.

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
