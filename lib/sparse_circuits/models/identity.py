"""A model is known by its weights, and not by its name.

There are two hashes, for two questions.

1. `weights_hash` asks whether two networks are the same model. It covers every weight, rounded to
   bfloat16, so it does not depend on how the model was loaded. Cards and unfinished runs store it.
2. `exact_hash` asks whether a cached result still holds. It covers every bit of every weight, and
   the configuration too.
"""

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..core.modules import weight
from ..core.network import Network

ROWS_AT_ONCE = 1024  # A matrix is rounded in parts, so that no copy of all of it is held.


def _parameters(*parts: object) -> Iterator[Tensor]:
    """Yield the parameters of each part. A part that a family lacks is None or a function."""
    for part in parts:
        if isinstance(part, nn.Module):
            yield from part.parameters()


def _weights(network: Network) -> Iterator[Tensor]:
    """Yield every weight. Stored hashes depend on this order, so it must never change."""
    yield from _parameters(network.tokens, network.positions)
    for block in network.blocks:
        yield from _parameters(block.norm1, block.norm2, block.q_norm, block.k_norm)
        yield from _parameters(block.after_attention, block.after_mlp, block.activation)
        for name in sorted(block.maps):
            linear: Any = block.maps[name]
            yield weight(linear).T  # [out, in], however the module stores it
            if linear.bias is not None:
                yield linear.bias
        if block.gate is not None:
            yield from block.gate.state_dict().values()
    yield from _parameters(network.final_norm)
    yield network.unembedding


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def weights_hash(network: Network) -> str:
    """Hash all weights of `network`, which is a model's `stored` network, and any gates.

    The hash is the same on every device, and for a model that was loaded in float32 or in
    bfloat16. It uses none of transformers' names for the parameters.
    """
    gates = [block.gate for block in network.blocks if block.gate is not None]
    digest = hashlib.sha256(repr(gates).encode())  # A gate's repr shows its fixed settings.
    for tensor in _weights(network):
        digest.update(repr(list(tensor.shape)).encode())
        for rows in torch.atleast_1d(tensor).split(ROWS_AT_ONCE):
            digest.update(_bytes(rows.float().bfloat16()))
    return digest.hexdigest()


def has_weights(network: Network, record: Mapping[str, Any]) -> bool:
    """Return whether `network` has the weights that a card's or a run's `base` record describes.

    Cards of version 1, and runs of versions 1 and 2, hold only a fingerprint of a few rows.
    """
    if record.get("weights_hash"):
        return record["weights_hash"] == weights_hash(network)
    rows = torch.cat([weight(block.maps["down"])[:8].flatten() for block in network.blocks])
    return record.get("fingerprint") == hashlib.sha256(_bytes(rows.bfloat16())).hexdigest()[:16]


# For each transformers model that is alive: the exact hash that goes with each quick one.
_EXACT_HASHES: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()


def _sketch(tensor: Tensor) -> Tensor:
    """Shrink a matrix to its product with a fixed vector, which changes when the matrix does."""
    if tensor.ndim != 2 or not tensor.is_floating_point():
        return tensor
    return tensor @ torch.arange(tensor.shape[1], device=tensor.device).square().cos().to(tensor)


def _sha256(header: bytes, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(header)
    for tensor in tensors:
        digest.update(_bytes(tensor))
    return digest.hexdigest()


def exact_hash(hf: Any, network: Network | None) -> str:
    """Hash all that decides the logits: the configuration and weights of `hf`, and any gates.

    Weights that were handed over or shared can be edited at any time. So every call takes a quick
    hash of a sketch of the weights, which shows whether the slow hash has to be taken again.
    """
    config = {key: value for key, value in hf.config.to_dict().items() if not key.startswith("_")}
    blocks = () if network is None else network.blocks
    gates = [block.gate for block in blocks if block.gate is not None]
    tensors = [tensor for module in (hf, *gates) for tensor in module.state_dict().values()]
    header = repr((sorted(config.items()), gates)).encode()

    known = _EXACT_HASHES.setdefault(hf, {})
    quick = _sha256(header, map(_sketch, tensors))
    if quick not in known:
        known[quick] = _sha256(header, tensors)
    return known[quick]
