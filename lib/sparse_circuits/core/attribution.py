"""Edge attribution patching (EAP), and EAP with integrated gradients (EAP-IG).

A *circuit edge* leads from a *source* (the input, a head or an MLP) to a later *destination* (a
head's q, k or v input, an MLP's input, or the logits). Patching it gives that one destination the
source's *ablated* output, such as its output on a corrupt prompt. Both methods estimate how much
the metric would fall, for all circuit edges at once:

1. Take each source's *difference*: its clean output minus its ablated output.
2. Run the model from the embeddings `ablated + fraction * (clean - ablated)`, for some fractions.
   EAP uses the one fraction 1, which is the clean run. EAP-IG uses several between 0 and 1.
3. Take the metric's gradient at each destination's input, before that input is normalised.
4. A circuit edge's *score* is its source's difference . its destination's gradient, summed over
   positions, and averaged over fractions and prompts.

A sparse model has hard gates, which switch attention weights on or off. They are decided anew in
each run, and have no gradient. So neither method sees an effect that works by switching one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .attention import ungrouped
from .block import Block
from .circuit_edges import CircuitEdges
from .modules import centre, fold, norm_scale, weight
from .run import INPUT, gradients
from .sites import Hook, Tape


def eap(edges: CircuitEdges, steps: int) -> Tensor:
    """Return the scores from the gradient on the clean run. It has no use for `steps`."""
    return summed_scores(edges, torch.ones(1))


def eap_ig(edges: CircuitEdges, steps: int) -> Tensor:
    """Return the scores from the mean gradient at the fractions 0, 1 / steps, 2 / steps, ..."""
    return summed_scores(edges, torch.arange(steps) / steps) / steps


class Method(NamedTuple):
    """A way to score circuit edges."""

    # Takes some prompts' circuit edges, and the user's number of steps. Returns the scores
    # [source, destination], summed over those prompts.
    scores: Callable[[CircuitEdges, int], Tensor]
    only_clean_run: bool = False  # it takes a single gradient, on the clean run


METHODS = {
    "eap": Method(eap, only_clean_run=True),
    "eap-ig": Method(eap_ig),
}


def summed_scores(edges: CircuitEdges, fractions: Tensor) -> Tensor:
    """Return the scores [source, destination], summed over `fractions` and over the prompts.

    Entries whose source does not come before their destination mean nothing.
    """
    run, wiring = edges.run, edges.wiring

    # Make each destination a tensor of its own, so that it gets a gradient of its own. Heads that
    # share a key or value get copies. An MLP's input is set apart from the stream that flows past.
    apart: dict[str, Hook] = dict.fromkeys("qkv", lambda _, x: ungrouped(x, wiring.heads))
    apart["mlp_input"] = lambda _, resid: resid.view_as(resid)
    read = {site: Tape() for site in (*apart, "final")}
    layer_inputs = Tape()

    # Steps 2 and 3: one batch holds a run for each fraction, [fraction, pair, pos, width].
    fractions = fractions.to(run.embedded)
    embedded = edges.ablated[INPUT].lerp(edges.clean[INPUT], fractions[:, None, None, None])
    with torch.enable_grad():
        # The hooks `apart` edit, and the others record. The states are of the last position.
        states = run.last_states(embedded.requires_grad_(), apart, read, {"resid": layer_inputs})
        places = [(site, layer) for site, tape in read.items() for layer in tape]
        found = gradients(run.judge.score(states), [read[site][layer] for site, layer in places])
    grads = dict(zip(places, found, strict=True))

    # Steps 1 and 4: the sum over prompts, positions and width is one long dot product.
    differences = edges.differences().flatten(1)  # [source, pair * pos * width]
    scores = differences.new_zeros(wiring.exists.shape)
    scores[:, -1] = differences @ grads["final", wiring.layers].sum(0).flatten()
    for layer, block in enumerate(run.network.blocks):
        heads, head_inputs = wiring.head_sources(layer), wiring.head_destinations(layer)
        # Sources and destinations are numbered in the order in which they run.
        below_heads, below_mlp = slice(0, heads.start), slice(0, heads.stop)
        mlp_column = head_inputs.stop

        qkv = torch.cat([read[site][layer] for site in "qkv"], -2)
        at_qkv = torch.cat([grads[site, layer] for site in "qkv"], -2)
        at_heads = _gradient_at_head_inputs(block, layer_inputs[layer], qkv, at_qkv)
        scores[below_heads, head_inputs] = differences[below_heads] @ at_heads.flatten(1).T

        at_mlp = grads["mlp_input", layer].sum(0)
        scores[below_mlp, mlp_column] = differences[below_mlp] @ at_mlp.flatten()
    return scores


def _gradient_at_head_inputs(block: Block, resid: Tensor, qkv: Tensor, at_qkv: Tensor) -> Tensor:
    """Take the gradient from each head's q, k and v back to the residual stream that it read.

    `qkv` and its gradient `at_qkv` are [fraction, pair, pos, 3 * head, d_head]. The result is
    [3 * head, pair, pos, width], summed over fractions.

    Autograd would need a copy of the stream for each head, so the chain rule is written out. Let x
    be the centred stream, s the scale by which the norm multiplies it, and W a head's weights with
    the norm's gain folded in. The head computes y = s * x W + constant. If g is the gradient at y,
    then the gradient at x is

        s * W g  -  s^2 * x * ((y - constant) . g) / width,

    where the second term comes from the change in s.
    """
    heads = qkv.shape[-2] // 3

    def side_by_side(q_k_and_v: Sequence[Tensor]) -> Tensor:
        return torch.cat([ungrouped(each, heads) for each in q_k_and_v], -2)

    w = fold(block.norm1, side_by_side(block.per_head(weight)))  # [width, 3 * head, d_head]
    normalised_zero = block.norm1(torch.zeros_like(resid[0, 0, :1]))
    constant = side_by_side(block.per_head(lambda linear: linear(normalised_zero)))
    scale = norm_scale(block.norm1, resid)  # [fraction, pair, pos, 1]

    # The letters are: f fraction, b pair, p position, h head's input, d d_head, w width.
    first = torch.einsum("bphd,whd->hbpw", (scale[..., None] * at_qkv).sum(0), w)
    along_x = ((qkv - constant) * at_qkv).sum(-1) * scale.square() / resid.shape[-1]
    second = torch.einsum("fbph,fbpw->hbpw", along_x, centre(block.norm1, resid))
    return first.sub_(second)
