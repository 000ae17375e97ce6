"""Named sites: the places in a layer where a caller can read or replace a value.

A hook is called as `hook(layer, value)`. What it returns replaces the value, unless it is None.
In the order in which a layer passes them, and with any leading axes:

    resid        [pos, width]            the layer's input
    head_inputs  [pos, width]            what the heads read; a hook may return a separate input
                                         for each q, k and v, as [3, head, ..., pos, width]
    qkv          3 x [pos, head, d_head] the linear maps' outputs
    projections  Projections             after norms and rotation, with the gate's terms
    gate_logits  [head, query, key]      in a sparse model only, as is the next
    open         [head, query, key]      1 for an open attention edge, and 0 for a closed one
    pattern      [head, query, key]      the attention weights, after the gate
    z            [pos, head, d_head]     each head's output
    attention    [pos, width]            what the heads write together
    mlp_input    [pos, width]
    neurons      [pos, neuron]
    mlp          [pos, width]            what the MLP writes
    final        [pos, width]            after the last layer, and before the final norm
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
Hook = Callable[[int, Any], Any]


class Sites(NamedTuple):
    """The hooks of one forward pass, as one layer sees them."""

    hooks: Mapping[str, Hook]
    layer: int

    def __call__(self, site: str, value: Value) -> Value:
        replacement = self.hooks[site](self.layer, value) if site in self.hooks else None
        return value if replacement is None else replacement


NO_HOOKS = Sites({}, 0)


class Tape(dict[int, Any]):
    """A hook that keeps each layer's value."""

    def __call__(self, layer: int, value: Any) -> None:
        self[layer] = value

    def stack(self, axis: int = 0) -> Tensor:
        return torch.stack(list(self.values()), axis)
