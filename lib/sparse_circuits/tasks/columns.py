"""A user's table under our column names, and checks that its columns mean what we take them to."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.metrics import Pair
from ..models.model import Model
from ..support.errors import InputError, check_choice, warn
from ..support.tables import (
    Row,
    check_columns,
    column_key,
    column_names,
    is_blank,
    read_cells,
    short_list,
)
from .answers import SIDES, as_list, whole_number

# Our name for each column, then the names that other tools give it.
COLUMNS = {
    "clean": ("clean",),
    "corrupt": ("corrupt", "corrupted"),
    "answers": ("answers", "answer"),
    "wrong_answers": ("wrong_answers", "wrong_answer"),
    "answer_ids": ("answer_ids", "correct_idx"),
    "wrong_answer_ids": ("wrong_answer_ids", "incorrect_idx"),
    "label": ("label",),
}
SAMPLE = 8  # rows on which ids without words are checked
UNLIKELY = 1e-4  # of the top token's probability; such an answer is also below a uniform guess
OURS = {alias: name for name, aliases in COLUMNS.items() for alias in aliases}
WANTED = (
    "the columns clean and corrupt, and answer and wrong_answer (or correct_idx and "
    "incorrect_idx, or a label year). Map other names with columns={'clean': 'your name'}."
)


def _nested(row: dict[str, Any], dotted: str) -> Any:
    def inside(cell: Any, key: str) -> Any:
        cells = cell.items() if isinstance(cell, Mapping) else ()
        return next((value for name, value in cells if column_key(name) == key), None)

    return row.get(dotted, functools.reduce(inside, dotted.split("."), row))


def _spans(cell: Any) -> list[str] | None:
    """The parts of a prompt that was stored as a list of texts."""
    parts = as_list(cell)
    return parts if len(parts) > 1 and all(isinstance(part, str) for part in parts) else None


def read_rows(source: Any, where: str, columns: Mapping[str, str]) -> list[Row]:
    for ours in columns:
        check_choice("key of columns=", ours, OURS)
    mapped = {column_key(theirs): OURS[ours] for ours, theirs in columns.items()}
    taken = {name.replace("_ids", "s") for name in mapped.values()}  # ids and words displace
    unused = {alias for alias, name in OURS.items() if name.replace("_ids", "s") in taken}
    names = OURS | {alias: f"unused_{alias}" for alias in unused} | mapped

    def is_header(keys: Iterable[str]) -> bool:
        return {"clean", "corrupt"} <= {names.get(key) for key in keys}

    table = read_cells(source, where, is_header, WANTED)
    for _, row in table:
        row |= {key: cell for key in mapped if not is_blank(cell := _nested(row, key))}
    keys = column_names(table)
    if missing := mapped.keys() - keys:
        raise InputError(f"{where} has no column {min(missing)!r}. It has: {short_list(keys)}.")
    check_columns(table, where, is_header, WANTED)
    rows, joined = [], []
    for place, row in table:
        renamed = {names.get(key, key): cell for key, cell in row.items()}
        if len(renamed) < len(row):
            meanings = [names.get(key, key) for key in row]
            twins = [key for key in row if meanings.count(names.get(key, key)) > 1]
            raise InputError(
                f"{where}, {place}, has two columns for one thing, among {short_list(twins)}. "
                "Choose one with columns=."
            )
        if (clean := _spans(renamed.get("clean"))) and (corrupt := _spans(renamed.get("corrupt"))):
            renamed |= {"clean": "".join(clean), "corrupt": "".join(corrupt)}
            joined.append(place)
        rows.append((place, renamed))
    if joined:
        warn(f"{where}: prompts that are lists of texts were joined, first in {joined[0]}.")
    return rows


def column_hint(row: dict[str, Any]) -> str:
    """A sentence on the columns of `row` that seem to hold its answers under other names."""
    spare = [key for key in row if key not in COLUMNS and re.search("answer|target|idx|_id", key)]
    if len(spare) < 2:
        return ""
    are_ids = all(whole_number(row[key]) is not None for key in spare[:2])
    columns = dict(zip(SIDES.values() if are_ids else SIDES, spare, strict=False))
    return f" If its answers are in other columns, name them: columns={columns}."


def check_ids(rows: list[Row], where: str, model: Model) -> None:
    """One foreign id condemns every row: the others would fit the vocabulary only by accident."""
    vocab = model.vocab

    @functools.cache
    def spells(token: int, word: str) -> bool:
        starts = (model.encode(text, bos=False)[:1] for text in (word, f" {word}"))
        return model.pieces([token])[0].strip() == word or [token] in starts

    for place, row in rows:
        for name, ids in SIDES.items():
            words = [str(word).strip() for word in as_list(row.get(name, []))]
            numbers = map(whole_number, as_list(row.get(ids, [])))
            for token in (number for number in numbers if number is not None):
                if not 0 <= token < vocab:
                    problem = f"is outside the vocabulary of {model.name} ({vocab:,} tokens)"
                elif words and not any(spells(token, word) for word in words):
                    problem = f"is {model.pieces([token])[0]!r} for {model.name}, not {words[0]!r}"
                else:
                    continue
                raise InputError(
                    f"{where}, {place}: the token id {token} {problem}, so the file was made for "
                    "another tokenizer. Use that model, or give the answers as words: "
                    "columns={'answer': 'answer', 'wrong_answer': 'wrong_answer'}."
                )


def unlikely_ids(pairs: Sequence[Pair], where: str, model: Model) -> list[str]:
    """Ids without words can only be checked by whether the model would ever say them."""
    margins = []
    for pair in (pair for pair in pairs[:SAMPLE] if pair.answers):
        log_probs = model.logits(pair.clean)[0, -1].log_softmax(0)
        floor = min(-math.log(2 * model.vocab), float(log_probs.max()) + math.log(UNLIKELY))
        margins.append(float(log_probs[[*pair.answers, *pair.wrong_answers]].max()) - floor)
    if not margins or np.median(margins) >= 0:
        return []
    read = pairs[0].row["answers"] + pairs[0].row["wrong_answers"]
    return [
        f"{where}: {model.name} finds these answers wildly unlikely, so the ids seem to be another "
        f"tokenizer's. The first row's read {read}. Give the answers as words."
    ]
