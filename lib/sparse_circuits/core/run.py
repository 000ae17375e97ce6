"""A run: one recorded forward pass, which can be repeated with some of its values replaced.

1. Run some prompts, and keep what passes the chosen sites of the forward pass.
2. `again` runs those prompts once more, under other hooks, perhaps in many variants at once.

Patching often changes nothing before some position, `start`. Attention is causal, so the positions
before it are then the same in every variant. They are run once, and only their keys and values are
kept. Every recorded tensor begins at `start`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .attention import Layout
from .network import EVERY, Network
from .sites import AXES, SCALE, Hook, Hooks, Tape

INPUT = "input"  # names the embeddings, as if they were a site that has one layer


class Run:
    """A forward pass of `ids` [version, prompt, pos], recorded at `sites`.

    The versions of a prompt, such as its clean and its corrupt one, must agree before `start`.
    """

    def __init__(
        self, network: Network, ids: Tensor, sites: Sequence[str], *hooks: Hooks, start: int = 0
    ) -> None:
        self.network, self.ids, self.start = network, ids, start
        self.layout = Layout.causal(ids.shape[2], ids.device, first_query=start)

        # Run the shared positions once, on the first version.
        self.prefix = Tape()  # a hook that keeps each layer's q, k and v, [prompt, pos, ...]
        if start:
            network.hidden(ids[0, :, :start], {"projections": self.prefix})

        # Run the rest, with a recording hook at each site. `values[site][layer]` is then
        # [version, prompt, pos, ...], and so are the embeddings and the states.
        self.values = {site: Tape() for site in sites}
        self.embedded = network.embed(ids[..., start:], self.layout.queries)
        self.states = self.again(self.embedded, *hooks, self.values)

    def again(self, resid: Tensor, *hooks: Hooks, layers: slice = EVERY) -> Tensor:
        """Run variants of these prompts, and return the output of the final norm.

        `resid` [variant, prompt, pos, width] is the input of the first of `layers`.
        """
        prefix: Hooks = {}
        if self.start:  # put the shared keys and values before each variant's own
            prefix = {"projections": lambda layer, fresh: fresh.after(self.prefix[layer])}
        return self.network.run(resid, self.layout, prefix, *hooks, layers=layers)

    def stacked(self, site: str) -> Tensor:
        """Return a copy of all layers' values at `site`, [version, layer, prompt, pos, ...]."""
        return self.embedded[:, None].clone() if site == INPUT else self.values[site].stack(1)

    def frozen(self) -> Hooks:
        """Return hooks that hold each of `frozen_sites`, which must be recorded, at its value.

        That removes every step that is not linear. Under these hooks, any later value is a linear
        function of whatever is added to the residual stream, plus a constant.
        """

        def holding(tape: Tape) -> Hook:
            return lambda layer, _: tape[layer].detach()

        return {site: holding(self.values[site]) for site in frozen_sites(self.network)}


def frozen_sites(network: Network) -> list[str]:
    """Return the sites of the attention patterns, the MLP outputs and the norms' scales."""
    return [site for site in network.sites if site in ("pattern", "mlp") or AXES[site] == SCALE]


def gradients(objective: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the gradient of the sum of `objective` for each of `inputs`."""
    return torch.autograd.grad(objective.sum(), inputs)


def as_array(values: Any) -> np.ndarray:
    """Return a tensor's values as a float64 array on the CPU."""
    return values.detach().cpu().double().numpy()
