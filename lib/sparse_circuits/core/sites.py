"""Sites: the named places in the forward pass where a hook can read or replace a value.

1. The forward pass hands each value of interest to `Sites`, with the name of its site.
2. Each hook for that site is called as `hook(layer, value)`, in the order in which they were given.
3. What a hook returns replaces the value for the next hook, and for the rest of the pass. A hook
   that returns None only reads.

Hooks are arguments of one forward pass. They are never attached to the model.

For example, this keeps every layer's attention pattern and silences every MLP:

    patterns = Tape()
    network.hidden(ids, {"pattern": patterns, "mlp": lambda layer, output: 0 * output})
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
Hook = Callable[[int, Any], Any]  # takes a layer and a value; returns a new value, or None
Hooks = Mapping[str, Hook]  # a hook for each of some sites

STREAM = ("pos", "width")  # a vector of the residual stream at each position
SCALE = ("pos", "1")  # one number at each position
BY_HEAD = ("pos", "head", "d_head")
BY_EDGE = ("head", "pos", "key")  # a number for each attention edge; `pos` is the query's

# Each site, in the order in which a layer passes them, with the last axes of its value. Any axes
# before those are batch axes. An *attention edge* is one query-key pair of one head. A *sparse*
# model has a *gate* in each layer, which closes most of them: their weights become 0 after the
# softmax, and the rest are not renormalised.
AXES = {
    "resid": STREAM,  # the layer's input
    "attention_scale": SCALE,  # what the norm before attention multiplies by
    "q": BY_HEAD,  # before any rotary position embedding
    "k": BY_HEAD,  # with grouped-query attention, this and v have fewer heads than q
    "v": BY_HEAD,
    "query_term": ("pos", "head"),  # a learned number that some gates add to a query's logits
    "key_term": ("pos", "head"),  # the same for a key's
    "scores": BY_EDGE,  # before the softmax
    "gate_logits": BY_EDGE,  # only in a sparse model: above 0 where the attention edge is open
    "open": BY_EDGE,  # only in a sparse model: 1 for an open attention edge, 0 for a closed one
    "pattern": BY_EDGE,  # the attention weights, after the gate
    "z": BY_HEAD,  # each head's output
    "attention_output_scale": SCALE,  # only where a norm follows attention, as in Gemma
    "attention": STREAM,  # what the heads write together
    "mlp_input": STREAM,
    "mlp_scale": SCALE,  # what the norm before the MLP multiplies by
    "preactivations": ("pos", "neuron"),
    "neurons": ("pos", "neuron"),
    "mlp_output_scale": SCALE,  # only where a norm follows the MLP
    "mlp": STREAM,  # what the MLP writes
    "final": STREAM,  # after the last layer, and before the final norm
    "final_scale": SCALE,
}
FINAL = ("final", "final_scale")  # these are passed once, with the number of layers as their layer

# Two more sites serve the library's own methods, and are not offered to users:
# - "head_inputs" is the layer's input as attention reads it. Its hook may return a separate input
#   for each head's q, k and v, shaped [3, head, ..., pos, width].
# - "projections" is q, k, v and the two terms together, as one named tuple.
INTERNAL_SITES = ("head_inputs", "projections")


class Sites(NamedTuple):
    """The hooks of one forward pass, together with the layer that is being run."""

    hooks: Mapping[str, Sequence[Hook]]
    layer: int

    def __call__(self, site: str, value: Value) -> Value:
        """Pass `value` through the hooks of `site`, and return what they leave."""
        for hook in self.hooks.get(site, ()):
            replacement = hook(self.layer, value)
            if replacement is not None:
                value = replacement
        return value


NO_HOOKS = Sites({}, 0)


def compose(mappings: Iterable[Hooks]) -> dict[str, list[Hook]]:
    """Merge several mappings of hooks into one list for each site, keeping their order."""
    composed: dict[str, list[Hook]] = {}
    for hooks in mappings:
        for site, hook in hooks.items():
            assert site in AXES or site in INTERNAL_SITES, f"There is no site {site!r}."
            composed.setdefault(site, []).append(hook)
    return composed


class Tape(dict[int, Any]):
    """A hook that records: after a forward pass, `tape[layer]` is that layer's value."""

    def __call__(self, layer: int, value: Any) -> None:
        self[layer] = value

    def stack(self, axis: int = 0) -> Tensor:
        """Return all layers' values as one tensor, with the layers along `axis`."""
        return torch.stack(list(self.values()), axis)
