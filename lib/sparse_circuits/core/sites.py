"""Named sites: the places in the one forward pass where a hook can read or replace a value.

A hook is called as `hook(layer, value)`. What it returns replaces the value, unless it is None.
Hooks compose: at one site, each sees what the one before it left.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
Hook = Callable[[int, Any], Any]
Hooks = Mapping[str, Hook]  # by site

STREAM, SCALE = ("pos", "width"), ("pos", "1")
BY_HEAD, BY_EDGE = ("pos", "head", "d_head"), ("head", "pos", "key")
# The axes of each site's value, after any leading ones, in the order in which a layer passes them.
AXES = {
    "resid": STREAM,  # the layer's input
    "attention_scale": SCALE,  # what the norm before attention multiplies by
    "q": BY_HEAD,  # before any rotation
    "k": BY_HEAD,  # heads that share their keys and values have one entry, here and in v
    "v": BY_HEAD,
    "scores": BY_EDGE,  # before the softmax
    "gate_logits": BY_EDGE,  # in a sparse model only
    "open": BY_EDGE,  # in a sparse model only: 1 for an open attention edge, 0 for a closed one
    "pattern": BY_EDGE,  # the attention weights, after the gate
    "z": BY_HEAD,  # each head's output
    "attention_output_scale": SCALE,  # only where a norm follows attention, as in Gemma
    "attention": STREAM,  # what the heads write together
    "mlp_input": STREAM,
    "mlp_scale": SCALE,
    "preactivations": ("pos", "neuron"),
    "neurons": ("pos", "neuron"),
    "mlp_output_scale": SCALE,  # only where a norm follows the MLP
    "mlp": STREAM,  # what the MLP writes
    "final": STREAM,  # after the last layer, and before the final norm
    "final_scale": SCALE,
}
FINAL = ("final", "final_scale")  # these belong to no layer
# For the methods' kernels. A hook on "head_inputs" [pos, width] may return a separate input for
# each q, k and v, as [3, head, ..., pos, width]. "projections" is all that attention reads.
KERNEL_SITES = ("head_inputs", "projections")


class Sites(NamedTuple):
    """The hooks of one forward pass, as one layer sees them."""

    hooks: Mapping[str, Sequence[Hook]]
    layer: int

    def __call__(self, site: str, value: Value) -> Value:
        for hook in self.hooks.get(site, ()):
            replacement = hook(self.layer, value)
            value = value if replacement is None else replacement
        return value


NO_HOOKS = Sites({}, 0)


def compose(sets: Iterable[Hooks]) -> dict[str, list[Hook]]:
    """Each site's hooks, in the order of their sets."""
    composed: dict[str, list[Hook]] = {}
    for hooks in sets:
        for site, hook in hooks.items():
            assert site in AXES or site in KERNEL_SITES, f"There is no site {site!r}."
            composed.setdefault(site, []).append(hook)
    return composed


class Tape(dict[int, Any]):
    """A hook that keeps each layer's value."""

    def __call__(self, layer: int, value: Any) -> None:
        self[layer] = value

    def stack(self, axis: int = 0) -> Tensor:
        return torch.stack(list(self.values()), axis)
