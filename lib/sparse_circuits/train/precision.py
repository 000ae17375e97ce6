"""Training's copy of the frozen weights, in bfloat16 where that is faster."""

from dataclasses import replace

import torch
from torch import nn

from ..core.network import Network
from ..models.kernels import in_bfloat16
from ..models.model import Model
from ..support.runtime import free_bytes, has_fast_bf16
from ..support.texts import read_texts

HARMLESS = 2e-3  # nats of KL divergence that rounding may cost
PROBE_TOKENS = 64  # of the evaluation text, on which that cost is measured


def _rounding_cost(model: Model, rounded: Network) -> float:
    """Return KL(model || rounded) on a short text, in nats."""
    tokens = model.encode(next(read_texts(None)))[: min(PROBE_TOKENS, model.window)]
    ids = torch.tensor([tokens], device=model.device)
    exact_log_p = model.stored.unembed(model.stored.hidden(ids)).log_softmax(-1)
    rounded_log_p = rounded.unembed(rounded.hidden(ids)).log_softmax(-1)
    return (exact_log_p.exp() * (exact_log_p - rounded_log_p)).sum(-1).mean().item()


@torch.no_grad()
def working_copy(model: Model) -> Network:
    """Return the network with its matrices in bfloat16, if that pays and memory is to spare.

    The residual stream, the norms and the attention scores stay in float32.
    """
    exact = model.stored
    has_room = 2 * sum(p.nbytes for p in model._hf.parameters()) < free_bytes(exact.device)
    if not (has_fast_bf16(exact.device) and exact.unembedding.dtype == torch.float32 and has_room):
        return exact

    # GPT-2's logits lie near -100, where bfloat16 would round them to halves. Centring them
    # changes no probability, unless they are capped.
    unembedding = exact.unembedding
    if not exact.cap:
        unembedding = unembedding - unembedding.mean(0)
    rounded = in_bfloat16(replace(exact, unembedding=unembedding.bfloat16()), packs=False)
    if _rounding_cost(model, rounded) < HARMLESS:
        return rounded

    # In a model such as Pythia, rounded queries and keys would change the predictions.
    def with_exact_scores(layer: int, name: str, linear: nn.Module) -> nn.Module:
        return exact.blocks[layer].maps[name] if name in ("qkv", "q", "k") else linear

    return rounded.with_maps(with_exact_scores)
