"""What an attention edge sends when it is switched off: its mean message on reference prompts.

An *attention edge* is one query position q reading one key position k through one head. It sends
the *message* P[q, k] * u[k], where P is its attention weight.

A *sparse* model has gates that *close* most attention edges, by setting P to 0 after the softmax.
There, u is the value v. In an ordinary, *dense* model a head's weights sum to 1, so its output is

    v[0] + sum over k of P[q, k] * (v[k] - v[0]).

There we call v[0] the head's *anchor*, and take u[k] = v[k] - v[0]. Any constant that all values
share, such as a bias, is then a part of the anchor and of no message.

The *references* are copies of a prompt in which some tokens were replaced. From their runs:

1. An attention edge's *mean weight* is the mean of its P. If it is closed (P = 0) in at least half
   of the references, we take 0 instead. It then usually sends nothing, and without this rule nearly
   every attention edge of a sparse model would send a little.
2. A key's *mean value* in a head is the mean of its u over references and queries, weighted by P.
3. An attention edge's *mean message* is its mean weight times its key's mean value.

A corrupt twin is the case of one reference: the mean message is then its message on the twin. With
no reference, every mean message is 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .attention import ungrouped
from .host import SIMPLE_HOST, Host
from .network import Network
from .run import Run
from .sites import Hooks, Tape

# Rough bounds on the memory that one run needs, for choosing a batch size.
BYTES_PER_STREAM_ENTRY = 25
BYTES_PER_ATTENTION_EDGE = 16


class Background(NamedTuple):
    """Means over the references. A *row* is a position, counted from the first one that varies."""

    weights: Tensor  # [layer, head, row, key]: the mean weights
    values: Tensor  # [layer, head, key, d_head]: the mean values
    mlps: Tensor  # [layer, row, width]: the mean of what each MLP writes
    neurons: Tensor  # [layer, neuron]: the mean activations at the last position
    states: Tensor  # [reference, width]: each one's final state at the last position


class Prompt:
    """The whole model's run of the token ids [pos], and its means over `references` [ref, pos].

    The references agree with the prompt before the position `start`.
    """

    def __init__(
        self,
        network: Network,
        ids: Tensor,
        references: Tensor,
        start: int,
        host: Host = SIMPLE_HOST,
    ) -> None:
        self.network, self.ids, self.start, self.host = network, ids, start, host
        wanted = ("resid", "projections", "pattern", "neurons", "mlp", "final", "final_scale")
        sites = [*wanted, "attention_output_scale", "mlp_output_scale"]
        self.run = Run(network, ids[None, None], sites, start=start)

        self.state = self.run.states[0, 0, -1]  # [width]: the final state at the last position
        self.weights = self.run.values.pop("pattern").stack()[:, 0, 0]  # [layer, head, row, key]
        self.is_dense = network.blocks[0].gate is None
        values = torch.stack([each.v[0, 0] for each in self.run.values["projections"].values()])
        # [layer, kv_head, d_head]; a sparse model's anchors are 0.
        self.anchors = values[:, 0] if self.is_dense else torch.zeros_like(values[:, 0])
        # [layer, head, key, d_head]: u
        self.values = ungrouped(values - self.anchors[:, None], network.shape[1]).transpose(1, 2)
        self.background = self._background(references)

    def recorded(self, site: str) -> Tensor:
        """Return the prompt's own values at a site, [layer, row, ...]."""
        return self.run.values[site].stack()[:, 0, 0]

    def _background(self, references: Tensor) -> Background:
        """Run the references, a batch at a time, and return their means."""
        network, heads = self.network, self.network.shape[1]
        weights, times_open = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        weighted_values = torch.zeros_like(self.values)
        mlps = torch.zeros_like(self.recorded("mlp"))
        neurons = torch.zeros_like(self.recorded("neurons")[:, -1])

        def add_batch(batch: slice) -> Tensor:
            # Nothing is added up before the pass has ended, since a batch may be tried again.
            seen = {site: Tape() for site in ("projections", "pattern", "mlp")}
            last_neurons = Tape()
            keeping: Hooks = {"neurons": lambda layer, x: last_neurons(layer, x[:, 0, -1].sum(0))}
            resid = network.embed(references[batch, None, self.start :], self.run.layout.queries)
            # This reuses the keys and values before `start`. Of the neurons, which are many, only
            # the last position's sum is kept.
            states = self.run.again(resid, seen, keeping)

            for layer, pattern in seen["pattern"].items():
                pattern = pattern[:, 0]  # [reference, head, row, key]
                u = ungrouped(seen["projections"][layer].v[:, 0] - self.anchors[layer], heads)
                weights[layer] += pattern.sum(0)
                times_open[layer] += (pattern != 0).sum(0)
                weighted_values[layer] += torch.einsum("rhk,rkhd->hkd", pattern.sum(2), u)
                mlps[layer] += seen["mlp"][layer][:, 0].sum(0)
                neurons[layer] += last_neurons[layer]
            return states[:, 0, -1]

        size = self.host.batch_size(
            BYTES_PER_STREAM_ENTRY * mlps.numel() + BYTES_PER_ATTENTION_EDGE * weights.numel()
        )
        batches = list(self.host.in_batches(add_batch, len(references), size))
        states = torch.cat([self.state[None][:0], *batches])

        count = max(1, len(references))
        total_weight = weights.sum(2)[..., None]  # [layer, head, key, 1]
        return Background(
            weights=torch.where(2 * times_open > count, weights / count, 0),
            values=torch.where(total_weight != 0, weighted_values / total_weight, 0),
            mlps=mlps / count,
            neurons=neurons / count,
            states=states,
        )
