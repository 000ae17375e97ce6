"""The model object that every analysis takes."""

import copy
import functools
import hashlib
import importlib.util
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from ..core.network import Network
from ..core.sites import Hooks, Tape
from ..support.checks import Count, Number, Opaque, PathLike, Whole, checked
from ..support.errors import InputError
from ..support.runtime import analysis, check_room, exact_arithmetic
from . import export
from .adapter import trained_length
from .edits import Edit, hooks_of
from .families import FAMILIES, describe
from .identity import exact_hash
from .kernels import on_best_kernel
from .lens import boot
from .prompts import as_ids, chat_text, is_chat
from .sampling import sample
from .tokens import labels
from .widened import widened

LOWEST_TEMPERATURE = 1e-6  # under this, dividing by it could overflow
PROBE = 24  # tokens on which two forward passes are compared


def sharing_weights(hf: Any) -> Any:
    """Return a frozen copy of a transformers model, which shares its weights' memory."""
    shared: dict[int, Any] = {
        id(p): nn.Parameter(p.clone() if p.is_inference() else p.detach(), requires_grad=False)
        for p in hf.parameters()
    }
    return copy.deepcopy(hf, shared).eval()


def linear_flops(hf: Any) -> int:
    """Count the arithmetic for one token: two operations for each weight, embeddings apart."""
    tables = [m for m in hf.modules() if isinstance(m, nn.Embedding)] + [hf.get_output_embeddings()]
    skipped = {id(table.weight) for table in tables}
    return sum(2 * p.numel() for p in hf.parameters() if p.ndim > 1 and id(p) not in skipped)


