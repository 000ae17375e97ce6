"""Training batches. Each is a function of the recipe and the step, so a run resumes exactly.

1. Running text is the user's, or is sampled from the dense model. It is gathered a pool at a
   time, with the dense model's final hidden states as its targets.
2. A step takes its long and its short rows from the pool, and adds any rehearsal rows.
3. The loss covers only a part of the vocabulary. A random sample stands for the rest, since
   probability would otherwise leak to the tokens that are left out.
"""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..core.attention import Layout
from ..core.network import Network
from ..core.objective import Batch
from ..models.model import Model
from ..models.sampling import FREE, sample
from ..support import ranks
from ..support.errors import InputError
from ..support.files import read_tensors, write_tensors
from ..support.runtime import bar
from .precision import working_copy
from .recipe import Recipe
from .rehearsal import Rehearsal
from .seeds import rng_for, seed_for
from .text import Text, opening_rows, user_rows

POOL = "pool.safetensors"
TOKENS_AT_ONCE = 2**14  # in one block of sampled rows
SAMPLING_SHARE = 1 / 4  # of a GPU's memory, for the keys and values of the rows that it samples
COMMON = 2000  # The loss covers this many of the commonest tokens,
LIKELY = 100  # this many of the likeliest ends of each rehearsed sentence,
TAIL = 2000  # and this many of the rest, drawn at random and weighted up to stand for it.


class Kind(NamedTuple):
    """The long or the short rows of running text."""

    prefix: str  # of their names in the pool, and of their seeds
    rows: range  # their places in a batch
    length: int


class Rows(NamedTuple):
    """Some rows of a batch that have one length. The fields are those of `Batch`."""

    ids: Tensor
    positions: Tensor
    weights: Tensor
    teacher: Tensor


class Totals(NamedTuple):
    """What a whole run reads, without any padding."""

    tokens: int  # A token counts each time that it is trained on.
    longest: int  # tokens in the longest text or sentence


def blocks_at_once(network: Network) -> int:
    """Return how many blocks of rows to sample together. A GPU is idle on only one.

    This follows the device's whole memory and not what is free, so a resumed run rounds alike.
    """
    if network.device.type != "cuda":
        return 1
    memory = torch.cuda.get_device_properties(network.device).total_memory
    # A token has a key and a value in each layer, and its final state is kept and then joined.
    each_token = (2 * len(network.blocks) + 2) * network.width * network.dtype.itemsize
    return max(1, int(SAMPLING_SHARE * memory / (TOKENS_AT_ONCE * each_token)))


