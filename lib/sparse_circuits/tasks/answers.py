"""Turn one row of a task into a `Pair` of token ids, or say why it cannot be used."""

import ast
import contextlib
import functools
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..core.metrics import Pair
from ..models.model import Model
from ..models.prompts import is_chat
from ..models.spans import Spans, spans_of, text_spans
from ..models.tokens import continuation
from ..support.errors import InputError, TokenizerSplits
from ..support.texts import tidy
from .roles import OWN_ROLES


class BadRow(InputError):
    """One row cannot be used. The rest of its file may be fine."""


def as_list(cell: Any) -> list[Any]:
    """Return a cell's items. A text table holds a list as its Python or JSON spelling."""
    if isinstance(cell, str) and re.fullmatch(r"""\s*\[\s*["'\d][^\n]*\]\s*""", cell):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell.strip())
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else [cell]


def whole_number(cell: Any) -> int | None:
    match = re.fullmatch(r"\s*(-?\d{1,18})([.,]0{1,2})?\s*", str(cell))
    return int(match[1]) if match else None


def shown(model: Model, ids: list[int]) -> str:
    return str(model.labels(ids[:60])) + (f" and {len(ids) - 60} more" if ids[60:] else "")


LONGEST = 16  # tokens of an answer that count towards its likelihood
RIVALS = 8  # the first answers of a long list, which decide for all of it


def _is_latin(character: str) -> bool:
    return character.isalpha() and unicodedata.name(character, "").startswith("LATIN")


def _is_plain(prompt: str, answer: str) -> bool:
    """Return whether the text alone shows that the answer starts a new word."""
    return answer[0] == " " or (_is_latin(prompt[-1]) and _is_latin(answer[0]))


def _tokens(model: Model, prompt: str, text: str) -> list[int]:
    """Return the tokens of `text` after `prompt` or, if the two would merge, after a line break."""
    for lead in (prompt, "\n"):
        before, whole = model.encode(lead), model.encode(lead + text)
        if whole[: len(before)] == before:
            return whole[len(before) :]
    return model.encode(text, bos=False)


def _takes_space(model: Model, prompt: str, words: list[str]) -> bool:
    """Return whether the model is likelier to write one of `words` with a space after `prompt`.

    Whole texts are compared, since a word can merge with the prompt's last token, as in "don't".
    """
    most = min(len(model.prompt_ids(prompt)) + LONGEST, (model.context or model.window) + 1)

    @functools.lru_cache(1)
    def log_probs(ids: tuple[int, ...]) -> Tensor:
        return model.logits(ids)[0].log_softmax(-1)

    def log_prob(text: str) -> float:
        ids = model.encode(text, most=most)
        return float(log_probs(tuple(ids[:-1]))[range(len(ids) - 1), ids[1:]].sum())

    bare, spaced = (
        np.logaddexp.reduce([log_prob(prompt + space + word) for word in words[:RIVALS]])
        for space in ("", " ")
    )
    return bool(spaced > bare)


def spell(model: Model, prompt: str, answers: Sequence[Any]) -> list[list[int]]:
    """Return each answer's tokens after `prompt`.

    A Latin word after a Latin word gets a space, and so does an answer that is typed with one. The
    model decides for the rest: once for all words and numbers, so that rivals are spelt alike, and
    once for all signs.
    """
    texts = []
    for answer in answers:
        if isinstance(answer, bool) or not isinstance(answer, str | int | np.integer):
            raise BadRow(f"the answer {answer!r} is not text; put it in quotes")
        if not (text := tidy(str(answer))).strip(" "):
            raise BadRow("an answer is empty")
        texts.append(text.rstrip(" "))

    @functools.cache
    def decided(is_word: bool) -> bool:
        alike = [
            text for text in texts if not _is_plain(prompt, text) and text[0].isalnum() == is_word
        ]
        return _takes_space(model, prompt, alike)

    spelt = []
    for text in texts:
        has_space = prompt[-1] != " " and (_is_plain(prompt, text) or decided(text[0].isalnum()))
        space = " " if has_space else ""
        ids = _tokens(model, prompt, space + text.lstrip(" "))
        if not ids:
            raise BadRow(f"the answer {text!r} has no token")
        spelt.append(ids)
    return spelt


