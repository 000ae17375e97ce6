"""Adapters: the gates and weight changes that turn a dense model into a sparse one.

On disk an adapter is a folder with `weights.safetensors` and `card.json`. Neither is a name that
peft or transformers looks for, so neither can load one by mistake and leave the gates out.
"""

import copy
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel, Field, model_validator
from pydantic_core import PydanticCustomError
from torch import Tensor, nn

from ..core.gates import GATES
from ..core.modules import weight
from ..core.network import Network
from ..support.checks import Count, Number, validated
from ..support.errors import InputError
from ..support.files import (
    check_version,
    checksum,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from .identity import has_weights

VERSION = 2
CARD, WEIGHTS = "card.json", "weights.safetensors"


def _registered(name: str) -> str:
    """Look a gate up when a record is checked, so that one which was added later is found too."""
    if name not in GATES:
        known = {"known": ", ".join(GATES)}
        raise PydanticCustomError("gate", "Unknown gate. Choose from: {known}", known)
    return name


GateName = Annotated[str, AfterValidator(_registered)]
Rank = Annotated[Count, Field(le=4096)]


class Update(nn.Module):
    """A trainable change to one linear map: `a @ b` of low rank, or a full `delta`; and a bias."""

    def __init__(self, shape: torch.Size, rank: int | None, rng: torch.Generator) -> None:
        super().__init__()
        self.rank, (inputs, outputs) = rank, shape
        self.bias = nn.Parameter(torch.zeros(outputs))
        if rank is None:
            self.delta = nn.Parameter(torch.zeros(inputs, outputs))
        else:
            uniform = 2 * torch.rand(inputs, rank, generator=rng) - 1
            self.a = nn.Parameter(uniform * inputs**-0.5)
            self.b = nn.Parameter(torch.zeros(rank, outputs))

    @torch.no_grad()
    def add_to(self, linear: Any) -> Any:
        """Give `linear` new weights, and leave the old ones to whatever shares them."""
        linear.weight = nn.Parameter(linear.weight.clone(), requires_grad=False)
        weight(linear).add_(self.delta if self.rank is None else self.a @ self.b)
        bias = self.bias if linear.bias is None else self.bias + linear.bias
        linear.bias = nn.Parameter(bias.to(linear.weight.dtype), requires_grad=False)
        return linear


class Updated(nn.Module):
    """A frozen linear map and its update, which are kept apart."""

    def __init__(self, base: nn.Module, update: Update, trainable: bool) -> None:
        super().__init__()
        self.base, self.update, self.trainable = base, update, trainable

    def forward(self, x: Tensor) -> Tensor:
        if not self.trainable:
            # Merge for this one product. That gives the merged model's numbers, and keeps no copy.
            return self.update.add_to(copy.deepcopy(self.base)).to(x.dtype)(x)
        matrix, update = weight(self.base), self.update  # The matrix is [in, out].
        rows = x.flatten(0, -2).to(matrix.dtype)  # [token, in]
        frozen_bias: Any = self.base.bias
        bias = (update.bias if frozen_bias is None else update.bias + frozen_bias).to(rows.dtype)
        if update.rank is None:
            out = torch.addmm(bias, rows, (matrix + update.delta).to(rows.dtype))
        else:
            out = torch.addmm(bias, rows, matrix)
            out = out.addmm_(rows @ update.a.to(rows.dtype), update.b.to(rows.dtype))
        return out.unflatten(0, x.shape[:-1])


class Adapter(nn.Module):
    """All that training learns: a gate for each layer, and an update for each linear map."""

    def __init__(
        self, network: Network, gate: str, gate_bias: float, rank: int | None, seed: int = 0
    ) -> None:
        super().__init__()
        rng = torch.Generator().manual_seed(seed)
        heads = network.shape[1]
        self.gates: Any = nn.ModuleList(
            GATES[gate](heads, network.width, gate_bias) for _ in network.blocks
        )
        self.updates: Any = nn.ModuleList(
            nn.ModuleDict({n: Update(weight(m).shape, rank, rng) for n, m in block.maps.items()})
            for block in network.blocks
        )
        self.to(network.device, torch.promote_types(network.unembedding.dtype, torch.float32))

    def attached(self, network: Network, trainable: bool = True) -> Network:
        """Return a sparse view of `network`, which itself stays dense."""
        return network.with_maps(
            lambda layer, name, linear: Updated(linear, self.updates[layer][name], trainable)
        ).with_gates(self.gates)

    @torch.no_grad()
    def continue_from(self, earlier: "Adapter") -> None:
        """Compute what `earlier` does. Any further rank starts with b = 0, and so adds nothing."""
        for ours, theirs in zip(self.parameters(), earlier.parameters(), strict=True):
            corner = tuple(slice(size) for size in theirs.shape)
            ours[corner] = theirs

    def merged(self, network: Network) -> Network:
        """Give `network`'s modules new weights with the updates added in, and gate it."""
        updated = network.with_maps(lambda layer, name, m: self.updates[layer][name].add_to(m))
        return updated.with_gates(self.gates.requires_grad_(False))


def save_adapter(folder: Path, adapter: Adapter, card: dict[str, Any]) -> None:
    """Write the weights, then the card, whose presence marks the adapter as complete."""
    tensors = {
        name: tensor.half() if name.startswith("updates.") else tensor.float()
        for name, tensor in adapter.state_dict().items()
    }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError("The weights grew too large to store. Train again, at a lower rate.")
    write_tensors(folder / WEIGHTS, tensors)
    write_json(folder / CARD, {"version": VERSION, **card, "sha256": checksum(folder / WEIGHTS)})


class _Base(BaseModel):
    source: str
    revision: str | None
    weights_hash: str | None = None
    fingerprint: str | None = None  # which cards of version 1 have instead

    @model_validator(mode="after")
    def _names_its_weights(self) -> "_Base":
        if not (self.weights_hash or self.fingerprint):
            raise PydanticCustomError("base", "It lacks a field, weights_hash. Restore it")
        return self


class _Recipe(BaseModel):
    context: Count


class _Stage(BaseModel):
    recipe: _Recipe
    longest: Count | None = None


class Card(BaseModel):
    """The fields of a card that loading an adapter relies on."""

    base: _Base
    gate: GateName
    gate_bias: Number
    rank: Rank | None
    stages: list[_Stage]
    sha256: str


def read_card(folder: Path) -> dict[str, Any]:
    """Read and check the card of the adapter in `folder`."""
    card = read_json(folder / CARD)
    check_version(card, VERSION, folder / CARD)
    validated(Card, card, folder / CARD)
    return card


def trained_length(card: dict[str, Any]) -> int | None:
    """Return the number of tokens in the longest row of any stage, or None without a card."""
    lengths = (
        stage.get("longest") or stage["recipe"]["context"] for stage in card.get("stages", [])
    )
    return max(lengths, default=None)


def check_base(folder: Path, network: Network) -> None:
    """Refuse a dense `network` that the adapter in `folder` was not trained on."""
    base = read_card(folder)["base"]
    if not has_weights(network, base):
        raise InputError(
            f"The adapter in {folder} was trained on other weights than this base model's. "
            f"Its card names {base['source']!r}; use that as the base."
        )


def load_adapter(folder: Path, network: Network) -> Adapter:
    """Read the adapter in `folder`, which must have been trained on the dense `network`."""
    check_base(folder, network)
    card = read_card(folder)
    tensors, _ = read_tensors(folder / WEIGHTS)
    if checksum(folder / WEIGHTS) != card["sha256"]:
        raise InputError(f"{folder / WEIGHTS} is damaged, or is not its card's. Copy both again.")
    adapter = Adapter(network, card["gate"], float(card["gate_bias"]), card["rank"])
    try:
        adapter.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"The card in {folder} does not fit its weights. Restore it.") from error
    return adapter
