"""Running text, for training and measuring: from strings, a text file or a JSONL file."""

import os
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError, check_count
from ..progress import say
from .files import DATA, PathLike, open_text, parse_json

EVALUATION = DATA / "evaluation.jsonl"
LONG_EVALUATION = DATA / "evaluation_long.jsonl"


def tidy(text: str) -> str:
    """Undo what editors do unseen: accents split from their letters, and no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def json_lines(text: str, where: object) -> Iterator[tuple[str, Any]]:
    """Each non-empty line's place and value. A file that holds one list gives its items."""
    if text.lstrip().startswith("["):
        for number, item in enumerate(parse_json(text, where), 1):
            yield f"row {number}", item
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, f"{where}, line {number},")


def _passages(path: Path) -> Iterable[Any]:
    text = open_text(path).read()
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return (value for _, value in json_lines(text, path))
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
    for number, item in enumerate(source, 1):
        text = item.get("text") if isinstance(item, Mapping) else item
        if not isinstance(text, str):
            raise InputError(
                f'Text number {number} is neither a string nor an object with a "text" string: '
                f"{item!r:.80}"
            )
        if text.strip():
            yield tidy(text)


def sentences(source: Iterable[str] | PathLike | None, n: int, seed: int = 0) -> list[str]:
    """A seeded sample of at most `n` passages' first sentences, each cut before its last word.

    The cut leaves the model a word to predict. At most 24 words are kept.
    """
    check_count("The number of prompts", n)
    cut = []
    for passage in read_texts(source):
        words = re.split(r"(?<=[a-z]{2}[.!?])\s|\n", passage.strip())[0].split()
        if len(words) > 2:
            cut.append(" ".join(words[:-1][:24]))
    return random.Random(seed).sample(cut, len(cut))[:n]