class Batches:
    """The batches of one stage. `batches[step]` gives a step's, and steps must not go back.

    `text` is the user's, or None to sample it. The current pool is kept in `folder`. `stage`
    counts from 0.
    """

    def __init__(self, model: Model, recipe: Recipe, text: Text, folder: Path, stage: int) -> None:
        self.model, self.recipe, self.stage = model, recipe, stage
        self.network = working_copy(model)
        self.precision = str(self.network.unembedding.dtype).removeprefix("torch.")
        self.seed = (recipe.seed, stage)  # A later stage never repeats an earlier one's samples.
        long = Kind("long_", range(recipe.long_rows), recipe.context)
        short = Kind("", range(recipe.long_rows, recipe.text_rows), recipe.short)
        self.kinds = [kind for kind in (long, short) if kind.rows]

        # The user's text is read as a stream. A resumed run knows it by its first pool.
        self.rows = None if text is None else user_rows(model, text, recipe)
        self.text = torch.empty(0)  # of the pool that was read last
        self.filled: list[Tensor] = []  # for each pool read so far: its rows' tokens, [step, row]
        self.text_digest: str | None = None
        if self.rows is not None:
            self.text_digest = hashlib.sha256(self._read(0).numpy().data).hexdigest()[:16]

        self.rehearsal = Rehearsal(model, recipe, self.seed)
        self.rehearsal[0]  # This refuses an impossible skill before any text is sampled.

        self.file = folder / POOL
        self.pool: dict[str, Tensor] = {}
        self.index = -1  # of that pool

    def _pool_steps(self, index: int) -> int:
        """Return the steps in one pass over a pool. The last is only as large as it has to be."""
        recipe = self.recipe
        return min(recipe.pool, math.ceil(recipe.steps / recipe.passes) - index * recipe.pool)

    def _read(self, index: int) -> Tensor:
        """Return the user's text for one pool: [step, row, pos], padded with FREE."""
        assert self.rows is not None
        shape = (-1, self.recipe.text_rows)
        while len(self.filled) <= index:
            count = self._pool_steps(len(self.filled)) * self.recipe.text_rows
            rows = [torch.tensor(row) for row in itertools.islice(self.rows, count)]
            self.text = pad_sequence(rows, batch_first=True, padding_value=FREE)
            self.filled.append((self.text != FREE).sum(1).unflatten(0, shape))
        return self.text.unflatten(0, shape)

    def _pool_of(self, step: int) -> int:
        return step // (self.recipe.pool * self.recipe.passes)

    def _chosen(self, kind: Kind, step: int) -> Tensor:
        """Return which of its pool's rows of one kind a step takes. Each pass has a new order."""
        index, within = divmod(step, self.recipe.pool * self.recipe.passes)
        lap, turn = divmod(within, self._pool_steps(index))
        count = self._pool_steps(index) * len(kind.rows)
        order = torch.randperm(count, generator=rng_for(self.seed, index, lap))
        return order.view(-1, len(kind.rows))[turn]

    def _filled(self, kind: Kind, step: int) -> list[int]:
        """Return how many tokens each of a step's rows of one kind holds, without padding."""
        if self.rows is None:
            return [kind.length] * len(kind.rows)
        index = self._pool_of(step)
        self._read(index)
        return self.filled[index][:, kind.rows].flatten()[self._chosen(kind, step)].tolist()

    def totals(self) -> Totals:
        """Count what every step of the run reads, those before a resume included."""
        tokens = longest = 0
        for step in range(self.recipe.steps):
            filled = [count for kind in self.kinds for count in self._filled(kind, step)]
            tokens += sum(filled)
            longest = max(longest, *filled)
            if self.recipe.rehearse:
                sentences = self.rehearsal[step]
                tokens += int(sentences.weights.count_nonzero())
                longest = max(longest, int(sentences.positions.max()) + 1)
        return Totals(tokens, longest)

    @torch.no_grad()
    def _gather(self, index: int, kind: Kind) -> dict[str, Tensor]:
        """Return one kind of a pool's rows, with the dense model's final states for them."""
        model, recipe, network = self.model, self.recipe, self.network
        if self.rows is None:
            count = self._pool_steps(index) * len(kind.rows)
            seed = seed_for(self.seed, kind.prefix + "openings", index)
            given = opening_rows(model, recipe.openings, count, kind.length, seed)
            known = 1  # Sampling starts after BOS, and keeps the tokens of an opening.
        else:
            text = self._read(index)[:, kind.rows, : kind.length].flatten(0, 1)
            given = text.clamp(min=0)  # The teacher may read anything as padding.
            known = kind.length

        # Each block of rows has its own random numbers, whatever device samples it.
        rows = max(1, TOKENS_AT_ONCE // kind.length)
        draws = []
        for number, block in enumerate(given.split(rows)):
            rng = rng_for(self.seed, kind.prefix + "text", index, number)
            draws.append(torch.rand(kind.length, len(block), 1, generator=rng))
        rows *= blocks_at_once(network)
        parts = list(zip(given.split(rows), torch.cat(draws, 1).split(rows, 1), strict=True))

        def work(mine: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
            done = []
            for start, own in bar(mine, "Gathering text", leave=False):
                start = start.to(model.device)
                ids, states = sample(network, start, own, recipe.temperature, known)
                done.append((ids.cpu(), states.half().cpu()))
            return done

        ids, states = zip(*ranks.shared_map(work, parts), strict=True)
        return {
            kind.prefix + "ids": text if self.rows else torch.cat(ids),
            kind.prefix + "states": torch.cat(states),
        }

    def _load(self, index: int) -> None:
        """Make a pool the current one. Gather it, unless the folder holds it already."""
        header: dict[str, Any] = {}
        if not self.pool:  # Otherwise the file holds the pool that this run has just used up.
            with contextlib.suppress(InputError):  # A missing or damaged one is gathered again.
                self.pool, header = read_tensors(self.file)
        ranks.barrier()
        if header.get("index") != index:
            self.pool = {}
            for kind in self.kinds:
                self.pool |= self._gather(index, kind)
            if ranks.is_first():
                write_tensors(self.file, self.pool, index=index)
        vocab = len(self.model.stored.unembedding)
        ids = torch.cat([self.pool[kind.prefix + "ids"].flatten() for kind in self.kinds])
        counts = ids.clamp(min=0).bincount(minlength=vocab)
        self.common = counts.argsort(descending=True, stable=True)[:COMMON]
        self.index = index

    def _text(self, kind: Kind, step: int) -> Rows:
        """Return a step's rows of one kind, from the current pool."""
        chosen = self._chosen(kind, step)
        ids = self.pool[kind.prefix + "ids"][chosen]  # [row, pos]
        states = self.pool[kind.prefix + "states"][chosen]  # [row, pos, width]
        is_text = ids != FREE
        return Rows(
            ids=torch.where(is_text, ids, self.model.bos),
            positions=torch.arange(kind.length) * is_text,
            weights=is_text.float(),
            teacher=states.to(self.model.device, self.network.tokens.weight.dtype),
        )

    def _rehearsed(self, step: int) -> tuple[Rows, Tensor]:
        """Return a step's rehearsal rows, and the tokens that are likely to end its sentences."""
        network, device = self.network, self.model.device
        ids, positions, weights = self.rehearsal[step]
        states = network.hidden(ids.to(device), layout=Layout.joined(positions.to(device)))
        is_last = (weights > 0) & (positions.roll(-1, 1) == 0)  # [row, pos]
        logits = network.unembed(states[is_last])  # [sentence, vocab]
        likely = logits.topk(min(LIKELY, logits.shape[-1])).indices.cpu()
        return Rows(ids, positions, weights, states), likely

    def _vocabulary(self, needed: list[Tensor], step: int) -> tuple[Tensor, Tensor]:
        """Return a `Batch`'s columns and offsets: the `needed` tokens, and a sample of the rest."""
        covered = torch.zeros(len(self.network.unembedding), dtype=torch.bool)
        for ids in needed:
            covered[ids] = True
        rest = (~covered).nonzero()[:, 0]
        tail = rest[torch.randperm(len(rest), generator=rng_for(self.seed, "tail", step))[:TAIL]]
        stands_for = covered.float().index_fill_(0, tail, len(rest) / max(1, len(tail)))  # [vocab]
        columns = stands_for.nonzero()[:, 0]
        return columns, stands_for[columns].log()

    @torch.no_grad()
    def __getitem__(self, step: int) -> Batch:
        if self._pool_of(step) != self.index:
            self._load(self._pool_of(step))
        parts = [self._text(kind, step) for kind in self.kinds]
        needed = [self.common]
        if self.recipe.rehearse:
            rehearsed, likely = self._rehearsed(step)
            parts.append(rehearsed)
            needed.append(likely)
        columns, offsets = self._vocabulary(needed + [part.ids for part in parts], step)

        device = self.model.device

        def padded(field: str) -> Tensor:
            rows = [row for part in parts for row in getattr(part, field)]
            return pad_sequence(rows, batch_first=True).to(device)

        return Batch(
            ids=padded("ids"),
            positions=padded("positions"),
            weights=padded("weights"),
            teacher=padded("teacher"),
            columns=columns.to(device),
            offsets=offsets.to(device),
        )
