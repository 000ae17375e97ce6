"""Rehearsal rows: sentences that use a skill, packed end to end, so that training keeps it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..models.model import Model
from ..support.errors import InputError
from ..support.files import DATA, read_data
from ..tasks.templates import draw_rows
from .recipe import Recipe
from .seeds import seed_for

TOKENS_PER_TRY = 8  # A row draws one sentence for this many of its tokens, and keeps what fits.


def rehearsal_skills() -> list[str]:
    """Return the names of the skills that can be rehearsed."""
    return sorted(path.stem for path in (DATA / "rehearsal").glob("*.json"))


class Sentences(NamedTuple):
    """One step's rehearsal rows. Each field is [row, pos]."""

    ids: Tensor
    positions: Tensor  # 0 at the start of each sentence, and in the padding
    weights: Tensor  # of each position's loss; 0 in the padding


class Rehearsal:
    """The rehearsal rows of one stage. `rehearsal[step]` gives those of a step."""

    def __init__(self, model: Model, recipe: Recipe, seed: object) -> None:
        self.model, self.recipe, self.seed = model, recipe, seed
        self.skills = {name: read_data(f"rehearsal/{name}.json") for name in recipe.rehearse}

    def __getitem__(self, step: int) -> Sentences:
        model, recipe = self.model, self.recipe
        shape = (recipe.rehearsal_rows, recipe.short)
        ids = torch.full(shape, model.bos)
        positions = torch.zeros(shape, dtype=torch.long)
        weights = torch.zeros(shape)
        streams = [
            draw_rows(name, spec, model, seed_for(self.seed, name, step))
            for name, spec in self.skills.items()
        ]

        turn = step  # The skills take turns, and each step starts with another.
        for row in range(recipe.rehearsal_rows):
            used = 0
            for _ in range(recipe.short // TOKENS_PER_TRY + len(streams)):
                turn += 1
                tokens = model.encode(next(streams[turn % len(streams)])["clean"])
                end = used + len(tokens)
                if end > recipe.short:
                    continue
                ids[row, used:end] = torch.tensor(tokens)
                positions[row, used:end] = torch.arange(len(tokens))
                weights[row, used:end] = 1.0
                weights[row, end - 1] = recipe.rehearsal_weight  # This token predicts the answer.
                used = end
            if not used:
                raise InputError(
                    "No rehearsal sentence fits a row. Raise context or short_context."
                )
        return Sentences(ids, positions, weights)
