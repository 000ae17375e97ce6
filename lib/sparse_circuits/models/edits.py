"""Edits: interventions on a forward pass. Each names a part of one site, and compiles to a hook.

In a sparse model, every gate that comes after an edit is computed from the edited values.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from ..core.attention import Layout, ungrouped
from ..core.network import Network
from ..core.paths import GATE_TERMS
from ..core.sites import AXES, BY_EDGE, FINAL, Hook, Hooks
from ..support.checks import Integer, Opaque, checked, validated
from ..support.errors import InputError, check_choice


def _as_python(index: Any) -> Any:
    """Turn a tensor, an array or a table's column into a number or a list."""
    return index.tolist() if hasattr(index, "tolist") else index


Index = Annotated[
    Integer | Annotated[list[Integer], Field(min_length=1)] | None, BeforeValidator(_as_python)
]
# A position may also be a role of a task, such as "last".
Position = Annotated[
    Integer | str | Annotated[list[Integer | str], Field(min_length=1)] | None,
    BeforeValidator(_as_python),
]
HeadList = Annotated[list[tuple[Integer, Integer]], Field(min_length=1)]
Places = dict[str, np.ndarray]  # for each axis that an edit indexes, the indices along it
INDEXED = ("head", "pos", "key")
OTHER_SIZE = "The source run is of a model of another size. Give a run of this model."
WITH_A_TASK = "Give this edit to sc.score_task."
BEFORE_SOFTMAX = ("scores", "gate_logits")  # where an infinite value has a meaning


def indices(name: str, index: Index, size: int, most: int | None = None) -> np.ndarray:
    """Return the places that `index` names on an axis of `size`, which may grow to `most`."""
    most = most or size
    chosen = np.arange(most) if index is None else np.atleast_1d(index)
    outside = chosen[(chosen < -size) | (chosen >= most)]
    if len(outside):
        raise InputError(f"There is no {name} {outside[0]} here. Give one from 0 to {most - 1}.")
    return np.where(chosen < 0, chosen + size, chosen)


def layers_of(network: Network, site: str, layer: Index) -> list[int]:
    """Return the layers that `layer` names. Refuse a site that `network` does not have."""
    check_choice("site of this model", site, network.sites)
    if site not in FINAL:
        return indices("layer", layer, len(network.blocks)).tolist()
    if layer is not None:
        raise InputError(f"The site {site!r} comes after the last layer. Leave the layer out.")
    return [len(network.blocks)]


def own_keys_and_values(network: Network) -> Hooks:
    """Return hooks that copy shared keys and values, so that `head` means one head at any site."""
    return dict.fromkeys("kv", lambda _, shared: ungrouped(shared, network.shape[1]))


def sizes_of(network: Network) -> tuple[int, ...]:
    """Return the sizes that two networks must share, for values to pass from one to the other."""
    return *network.shape, network.width, network.blocks[0].d_head


class Source(NamedTuple):
    """The run from which a patch takes its values."""

    values: Mapping[str, Mapping[int, Tensor]]  # by site and layer, with no batch axis
    length: int  # its number of tokens
    sizes: tuple[int, ...]  # of its network
    first: int = 0  # earlier positions are not patched


