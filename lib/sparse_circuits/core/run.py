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

from .attention import Layout, Projections, ungrouped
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
        self.prefix = Tape()  # each layer's projections, [prompt, pos, ...]
        if start:
            network.hidden(ids[0, :, :start], {"projections": self.prefix})

        # Run the rest. `values[site][layer]` is [version, prompt, ...], and so are the others.
        self.values = {site: Tape() for site in sites}
        self.embedded = network.embed(ids[..., start:], self.layout.queries)
        self.states = self.again(self.embedded, *hooks, self.values)

    def again(self, resid: Tensor, *hooks: Hooks, layers: slice = EVERY) -> Tensor:
        """Run variants of these prompts, and return their final states.

        `resid` [variant, prompt, pos, width] is the input of the first of `layers`.
        """
        prefix = {"projections": self._after_prefix} if self.start else {}
        return self.network.run(resid, self.layout, prefix, *hooks, layers=layers)

    def _after_prefix(self, layer: int, fresh: Projections) -> Projections:
        """Put the shared positions' keys and values before those that were just computed."""
        joined = {}
        for name, new in fresh.of_keys().items():
            shared = getattr(self.prefix[layer], name)
            if name != "key_term":  # a hook may have given each head its own key and value
                shared = ungrouped(shared, new.shape[-2])
            joined[name] = torch.cat([shared.expand(len(new), *shared.shape), new], 2)
        return fresh._replace(**joined)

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
