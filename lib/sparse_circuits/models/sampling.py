"""Sampling text on the fast path, with a key-value cache that also holds the gate's key term."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Layout, Projections, soft_cap
from .network import Network

FREE = -1  # in place of a token that is left to the model
STRIDE = 256  # tokens whose chances are added up together


class KeyValueCache:
    """A hook that adds new positions' projections to those of all earlier ones."""

    def __init__(self, length: int) -> None:
        self.length, self.start = length, 0
        self.stored: dict[tuple[int, str], Tensor] = {}

    def __call__(self, layer: int, fresh: Projections) -> Projections:
        seen = {}
        for name in ("k", "v", "key_term"):
            if (new := getattr(fresh, name)) is not None:
                if self.start == 0:  # each head's keys lie together, where attention reads them
                    shape = (len(new), new.shape[2], self.length, *new.shape[3:])
                    dtype = torch.promote_types(new.dtype, torch.float32) if new.is_cpu else None
                    self.stored[layer, name] = new.new_empty(shape, dtype=dtype).transpose(1, 2)
                seen[name] = self.stored[layer, name][:, : self.start + new.shape[1]]
                seen[name][:, self.start :] = new
        return fresh._replace(**seen)


def _draw(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """Invert the distribution function: first over strides of tokens, then within one."""
    if temperature == 0:
        return logits.argmax(-1)
    chances = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature).exp_()
    strides = F.pad(chances, (0, -chances.shape[1] % STRIDE)).unflatten(1, (-1, STRIDE))
    ends = F.pad(strides.sum(-1).cumsum(-1), (1, 0))
    wanted = uniform * ends[:, -1:]
    stride = torch.searchsorted(ends, wanted).clamp(min=1) - 1
    within = strides.take_along_dim(stride[..., None], 1)[:, 0].cumsum(-1)
    left = (wanted - ends.gather(1, stride)).minimum(within[:, -1:])
    return (STRIDE * stride + torch.searchsorted(within, left))[:, 0]


@torch.no_grad()
def sample(
    network: Network,
    prompts: Tensor,
    length: int,
    temperature: float,
    rng: torch.Generator,
    given: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Extend `prompts` [batch, pos] to `length` tokens. Also gives the final hidden states.

    After their first `given` tokens, prompts may be padded with FREE.
    """
    ids = F.pad(prompts, (0, length - prompts.shape[1]), value=FREE)
    draws = torch.rand(length, len(ids), 1, generator=rng).to(ids.device)
    cache, states = KeyValueCache(length), []
    for stop in range(given or prompts.shape[1], length + 1):
        layout = Layout.causal(stop, ids.device, first_query=cache.start)
        states.append(network.hidden(ids[:, cache.start : stop], layout, projections=cache))
        cache.start = stop
        if stop < length:  # logits as fast as the weights allow: rounding does a sample no harm
            logits = F.linear(states[-1][:, -1].to(network.unembedding.dtype), network.unembedding)
            drawn = _draw(soft_cap(logits.float(), network.cap), temperature, draws[stop])
            ids[:, stop] = torch.where(ids[:, stop] == FREE, drawn, ids[:, stop])
    return ids, torch.cat(states, 1)
