"""From one row of text to a `Pair` of token ids: what the user meant, or why not."""

import ast
import contextlib
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.model import Model
from ..storage.texts import tidy
from .task import Pair


class BadRow(InputError):
    """One row cannot be used. The rest of its file may be fine."""


def as_list(cell: Any) -> list[Any]:
    """A cell's items. A text table holds a list as its Python or JSON spelling."""
    if isinstance(cell, str) and re.fullmatch(r"""\s*\[\s*["'\d][^\n]*\]\s*""", cell):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell.strip())
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else [cell]


def whole_number(cell: Any) -> int | None:
    match = re.fullmatch(r"\s*(-?\d{1,18})([.,]0{1,2})?\s*", str(cell))
    return int(match[1]) if match else None


def has_stray_space(prompts: Sequence[str]) -> bool:
    """Whether a prompt ends in a space, or only one of the two starts with one."""
    clean, corrupt = map(tidy, prompts)
    return " " in (clean[-1], corrupt[-1]) or (clean[0] == " ") != (corrupt[0] == " ")


def needs_space(prompt: str, answer: str) -> bool:
    """Whether `answer`, typed bare, starts a new word after `prompt`."""
    last, first = prompt[-1], answer[0]
    if not first.isalnum() or unicodedata.east_asian_width(first) == "W":
        return False
    if last.isdigit() and first.isdigit():
        return False
    if last == '"':
        return prompt.count('"') % 2 == 0
    return not (last.isspace() or last in "([{<“‘'/-_$£€#@")  # noqa: RUF001


@functools.lru_cache(maxsize=4)
def _years(tokenizer: Any) -> list[int]:
    tokens = [tokenizer.encode(f"{year:02}", add_special_tokens=False) for year in range(100)]
    if any(len(ids) != 1 for ids in tokens):
        raise InputError(
            "The greater-than metric needs each of 00 to 99 to be one token, and this model's "
            "tokenizer splits some of them. Choose another model or task."
        )
    return [ids[0] for ids in tokens]


class RowReader:
    def __init__(self, model: Model, bos: bool, need_answers: bool) -> None:
        self.model, self.bos, self.need_answers = model, bos, need_answers

    def _show(self, ids: list[int]) -> str:
        pieces = self.model.pieces(ids[:60])
        return str(pieces) + (f" and {len(ids) - 60} more" if ids[60:] else "")

    def _word(self, prompt: str, answer: Any) -> int:
        if isinstance(answer, bool) or not isinstance(answer, str | int | np.integer):
            raise BadRow(f"the answer {answer!r} is not text; put it in quotes")
        text = tidy(str(answer))
        word = text.strip(" ")
        if not word:
            raise BadRow("an answer is empty")
        spaced = needs_space(prompt, word) or (text[0] == " " and prompt[-1] != " ")
        text = " " * spaced + word
        before, whole = self.model.encode(prompt), self.model.encode(prompt + text)
        in_context = whole[: len(before)] == before
        ids = whole[len(before) :] if in_context else self.model.encode(text, bos=False)
        if len(ids) != 1:
            raise BadRow(f"the answer {text!r} is {len(ids)} tokens, not one: {self._show(ids)}")
        return ids[0]

    def _after_year(self, prompt: str, label: Any) -> list[list[int]]:
        year = whole_number(label)
        found = year is not None and 0 <= year < 99 and re.search(rf"\d{year:02}\D", prompt)
        if year is None or not found or not prompt[-1].isdigit():
            raise BadRow(
                f"the label {label!r} is not the last two digits (00 to 98) of a start year in "
                f"{prompt!r}, or that prompt does not end in a century"
            )
        years = _years(self.model.tokenizer)
        return [years[year + 1 :], years[: year + 1]]

    def _answers(self, prompt: str, row: dict[str, Any]) -> list[list[int]]:
        if "label" in row and not {"answers", "answer_ids"} & row.keys():
            try:
                return self._after_year(prompt, row["label"])
            except InputError:
                if self.need_answers:  # to a metric function, a label may mean anything
                    raise
        sides = []
        for words, ids in (("answers", "answer_ids"), ("wrong_answers", "wrong_answer_ids")):
            if ids in row:
                numbers = [whole_number(item) for item in as_list(row[ids])]
                if None in numbers:
                    raise BadRow(f"the token id {row[ids]!r} is not a whole number")
                sides.append([number for number in numbers if number is not None])
            else:
                sides.append([self._word(prompt, word) for word in as_list(row.get(words, []))])
            if self.need_answers and not sides[-1]:
                raise BadRow(f"it has no {words.replace('_', ' ')}")
        return sides

    def _drops_trailing_space(self, prompt: str, row: dict[str, Any]) -> bool:
        """True unless the space belongs to the prompt, as before a digit for some tokenizers."""
        try:
            answers, _ = self._answers(prompt.rstrip(" "), row)
        except BadRow:
            return False
        return "answer_ids" not in row or self.model.pieces(answers)[0].startswith(" ")

    def __call__(self, row: dict[str, Any]) -> Pair:
        for side in ("clean", "corrupt"):
            if not isinstance(row.get(side), str) or not row[side].strip():
                raise BadRow(f"its {side} prompt is missing or is not text")
        texts = [tidy(row["clean"]), tidy(row["corrupt"])]
        if has_stray_space(texts):  # a leading space is kept only where it looks meant
            texts = [text.lstrip(" ") for text in texts]
        bare = [text.rstrip(" ") for text in texts]
        if bare != texts and self._drops_trailing_space(texts[0], row):
            texts = bare
        clean, corrupt = (self.model.encode(text, self.bos) for text in texts)

        problem = None
        if max(len(clean), len(corrupt)) > self.model.context:
            problem = f"a prompt is beyond the context window of {self.model.context} tokens"
        elif len(clean) != len(corrupt):
            problem = f"the prompts have unequal lengths, {len(clean)} and {len(corrupt)} tokens"
        elif clean == corrupt:
            problem = "the clean and corrupt prompts are identical"
        if problem:
            raise BadRow(
                f"{problem}\n  clean:   {self._show(clean)}\n  corrupt: {self._show(corrupt)}"
            )

        right, wrong = (tuple(dict.fromkeys(ids)) for ids in self._answers(texts[0], row))
        if both := sorted(set(right) & set(wrong)):
            raise BadRow(f"{self._show(both)} is an answer and also a wrong answer")
        read = {
            "clean": texts[0],
            "corrupt": texts[1],
            "answers": self.model.pieces(right),
            "wrong_answers": self.model.pieces(wrong),
            "answer_ids": list(right),
            "wrong_answer_ids": list(wrong),
        }
        return Pair(tuple(clean), tuple(corrupt), right, wrong, row | read)
