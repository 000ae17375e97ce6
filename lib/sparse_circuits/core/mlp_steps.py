"""MLP steps: the places where an MLP does something that a prediction needs.

The *references* are other versions of the prompt, in which some tokens were replaced.

1. Take one MLP at one position, from the first replaced token on.
2. Run the whole model, with that MLP's output there replaced by its mean over the references.
3. It is a *step* if the predicted token then loses over a quarter of its probability.

An MLP's output is the last thing that its layer adds to the residual stream. So the run of step 2
can start from the prompt's own stream after that layer, with the change added. It also need not
run any earlier position.
"""

import torch
from torch import Tensor

from .attention import Layout, Projections
from .references import Prompt
from .sites import Sites

LEAST_LOSS = 0.25  # of the probability, for a step
# Larger matrices multiply faster. But every run of a batch starts at the batch's first position,
# which wastes work on runs whose own position is later.
POSITIONS_AT_ONCE = 4
BYTES_PER_STREAM_ENTRY = 100  # a rough bound on the memory of one run, for choosing a batch size


def probability_without_mlps(prompt: Prompt, token: int) -> Tensor:
    """Return the probability of `token` in each run of step 2, [layer, row].

    A *row* is a position, counted from the first one that the references replace.
    """
    layers, rows = prompt.recorded("mlp").shape[:2]
    each = BYTES_PER_STREAM_ENTRY * layers * rows * prompt.network.width
    size = min(POSITIONS_AT_ONCE, prompt.host.batch_size(each))

    def run_batch(batch: slice) -> Tensor:
        states = _states_without(prompt, batch)
        return prompt.network.unembed(states).softmax(-1)[..., token]

    return torch.cat(list(prompt.host.in_batches(run_batch, rows, size)), 1)


def _states_without(prompt: Prompt, batch: slice) -> Tensor:
    """Return the last states [layer, row, width] of the runs for the rows in `batch`."""
    network, first = prompt.network, prompt.start + batch.start
    layout = Layout.causal(len(prompt.ids), network.device, first_query=first)
    rotations = network.rotations(layout.queries)
    after_layer = torch.cat([prompt.recorded("resid")[1:], prompt.recorded("final")])
    changes = (prompt.background.mlps - prompt.recorded("mlp"))[:, batch]  # [layer, row, width]
    own_row = torch.arange(changes.shape[1], device=network.device)

    def after_earlier(layer: int, fresh: Projections) -> Projections:
        """Put the prompt's own keys and values before those of the positions that are run."""
        # It is [1 run, 1 prompt, pos, ...]. All runs share it, so the first axis is dropped.
        recorded = prompt.run.values["projections"][layer]
        return fresh.after(recorded.at((0, slice(None), slice(first))))

    # The runs go up the layers together, and each joins the batch just after its own MLP.
    positions = len(prompt.ids) - first
    resid = after_layer.new_zeros(0, 1, positions, network.width)  # no runs yet
    for layer, block in enumerate(network.blocks):
        if len(resid):
            at = Sites({"projections": [after_earlier]}, layer)
            resid = block.forward(resid, layout, rotations[layer], at)
        joining = after_layer[layer, batch.start :].repeat(len(own_row), 1, 1, 1)
        joining[own_row, 0, own_row] += changes[layer]
        resid = torch.cat([resid, joining])  # [run, 1 prompt, pos, width]
    return network.final_norm(resid[:, 0, -1]).unflatten(0, changes.shape[:2])