@dataclass(frozen=True, repr=False, eq=False)
class Model(Opaque):
    """A causal language model, dense or sparse. `sc.load_model` makes one.

    Every analysis takes it as its first argument. By itself it can `encode` text, give `logits`
    and attention `patterns`, and `generate`. `to_transformers`, `to_transformer_lens` and
    `save_pretrained` hand it to other tools. A sparse model's `card` says how it was trained.
    """

    wanted = "a model from load_model"

    name: str
    tokenizer: Any
    _hf: Any  # private: its own forward pass knows nothing of the gates
    _network: Network | None
    source: str | None = None  # the hub name or folder of the dense weights
    revision: str | None = None
    card: dict[str, Any] = field(default_factory=dict)  # how a sparse model was trained
    folder: Path | None = None  # of its adapter, which also holds the training log
    context: int | None = None  # the longest prompt that it takes, if that is not its window
    precision: str = "exact"  # or "fast", which patches heads by differences in bfloat16

    def __repr__(self) -> str:
        layers, heads = self._hf.config.get_text_config().num_hidden_layers, self._heads
        kind = "sparse" if self.is_sparse else "dense"
        return f"<{self.name}: {kind}, {layers} layers of {heads} heads, on {self.device}>"

    @property
    def _heads(self) -> int:
        return getattr(self._hf.config.get_text_config(), "num_attention_heads", 0)

    @property
    def is_fast(self) -> bool:
        """Whether our own forward pass, the *fast path*, can run this model."""
        return self._network is not None

    @functools.cached_property
    def network(self) -> Network:
        """The network that analyses run. It computes in at least float32."""
        return widened(self.stored)

    @property
    def stored(self) -> Network:
        """The network on the model's own modules, for training and changing it."""
        if self._network is None:
            raise InputError(
                f"{self.name} (architecture {self._hf.config.model_type!r}) is not on the fast "
                "path, so only score_task, patch_heads, explained_effect, compare and "
                "profile_heads work on it. "
                f"For the rest, use a model of one of these families: {', '.join(FAMILIES)}."
            )
        return self._network

    @property
    def is_sparse(self) -> bool:
        return self.is_fast and self.network.blocks[0].gate is not None

    @property
    def device(self) -> torch.device:
        return self._hf.device

    @property
    def shape(self) -> tuple[int, int]:
        """The number of layers, and the number of heads in each."""
        config = self._hf.config.get_text_config()
        if not self._heads:
            raise InputError(
                f"{self.name} (architecture {config.model_type!r}) has no attention heads, which "
                "this analysis needs. score_task works on it."
            )
        return config.num_hidden_layers, config.num_attention_heads

    @property
    def window(self) -> int:
        """The most tokens that the architecture takes.

        LongRoPE changes all positions once a text passes its original length. A long prompt would
        then change the short ones in its batch, so such a model is held to that length.
        """
        config = self._hf.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return getattr(config, "max_position_embeddings", 2**31)

    @property
    def vocab(self) -> int:
        """The number of tokens. An embedding may have unused rows beyond those."""
        return min(len(self.tokenizer), self._hf.get_input_embeddings().num_embeddings)

    @property
    def flops_per_token(self) -> int:
        """Arithmetic in the blocks' linear maps, for one token of one forward pass."""
        return linear_flops(self._hf)

    def bytes_for(self, length: int) -> int:
        """Estimate the memory for one prompt's logits and attention, to choose a batch size."""
        return 4 * length * (self.vocab + 6 * self._heads * length)

    @property
    def bos(self) -> int:
        """The token that starts every text: beginning-of-sequence, or else end-of-text."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return token
        raise InputError(
            f"The tokenizer of {self.name} has no beginning-of-sequence or end-of-text token. "
            "Set its bos_token."
        )

    @functools.cached_property
    def vocabulary_digest(self) -> str:
        """A hash that two models share exactly when their token ids mean the same."""
        return hashlib.sha256(repr(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    @property
    @exact_arithmetic()
    def digest(self) -> str:
        """A hash of all that decides the logits: the configuration, the weights and the gates."""
        return exact_hash(self._hf, self._network)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, text: str, bos: bool = True, *, most: int | None = None) -> list[int]:
        """Return the ids of `text`, after exactly one beginning-of-sequence token if `bos`.

        `most` keeps only that many tokens, and spares the work on text far beyond them.
        """
        if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
            raise InputError(f"{text!r:.60} is not valid text. Give one string.")
        text = text if most is None else text[: 2 * most * self._longest_token]
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        while bos and ids[:1] == [self.bos]:
            ids = ids[1:]
        ids = ([self.bos, *ids] if bos else ids)[:most]
        if max(ids, default=0) >= self._hf.get_input_embeddings().num_embeddings:
            raise InputError(
                f"The token {self.pieces([max(ids)])[0]!r} has no embedding in {self.name}. After "
                "adding tokens, call resize_token_embeddings on the transformers model."
            )
        return ids

    def checked_heads(self, heads: Any, may_be_empty: bool = False) -> list[tuple[int, int]]:
        """Return `heads` as a list of (layer, head) pairs. None stands for all of them."""
        every = list(itertools.product(*map(range, self.shape)))
        chosen: Any = every if heads is None else heads
        chosen = list(chosen) if isinstance(chosen, Iterable) else [chosen]
        if not chosen and not may_be_empty:
            raise InputError("An empty list is not a head. Give at least one (layer, head).")
        for head in chosen:
            parts = tuple(head) if isinstance(head, Iterable) else ()
            if any(map(np.ndim, parts)) or parts not in every:
                raise InputError(
                    f"{head!r} is not a head of {self.name}. Give a list of (layer, head) pairs, "
                    f"from (0, 0) to {every[-1]}."
                )
        return [(int(layer), int(head)) for layer, head in chosen]

    def pieces(self, ids: Any) -> list[str]:
        """Return the text of each token, taken alone."""
        return [labels(self.tokenizer, [token])[0] for token in ids]

    def labels(self, ids: Any) -> list[str]:
        """Return a label for each token of a prompt, even where tokens split a character."""
        return labels(self.tokenizer, ids)

    def prompt_ids(self, prompt: Any) -> list[int]:
        """Return the token ids of one prompt: text, a chat, or ids. Refuse one that is too long."""
        if isinstance(prompt, str):
            ids = self.encode(prompt, most=self.window + 1)
        elif is_chat(prompt):
            text = chat_text(self.tokenizer, prompt, self.name)
            ids = self.encode(text, bos=False, most=self.window + 1)
        else:
            ids, *others = self.checked_ids(prompt).tolist()
            if others:
                raise InputError(f"These are {1 + len(others)} prompts. Give one at a time.")
        if len(ids) > self.window:
            raise InputError(
                f"This prompt is beyond the context window of {self.name}, which is "
                f"{self.window:,} tokens. Use shorter text."
            )
        self.check_length(len(ids))
        return ids

    def check_window(self, length: int) -> None:
        """Refuse a length that the architecture cannot take."""
        if length > self.window:
            raise InputError(
                f"{length:,} tokens do not fit the context window of {self.name}, which is "
                f"{self.window:,}. Use shorter text."
            )

    def check_length(self, length: int) -> None:
        """Refuse a prompt, with any tokens to be generated, that is longer than the model takes."""
        self.check_window(length)
        if self.context is not None and length > self.context:
            trained = trained_length(self.card)
            why = f"It was trained on up to {trained}, and may predict badly beyond. "
            raise InputError(
                f"{self.name} takes {self.context} tokens, and this needs {length}. "
                f"{why if self.card else ''}To go further, load it with context={length} "
                f"(--context {length}, -p context {length}). measure(context={length}) shows what "
                "that costs."
            )

    def checked_ids(self, ids: Any) -> Tensor:
        """Return token ids as a tensor [batch, pos] on the model's device, or refuse them."""
        ids = as_ids(ids)
        if ids.min() < 0 or ids.max() >= self._hf.get_input_embeddings().num_embeddings:
            raise InputError(f"An id is outside the vocabulary of {self.name}. Use its tokenizer.")
        self.check_length(ids.shape[1])
        return ids.to(self.device, torch.long)

    @analysis
    def logits(self, ids: Any) -> Tensor:
        """Return the logits [batch, pos, vocab] for token ids, to which no token is added."""
        ids = self.checked_ids(ids)
        if not self.is_fast:
            return self._hf(ids).logits
        network = on_best_kernel(self.network)
        return network.unembed(network.hidden(ids))

    @analysis
    def patterns(self, ids: Any) -> Tensor:
        """Return the attention weights [batch, layer, head, query, key]. A closed one is 0."""
        ids, patterns = self.checked_ids(ids), Tape()
        if self.is_fast:
            on_best_kernel(self.network).hidden(ids, {"pattern": patterns})
            return patterns.stack(1)
        layers, _ = self.shape
        found = self._eager(ids, output_attentions=True).attentions or ()
        if len([pattern for pattern in found if pattern is not None]) != layers:
            raise InputError(f"{self.name} gives no attention pattern for some of its layers.")
        return torch.stack(found, 1)

    @functools.cached_property
    def _eager(self) -> Any:
        """A view of the transformers model whose attention function returns its weights."""
        hf = sharing_weights(self._hf)
        hf.set_attn_implementation("eager")
        return hf

    @analysis
    def generate(
        self,
        prompt: Any,
        tokens: Count = 20,
        temperature: Annotated[Number, Field(ge=0)] = 0.0,
        seed: Whole = 0,
        *,
        edits: Edit | Sequence[Edit] = (),
    ) -> str:
        """Continue a prompt, until the model ends its text or its turn.

        Args:
            prompt: Text, a chat or token ids, as in `sc.run`.
            tokens: The most tokens to add.
            temperature: 0 takes the likeliest token each time, and 1 samples from the model.
            seed: Of that sampling.
            edits: As in `sc.run`. One with no `pos` also applies to the new tokens.

        Returns:
            The new text, without the prompt and without the token that ended it.

        Example:
            >>> model.generate("The capital of France is", tokens=5)
        """
        if 0 < temperature < LOWEST_TEMPERATURE:
            raise InputError(
                f"temperature={temperature} is too low to sample at. Give 0 to take the likeliest "
                f"token, or at least {LOWEST_TEMPERATURE}."
            )
        start = self.checked_ids(self.prompt_ids(prompt))
        length = start.shape[1] + tokens
        self.check_length(length)
        unembedding = self.network.unembedding[: self.vocab]
        self.check_finite(unembedding)
        network = on_best_kernel(replace(self.network, unembedding=unembedding))
        each = [edits] if isinstance(edits, Edit) else edits

        def hooks(first: int) -> list[Hooks]:
            edited = hooks_of(each, network, start.shape[1], length, first)
            return [*edited, {"final": lambda _, resid: self.check_finite(resid)}]

        (ids,), _ = sample(
            network,
            start,
            torch.rand(length, 1, 1, generator=torch.Generator().manual_seed(seed)),
            temperature,
            hooks=hooks,
            is_cached=all(edit.is_pointwise for edit in each),
            end_tokens=self._end_tokens,
        )
        # Decode it with the prompt, since some tokenizers drop the space before a first word.
        whole, before = self.tokenizer.decode(ids), self.tokenizer.decode(start[0])
        return whole[len(before) :]

    @property
    def _end_tokens(self) -> list[int]:
        """The tokens at which transformers stops generating."""
        ends = self._hf.generation_config.eos_token_id
        return [] if ends is None else np.atleast_1d(ends).tolist()

    def check_finite(self, *tensors: Tensor) -> None:
        """Refuse NaN and infinity. A NaN fails every comparison, and could pass for a finding."""
        if not all(tensor.sum().isfinite() for tensor in tensors):  # a sum needs no copy
            raise InputError(
                f"{self.name} has numbers that are not finite. Look for NaN or infinity in its "
                "weights, and in any edits."
            )

    def check_additive(self, analysis: str) -> None:
        """Refuse an `analysis` that needs each head to add its own vector to the stream."""
        if self.network.blocks[0].after_attention is not None:
            raise InputError(
                f"{analysis} cannot be used on {self.name} (architecture "
                f"{self._hf.config.model_type!r}): it normalises the sum of its heads' outputs, so "
                "no head writes to the residual stream by itself. Use patch_heads or trace."
            )

    def to_transformers(self) -> Any:
        """Return this sparse model as a transformers model, with weights of its own."""
        return export.to_transformers(self._hf, self.stored, self.name, self.card, self.context)

    @checked
    def save_pretrained(self, folder: PathLike) -> Path:
        """Write this sparse model into a new folder, from which transformers can load it."""
        exported = export.to_transformers(
            self._hf, self.stored, self.name, self.card, self.context, shares_weights=True
        )
        return export.save(exported, self.tokenizer, self.bos, folder)

    def in_float32(self) -> "Model":
        """Return the model with any bfloat16 weights copied to float32, for another library."""
        if self._hf.dtype != torch.bfloat16:
            return self
        needed = 2 * sum(weights.nbytes for weights in self._hf.parameters())
        way_out = "Use a larger device or a smaller model."
        check_room(f"A float32 copy of {self.name}", needed, self.device, way_out)
        hf = sharing_weights(self._hf).float()
        network = describe(hf) if self.is_fast else None
        if network and self.is_sparse:
            network = network.with_gates([block.gate for block in self.stored.blocks if block.gate])
        return replace(self, _hf=hf, _network=network)

    def to_transformer_lens(self) -> Any:
        """Return this model as a TransformerLens bridge, gates included. It shares the weights."""
        if importlib.util.find_spec("transformer_lens") is None:
            raise InputError("This needs TransformerLens. Install the package transformer-lens.")
        hf, tokenizer = sharing_weights(self._hf), copy.deepcopy(self.tokenizer)
        bridge = boot(hf, tokenizer, self._network, self.check_length)
        if not self.is_sparse and not self.agrees_with(bridge):  # gates can tip on rounding
            raise InputError(
                f"TransformerLens gives other logits than transformers for {self.name}, so it "
                "misses an option of its configuration. Choose another model."
            )
        return bridge

    def _probe(self) -> Tensor:
        ids = torch.arange(min(PROBE, self.window), device=self.device)[None]
        return (ids * 37 + 11) % self.vocab

    def _are_close(self, ours: Tensor, theirs: Tensor) -> bool:
        self.check_finite(ours)
        ours, theirs = (
            x - x.mean(-1, keepdim=True) for x in (ours.cpu().double(), theirs.cpu().double())
        )
        tolerance = 0.15 if self._hf.dtype == torch.bfloat16 else 1e-3
        return bool((ours - theirs).norm() <= tolerance * theirs.norm())

    @torch.no_grad()
    @exact_arithmetic()
    def agrees_with(self, other: Callable[[Tensor], Tensor]) -> bool:
        """Return whether `other` gives this model's logits, but for rounding."""
        ids = self._probe()[:, : self.context]
        return self._are_close(self.logits(ids), other(ids))

    @torch.no_grad()
    def is_causal(self) -> bool:
        """Return whether the first tokens' logits stay the same when later tokens change."""
        ids = self._probe().repeat(2, 1)
        ids[1, 2:] = 0
        return self._are_close(*self.logits(ids)[:, :2])


def check_same_tokens(first: Model, second: Model) -> None:
    """Refuse two models whose token ids mean different things."""
    if first.vocabulary_digest != second.vocabulary_digest:
        raise InputError(
            f"{first.name} and {second.name} have different tokenizers, so they cannot be run on "
            "the same prompts. Compare models that share one, or analyse each on its own."
        )
