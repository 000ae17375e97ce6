"""A prompt as its reader sees it: the text as typed, cut into words, and a name for each token.

A trace labels a token that holds only a part of a character with that character and its own bytes,
such as "猫<e7 8c>". No reader typed those bytes, so they are taken out here.
"""

import itertools
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

BYTES = re.compile(r"(.*)<([0-9a-f]{2}(?: [0-9a-f]{2})*)>", re.DOTALL)
START = "(start)"


class Piece(NamedTuple):
    """What one token holds of a text."""

    characters: str  # all that it holds, in whole or in part
    goes_on: bool  # whether the first of those began in the token before


def _pieces(labels: Sequence[str], text: str) -> list[Piece]:
    pieces = []
    for label in labels:
        if label not in text and (match := BYTES.fullmatch(label)):
            goes_on = 0x80 <= int(match[2][:2], 16) < 0xC0  # UTF-8's continuation bytes
            pieces.append(Piece(match[1], goes_on and bool(match[1])))
        else:
            pieces.append(Piece(label, False))
    return pieces


def _has_added_start(labels: Sequence[str], text: str) -> bool:
    return labels[0].startswith("<") and not text.startswith(labels[0])


def token_names(labels: Sequence[str], text: str = "") -> list[str]:
    """Name each token. Tokens that share a character are numbered, as in "猫 [1/2]"."""
    groups: list[list[str]] = []
    for piece in _pieces(labels, text):
        if not (piece.goes_on and groups):
            groups.append([])
        groups[-1].append(piece.characters or "(part of a character)")
    return [
        f"{name} [{number}/{len(group)}]" if len(group) > 1 else name
        for group in groups
        for number, name in enumerate(group, 1)
    ]


def prompt_names(labels: Sequence[str], text: str) -> list[str]:
    """Name each token of a prompt, whose first token may be one that was added."""
    names = token_names(labels, text)
    return [START, *names[1:]] if _has_added_start(labels, text) else names


def _is_letter(character: str) -> bool:
    """Return whether a word goes on through this character. Chinese has no spaces to end one."""
    is_wide = unicodedata.east_asian_width(character) == "W"
    return unicodedata.category(character)[0] in "LMN" and not is_wide


def words_of(
    labels: Sequence[str], text: str, template: Collection[int], varied: Collection[int]
) -> list[dict[str, Any]]:
    """Join a prompt's tokens into words. A run of a chat's template counts as one word."""
    words: list[dict[str, Any]] = []
    for at, piece in enumerate(_pieces(labels, text)):
        if at == 0 and _has_added_start(labels, text):
            continue
        own = piece.characters[1:] if piece.goes_on else piece.characters
        kind = {"template": at in template, "varied": at in varied}
        joins = bool(words) and piece.goes_on
        if words and all(words[-1][name] == value for name, value in kind.items()):
            ends = words[-1]["text"][-1:] + own[:1]
            joins |= kind["template"] or (len(ends) == 2 and all(map(_is_letter, ends)))
        if not joins:
            words.append({"text": "", "at": [], **kind})
        words[-1]["text"] += own
        words[-1]["at"].append(at)
        words[-1]["varied"] |= kind["varied"]

    # Some tokenizers put a space before the first word.
    if words and "".join(word["text"] for word in words) == f" {text}":
        words[0]["text"] = words[0]["text"][1:]
    return words


def varied_words(words: Sequence[dict[str, Any]]) -> list[str]:
    """Return the text of each run of varied words."""
    runs = itertools.groupby(words, lambda word: word["varied"])
    texts = ("".join(word["text"] for word in run) for is_varied, run in runs if is_varied)
    return list(dict.fromkeys(text.strip() or text for text in texts))
