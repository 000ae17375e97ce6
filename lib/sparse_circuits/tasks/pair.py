"""A clean prompt and its corrupt twin."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

CLEAN, CORRUPT = 0, 1  # their places on any axis that holds both


@dataclass(frozen=True)
class Pair:
    """Token ids. The repr holds all that a built-in metric depends on, so it can key a cache."""

    clean: tuple[int, ...]
    corrupt: tuple[int, ...]
    answers: tuple[int, ...]
    wrong_answers: tuple[int, ...]
    row: dict[str, Any] = field(repr=False, compare=False)  # as text, with the file's other columns

    @property
    def mark(self) -> str:
        return hashlib.sha256(repr((self.clean, self.corrupt)).encode()).hexdigest()[:12]

    @property
    def first_difference(self) -> int:
        return [a == b for a, b in zip(self.clean, self.corrupt, strict=True)].index(False)


def stack_pairs(pairs: Sequence[Pair], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids [clean or corrupt, pair, pos] and each pair's last position.

    Padding goes on the right, where causal attention keeps it from reaching any real token.
    """
    width = max(len(pair.clean) for pair in pairs)
    rows = [[ids + (0,) * (width - len(ids)) for ids in (p.clean, p.corrupt)] for p in pairs]
    last = torch.tensor([len(pair.clean) - 1 for pair in pairs], device=device)
    return torch.tensor(rows, device=device).transpose(0, 1), last


def at_last(states: Tensor, last: Tensor) -> Tensor:
    """From [run, pair, pos, ...] to each pair's last position: [pair, run, ...]."""
    return states[:, torch.arange(len(last), device=last.device), last].transpose(0, 1)
