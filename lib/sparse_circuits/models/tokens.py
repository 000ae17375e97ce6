"""Tokens as people read them. A token can be a part of a character, such as one byte of 猫."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in GPT-2's alphabet
BROKEN = "\N{REPLACEMENT CHARACTER}"


def continuation(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of `ids` in mid-sentence. At a text's start, some tokenizers drop a space."""
    lead = tokenizer.encode("a", add_special_tokens=False)
    before, whole = tokenizer.decode(lead), tokenizer.decode([*lead, *ids])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids)


def _bytes(tokenizer: Any, token: int) -> bytes:
    if BROKEN not in (text := continuation(tokenizer, [token])):
        return text.encode()
    stored = tokenizer.convert_ids_to_tokens(token)
    if fallback := re.fullmatch("<0x(..)>", stored):  # SentencePiece's spelling of a byte
        return bytes.fromhex(fallback[1])
    return (
        bytes(map(BYTE_OF.__getitem__, stored)) if set(stored) <= BYTE_OF.keys() else text.encode()
    )


def labels(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """A label for each token of a text. A part of a character shows it, and then its own bytes."""
    parts = [_bytes(tokenizer, int(token)) for token in ids]
    text = b"".join(parts).decode(errors="surrogateescape")
    owner = [at for at, c in enumerate(text) for _ in c.encode(errors="surrogateescape")]
    found, start = [], 0
    for part in parts:
        own, start = owner[start : start + len(part)], start + len(part)
        shown = text[own[0] : own[-1] + 1].encode(errors="ignore") if own else b""
        split = part.strip().hex(" ")
        found.append(shown.decode() + ("" if shown == part else f"<{split}>"))
    return found
