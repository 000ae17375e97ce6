"""From answers as people write them to the tokens that the metric compares."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import InputError
from ..models.model import Model
from ..storage.texts import tidy
from .cells import BadRow, whole_number

LONGEST = 16  # tokens of an answer that count towards its likelihood
RIVALS = 8  # the first answers of a long list, which decide for all of it


def _is_latin(character: str) -> bool:
    return character.isalpha() and unicodedata.name(character, "").startswith("LATIN")


def _is_plain(prompt: str, answer: str) -> bool:
    """Whether the text alone shows that the answer starts a new word."""
    return answer[0] == " " or (_is_latin(prompt[-1]) and _is_latin(answer[0]))


def _tokens(model: Model, prompt: str, text: str) -> list[int]:
    """The tokens of `text` after `prompt` or, if the two would merge, after a line break."""
    for lead in (prompt, "\n"):
        before, whole = model.encode(lead), model.encode(lead + text)
        if whole[: len(before)] == before:
            return whole[len(before) :]
    return model.encode(text, bos=False)


def _takes_space(model: Model, prompt: str, words: list[str]) -> bool:
    """Whether the model is likelier to write one of `words` with a space after `prompt`.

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
    """Each answer's tokens after `prompt`.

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
        if not (ids := _tokens(model, prompt, " " * has_space + text.lstrip(" "))):
            raise BadRow(f"the answer {text!r} has no token")
        spelt.append(ids)
    return spelt


def shared_lead(answers: Sequence[list[int]]) -> list[int]:
    """The tokens with which all answers start, short of any one's last."""
    columns = zip(*(ids[:-1] for ids in answers), strict=False)
    return [same[0] for same in itertools.takewhile(lambda same: len(set(same)) == 1, columns)]


@functools.lru_cache(maxsize=4)
def _years(tokenizer: Any) -> list[int]:
    tokens = [tokenizer.encode(f"{year:02}", add_special_tokens=False) for year in range(100)]
    if any(len(ids) != 1 for ids in tokens):
        raise InputError(
            "The greater-than metric needs each of 00 to 99 to be one token, and this model's "
            "tokenizer splits some of them. Choose another model or task."
        )
    return [ids[0] for ids in tokens]


def after_year(model: Model, prompt: str, label: Any) -> list[list[int]]:
    """Greater Than's answers, the years after `label`, and its wrong answers."""
    year = whole_number(label)
    found = year is not None and 0 <= year < 99 and re.search(rf"\d{year:02}\D", prompt)
    if year is None or not found or not prompt[-1].isdigit():
        raise BadRow(
            f"the label {label!r} is not the last two digits (00 to 98) of a start year in "
            f"{prompt!r}, or that prompt does not end in a century"
        )
    years = _years(model.tokenizer)
    return [years[year + 1 :], years[: year + 1]]
