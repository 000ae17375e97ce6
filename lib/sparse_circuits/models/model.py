"""The model object that every analysis takes."""

import copy
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, check_count
from .adapters import trained_length
from .block import unchanged
from .families import FAMILIES
from .network import Network
from .sampling import sample
from .sites import Tape


def sharing_weights(hf: Any) -> Any:
    """A frozen copy in eval mode that shares the weights' memory, and can be changed freely."""
    shared: dict[int, Any] = {
        id(p): nn.Parameter(p.clone() if p.is_inference() else p.detach(), requires_grad=False)
        for p in hf.parameters()
    }
    return copy.deepcopy(hf, shared).eval()


def linear_flops(hf: Any) -> int:
    """Two operations for each weight of a matrix that is not an embedding."""
    tables = [m for m in hf.modules() if isinstance(m, nn.Embedding)] + [hf.get_output_embeddings()]
    skipped = {id(table.weight) for table in tables}
    return sum(2 * p.numel() for p in hf.parameters() if p.ndim > 1 and id(p) not in skipped)


def _sketch(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2 or not tensor.is_floating_point():
        return tensor
    return tensor @ torch.arange(tensor.shape[1], device=tensor.device).square().cos().to(tensor)


def _sha256(header: bytes, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(header)
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A causal language model, dense or sparse. `load_model` makes one."""

    name: str
    tokenizer: Any
    _hf: Any  # private: its own forward pass knows nothing of the gates
    _network: Network | None
    source: str | None = None  # the hub name or folder of the dense weights
    revision: str | None = None
    card: dict[str, Any] = field(default_factory=dict)  # how a sparse model was trained
    context: int | None = None  # the longest prompt that it takes, if that is not its window

    def __repr__(self) -> str:
        layers, heads = self.shape
        kind = "sparse" if self.is_sparse else "dense"
        return f"<{self.name}: {kind}, {layers} layers of {heads} heads, on {self.device}>"

    @property
    def is_fast(self) -> bool:
        return self._network is not None

    @property
    def network(self) -> Network:
        if self._network is None:
            raise InputError(
                f"{self.name} (architecture {self._hf.config.model_type!r}) is not on the fast "
                "path, so only score_task, patch_heads, explained_effect and compare work on it. "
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
        """Layers, and heads in each."""
        config = self._hf.config.get_text_config()
        return config.num_hidden_layers, config.num_attention_heads

    @property
    def window(self) -> int:
        """The architecture's limit. Past LongRoPE's switch, a batch would change short prompts."""
        config = self._hf.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return getattr(config, "max_position_embeddings", 2**31)

    @property
    def vocab(self) -> int:
        """Tokens that exist, without the embedding's padding rows."""
        return min(len(self.tokenizer), self._hf.get_input_embeddings().num_embeddings)

    @property
    def flops_per_token(self) -> int:
        """Arithmetic in the blocks' linear maps, for one token of one forward pass."""
        return linear_flops(self._hf)

    @property
    def bos(self) -> int:
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return token
        raise InputError(
            f"The tokenizer of {self.name} has no beginning-of-sequence or end-of-text token. "
            "Set its bos_token."
        )

    @functools.cached_property
    def vocabulary_digest(self) -> str:
        """Equal for two models exactly when their token ids mean the same."""
        return hashlib.sha256(repr(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    @property
    def digest(self) -> str:
        """A hash of all that decides the logits: configuration, weights and gates.

        Weights that were handed over or shared can be edited at any time. A cheap product of
        each with a fixed vector shows whether the slow hash has to be taken again.
        """
        config = {k: v for k, v in self._hf.config.to_dict().items() if not k.startswith("_")}
        gates = [block.gate for block in self.network.blocks] if self.is_sparse else []
        modules = filter(None, [self._hf, *gates])
        tensors = [x for module in modules for x in module.state_dict().values()]
        header = repr((sorted(config.items()), gates)).encode()
        quick = _sha256(header, map(_sketch, tensors))
        if quick not in self._digests:
            self._digests[quick] = _sha256(header, tensors)
        return self._digests[quick]

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        return {}

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, text: str, bos: bool = True, *, most: int | None = None) -> list[int]:
        """Token ids, with exactly one beginning-of-sequence token unless `bos` is false.

        `most` keeps that many, and spares the work on text beyond them.
        """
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
        """`heads` as a list of (layer, head) pairs. None stands for all of them."""
        every = list(itertools.product(*map(range, self.shape)))
        chosen = every if heads is None else list(heads)
        for head in chosen if chosen or may_be_empty else [None]:
            if not isinstance(head, Iterable) or tuple(head) not in every:
                raise InputError(
                    f"{head!r} is not a head of {self.name}. Give a list of (layer, head) pairs, "
                    f"from (0, 0) to {every[-1]}."
                )
        return [(int(layer), int(head)) for layer, head in chosen]

    def pieces(self, ids: Any) -> list[str]:
        """The text of each token."""
        return [self.tokenizer.decode([int(token)]) for token in ids]

    def check_window(self, length: int) -> None:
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

    def _checked(self, ids: Any) -> Tensor:
        wanted = "ids must be whole numbers shaped [batch, pos], such as [model.encode(text)]."
        try:
            ids = torch.atleast_2d(torch.as_tensor(ids))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(wanted) from error
        if ids.ndim != 2 or ids.numel() == 0 or ids.is_floating_point():
            raise InputError(wanted)
        if ids.min() < 0 or ids.max() >= self._hf.get_input_embeddings().num_embeddings:
            raise InputError(f"An id is outside the vocabulary of {self.name}. Use its tokenizer.")
        self.check_length(ids.shape[1])
        return ids.to(self.device, torch.long)

    @torch.no_grad()
    def logits(self, ids: Any) -> Tensor:
        """[batch, pos, vocab]. The ids are used as given: no token is added."""
        ids = self._checked(ids)
        if not self.is_fast:
            return self._hf(ids).logits
        return self.network.unembed(self.network.hidden(ids))

    @torch.no_grad()
    def patterns(self, ids: Any) -> Tensor:
        """[batch, layer, head, query, key]. A closed attention edge is exactly 0."""
        self.network.hidden(self._checked(ids), pattern=(patterns := Tape()))
        return patterns.stack(1)

    def generate(
        self, prompt: str, tokens: int = 20, temperature: float = 0.0, seed: int = 0
    ) -> str:
        """The text of the next `tokens` tokens. Temperature 0 takes the likeliest each time."""
        check_count("tokens", tokens)
        check_count("seed", seed, least=0)
        if not (isinstance(prompt, str) and isinstance(temperature, Real) and temperature >= 0):
            raise InputError("generate takes a prompt as text, and a temperature of 0 or more.")
        start, rng = self._checked(self.encode(prompt)), torch.Generator().manual_seed(int(seed))
        self.check_length(length := start.shape[1] + int(tokens))
        network = replace(self.network, unembedding=self.network.unembedding[: self.vocab])
        ids = sample(network, start, length, float(temperature), rng)[0][0]
        # Decoded with the prompt, since some tokenizers drop the space before a first word.
        whole, before = self.tokenizer.decode(ids), self.tokenizer.decode(start[0])
        return whole[len(before) :]

    def check_additive(self, analysis: str) -> None:
        if self.network.blocks[0].after_attention is not unchanged:
            raise InputError(
                f"{analysis} cannot be used on {self.name} (architecture "
                f"{self._hf.config.model_type!r}): it normalises the sum of its heads' outputs, so "
                "no head writes to the residual stream by itself. Use patch_heads or trace."
            )

    def to_transformer_lens(self) -> Any:
        """A `TransformerBridge` with the same logits, gates included. It shares the weights."""
        from .bridge import boot  # importing TransformerLens takes seconds

        hf, tokenizer = sharing_weights(self._hf), copy.deepcopy(self.tokenizer)
        bridge = boot(hf, tokenizer, self._network, self.check_length)
        if not self.is_sparse and not self.agrees_with(bridge):  # gates can tip on rounding
            raise InputError(
                f"TransformerLens gives other logits than transformers for {self.name}, so it "
                "misses an option of its configuration. Choose another model."
            )
        return bridge

    @torch.no_grad()
    def agrees_with(self, other: Callable[[Tensor], Tensor]) -> bool:
        """Whether `other` gives this model's logits, but for rounding."""
        ids = torch.arange(min(8, self.window), device=self.device)[None] * 37 + 11
        both = self.logits(ids % self.vocab), other(ids % self.vocab)
        if not both[0].isfinite().all():
            raise InputError(f"{self.name} gives logits that are not finite. Check its weights.")
        ours, theirs = (x - x.mean(-1, keepdim=True) for x in (x.double() for x in both))
        tolerance = 0.15 if self._hf.dtype == torch.bfloat16 else 1e-3
        return bool((ours - theirs).norm() <= tolerance * theirs.norm())


def check_model(model: object, caller: str) -> None:
    if not isinstance(model, Model):
        given = repr(model) if isinstance(model, str) else f"a {type(model).__name__}"
        raise InputError(f"{caller} takes a model from load_model here, and got {given}.")


def check_same_tokens(first: Model, second: Model) -> None:
    check_model(second, "A comparison")
    if first.vocabulary_digest != second.vocabulary_digest:
        raise InputError(
            f"{first.name} and {second.name} have different tokenizers, so they cannot be run on "
            "the same prompts. Compare models that share one, or analyse each on its own."
        )
