"""`load_task`: a built-in task, a task file, a DataFrame or a list of dicts."""

import contextlib
import functools
import itertools
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..core.metrics import METRICS, Pair
from ..models.model import Model
from ..support.checks import Count, Whole
from ..support.errors import InputError, check_choice, refuse_unless, warn
from ..support.files import DATA, read_data
from ..support.runtime import analysis, say
from ..support.tables import MAX_ROWS, Row
from .answers import BadRow, RowReader, has_stray_space
from .columns import WANTED, check_ids, column_hint, read_rows, unlikely_ids
from .task import MetricFunction, Reference, Task, metric_of
from .templates import corruptions, draw_rows

Item = TypeVar("Item")

BUILT_IN = sorted(path.stem for path in (DATA / "tasks").glob("*.json"))
DEFAULT_PAIRS = 20
REFERENCE_SEED = "reference"  # a user's seed is a number, and so never this one
AS_A_TASK = 'load the pair as a task, with answer_tokens="first"'


@analysis
def load_task(
    task: Any,
    model: Model,
    n: Count | None = None,
    seed: Whole = 0,
    *,
    metric: str | MetricFunction | None = None,
    columns: Mapping[str, str] | None = None,
    answer_tokens: Literal["one", "first"] = "one",
    corruption: str | None = None,
    bos: bool = True,
    skip_invalid: bool = False,
    force: bool = False,
) -> Task:
    """Read pairs of clean and corrupt prompts, and tokenise them for `model`.

    Args:
        task: The name of a built-in task, such as "ioi"; a CSV, TSV, Excel, Parquet, JSON or JSONL
            file; a DataFrame; or a list of dicts. A table needs the columns `clean`, `corrupt`,
            `answer` and `wrong_answer`. The two prompts of a row must have equally many tokens.
        model: The model whose tokenizer is used. The task then serves any model that shares it.
        n: How many pairs to take. By default that is 20 of a built-in task, and all of a table.
        seed: Chooses those pairs.
        metric: "logit-diff", "logit-margin", "log-sum-exp", "prob-diff" or "kl", or a function of
            the last logits and the row. By default it is the task's own, or "logit-diff".
        columns: Maps our column names to yours, as in {"corrupt": "counterfactual"}.
        answer_tokens: "one" refuses an answer of several tokens. "first" takes it, and compares
            the first tokens at which the answers differ.
        corruption: Another of a built-in task's ways to make its corrupt prompts.
        bos: Whether each prompt starts with one beginning-of-sequence token.
        skip_invalid: Leave out the rows that would be refused, and warn with their count.
        force: Take token ids even if they seem to be another tokenizer's.

    Returns:
        A `Task`, which can be sliced like a list.

    Example:
        >>> task = sc.load_task("ioi", model, n=32)
        >>> sc.score_task(model, task).accuracy
    """
    if metric is not None and not callable(metric):
        check_choice("metric", metric, [*METRICS, "greater-than"])
    is_by_year = metric == "greater-than"
    needs_answers = metric is None or is_by_year or metric_of(metric).needs_answers
    reader_for = functools.partial(
        RowReader, bos=bos, needs_answers=needs_answers, whole_answers=answer_tokens == "one"
    )
    reader = reader_for(model)

    if isinstance(task, str) and task in BUILT_IN:
        spec = read_data(f"tasks/{task}.json")
        name, title, default = task, spec["title"], spec["metric"]
        if corruption:
            check_choice(f"corruption of {task}", corruption, corruptions(spec))
            title = f"{title}, {corruption}"
        if (n or 0) > MAX_ROWS:
            raise InputError(f"n={n:,} is over the limit of {MAX_ROWS:,} rows. Ask for fewer.")
        drawn = draw_rows(task, spec, model, seed, corruption)
        pairs = list(map(reader, itertools.islice(drawn, n or DEFAULT_PAIRS)))
        reference = Reference(
            functools.partial(_reference_from_templates, task, spec, corruption, bos)
        )
    else:
        is_path = isinstance(task, str | os.PathLike)
        if isinstance(task, str) and not Path(task).suffix and not Path(task).exists():
            check_choice("task (or file)", task, BUILT_IN)
        if corruption:
            raise InputError("corruption= goes with a built-in task. For a file, use columns=.")
        name = title = Path(task).stem if is_path else "custom"
        where = str(task) if is_path else "The task"
        rows = read_rows(task, where, columns or {})
        given = {key for _, row in rows for key in row}
        default = "logit-diff" if {"answers", "answer_ids"} & given else "greater-than"
        rows = _with_answers(rows, given, where, is_by_year) if needs_answers else rows
        check_ids(rows, where, model)
        # Which rows a seed chooses depends on how many are valid, so skipping needs them all.
        pairs = _tokenise(
            rows if skip_invalid else _sample(rows, n, seed), where, reader, skip_invalid
        )
        pairs = _sample(pairs, n, seed)
        reference = Reference(functools.partial(_reference_from_rows, rows, reader_for))
        if any("answer_ids" in row and "answers" not in row for _, row in rows):
            refuse_unless(force, unlikely_ids(pairs, where, model))
    metric = metric or default
    metric = "prob-diff" if metric == "greater-than" else metric  # over the years as answers
    return Task(name, title, tuple(pairs), metric, bos, model.vocabulary_digest, reference)


