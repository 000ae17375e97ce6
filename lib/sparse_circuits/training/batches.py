"""Training batches. Each is a function of the recipe and the step, so a run resumes exactly.

Text is gathered a pool at a time, with the dense model's final hidden states as its targets.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ranks
from ..errors import InputError, check_choice
from ..models.attention import Layout
from ..models.model import Model
from ..models.sampling import FREE, sample
from ..progress import bar
from ..storage.files import DATA, read_json
from ..storage.tensors import read_tensors, write_tensors
from ..tasks.templates import draw_rows
from .precision import working_copy
from .recipe import Recipe
from .text import opening_rows, text_rows

POOL = "pool.safetensors"
TOKENS_AT_ONCE = 2**14  # fixed, so that the sampled text does not depend on free memory
COMMON = 2000  # the loss covers this many of the commonest tokens,
LIKELY = 100  # this many of the likeliest ends of each rehearsed sentence,
TAIL = 2000  # and this many of the rest, drawn at random and weighted up to stand for it


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def rng_for(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(*parts))


class Batch(NamedTuple):
    ids: Tensor  # [row, pos]; running text first, then packed rehearsal sentences
    positions: Tensor  # [row, pos]
    weights: Tensor  # [row, pos], of each position's loss
    teacher: Tensor  # [row, pos, width]
    columns: Tensor  # the part of the vocabulary that the loss covers
    offsets: Tensor  # added to those logits: the log of how many tokens each stands for


def rehearsal_skills() -> list[str]:
    return sorted(path.stem for path in (DATA / "rehearsal").glob("*.json"))


class Batches:
    def __init__(self, model: Model, recipe: Recipe, text: Any, folder: Path, stage: int) -> None:
        self.model, self.recipe, self.file = model, recipe, folder / POOL
        self.network, self.stage = working_copy(model), stage
        self.seed = (recipe.seed, stage)  # a later stage never repeats an earlier one's samples
        for skill in recipe.rehearse:
            check_choice("skill to rehearse", skill, rehearsal_skills())
        self.skills = {s: read_json(DATA / "rehearsal" / f"{s}.json") for s in recipe.rehearse}
        self.rows = None if text is None else text_rows(model, text, recipe)
        self.text_pools, self.text = 0, torch.empty(0)
        self.text_digest = None
        if self.rows is not None:
            self.text_digest = hashlib.sha256(self._read(0).numpy().data).hexdigest()[:16]
        self._rehearsal(step=0)  # refuses an impossible skill before any text is sampled
        self.index = -1
        self.pool: dict[str, Tensor] = {}

    def _pool_steps(self, index: int) -> int:
        """Steps in one pass over a pool. The last pool is only as large as it has to be."""
        recipe = self.recipe
        return min(recipe.pool, -(-recipe.steps // recipe.passes) - index * recipe.pool)

    def _read(self, index: int) -> Tensor:
        assert self.rows is not None
        while self.text_pools <= index:
            count = self._pool_steps(self.text_pools) * self.recipe.text_rows
            self.text = torch.tensor(list(itertools.islice(self.rows, count)))
            self.text_pools += 1
        return self.text

    @torch.no_grad()
    def _gather(self, index: int) -> dict[str, Tensor]:
        model, recipe, network = self.model, self.recipe, self.network
        count = self._pool_steps(index) * recipe.text_rows
        if self.rows is None:
            given = opening_rows(model, recipe, count, seed_for(self.seed, "openings", index))
        else:
            given = self._read(index).clamp(min=0)  # the teacher may read anything as padding
        known = 1 if self.rows is None else recipe.context
        parts = list(enumerate(given.split(max(1, TOKENS_AT_ONCE // recipe.context))))

        def work(mine: Sequence[tuple[int, Tensor]]) -> list[tuple[Tensor, Tensor]]:
            done = []
            for number, start in bar(mine, "Gathering text", leave=False):
                rng, start = rng_for(self.seed, "text", index, number), start.to(model.device)
                ids, states = sample(network, start, recipe.context, recipe.temperature, rng, known)
                done.append((ids.cpu(), states.half().cpu()))
            return done

        ids, states = zip(*ranks.shared_map(work, parts), strict=True)
        return {"ids": self.text if self.rows else torch.cat(ids), "states": torch.cat(states)}

    def _load(self, index: int) -> None:
        header: dict[str, Any] = {}
        with contextlib.suppress(InputError):  # missing or damaged: gathered again
            self.pool, header = read_tensors(self.file)
        ranks.barrier()
        if header.get("index") != index:
            self.pool = self._gather(index)
            if ranks.is_first():
                write_tensors(self.file, self.pool, index=index)
        vocab = len(self.model.network.unembedding)
        counts = self.pool["ids"].clamp(min=0).flatten().bincount(minlength=vocab)
        self.index, self.common = index, counts.argsort(descending=True, stable=True)[:COMMON]

    def _rehearsal(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of whole sentences, end to end: their ids, positions and weights."""
        model, recipe = self.model, self.recipe
        shape = (recipe.rehearsal_rows, recipe.context)
        ids, positions = torch.full(shape, model.bos), torch.zeros(shape, dtype=torch.long)
        weights = torch.zeros(shape)
        streams = [
            draw_rows(name, spec, model, seed_for(self.seed, name, step))
            for name, spec in self.skills.items()
        ]
        turn = step
        for row in range(recipe.rehearsal_rows):
            used = 0
            for _ in range(recipe.context // 8 + len(streams)):  # tries to fill what is left
                turn += 1
                tokens = model.encode(next(streams[turn % len(streams)])["clean"])
                if (end := used + len(tokens)) <= recipe.context:
                    ids[row, used:end] = torch.tensor(tokens)
                    positions[row, used:end] = torch.arange(len(tokens))
                    weights[row, used:end] = 1.0
                    weights[row, end - 1], used = recipe.rehearsal_weight, end
            if not used:
                raise InputError("No rehearsal sentence fits the context. Raise context.")
        return ids, positions, weights

    @torch.no_grad()
    def __getitem__(self, step: int) -> Batch:
        recipe, network, device = self.recipe, self.network, self.model.device
        index, within = divmod(step, recipe.pool * recipe.passes)
        if index != self.index:
            self._load(index)
        lap, turn = divmod(within, self._pool_steps(index))
        order = torch.randperm(len(self.pool["ids"]), generator=rng_for(self.seed, index, lap))
        chosen = order.view(-1, recipe.text_rows)[turn]
        is_text = self.pool["ids"][chosen] != FREE
        ids = torch.where(is_text, self.pool["ids"][chosen], self.model.bos)
        teacher = self.pool["states"][chosen].to(device, network.tokens.weight.dtype)
        positions, weights = torch.arange(recipe.context) * is_text, is_text.float()

        covered = torch.zeros(len(network.unembedding), dtype=torch.bool)
        covered[self.common] = True
        if recipe.rehearse:
            extra = self._rehearsal(step)
            states = network.hidden(extra[0].to(device), Layout.packed(extra[1].to(device)))
            ends = network.unembed(states[(extra[2] > 0) & (extra[1].roll(-1, 1) == 0)])
            covered[ends.topk(min(LIKELY, len(covered))).indices.cpu()] = True
            ids, positions, weights = map(
                torch.cat, zip((ids, positions, weights), extra, strict=True)
            )
            teacher = torch.cat([teacher, states])
        covered[ids] = True

        rest = (~covered).nonzero()[:, 0]
        tail = rest[torch.randperm(len(rest), generator=rng_for(self.seed, "tail", step))[:TAIL]]
        stands_for = covered.float().index_fill_(0, tail, len(rest) / max(1, len(tail)))
        columns = stands_for.nonzero()[:, 0]
        parts = (ids, positions, weights, teacher, columns, stands_for[columns].log())
        return Batch(*(part.to(device) for part in parts))
