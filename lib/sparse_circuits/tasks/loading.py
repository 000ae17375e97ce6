"""`load_task`: a built-in task, a task file, a DataFrame or a list of dicts."""

import itertools
import os
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import InputError, check_choice, check_count, warn
from ..models.model import Model
from ..storage.files import DATA, read_json
from ..storage.tables import Row, column_key, read_table
from .rows import BadRow, RowReader, as_list, has_stray_space, whole_number
from .task import METRICS, CustomMetric, Pair, Task
from .templates import draw_rows

BUILT_IN = sorted(path.stem for path in (DATA / "tasks").glob("*.json"))
DEFAULT_PAIRS = 20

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
OURS = {alias: name for name, aliases in COLUMNS.items() for alias in aliases}
WANTED = (
    "the columns clean and corrupt, and answer and wrong_answer (or correct_idx and "
    "incorrect_idx, or a label year). Map other names with columns={'clean': 'your name'}."
)


def load_task(
    task: Any,
    model: Model,
    n: int | None = None,
    seed: int = 0,
    *,
    metric: str | CustomMetric | None = None,
    columns: Mapping[str, str] | None = None,
    bos: bool = True,
    skip_invalid: bool = False,
) -> Task:
    """Tokenise a task for `model`.

    A built-in task draws `n` pairs (20 by default). Any other source gives all its rows in order,
    or a seeded sample of at most `n`. `columns` maps our column names to the source's.
    `skip_invalid` leaves out the rows that would be refused, and warns with their count.
    """
    if not isinstance(model, Model):
        raise InputError("load_task takes the task first, then a model from load_model.")
    check_count("seed", seed, least=0)
    if n is not None:
        check_count("n", n)
    if metric is not None and not callable(metric):
        check_choice("metric", metric, [*METRICS, "greater-than"])

    if isinstance(task, str) and task in BUILT_IN:
        spec = read_json(DATA / "tasks" / f"{task}.json")
        name, title, default = task, spec["title"], spec["metric"]
        drawn = itertools.islice(draw_rows(task, spec, model, int(seed)), n or DEFAULT_PAIRS)
        rows = [(f"row {number}", row) for number, row in enumerate(drawn, 1)]
        where = name
    else:
        is_path = isinstance(task, str | os.PathLike)
        if isinstance(task, str) and not Path(task).suffix and not Path(task).exists():
            check_choice("task (or file)", task, BUILT_IN)
        name = title = Path(task).stem if is_path else "custom"
        where = str(task) if is_path else "The task"
        rows = _read_rows(task, where, columns or {})
        _check_ids(rows, where, model)
        answered = any({"answers", "answer_ids"} & row.keys() for _, row in rows)
        default = "logit-diff" if answered else "greater-than"
        if answered and not callable(metric):  # then a label is just another column
            rows = [(place, {k: v for k, v in row.items() if k != "label"}) for place, row in rows]
        elif not callable(metric) and not any("label" in row for _, row in rows):
            raise InputError(f"{where} has no answers. It needs {WANTED}")

    reader = RowReader(model, bos, need_answers=not callable(metric))
    pairs = _tokenise(rows, where, reader, skip_invalid)
    if n is not None and n < len(pairs):
        shuffled = random.Random(int(seed)).sample(range(len(pairs)), len(pairs))
        pairs = [pairs[index] for index in sorted(shuffled[:n])]
    metric = metric or default
    metric = "prob-diff" if metric == "greater-than" else metric  # over the years as answers
    return Task(name, title, tuple(pairs), metric, bos, model.vocabulary_digest)


def swap_subject(ioi: Task, model: Model) -> Task:
    """The same clean prompts. A corrupt one keeps both names, and makes the other the subject."""
    rows = []
    for row in (pair.row for pair in ioi.pairs):
        (answer,), (subject,) = row["answers"], row["wrong_answers"]
        rows.append(row | {"corrupt": answer.join(row["clean"].rsplit(subject, 1))})
    return replace(load_task(rows, model), name="ioi-swapped", title="IOI, subject swapped")


def _read_rows(source: Any, where: str, columns: Mapping[str, str]) -> list[Row]:
    """The source's rows, under our column names."""
    for ours in columns:
        check_choice("key of columns=", ours, OURS)
    mapped = {column_key(theirs): OURS[ours] for ours, theirs in columns.items()}
    taken = {
        name.replace("_ids", "s") for name in mapped.values()
    }  # words and ids replace each other
    unused = {alias for alias, name in OURS.items() if name.replace("_ids", "s") in taken}
    names = OURS | {alias: f"unused_{alias}" for alias in unused} | mapped

    def is_header(keys: Iterable[str]) -> bool:
        return {"clean", "corrupt"} <= {names.get(key) for key in keys}

    table = read_table(source, where, is_header, WANTED)
    keys = dict.fromkeys(key for _, row in table for key in row)
    if missing := mapped.keys() - keys:
        raise InputError(f"{where} has no column {min(missing)!r}. It has: {', '.join(keys)}.")
    if not is_header(keys):
        raise InputError(f"{where} has the columns {', '.join(keys)}. It needs {WANTED}")
    rows = []
    for place, row in table:
        renamed = {names.get(key, key): cell for key, cell in row.items()}
        if len(renamed) < len(row):
            raise InputError(
                f"{where}, {place}, has two columns for one thing, among {', '.join(row)}. "
                "Choose one with columns=."
            )
        rows.append((place, renamed))
    return rows


def _check_ids(rows: list[Row], where: str, model: Model) -> None:
    """One foreign id condemns every row: the others would fit the vocabulary only by accident."""
    vocab = model.vocab
    for place, row in rows:
        for cell in as_list(row.get("answer_ids", [])) + as_list(row.get("wrong_answer_ids", [])):
            if not 0 <= (whole_number(cell) or 0) < vocab:
                raise InputError(
                    f"{where}, {place}: the token id {cell} is outside the vocabulary of "
                    f"{model.name} ({vocab:,} tokens), so the file was made for another tokenizer. "
                    "Use that model, or give the answers as words."
                )


def _tokenise(rows: list[Row], where: str, reader: RowReader, skip_invalid: bool) -> list[Pair]:
    pairs, problems, spaced = [], [], []
    for place, row in rows:
        try:
            pairs.append(reader(row))
        except BadRow as problem:
            problems.append(f"{where}, {place}: {problem}")
            continue
        if has_stray_space([row["clean"], row["corrupt"]]):
            spaced.append(place)
    count = f"{len(problems)} of {len(rows)} rows"
    if not pairs:
        raise InputError(f"{problems[0]}\nNo row can be used. Correct the file for this tokenizer.")
    if problems and not skip_invalid:
        raise InputError(
            f"{problems[0]}\n{count} cannot be used. Correct them, or skip them with "
            "skip_invalid=True (--skip-invalid)."
        )
    if problems:
        warn(f"Skipped {count}. The first: {problems[0]}")
    if spaced:
        warn(
            f"{where}: {len(spaced)} of {len(rows)} rows have a trailing space or a stray leading "
            f"one, first {spaced[0]}. Spaces around those prompts were dropped, except a trailing "
            "one that the answer's token needs."
        )
    return pairs