def load_tasks(
    names: Sequence[Any],
    model: Model,
    n: int,
    seed: int,
    metric: str,
    corruption: str,
    **options: Any,
) -> list[Task]:
    """Load a figure's tasks. `corruption` applies to those that have it, and "" is the default."""
    known = {name: corruptions(read_data(f"tasks/{name}.json")) for name in BUILT_IN}
    if corruption:
        check_choice("corruption", corruption, sorted(set().union(*known.values())))
    own = {name: corruption for name in names if corruption in known.get(name, ())}
    return [
        load_task(name, model, n, seed, metric=metric or None, corruption=own.get(name), **options)
        for name in names
    ]


def _sample(items: list[Item], n: int | None, seed: int) -> list[Item]:
    shuffled = random.Random(seed).sample(range(len(items)), len(items))
    return [items[index] for index in sorted(shuffled[:n])]


def _with_answers(rows: list[Row], given: set[str], where: str, is_by_year: bool) -> list[Row]:
    """Return `rows`, which keep a year as their label only if that is what gives the answers."""
    answer = min({"answers", "answer_ids"} & given, default=None)
    if answer is None and "label" not in given:
        raise InputError(f"{where} has no answers. It needs {WANTED}{column_hint(rows[0][1])}")
    if answer and not {"wrong_answers", "wrong_answer_ids"} & given:
        if not is_by_year:
            raise InputError(
                f"{where} has no wrong answers. Add a column wrong_answer or, if its answers are "
                "start years, give metric='greater-than'."
            )
        rows = [(place, row | {"label": row.get(answer)}) for place, row in rows]
        unused = {"answers", "answer_ids"}
    else:
        unused = {"label"} if answer else set()
    return [(place, {k: v for k, v in row.items() if k not in unused}) for place, row in rows]


def typed_pair(
    model: Model, clean: Any, corrupt: Any, answer: Any, wrong_answer: str | None
) -> Task:
    """Return a task of one pair. An answer that is not given is its prompt's top token."""
    row: dict[str, Any] = {"clean": clean, "corrupt": corrupt}
    try:
        bare = RowReader(model, needs_answers=False)(row)
        for name, word, side in (
            ("answer", answer, "clean"),
            ("wrong_answer", wrong_answer, "corrupt"),
        ):
            if word:
                row[f"{name}s"] = word
                continue
            top = row[f"{name}_ids"] = int(model.logits(getattr(bare, side))[0, -1].argmax())
            say(
                f"No {name.replace('_', ' ')} was given, so it is {model.pieces([top])[0]!r}, "
                f"the top token of {model.name} on the {side} prompt."
            )
        if row.get("answer_ids", -1) == row.get("wrong_answer_ids"):
            raise BadRow("both prompts have the same top token, so there is nothing to explain")
        pair = RowReader(model, way_out=AS_A_TASK)(row)
    except BadRow as problem:
        raise InputError(f"This prompt pair cannot be used: {problem}") from None
    digest, reference = model.vocabulary_digest, Reference(lambda _: iter([pair]))
    return Task("typed pair", "Typed Pair", (pair,), "logit-diff", True, digest, reference)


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
        way_out = column_hint(rows[0][1]) or " Correct the file for this tokenizer."
        raise InputError(f"{problems[0]}\nNo row can be used.{way_out}")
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


def _reference_from_templates(
    name: str, spec: dict[str, Any], corruption: str | None, bos: bool, model: Model
) -> Iterator[Pair]:
    """Yield a built-in task's pairs, without their answers."""
    with contextlib.suppress(InputError):  # a small task runs out of pairs
        for row in draw_rows(name, spec, model, REFERENCE_SEED, corruption):
            clean, corrupt = (tuple(model.encode(row[side], bos)) for side in ("clean", "corrupt"))
            yield Pair(clean, corrupt, (), (), row)


def _reference_from_rows(
    rows: list[Row], reader: Callable[[Model], RowReader], model: Model
) -> Iterator[Pair]:
    """Yield the valid rows of a user's table, in a fixed random order."""
    read = reader(model)
    for _, row in random.Random(REFERENCE_SEED).sample(rows, len(rows)):
        with contextlib.suppress(BadRow):
            yield read(row)
