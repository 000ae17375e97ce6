"""Sampling text on the fast path, with a key-value cache that also holds the gate's key term."""

import torch
from torch import Tensor

from .attention import Layout, Projections, attend
from .model import Model
from .network import Network


@torch.no_grad()
def sample(
    network: Network, prompts: Tensor, length: int, temperature: float, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Extend `prompts` [batch, pos] to `length` tokens. Also gives the final hidden states."""
    batch, given = prompts.shape
    ids = prompts.new_zeros(batch, length)
    ids[:, :given] = prompts
    draws = torch.rand(length, batch, 1, generator=rng).to(ids.device)
    cache: dict[tuple[int, str], Tensor] = {}
    states = []
    for start, stop in zip([0, *range(given, length)], range(given, length + 1), strict=True):
        layout = Layout.causal(stop, ids.device, first_query=start)
        resid = network.embed(ids[:, start:stop], layout.queries)
        rotation = network.rotation(layout.queries)
        for layer, block in enumerate(network.blocks):
            fields = block.project(resid, rotation)._asdict()
            if resid.is_cpu:  # where one query attends twice as fast without autocast's bfloat16
                fields |= {name: fields[name].to(resid.dtype) for name in "qkv"}
            for name in ("k", "v", "key_term"):
                if (new := fields[name]) is not None:
                    if start == 0:
                        cache[layer, name] = new.new_empty(batch, length, *new.shape[2:])
                    cache[layer, name][:, start:stop] = new
                    fields[name] = cache[layer, name][:, :stop]
            with torch.autocast("cpu", enabled=False):
                z = attend(Projections(**fields), layout, block.gate).z
            resid = block.finish(resid, z)
        states.append(network.final_norm(resid))
        if stop < length:  # inverting the distribution function is far faster than multinomial
            running = network.unembed(states[-1][:, -1]).div_(temperature).softmax(-1).cumsum_(-1)
            ids[:, stop] = torch.searchsorted(running, draws[stop] * running[:, -1:])[:, 0]
    return ids, torch.cat(states, 1)


def continuations(model: Model, prompt: str, count: int, tokens: int, seed: int = 0) -> list[str]:
    """`count` samples of the next `tokens` tokens, at temperature 0.8."""
    start = torch.tensor([model.encode(prompt)] * count, device=model.device)
    given, rng = start.shape[1], torch.Generator().manual_seed(seed)
    model.check_length(given + tokens)
    ids, _ = sample(model.network, start, given + tokens, 0.8, rng)
    return model.tokenizer.batch_decode(ids[:, given:])
