"""Edits: one intervention at one site. Each compiles to a hook.

An index that is left out means all. It may also be a list, and a negative one counts from the end:
for a position, from the end of the prompt, whatever is generated after it. In a sparse model,
every gate that comes after an edit is computed from the edited values.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..core.attention import Layout
from ..core.network import Network
from ..core.sites import AXES, BY_EDGE, FINAL, Hooks
from ..support.checks import Integer, Opaque, checked
from ..support.errors import InputError, check_choice

Index = Integer | Annotated[list[Integer], Field(min_length=1)] | None
INDEXED = ("head", "pos", "key")


def indices(name: str, index: Index, size: int, most: int | None = None) -> np.ndarray:
    """The places that `index` names among `size`, or among `most` if the axis grows to that."""
    most = most or size
    chosen = np.arange(most) if index is None else np.atleast_1d(index)
    if len(bad := chosen[(chosen < -size) | (chosen >= most)]):
        raise InputError(f"There is no {name} {bad[0]} here. Give one from 0 to {most - 1}.")
    return np.where(chosen < 0, chosen + size, chosen)


def layers_of(network: Network, site: str, layer: Index) -> list[int]:
    """The layers that `layer` names, at a site that `network` has to have."""
    check_choice("site of this model", site, network.sites)
    if site not in FINAL:
        return indices("layer", layer, len(network.blocks)).tolist()
    if layer is not None:
        raise InputError(f"The site {site!r} comes after the last layer. Leave the layer out.")
    return [len(network.blocks)]


class Source(NamedTuple):
    """Another run's values at an edit's site."""

    values: Mapping[int, Tensor]  # by layer, with no batch axis
    length: int


@dataclass(frozen=True, repr=False, eq=False)
class Edit(Opaque):
    wanted = "an edit from sc.ablate, sc.patch, sc.steer or sc.edit"

    site: str
    layer: Index
    head: Index
    pos: Index
    key: Index
    change: Callable[[Tensor], Any] | Source  # from the chosen part to what replaces it
    is_pointwise: bool = False  # it treats each position alone, so earlier ones need no rerun

    def __post_init__(self) -> None:
        check_choice("site", self.site, AXES)
        for name in INDEXED:
            if getattr(self, name) is not None and name not in AXES[self.site]:
                axes = ", ".join(AXES[self.site])
                raise InputError(f"The site {self.site!r} is [{axes}]. Leave {name}= out.")

    def __repr__(self) -> str:
        given = {name: getattr(self, name) for name in ("layer", *INDEXED)}
        where = "".join(f", {name}={index}" for name, index in given.items() if index is not None)
        return f"<Edit of {self.site}{where}>"

    def _places(self, network: Network, prompt: int, total: int) -> dict[str, np.ndarray]:
        """Its indices along each leading axis of the site's value."""
        heads = network.blocks[0].kv_heads if self.site in ("k", "v") else network.shape[1]
        sizes = {"head": (heads, heads), "pos": (prompt, total), "key": (prompt, total)}
        axes = (name for name in AXES[self.site] if name in INDEXED)
        places = {name: indices(name, getattr(self, name), *sizes[name]) for name in axes}
        if "key" in places and places["key"].min() > places["pos"].max():
            raise InputError(f"{self} has its key after its pos, which cannot read it. Swap them.")
        return places

    def _theirs(self, network: Network, source: Source, prompt: int) -> dict[str, np.ndarray]:
        spans = [name for name in ("pos", "key") if name in AXES[self.site]]
        if source.length != prompt and (whole := [n for n in spans if getattr(self, n) is None]):
            raise InputError(
                f"The source run has {source.length} tokens, and this prompt {prompt}. Give "
                f"{whole[0]}=, or prompts of one length."
            )
        return self._places(network, source.length, source.length)

    def _changed(self, part: Tensor, axes: Sequence[str]) -> Tensor:
        """What the function makes of `part`. It sees no axis that was given as one number."""
        assert callable(self.change)
        shown = part.squeeze(
            [at for at, name in enumerate(axes) if type(getattr(self, name)) is int]
        )
        new = self.change(shown)
        try:
            return torch.as_tensor(new).to(part).broadcast_to(shown.shape).reshape(part.shape)
        except (RuntimeError, TypeError, ValueError):
            found = list(new.shape) if isinstance(new, Tensor) else repr(new)[:40]
            raise InputError(
                f"{self} has to give a tensor that fits {list(shown.shape)}, and gave {found}."
            ) from None

    def hooks(self, network: Network, prompt: int, total: int, first: int = 0) -> Hooks:
        """For a pass from position `first` of one text, which may grow from `prompt` to `total`."""
        layers, places = (
            layers_of(network, self.site, self.layer),
            self._places(network, prompt, total),
        )
        if isinstance(source := self.change, Source):
            theirs = self._theirs(network, source, prompt)
            places = {name: at[: len(theirs[name])] for name, at in places.items()}
        places["pos"] = places["pos"] - first

        def hook(layer: int, value: Tensor) -> Tensor | None:
            old = value.reshape(value.shape[-len(AXES[self.site]) :])
            sizes = dict(zip(AXES[self.site], old.shape, strict=True))
            here = {name: (at >= 0) & (at < sizes[name]) for name, at in places.items()}
            if layer not in layers or not all(map(np.any, here.values())):
                return None
            old = old if old.is_floating_point() else old.float()
            mesh = _mesh(places, here, old.device)
            if isinstance(source, Source):
                part = _fitting(source.values[layer], old, theirs, here)
            else:
                part = self._changed(old[mesh], list(places))
            new = old.index_put(mesh, part)
            if "key" in places:  # no edit lets a token read a later one, or beyond its window
                layout = Layout.causal(sizes["key"], old.device, first)
                new = torch.where(layout.within(network.blocks[layer].window).visible[0], new, old)
            return new.reshape(value.shape)

        return {self.site: hook}


