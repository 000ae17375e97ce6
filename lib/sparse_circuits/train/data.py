"""Training batches. Each is a function of the recipe and the step, so a run resumes exactly.

Text is the user's, or is sampled from the dense model. It is gathered a pool at a time, with the
dense model's final hidden states as its targets.

The loss covers a part of the vocabulary. A random sample stands for the rest, since probability
would otherwise leak to the tokens that are left out.
"""

import contextlib
import copy
import functools
import hashlib
import itertools
import random
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..core.attention import Layout
from ..core.network import FREE, Network, sample
from ..core.objective import Batch
from ..models.model import Model
from ..models.sampling import FREE, sample
from ..support import ranks
from ..support.errors import InputError
from ..support.files import DATA, read_data, read_tensors, write_tensors
from ..support.runtime import bar, free_bytes, has_fast_bf16
from ..support.tables import read_texts
from ..tasks.templates import draw_rows
from .recipe import Recipe

HARMLESS = 2e-3  # nats of KL divergence that rounding may cost


def _rounded(linear: nn.Module) -> nn.Module:
    rounded = copy.deepcopy(linear).bfloat16()
    rounded.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return rounded


@torch.no_grad()
def working_copy(model: Model) -> Network:
    """The network with its frozen matrices in bfloat16, where that pays and memory is to spare.

    The residual stream, the norms and the attention scores stay in float32. So do q and k, in a
    model such as Pythia whose predictions their rounding would change. The unembedding is centred
    first: that changes no probability, and GPT-2's logits, near -100, would be rounded to halves.
    """
    exact, unembedding = model.stored, model.stored.unembedding
    has_room = 2 * sum(p.nbytes for p in model._hf.parameters()) < free_bytes(exact.device)
    if not (has_fast_bf16(exact.device) and unembedding.dtype == torch.float32 and has_room):
        return exact
    centred = unembedding if exact.cap else unembedding - unembedding.mean(0)
    network = replace(exact, unembedding=centred.bfloat16()).with_maps(lambda _, __, m: _rounded(m))

    ids = torch.tensor([model.encode(next(read_texts(None)))[: min(64, model.window)]])
    theirs, ours = (n.unembed(n.hidden(ids.to(n.device))).log_softmax(-1) for n in (exact, network))
    if (theirs.exp() * (theirs - ours)).sum(-1).mean() < HARMLESS:
        return network
    return network.with_maps(
        lambda layer, name, m: exact.blocks[layer].maps[name] if name in ("qkv", "q", "k") else m
    )


