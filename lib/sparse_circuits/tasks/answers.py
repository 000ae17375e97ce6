"""From answers as people write them to the tokens that the metric compares."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.model import Model
from ..storage.texts import tidy
from .cells import BadRow, shown, whole_number


def needs_space(prompt: str, answer: str) -> bool:
    """Whether `answer`, typed bare, starts a new word after `prompt`, by the text alone."""
    last, first = prompt[-1], answer[0]
    if not first.isalnum() or unicodedata.east_asian_width(first) == "W":
        return False
    if last.isdigit() and first.isdigit():
        return False
    if last == '"':
        return prompt.count('"') % 2 == 0
    return not (last.isspace() or last in "([{<“‘'/-_$£€#@")  # noqa: RUF001


def is_open(prompt: str, answer: str) -> bool:
    """Whether the text allows both spellings: after an apostrophe or a dash, or within a number."""
    if answer[0].isdigit() and re.search(r"\d[.,:]?$", prompt):
        return True
    is_word = answer[0].isalnum() and answer not in ("d", "ll", "m", "re", "s", "t", "ve")
    return is_word and bool(re.search(r"(\S['’]|\s-+)$", prompt))  # noqa: RUF001


def _tokens(model: Model, prompt: str, text: str) -> list[int]:
    before, whole = model.encode(prompt), model.encode(prompt + text)
    return whole[len(before) :] if whole[: len(before)] == before else model.encode(text, bos=False)


def spell(model: Model, prompt: str, answers: Sequence[Any], whole: bool) -> list[list[int]]:
    """Each answer's tokens after `prompt`. With `whole`, only a single token will do.

    Where the text leaves the leading space open, the spelling that the model finds likelier wins.
    """
    spellings = []  # [answer][without or with a space]: the tokens
    for answer in answers:
        if isinstance(answer, bool) or not isinstance(answer, str | int | np.integer):
            raise BadRow(f"the answer {answer!r} is not text; put it in quotes")
        text = tidy(str(answer))
        if not (word := text.strip(" ")):
            raise BadRow("an answer is empty")
        is_typed = text[0] == " " and prompt[-1] != " "
        spaces = [is_typed or needs_space(prompt, word)] * 2
        spaces = [False, True] if is_open(prompt, word) and not is_typed else spaces
        spellings.append([_tokens(model, prompt, " " * space + word) for space in spaces])
    options = [[both[space] for both in spellings] for space in range(2)]
    if options[0] != options[1]:
        logits = model.logits(model.encode(prompt))[0, -1]
        options.sort(key=lambda option: -logits[[ids[0] for ids in option]].logsumexp(0))
    for ids in options[0] if whole else ():
        if len(ids) != 1:
            raise BadRow(
                f"the answer {model.tokenizer.decode(ids)!r} is {len(ids)} tokens, not one: "
                f"{shown(model, ids)}. To compare the first tokens that differ, give "
                'answer_tokens="first" (--answer-tokens first)'
            )
    return options[0]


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
