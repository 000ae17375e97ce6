"""Generating text with a `Network`, one token at a time.

Earlier positions' keys and values are cached, together with the term that a key adds to a gate.
"""

from collections.abc import Callable, Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.attention import Layout, Projections, soft_cap
from ..core.network import Network
from ..core.sites import Hooks

FREE = -1  # stands in a prompt for a token that the model is to choose
STRIDE = 256  # tokens whose probabilities are added up together while one is drawn


class KeyValueCache:
    """A hook on "projections" that stores new keys and values, and returns all so far."""

    def __init__(self, length: int) -> None:
        self.length = length  # the most positions that it will hold
        self.start = 0  # the position at which the next forward pass begins
        self.stored: dict[tuple[int, str], Tensor] = {}

    def __call__(self, layer: int, fresh: Projections) -> Projections:
        seen = {}
        for name, new in fresh.of_keys().items():  # [batch, pos, head, ...]
            if self.start == 0:
                self.stored[layer, name] = self._room_for(new)
            seen[name] = self.stored[layer, name][:, : self.start + new.shape[1]]
            seen[name][:, self.start :] = new
        return fresh._replace(**seen)

    def _room_for(self, new: Tensor) -> Tensor:
        """Return an empty [batch, pos, head, ...], in which each head's positions lie together."""
        batch, _, heads, *rest = new.shape
        # Attention scores in float32, and a CPU would convert all keys again for each token.
        dtype = torch.promote_types(new.dtype, torch.float32) if new.is_cpu else None
        return new.new_empty((batch, heads, self.length, *rest), dtype=dtype).transpose(1, 2)


def _draw(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """Draw a token for each row of `logits` [batch, vocab], given `uniform` numbers [batch, 1].

    This inverts the distribution function. A running sum over the whole vocabulary would be slow,
    so it first finds the right stride of tokens, and then the token within it.
    """
    if temperature == 0:
        return logits.argmax(-1)
    probs = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature).exp_()  # not normalised
    strides = F.pad(probs, (0, -probs.shape[1] % STRIDE)).unflatten(1, (-1, STRIDE))
    ends = F.pad(strides.sum(-1).cumsum(-1), (1, 0))
    wanted = uniform * ends[:, -1:]
    stride = torch.searchsorted(ends, wanted).clamp(min=1) - 1
    within = strides.take_along_dim(stride[..., None], 1)[:, 0].cumsum(-1)
    left = (wanted - ends.gather(1, stride)).minimum(within[:, -1:])
    return (STRIDE * stride + torch.searchsorted(within, left))[:, 0]


def _next_logits(network: Network, states: Tensor) -> Tensor:
    """Return logits to sample from. Training's network is in bfloat16, which does that no harm."""
    if network.is_widened or network.to_logits:
        return network.unembed(states)
    logits = F.linear(states.to(network.unembedding.dtype), network.unembedding)
    return soft_cap(logits.float(), network.cap)


@torch.no_grad()
def sample(
    network: Network,
    prompts: Tensor,
    draws: Tensor,
    temperature: float,
    given: int | None = None,
    hooks: Callable[[int], Sequence[Hooks]] = lambda first: (),
    is_cached: bool = True,
    end_tokens: Collection[int] = (),
) -> tuple[Tensor, Tensor]:
    """Extend `prompts` [batch, pos], and return them with their final states.

    `draws` [length, batch, 1] has a uniform random number for each token of the whole text.
    After their first `given` tokens, prompts may be padded with FREE. `hooks(first)` returns the
    hooks of a pass that starts at position `first`. Unless `is_cached`, every pass starts at 0.
    If the first prompt's next token is among `end_tokens`, the text ends before that token.
    """
    length, draws = len(draws), draws.to(prompts.device)
    ids = F.pad(prompts, (0, length - prompts.shape[1]), value=FREE)
    cache, states = KeyValueCache(length), list[Tensor]()
    for known in range(given or prompts.shape[1], length + 1):
        # Run the tokens that the cache has not seen.
        layout = Layout.causal(known, ids.device, first_query=cache.start)
        each: list[Hooks] = [*hooks(cache.start), {"projections": cache}]
        fresh = network.hidden(ids[:, cache.start : known], *each, layout=layout)
        states = [*states, fresh] if is_cached else [fresh]
        cache.start = known if is_cached else 0
        if known == length:
            break

        # Choose the next token, wherever the prompt does not give it.
        drawn = _draw(_next_logits(network, fresh[:, -1]), temperature, draws[known])
        if end_tokens and int(drawn[0]) in end_tokens:
            break
        ids[:, known] = torch.where(ids[:, known] == FREE, drawn, ids[:, known])
    return ids[:, :known], torch.cat(states, 1)
