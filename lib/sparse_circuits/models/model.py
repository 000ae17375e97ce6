"""The model object that every analysis takes."""

import copy
import functools
import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, warn
from .families import FAMILIES
from .network import Network


def sharing_weights(hf: Any) -> Any:
    """A frozen copy in eval mode that shares the weights' memory, and can be changed freely."""
    shared: dict[int, Any] = {
        id(p): nn.Parameter(p.detach(), requires_grad=False) for p in hf.parameters()
    }
    return copy.deepcopy(hf, shared).eval()


def linear_flops(hf: Any) -> int:
    """Two operations for each weight of a matrix that is not an embedding."""
    tables = [m for m in hf.modules() if isinstance(m, nn.Embedding)] + [hf.get_output_embeddings()]
    skipped = {id(table.weight) for table in tables}
    return sum(2 * p.numel() for p in hf.parameters() if p.ndim > 1 and id(p) not in skipped)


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
    def context(self) -> int:
        return getattr(self._hf.config.get_text_config(), "max_position_embeddings", 2**31)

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

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that decides the logits: configuration, weights and gates."""
        config = {k: v for k, v in self._hf.config.to_dict().items() if not k.startswith("_")}
        digest = hashlib.sha256(repr(sorted(config.items())).encode())
        gates = [block.gate for block in self.network.blocks] if self.is_sparse else []
        digest.update(repr(gates).encode())
        for module in filter(None, [self._hf, *gates]):
            for tensor in module.state_dict().values():
                digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def encode(self, text: str, bos: bool = True) -> list[int]:
        """Token ids, with exactly one beginning-of-sequence token unless `bos` is false."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        while bos and ids[:1] == [self.bos]:
            ids = ids[1:]
        return [self.bos, *ids] if bos else ids

    def pieces(self, ids: Any) -> list[str]:
        """The text of each token."""
        return [self.tokenizer.decode([int(token)]) for token in ids]

    def check_length(self, length: int) -> None:
        if length > self.context:
            raise InputError(
                f"{length} tokens do not fit the context window of {self.name}, which is "
                f"{self.context}. Use shorter text."
            )
        trained = max((s["recipe"]["context"] for s in self.card.get("stages", [])), default=length)
        if length > 2 * trained:
            warn(
                f"{self.name} was trained on {trained} tokens and is used on more than twice "
                "that, where its loss and density may differ. Check them with measure(context=)."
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
        steps = self.network.steps(self._checked(ids), need_pattern=True)
        return torch.stack([p for s in steps if (p := s.attention.pattern) is not None], 1)

    def to_transformer_lens(self) -> Any:
        """A `TransformerBridge` with the same logits, gates included. It shares the weights."""
        from .bridge import boot  # importing TransformerLens takes seconds

        return boot(sharing_weights(self._hf), copy.deepcopy(self.tokenizer), self._network)


def check_same_tokens(first: Model, second: Model) -> None:
    if not isinstance(first, Model) or not isinstance(second, Model):
        raise InputError("A comparison takes two models from load_model first.")
    if first.vocabulary_digest != second.vocabulary_digest:
        raise InputError(
            f"{first.name} and {second.name} have different tokenizers, so they cannot be run on "
            "the same prompts. Compare models that share one, or analyse each on its own."
        )