def _mesh(
    places: Mapping[str, np.ndarray], here: Mapping[str, np.ndarray], device: torch.device
) -> tuple[Tensor, ...]:
    """An index of every combination of those `places` that are `here`, in this pass."""
    mesh = np.ix_(*(at[here[name]] for name, at in places.items()))
    return tuple(torch.as_tensor(at, device=device) for at in mesh)


def _fitting(
    value: Tensor, own: Tensor, places: Mapping[str, np.ndarray], here: Mapping[str, np.ndarray]
) -> Tensor:
    if value.shape[len(places) :] != own.shape[len(places) :]:
        raise InputError("The source run is of a model of another size. Give one of this model.")
    return value[_mesh(places, here, value.device)].to(own)


@checked
def edit(
    site: str,
    layer: Index = None,
    head: Index = None,
    pos: Index = None,
    key: Index = None,
    *,
    function: Callable[[Tensor], Any],
) -> Edit:
    """Replace the chosen part of a site's value by `function(part)`, in each chosen layer."""
    return Edit(site, layer, head, pos, key, function)


@checked
def ablate(
    site: str, layer: Index = None, head: Index = None, pos: Index = None, key: Index = None
) -> Edit:
    """Replace the chosen part of a site's value by zeros."""
    return Edit(site, layer, head, pos, key, torch.zeros_like, is_pointwise=True)


@checked
def steer(
    site: str,
    layer: Index = None,
    head: Index = None,
    pos: Index = None,
    key: Index = None,
    *,
    vector: Any,
) -> Edit:
    """Add `vector` to the chosen part of a site's value."""
    try:
        added = torch.as_tensor(vector)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"vector={vector!r:.40} is not numbers. Give a tensor.") from None

    def add(part: Tensor) -> Tensor:
        if added.ndim and part.shape[-added.ndim :] != added.shape:
            raise InputError(
                f"The vector is {list(added.shape)}, and this part of {site!r} is "
                f"{list(part.shape)}. Give one that matches its last axes."
            )
        return part + added.to(part)

    spans_positions = added.ndim > 1 or (added.ndim == 1 and AXES.get(site) == BY_EDGE)
    return Edit(site, layer, head, pos, key, add, is_pointwise=not spans_positions)