@dataclass(frozen=True, repr=False, eq=False)
class Edit(Opaque):
    """One intervention. `sc.ablate`, `sc.patch`, `sc.steer` and `sc.edit` make them."""

    wanted = "an edit from sc.ablate, sc.patch, sc.steer or sc.edit"

    site: str
    layer: Any  # an index, a (layer, head) pair, or a list of such pairs
    head: Index
    pos: Position
    key: Position
    change: Callable[[Tensor], Any] | Source | str  # what replaces the chosen part
    is_pointwise: bool = False  # it treats each position alone, so earlier ones need no rerun
    takes_gate_term: bool = False  # at q or k, it also replaces what that adds to the gate
    roles: Mapping[str, list[int]] | None = None  # each role's positions, once the prompt is known

    def __post_init__(self) -> None:
        check_choice("site", self.site, AXES)
        for edit in self._by_layer():
            edit._check_indices()

    def __repr__(self) -> str:
        given = {name: getattr(self, name) for name in ("layer", *INDEXED)}
        where = "".join(f", {name}={index}" for name, index in given.items() if index is not None)
        return f"<Edit of {self.site}{where}>"

    def _by_layer(self) -> list["Edit"]:
        """Return this edit, or if it names heads as (layer, head) pairs, an edit for each."""
        given = [self.layer] if isinstance(self.layer, tuple) else self.layer
        if not (isinstance(given, list) and any(isinstance(each, tuple) for each in given)):
            object.__setattr__(self, "layer", validated(Index, self.layer, "An edit's layer"))
            return [self]
        if self.head is not None or "head" not in AXES[self.site]:
            raise InputError(
                f"The layer {self.layer!r:.40} is read as (layer, head), which cannot be used "
                "here. To name several layers, give a list of numbers."
            )
        heads = validated(HeadList, given, "An edit's (layer, head)")
        return [replace(self, layer=layer, head=head) for layer, head in dict.fromkeys(heads)]

    def _check_indices(self) -> None:
        for name in INDEXED:
            if getattr(self, name) is not None and name not in AXES[self.site]:
                axes = ", ".join(AXES[self.site])
                raise InputError(f"The site {self.site!r} is [{axes}]. Leave {name}= out.")
        lists = [name for name in ("layer", *INDEXED) if np.size(getattr(self, name)) > 1]
        if len(lists) > 1:
            first, second = lists[:2]
            raise InputError(
                f"{first}= and {second}= are both lists, which could mean two things. Make an edit "
                f"for each ({first}, {second}) that you mean: loop over zip({first}s, {second}s) "
                f"to pair them in order, or over itertools.product({first}s, {second}s) for every "
                "combination."
            )

    def hooks(self, network: Network, prompt: int, total: int, first: int = 0) -> list[Hooks]:
        """Return the hooks for a pass over one text, which starts at the position `first`.

        The text has `prompt` tokens, and may grow to `total` as more are generated.
        """
        if isinstance(self.change, str):
            raise InputError(f"source={self.change!r} needs a task. {WITH_A_TASK}")
        edits = [replace(e, site=site) for site in self.sites(network) for e in self._by_layer()]
        return [{edit.site: edit._hook(network, prompt, total, first)} for edit in edits]

    def sites(self, network: Network) -> list[str]:
        """Return the sites that it changes: its own, and perhaps that of the gate's term."""
        check_choice("site of this model", self.site, network.sites)
        term = GATE_TERMS.get(self.site, "")
        return [self.site, term] if self.takes_gate_term and term in network.sites else [self.site]

    def first_position(self, network: Network, length: int) -> int:
        """Return the first position that it changes in a prompt of that length."""
        return int(self._by_layer()[0]._places(network, length, length)["pos"].min())

    def _hook(self, network: Network, prompt: int, total: int, first: int) -> Hook:
        layers = layers_of(network, self.site, self.layer)
        places, source = self._places(network, prompt, total), self.change
        if isinstance(source, Source):
            theirs = self._places_in(source, network, prompt)
            # A patch covers only the positions that its source has.
            places = {name: along[: len(theirs[name])] for name, along in places.items()}
        places["pos"] = places["pos"] - first

        def hook(layer: int, value: Tensor) -> Tensor | None:
            if layer not in layers:
                return None
            old = value.reshape(value.shape[-len(AXES[self.site]) :])  # drop the batch axes
            old = old if old.is_floating_point() else old.float()

            # Find which of the chosen places this pass runs.
            sizes = dict(zip(AXES[self.site], old.shape, strict=True))
            is_run = {name: (along >= 0) & (along < sizes[name]) for name, along in places.items()}
            if isinstance(source, Source):
                is_run["pos"] &= theirs["pos"][: len(places["pos"])] >= source.first
            if not all(map(np.any, is_run.values())):
                return None
            index = _combinations(places, is_run, old.device)

            # Replace them.
            if isinstance(source, Source):
                values = source.values[self.site][layer]
                part = _fitted(values[_combinations(theirs, is_run, values.device)], old[index])
            else:
                part = self._changed(old[index], list(places))
            self._check_finite(old[index], part)
            new = old.index_put(index, part)

            if "key" in places:  # no edit lets a token read a later one, or beyond its window
                layout = Layout.causal(sizes["key"], old.device, first)
                new = torch.where(layout.within(network.blocks[layer].window).visible[0], new, old)
            return new.reshape(value.shape)

        return hook

    def _places(self, network: Network, prompt: int, total: int) -> Places:
        """Return this edit's indices along each of the leading axes of its site."""
        heads = network.shape[1]
        sizes = {"head": (heads, heads), "pos": (prompt, total), "key": (prompt, total)}
        axes = [name for name in AXES[self.site] if name in INDEXED]
        places = {name: indices(name, self._numbers(name), *sizes[name]) for name in axes}
        if "key" in places and places["key"].min() > places["pos"].max():
            raise InputError(f"{self} has its key after its pos, which cannot read it. Swap them.")
        return places

    def _numbers(self, axis: str) -> Index:
        """Return the index along `axis`, with each role replaced by its positions."""
        given = getattr(self, axis)
        items = given if isinstance(given, list) else [given]
        if not any(isinstance(item, str) for item in items):
            return given
        if self.roles is None:
            raise InputError(f"{axis}={given!r} names a role, and needs a task. {WITH_A_TASK}")
        numbers: list[Any] = []
        for item in items:
            if isinstance(item, str):
                check_choice("role in one of these prompts", item, self.roles)
            numbers += self.roles[item] if isinstance(item, str) else [item]
        return numbers

    def _places_in(self, source: Source, network: Network, prompt: int) -> Places:
        """Return the indices in the source run, where -1 is that run's own last position."""
        if source.sizes != sizes_of(network):
            raise InputError(OTHER_SIZE)
        for name in ("pos", "key"):
            if name in AXES[self.site] and getattr(self, name) is None and source.length != prompt:
                raise InputError(
                    f"The source run has {source.length} tokens, and this prompt {prompt}. Give "
                    f"{name}=, or prompts of one length."
                )
        if self.site not in source.values:
            raise InputError(
                f"The source run's model has no site {self.site!r}, since it has another gate. "
                "Give a run of this model."
            )
        return self._places(network, source.length, source.length)

    def _changed(self, part: Tensor, axes: Sequence[str]) -> Tensor:
        """Return what the function makes of `part`. It sees no axis that was given as a number."""
        assert callable(self.change)
        single = [axis for axis, name in enumerate(axes) if type(getattr(self, name)) is int]
        shown = part.squeeze(single)
        new = self.change(shown)
        try:
            return torch.as_tensor(new).to(part).broadcast_to(shown.shape).reshape(part.shape)
        except (RuntimeError, TypeError, ValueError):
            found = list(new.shape) if isinstance(new, Tensor) else repr(new)[:40]
            raise InputError(
                f"{self} has to give a tensor that fits {list(shown.shape)}, and gave {found}."
            ) from None

    def _check_finite(self, old: Tensor, new: Tensor) -> None:
        is_bad = new.isnan() if self.site in BEFORE_SOFTMAX else ~new.isfinite()
        if is_bad.any() and not old.isnan().any():  # or the fault lies before this edit
            raise InputError(
                f"{self} gives numbers that are not finite. Look for NaN or infinity in its "
                "vector, its source or its function."
            )