def shared_lead(answers: Sequence[list[int]]) -> list[int]:
    """Return the tokens with which all answers start, leaving each at least its last."""
    columns = zip(*(ids[:-1] for ids in answers), strict=False)
    return [same[0] for same in itertools.takewhile(lambda same: len(set(same)) == 1, columns)]


@functools.lru_cache(maxsize=4)
def _years(tokenizer: Any) -> list[int]:
    tokens = [tokenizer.encode(f"{year:02}", add_special_tokens=False) for year in range(100)]
    if any(len(ids) != 1 for ids in tokens):
        raise TokenizerSplits(
            "The greater-than metric needs each of 00 to 99 to be one token, and this model's "
            "tokenizer splits some of them. Choose another model or task."
        )
    return [ids[0] for ids in tokens]


def after_year(model: Model, prompt: str, label: Any) -> list[list[int]]:
    """Return Greater Than's answers, which are the years after `label`, and its wrong answers."""
    year = whole_number(label)
    found = year is not None and 0 <= year < 99 and re.search(rf"\d{year:02}\D", prompt)
    if year is None or not found or not prompt[-1].isdigit():
        raise BadRow(
            f"the label {label!r} is not the last two digits (00 to 98) of a start year in "
            f"{prompt!r}, or that prompt does not end in a century"
        )
    years = _years(model.tokenizer)
    return [years[year + 1 :], years[: year + 1]]


SIDES = {"answers": "answer_ids", "wrong_answers": "wrong_answer_ids"}  # as words, and as ids


def as_chat(cell: Any) -> list[Any] | None:
    """Return the messages in a cell, or None. A text table holds them as JSON."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", cell):
        try:
            return list(ast.literal_eval(cell.strip()))
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            raise BadRow(f"the chat {cell!r:.60} is not a valid list of messages") from None
    return as_list(cell) if is_chat(as_list(cell)) and not isinstance(cell, Mapping) else None


def own_roles(prompt: Spans, cell: Any) -> dict[str, list[int]]:
    """Read a row's `roles`: each name has words that occur once in the prompt, or positions."""
    if isinstance(cell, str):  # a text table holds it in its Python or JSON spelling
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell.strip())
    if not isinstance(cell, Mapping):
        raise BadRow(f'its roles are {cell!r:.60}. Write them as {{"subject": "Mary"}}')
    try:
        # A Parquet file gives every row every name, with None where the row had none.
        return {str(name): prompt.positions(at) for name, at in cell.items() if at is not None}
    except InputError as problem:
        raise BadRow(f"in its roles, {problem}") from None


def has_stray_space(prompts: Sequence[Any]) -> bool:
    """Return whether a prompt ends in a space, or only one of the two starts with one."""
    if not all(isinstance(prompt, str) and not as_chat(prompt) for prompt in prompts):
        return False
    clean, corrupt = map(tidy, prompts)
    return " " in (clean[-1], corrupt[-1]) or (clean[0] == " ") != (corrupt[0] == " ")


