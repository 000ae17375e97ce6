"""Mixed precision for training, on hardware that multiplies bfloat16 faster than float32."""

import copy
from dataclasses import replace

import torch
from torch import nn

from ..models.hardware import free_bytes, has_fast_bf16
from ..models.model import Model
from ..models.network import Network
from ..storage.texts import read_texts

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
    exact, unembedding = model.network, model.network.unembedding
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