def _combinations(places: Places, is_run: Places, device: torch.device) -> tuple[Tensor, ...]:
    """Return an index that picks every combination of those `places` that this pass runs."""
    mesh = np.ix_(*(along[is_run[name]] for name, along in places.items()))
    return tuple(torch.as_tensor(along, device=device) for along in mesh)


def _fitted(part: Tensor, own: Tensor) -> Tensor:
    if part.shape != own.shape:  # such as an MLP with another number of neurons
        raise InputError(OTHER_SIZE)
    return part.to(own)


def hooks_of(
    edits: Sequence[Edit], network: Network, prompt: int, total: int, first: int = 0
) -> list[Hooks]:
    """Return the hooks of all `edits` in their order. The arguments are those of `Edit.hooks`."""
    hooks = [each for edit in edits for each in edit.hooks(network, prompt, total, first)]
    if any(edit.site in ("k", "v") for edit in edits):
        hooks.insert(0, own_keys_and_values(network))
    return hooks


@checked
def ablate(
    site: str, layer: Any = None, head: Index = None, pos: Position = None, key: Position = None
) -> Edit:
    """Make an edit that sets a part of a site's value to zero.

    An index that is left out means all, and a negative one counts from the end. One of them may
    be a list.

    Args:
        site: A place in the forward pass, such as "z", "pattern" or "mlp". `run.sites` lists them.
        layer: The layer. It may also be a head as `(layer, head)`, or a list of such heads.
        head: The head, at a site that has heads.
        pos: The position. In an attention pattern, it is that of the query. In `sc.score_task`,
            it may be a role, such as "last".
        key: The position that is read, at a site with a value for each attention edge.

    Returns:
        An edit, to give to `sc.run` or `model.generate`.

    Example:
        >>> sc.run(model, prompt, edits=[sc.ablate("z", layer=9, head=6)]).top(3)
    """
    zeros = torch.zeros_like
    return Edit(site, layer, head, pos, key, zeros, is_pointwise=True, takes_gate_term=True)


@checked
def steer(
    site: str,
    layer: Any = None,
    head: Index = None,
    pos: Position = None,
    key: Position = None,
    *,
    vector: Any,
) -> Edit:
    """Make an edit that adds `vector` to a part of a site's value.

    Args:
        site, layer, head, pos, key: The part, as in `sc.ablate`.
        vector: A number, or a tensor that matches the last axes of that part. If it requires
            gradients, they flow through the run.

    Returns:
        An edit, to give to `sc.run` or `model.generate`.

    Example:
        >>> model.generate("I feel", edits=[sc.steer("resid", layer=6, vector=direction)])
    """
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


@checked
def edit(
    site: str,
    layer: Any = None,
    head: Index = None,
    pos: Position = None,
    key: Position = None,
    *,
    function: Callable[[Tensor], Any],
) -> Edit:
    """Make an edit that replaces a part of a site's value by `function(part)`.

    Args:
        site, layer, head, pos, key: The part, as in `sc.ablate`.
        function: It is called once in each chosen layer. The part has the site's axes, less those
            that were given as one number.

    Returns:
        An edit, to give to `sc.run` or `model.generate`.

    Example:
        >>> sc.run(model, prompt, edits=[sc.edit("mlp", layer=3, function=lambda x: 2 * x)])
    """
    return Edit(site, layer, head, pos, key, function)