@dataclass(frozen=True)
class RowReader:
    """Call it with a row to get its `Pair`. It raises `BadRow` for a row that cannot be used."""

    model: Model
    _: KW_ONLY
    bos: bool = True
    needs_answers: bool = True
    whole_answers: bool = True  # or their first tokens that differ
    way_out: str = 'give answer_tokens="first" (--answer-tokens first)'  # of a longer answer

    def _answers(self, prompt: str, row: dict[str, Any]) -> tuple[list[int], list[list[int]]]:
        """Return any tokens that all answers start with, and then the right and wrong answers."""
        if "label" in row and not {"answers", "answer_ids"} & row.keys():
            try:
                return [], after_year(self.model, prompt, row["label"])
            except InputError:
                if self.needs_answers:  # to any other metric, a label may mean anything
                    raise
        words = [[] if ids in row else as_list(row.get(name, [])) for name, ids in SIDES.items()]
        spelt = spell(self.model, prompt, words[0] + words[1])
        for answer in spelt:
            if self.whole_answers and len(answer) != 1:
                text, pieces = continuation(self.model.tokenizer, answer), shown(self.model, answer)
                raise BadRow(
                    f"the answer {text!r:.80} is {len(answer)} tokens, not one: {pieces}. To "
                    f"compare the first tokens that differ, {self.way_out}"
                )
        lead = shared_lead(spelt) if all(words) else []
        tokens, sides = (ids[len(lead)] for ids in spelt), []
        for (name, ids), given in zip(SIDES.items(), words, strict=True):
            numbers = [whole_number(item) for item in as_list(row.get(ids, []))]
            if None in numbers:
                raise BadRow(f"the token id {row[ids]!r} is not a whole number")
            sides.append([n for n in numbers if n is not None] + [next(tokens) for _ in given])
            if self.needs_answers and not sides[-1]:
                raise BadRow(f"it has no {name.replace('_', ' ')}")
        return lead, sides

    def _drops_trailing_space(self, prompt: str, row: dict[str, Any]) -> bool:
        """Return True unless the space belongs to the prompt, as it may before a digit."""
        try:
            _, (answers, _) = self._answers(prompt.rstrip(" "), row)
        except BadRow:
            return False
        return "answer_ids" not in row or self.model.pieces(answers)[0].startswith(" ")

    def _texts(self, row: dict[str, Any]) -> list[Spans]:
        """Return two prompts that are given as text, without any stray spaces around them."""
        model = self.model
        texts = [tidy(row["clean"]), tidy(row["corrupt"])]
        if has_stray_space(texts):  # a leading space is kept only where it looks meant
            texts = [text.lstrip(" ") for text in texts]
        if any(len(model.encode(text, most=model.window + 1)) > model.window for text in texts):
            raise BadRow(f"a prompt is beyond the context window of {model.window} tokens")
        bare = [text.rstrip(" ") for text in texts]
        if bare != texts and self._drops_trailing_space(texts[0], row):
            texts = bare
        return [text_spans(model, text, self.bos) for text in texts]

    def _prompts(self, row: dict[str, Any]) -> list[Spans]:
        """Return the clean and the corrupt prompt. Both are text, or chats, or token ids."""
        given = [as_chat(row.get(side)) or row.get(side) for side in ("clean", "corrupt")]
        if all(isinstance(prompt, str) and prompt.strip() for prompt in given):
            return self._texts(row)
        for side, prompt in zip(("clean", "corrupt"), given, strict=True):
            if not isinstance(prompt, list | tuple | np.ndarray | Tensor):
                raise BadRow(
                    f"its {side} prompt is missing, or the two are not both text, chats or ids"
                )
        try:
            return [spans_of(self.model, prompt) for prompt in given]
        except InputError as problem:
            raise BadRow(str(problem)) from None

    def __call__(self, row: dict[str, Any]) -> Pair:
        model, prompts = self.model, self._prompts(row)
        clean, corrupt = (list(prompt.ids) for prompt in prompts)
        texts = [prompt.text for prompt in prompts]
        if len(clean) != len(corrupt) or clean == corrupt:
            problem = f"the prompts have unequal lengths, {len(clean)} and {len(corrupt)} tokens"
            raise BadRow(
                ("the clean and corrupt prompts are identical" if clean == corrupt else problem)
                + f"\n  clean:   {shown(model, clean)}\n  corrupt: {shown(model, corrupt)}"
            )

        lead, sides = self._answers(texts[0], row)
        right, wrong = (tuple(dict.fromkeys(ids)) for ids in sides)
        if both := sorted(set(right) & set(wrong)):
            raise BadRow(f"{shown(model, both)} is an answer and also a wrong answer")
        read: dict[str, Any] = {
            "clean": texts[0] + continuation(model.tokenizer, lead),
            "corrupt": texts[1] + continuation(model.tokenizer, lead),
            "answers": model.pieces(right),
            "wrong_answers": model.pieces(wrong),
            "answer_ids": list(right),
            "wrong_answer_ids": list(wrong),
        }
        if "roles" in row:
            read[OWN_ROLES] = own_roles(prompts[0], row["roles"])
        if prompts[0].template:
            read["template_at"] = sorted(prompts[0].template)
        return Pair((*clean, *lead), (*corrupt, *lead), right, wrong, row | read)
