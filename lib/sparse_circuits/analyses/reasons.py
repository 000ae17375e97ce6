"""What each attention edge of a trace says, and why it looks where it does.

What it says is read in the whole model. Its message, less its replacement, is put through the final
norm, at the scale that this has on the clean prompt, and then through the unembedding.

Why is read with only the trace live, by removing each attention edge in turn. A change in a later
one's attention weight is a why link, and a change in its value vector is a what link.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from ..core.attention import Projections, ungrouped
from ..core.metrics import CLEAN, CORRUPT
from ..core.modules import centre, gain
from ..core.run import Run, as_array
from ..core.sites import Hooks, Tape
from ..core.sweep import Sets
from ..support.runtime import batch_size, in_batches
from .cache import Arrays
from .messages import AttentionEdges

LEAST_CHANGE = {"why": 0.3, "what": 0.4}  # that makes a link
MOST_READ = 200  # of a trace's strongest attention edges are removed in turn, and given words
RUNS_AT_ONCE = 16  # so few that their queries lie close together
WORDS = 3  # that an attention edge says at most
NEAR = 0.75  # of the top word's lift, which the others need


def _observe(
    edges: AttentionEdges, live: np.ndarray, sets: Sets, rows: Tensor, *hooks: Hooks
) -> tuple[Tensor, Tensor, Tensor]:
    """Each set's last states, and in its run the weight and the value vector of each of `live`.

    The weight is NaN where the query is not among `rows`.
    """
    network = edges.run.network
    layer, head, query, key = torch.unravel_index(edges.edges[live], edges.patterns.shape)
    row, is_run = torch.searchsorted(rows, query.contiguous()), torch.isin(query, rows)
    weights = edges.patterns.new_full((len(sets), len(live)), torch.nan)
    values = weights.new_zeros(*weights.shape, network.blocks[0].d_head)

    def keep_weights(at: int, pattern: Tensor) -> None:
        own = (layer == at) & is_run
        weights[:, own] = pattern[:, 0, head[own], row[own], key[own]]

    def keep_values(at: int, inputs: Projections) -> None:
        own = layer == at
        values[:, own] = ungrouped(inputs.v, network.shape[1])[:, 0, key[own], head[own]].to(values)

    keeping: Hooks = {"pattern": keep_weights, "projections": keep_values}
    return edges.masked(edges.masks(sets, rows), rows, keeping, *hooks).clone(), weights, values


def _relative(difference: Tensor, before: Tensor) -> Tensor:
    """Anything that comes from nothing is a change of 1."""
    return torch.where(before > 0, difference / before, difference.sign())


def removals(edges: AttentionEdges, live: np.ndarray) -> tuple[Tensor, Arrays]:
    """The last states [1, run, width] of the trace and of each removal, and the links."""
    rows, around = edges.rows([live]), copy.copy(edges)
    around.frozen = Tape()  # a removal changes nothing before its query, so that is not run again
    whole, weight, value = _observe(edges, live, [live], rows, {"projections": around.frozen})
    layer, _, query, _ = torch.as_tensor(edges.places(live), device=weight.device).T
    sources = query[:MOST_READ].argsort(stable=True).cpu().numpy()
    states = whole.repeat(1, 1 + len(sources), 1)
    changes = np.zeros((len(sources), len(live), len(LEAST_CHANGE)))

    def work(part: slice) -> None:
        own = sources[part]
        later = rows[rows >= query[own[0]] - edges.run.start]
        sets = [np.delete(live, source) for source in own]
        states[:, 1 + own], weights, values = _observe(around, live, sets, later)
        why = _relative((weights - weight).abs().nan_to_num(), weight)
        what = _relative((values - value).norm(dim=-1), value.norm(dim=-1)) * (weight != 0)
        is_later = layer > layer[own, None]
        changes[own] = as_array(torch.stack([why, what], -1) * is_later[..., None])

    size = min(RUNS_AT_ONCE, edges.runs_at_once, batch_size(weight.device, 3 * value.nbytes + 1))
    list(in_batches(work, len(sources), size))
    is_link = changes > list(LEAST_CHANGE.values())
    return states, {"links": np.argwhere(is_link), "change": changes[is_link]}


def _words(edges: AttentionEdges, messages: Tensor) -> np.ndarray:
    """The ids [message, WORDS] that normalised messages promote most, padded with -1."""
    vocab = edges.recorder.model.vocab
    lifts = torch.nn.functional.linear(messages, edges.run.network.unembedding[:vocab].to(messages))
    lifts, ids = ((lifts - lifts.mean(-1, keepdim=True)) / lifts.std(-1, keepdim=True)).topk(WORDS)
    chance = math.sqrt(2 * math.log(vocab))  # standard deviations, of a random message's top token
    is_said = lifts >= (NEAR * lifts[:, :1]).clamp(min=chance)
    return ids.masked_fill(~is_said, -1).cpu().numpy()


def sayings(edges: AttentionEdges, live: np.ndarray, answers: tuple[int, ...]) -> Arrays:
    """Each one's words, and its and the MLPs' direct share of the answers' logit.

    That logit is counted from the wrong answers' mean, or else from that of the whole vocabulary.
    """
    run, network = edges.run, edges.run.network
    sites = {"projections", "mlp", "final_scale", "attention_output_scale"}
    whole = Run(network, run.ids, sorted(sites))
    signs = {CLEAN: 1, CORRUPT: -1} if edges.recorder.ablation_name == "corrupt" else {CLEAN: 1}
    (scale,), final = whole.values["final_scale"].values(), network.final_norm
    layer, head, query, key = torch.as_tensor(edges.places(live), device=network.device).T

    messages = edges.patterns.new_zeros(len(live), network.width)
    for at, block in enumerate(network.blocks):
        own = layer == at
        h, q, k = head[own], query[own], key[own]
        z = messages.new_zeros(len(h), *block.w_out.shape[:2])
        for side, sign in signs.items():
            weights = (edges.patterns, edges.other_patterns)[side][at, h, q - run.start, k]
            values = ungrouped(whole.values["projections"][at].v[side, 0], network.shape[1])
            z[torch.arange(len(h)), h] += sign * weights[:, None] * values[k, h]
        written = z.flatten(1) @ block.w_out.flatten(0, 1).to(z)
        if block.after_attention is not None:
            scales = whole.values["attention_output_scale"][at][CLEAN, 0, q]
            written = gain(block.after_attention) * scales * written
        messages[own] = written
    messages = gain(final) * scale[CLEAN, 0, query] * centre(final, messages)

    def difference(both: Tensor) -> Tensor:
        return torch.stack([sign * both[s, 0, -1].to(messages) for s, sign in signs.items()]).sum(0)

    mlps = difference(whole.values["mlp"].stack().sum(0))
    mlps = gain(final) * scale[CLEAN, 0, -1] * centre(final, mlps)
    rivals = list(run.pairs[0].wrong_answers) or slice(edges.recorder.model.vocab)
    right, wrong = (
        network.unembedding[ids].to(messages).mean(0) for ids in (list(answers), rivals)
    )
    share = (right - wrong) / (difference(whole.states) @ (right - wrong))

    # In the first half of the layers, a message read through the unembedding is noise.
    is_late = (2 * layer >= len(network.blocks)).cpu().numpy() & (np.arange(len(live)) < MOST_READ)
    says = np.full((len(live), WORDS), -1)
    if is_late.any():
        says[is_late] = _words(edges, messages[is_late])
    direct = torch.where(query == run.ids.shape[-1] - 1, messages @ share, 0)
    return {"says": says, "direct": as_array(direct), "mlp_share": as_array(mlps @ share)}