def _joined(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """Passages joined by BOS tokens, and cut into rows."""
    tokens: list[int] = []
    for passage in passages:
        tokens += model.encode(passage, bos=bool(tokens))
        start = 0
        while (end := start + lengths[0] - 1) <= len(tokens):
            yield [model.bos, *tokens[start:end]]
            start = end
        tokens = tokens[start:]


def _padded(row: list[int], length: int) -> list[int]:
    return row + [FREE] * (length - len(row))


def _apart(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """Start a new row for each passage. One that does not fit goes on in the next rows."""
    for passage in passages:
        _, *tokens = model.encode(passage)
        start = 0
        while start < len(tokens):
            end = start + lengths[0] - 1
            yield _padded([model.bos, *tokens[start:end]], lengths[0])
            start = end


def _truncated(model: Model, passages: Iterable[str], lengths: deque[int]) -> Iterator[list[int]]:
    """Give each passage one row, and drop whatever does not fit it."""
    for passage in passages:
        yield _padded(model.encode(passage)[: lengths[0]], lengths[0])


def _kept(stream: Iterator[str], seen: list[str]) -> Iterator[str]:
    for passage in stream:
        seen.append(passage)
        yield passage


def text_rows(model: Model, text: Any, recipe: Recipe) -> Iterator[list[int]]:
    """Rows of the user's text, with each batch's lengths in turn. It starts again when it ends."""
    cut = _joined
    if recipe.own_rows:
        cut = _truncated if recipe.truncate else _apart
    lengths = deque(recipe.lengths[: recipe.text_rows])
    passages = read_texts(text)
    if isinstance(text, Iterator):  # it can be read only once
        text = []
        passages = _kept(passages, text)
    while True:
        is_empty = True
        for row in cut(model, passages, lengths):
            is_empty = False
            yield row
            lengths.rotate(-1)
        if is_empty:
            raise InputError(
                f"The text has fewer than {lengths[0] - 1} tokens. Give more, or lower context."
            )
        passages = read_texts(text)


def opening_rows(model: Model, share: float, count: int, length: int, seed: int) -> Tensor:
    """[count, length]: BOS, in a `share` of the rows an opening, and then FREE."""
    spec, rng = read_data("openings.json"), random.Random(seed)
    rows = torch.full((count, length), FREE)
    for row in rows:
        draw = functools.cache(lambda slot: rng.choice(spec["words"][slot.rstrip("123")]))
        text = rng.choice(spec["templates"]) if rng.random() < share else ""
        ids = model.encode(re.sub(r"<(\w+)>", lambda slot: draw(slot[1]), text))  # noqa: B023
        row[: len(ids)] = torch.tensor(ids[:length])
    return rows


POOL = "pool.safetensors"
TOKENS_AT_ONCE = 2**14  # fixed, so that the sampled text does not depend on free memory
COMMON = 2000  # the loss covers this many of the commonest tokens,
LIKELY = 100  # this many of the likeliest ends of each rehearsed sentence,
TAIL = 2000  # and this many of the rest, drawn at random and weighted up to stand for it


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def rng_for(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(*parts))


class Kind(NamedTuple):
    """The long or the short rows of running text."""

    prefix: str  # of their names in the pool, and of their seeds
    rows: range  # their places in a batch
    length: int


class Totals(NamedTuple):
    """What a whole run reads, without any padding."""

    tokens: int  # A token counts each time that it is trained on.
    longest: int  # tokens in the longest text or sentence


def rehearsal_skills() -> list[str]:
    return sorted(path.stem for path in (DATA / "rehearsal").glob("*.json"))


class Batches:
    def __init__(self, model: Model, recipe: Recipe, text: Any, folder: Path, stage: int) -> None:
        self.model, self.recipe, self.file = model, recipe, folder / POOL
        self.network, self.stage = working_copy(model), stage
        self.precision = str(self.network.unembedding.dtype).removeprefix("torch.")
        self.seed = (recipe.seed, stage)  # a later stage never repeats an earlier one's samples
        self.skills = {s: read_data(f"rehearsal/{s}.json") for s in recipe.rehearse}
        long = Kind("long_", range(recipe.long_rows), recipe.context)
        short = Kind("", range(recipe.long_rows, recipe.text_rows), recipe.short)
        self.kinds = [kind for kind in (long, short) if kind.rows]
        self.rows = None if text is None else text_rows(model, text, recipe)
        self.text = torch.empty(0)  # the user's text for the pool that was read last
        self.filled: list[Tensor] = []  # for each pool read so far: its rows' tokens, [step, row]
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
        """The user's text for one pool: [step, row, pos], padded with FREE."""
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
                _, positions, weights = self._rehearsal(step)
                tokens += int(weights.count_nonzero())
                longest = max(longest, int(positions.max()) + 1)
        return Totals(tokens, longest)

    @torch.no_grad()
    def _gather(self, index: int, kind: Kind) -> dict[str, Tensor]:
        model, recipe, network = self.model, self.recipe, self.network
        if self.rows is None:
            count = self._pool_steps(index) * len(kind.rows)
            seed = seed_for(self.seed, kind.prefix + "openings", index)
            given = opening_rows(model, recipe.openings, count, kind.length, seed)
        else:
            text = self._read(index)[:, kind.rows, : kind.length].flatten(0, 1)
            given = text.clamp(min=0)  # the teacher may read anything as padding
        known = 1 if self.rows is None else kind.length
        parts = list(enumerate(given.split(max(1, TOKENS_AT_ONCE // kind.length))))

        def work(mine: Sequence[tuple[int, Tensor]]) -> list[tuple[Tensor, Tensor]]:
            done = []
            for number, start in bar(mine, "Gathering text", leave=False):
                rng = rng_for(self.seed, kind.prefix + "text", index, number)
                start = start.to(model.device)
                ids, states = sample(network, start, kind.length, recipe.temperature, rng, known)
                done.append((ids.cpu(), states.half().cpu()))
            return done

        ids, states = zip(*ranks.shared_map(work, parts), strict=True)
        return {
            kind.prefix + "ids": text if self.rows else torch.cat(ids),
            kind.prefix + "states": torch.cat(states),
        }

    def _load(self, index: int) -> None:
        header: dict[str, Any] = {}
        with contextlib.suppress(InputError):  # missing or damaged: gathered again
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
        self.index, self.common = index, counts.argsort(descending=True, stable=True)[:COMMON]

    def _text(self, kind: Kind, step: int) -> tuple[Tensor, ...]:
        """One step's rows from the pool: their ids, positions, weights and teacher's states."""
        ids, states = self.pool[kind.prefix + "ids"], self.pool[kind.prefix + "states"]
        chosen = self._chosen(kind, step)
        is_text = ids[chosen] != FREE
        return (
            torch.where(is_text, ids[chosen], self.model.bos),
            torch.arange(kind.length) * is_text,
            is_text.float(),
            states[chosen].to(self.model.device, self.network.tokens.weight.dtype),
        )

    def _rehearsal(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of whole sentences, end to end: their ids, positions and weights."""
        model, recipe = self.model, self.recipe
        shape = (recipe.rehearsal_rows, recipe.short)
        ids, positions = torch.full(shape, model.bos), torch.zeros(shape, dtype=torch.long)
        weights = torch.zeros(shape)
        streams = [
            draw_rows(name, spec, model, seed_for(self.seed, name, step))
            for name, spec in self.skills.items()
        ]
        turn = step
        for row in range(recipe.rehearsal_rows):
            used = 0
            for _ in range(recipe.short // 8 + len(streams)):  # tries to fill what is left
                turn += 1
                tokens = model.encode(next(streams[turn % len(streams)])["clean"])
                if (end := used + len(tokens)) <= recipe.short:
                    ids[row, used:end] = torch.tensor(tokens)
                    positions[row, used:end] = torch.arange(len(tokens))
                    weights[row, used:end] = 1.0
                    weights[row, end - 1], used = recipe.rehearsal_weight, end
            if not used:
                raise InputError(
                    "No rehearsal sentence fits a row. Raise context or short_context."
                )
        return ids, positions, weights

    @torch.no_grad()
    def __getitem__(self, step: int) -> Batch:
        recipe, network, device = self.recipe, self.network, self.model.device
        if self._pool_of(step) != self.index:
            self._load(self._pool_of(step))
        parts = [self._text(kind, step) for kind in self.kinds]

        covered = torch.zeros(len(network.unembedding), dtype=torch.bool)
        covered[self.common] = True
        if recipe.rehearse:
            ids, positions, weights = self._rehearsal(step)
            states = network.hidden(ids.to(device), layout=Layout.joined(positions.to(device)))
            ends = network.unembed(states[(weights > 0) & (positions.roll(-1, 1) == 0)])
            covered[ends.topk(min(LIKELY, len(covered))).indices.cpu()] = True
            parts.append((ids, positions, weights, states))
        ids, positions, weights, teacher = (
            pad_sequence([row for part in field for row in part], batch_first=True)
            for field in zip(*parts, strict=True)
        )
        for part in parts:
            covered[part[0]] = True

        rest = (~covered).nonzero()[:, 0]
        tail = rest[torch.randperm(len(rest), generator=rng_for(self.seed, "tail", step))[:TAIL]]
        stands_for = covered.float().index_fill_(0, tail, len(rest) / max(1, len(tail)))
        columns = stands_for.nonzero()[:, 0]
        fields = (ids, positions, weights, teacher, columns, stands_for[columns].log())
        return Batch(*(field.to(device) for field in fields))
