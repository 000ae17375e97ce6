"""Give a user's table our column names, and check that its token ids fit the model."""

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

# The keys are our names for the columns. The values add the names that other tools give them.
COLUMNS = {
    "clean": ("clean",),
    "corrupt": ("corrupt", "corrupted"),
    "answers": ("answers", "answer"),
    "wrong_answers": ("wrong_answers", "wrong_answer"),
    "answer_ids": ("answer_ids", "correct_idx"),
    "wrong_answer_ids": ("wrong_answer_ids", "incorrect_idx"),
    "label": ("label",),
}
SAMPLE = 8  # how many rows are checked when answers are given only as token ids
# An answer is wildly unlikely if its probability is under this share of the top token's, and also
# under half of a uniform guess.
UNLIKELY = 1e-4
OURS = {alias: name for name, aliases in COLUMNS.items() for alias in aliases}
WANTED = (
    "the columns clean and corrupt, and answer and wrong_answer (or correct_idx and "
    "incorrect_idx, or a label year). Map other names with columns={'clean': 'your name'}."
)


def _nested(row: dict[str, Any], dotted: str) -> Any:
    """Return the cell that a name such as `metadata.subject` leads to, or None."""
    if dotted in row:
        return row[dotted]
    cell: Any = row
    for key in dotted.split("."):
        if not isinstance(cell, Mapping):
            return None
        cell = next((value for name, value in cell.items() if column_key(name) == key), None)
    return cell


def _spans(cell: Any) -> list[str] | None:
    """Return the parts of a prompt that was stored as a list of texts, or else None."""
    parts = as_list(cell)
    if len(parts) > 1 and all(isinstance(part, str) for part in parts):
        return parts
    return None


def _our_names(mapped: Mapping[str, str]) -> dict[str, str]:
    """Return our name for each name that a table may use, given those that the user `mapped`."""

    # Mapping a column of answers sets aside the usual ones, whether they hold words or ids.
    def meaning(name: str) -> str:
        return name.replace("_ids", "s")

    taken = {meaning(name) for name in mapped.values()}
    unused = {alias: f"unused_{alias}" for alias, name in OURS.items() if meaning(name) in taken}
    return {**OURS, **unused, **mapped}


def read_rows(source: Any, where: str, columns: Mapping[str, str]) -> list[Row]:
    """Return the rows of a task's table, under our column names.

    `columns` maps our names to the user's, as in `{"clean": "prompt"}`. `where` names the table in
    a refusal.
    """
    for ours in columns:
        check_choice("key of columns=", ours, OURS)
    mapped = {column_key(theirs): OURS[ours] for ours, theirs in columns.items()}
    names = _our_names(mapped)

    def is_header(keys: Iterable[str]) -> bool:
        return {"clean", "corrupt"} <= {names.get(key) for key in keys}

    # Read the table, and make a column of each nested field that the user has named.
    table = read_cells(source, where, is_header, WANTED)
    for _, row in table:
        named = {key: _nested(row, key) for key in mapped}
        row |= {key: cell for key, cell in named.items() if not is_blank(cell)}
    keys = column_names(table)
    if missing := mapped.keys() - keys:
        raise InputError(f"{where} has no column {min(missing)!r}. It has: {short_list(keys)}.")
    check_columns(table, where, is_header, WANTED)

    # Rename the columns, and join any prompts that are stored in parts.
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
        clean, corrupt = _spans(renamed.get("clean")), _spans(renamed.get("corrupt"))
        if clean and corrupt:
            renamed |= {"clean": "".join(clean), "corrupt": "".join(corrupt)}
            joined.append(place)
        rows.append((place, renamed))
    if joined:
        warn(f"{where}: prompts that are lists of texts were joined, first in {joined[0]}.")
    return rows


def column_hint(row: dict[str, Any]) -> str:
    """Return a sentence on the columns of `row` that seem to hold its answers, or else ""."""
    spare = [key for key in row if key not in COLUMNS and re.search("answer|target|idx|_id", key)]
    if len(spare) < 2:
        return ""
    are_ids = all(whole_number(row[key]) is not None for key in spare[:2])
    our_names = SIDES.values() if are_ids else SIDES.keys()
    columns = dict(zip(our_names, spare, strict=False))
    return f" If its answers are in other columns, name them: columns={columns}."


def check_ids(rows: list[Row], where: str, model: Model) -> None:
    """Refuse a table with a token id that is outside the vocabulary, or is not its row's word.

    One such id condemns every row, since the others could fit this model only by accident.
    """
    vocab = model.vocab

    @functools.cache
    def spells(token: int, word: str) -> bool:
        """Return whether `token` is `word`, or is how that word starts."""
        starts = (model.encode(text, bos=False)[:1] for text in (word, f" {word}"))
        return model.pieces([token])[0].strip() == word or [token] in starts

    for place, row in rows:
        for name, ids in SIDES.items():
            words = [str(word).strip() for word in as_list(row.get(name, []))]
            numbers = map(whole_number, as_list(row.get(ids, [])))
            for token in numbers:
                if token is None:
                    continue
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
    """Return a reason to doubt the answers' token ids, if the model would never say them.

    This is the only check that is possible when a table gives ids without their words.
    """
    margins = []
    for pair in pairs[:SAMPLE]:
        if not pair.answers:
            continue
        log_probs = model.logits(pair.clean)[0, -1].log_softmax(0)  # [vocab]
        half_uniform = -math.log(2 * model.vocab)
        far_below_top = float(log_probs.max()) + math.log(UNLIKELY)
        best_answer = float(log_probs[[*pair.answers, *pair.wrong_answers]].max())
        margins.append(best_answer - min(half_uniform, far_below_top))
    if not margins or np.median(margins) >= 0:
        return []
    read = pairs[0].row["answers"] + pairs[0].row["wrong_answers"]
    return [
        f"{where}: {model.name} finds these answers wildly unlikely, so the ids seem to be another "
        f"tokenizer's. The first row's read {read}. Give the answers as words."
    ]
