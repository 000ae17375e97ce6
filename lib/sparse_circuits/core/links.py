"""Links between the attention edges of a trace: which of them does each one depend on?

A *trace* is a small set of attention edges, each one position reading another through one head,
that is enough for a prediction.

1. Run the prompt with only the trace live. Note each attention edge's weight, and the value that it
   reads. In an ordinary, dense model, the run has subtracted the first token's value from it, so
   that a constant which all values share plays no part.
2. Remove one attention edge from the trace, run again, and note the same numbers.
3. If the weight of one in a later layer changes by over 30%, they have a *why* link: the first
   decides where the second looks. If its value changes by over 40%, they have a *what* link: the
   first decides what the second carries.
"""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .attention import Projections, ungrouped
from .attention_edges import AttentionEdges
from .run import as_array
from .sites import Hooks, Tape
from .sweep import Sets

LEAST_CHANGE = {"why": 0.3, "what": 0.4}  # each kind of link, and the change that makes one
MOST_REMOVED = 200  # only a trace's first so many attention edges are removed in turn
# Removals are sorted by position, and a batch skips all positions before its first. Small batches
# can skip more.
RUNS_AT_ONCE = 16


class Observed(NamedTuple):
    """What some runs show of a trace's attention edges."""

    states: Tensor  # [1, run, width]: the final state at the last position
    weights: Tensor  # [run, attention edge]: NaN if its query was not run
    values: Tensor  # [run, attention edge, d_head]


class Removals(NamedTuple):
    """The result of removing each attention edge in turn. They are numbered as in the trace."""

    states: Tensor  # [1, removed, width]: the last state of the trace without each
    links: np.ndarray  # [link, 3]: source, target, and the index of its kind in LEAST_CHANGE
    changes: np.ndarray  # [link]: by what share the target's weight or value changed


def removals(edges: AttentionEdges, live: np.ndarray) -> Removals:
    """Remove each attention edge of the trace `live` in turn, and find the links."""
    # Step 1. A removal changes nothing before its own query. So keep this run's keys and values,
    # and let the runs of step 2 use them for the earlier positions.
    rows, kept = edges.rows([live]), Tape()
    before = _observe(edges, live, [live], rows, {"projections": kept})
    around_trace = copy.copy(edges)
    around_trace.unrun = kept

    layer, _, query, _ = torch.as_tensor(edges.places(live), device=rows.device).T
    by_query = query[:MOST_REMOVED].argsort(stable=True).cpu().numpy()
    states = before.states.repeat(1, len(by_query), 1)
    changes = np.zeros((len(by_query), len(live), len(LEAST_CHANGE)))  # [source, target, kind]

    def run_batch(batch: slice) -> None:
        # Step 2.
        sources = by_query[batch]
        later_rows = rows[rows >= query[sources[0]] - edges.prompt.start]
        after = _observe(around_trace, live, [np.delete(live, s) for s in sources], later_rows)
        states[:, sources] = after.states

        # Step 3. A sparse model may give a target a weight of exactly 0. That one carries nothing,
        # and so has no what link.
        why = _share((after.weights - before.weights).abs().nan_to_num(), before.weights.abs())
        moved = (after.values - before.values).norm(dim=-1)
        what = _share(moved, before.values.norm(dim=-1)) * (before.weights != 0)
        is_later = layer > layer[sources, None]
        changes[sources] = as_array(torch.stack([why, what], -1) * is_later[..., None])

    host = edges.prompt.host
    size = min(RUNS_AT_ONCE, edges.runs_at_once, host.batch_size(3 * before.values.nbytes + 1))
    list(host.in_batches(run_batch, len(by_query), size))
    is_link = changes > list(LEAST_CHANGE.values())
    return Removals(states, np.argwhere(is_link), changes[is_link])


def _observe(
    edges: AttentionEdges, trace: np.ndarray, sets: Sets, rows: Tensor, *hooks: Hooks
) -> Observed:
    """Run `rows` with only each of `sets` live, and note the numbers of the trace's edges."""
    layers, heads = edges.network.shape
    layer, head, row, key = torch.unravel_index(edges.candidates[trace], edges.shape)
    is_run = torch.isin(row, rows)
    # Find each one's place among `rows`. The last layer runs only the last of those.
    place = torch.searchsorted(rows, row.contiguous()).masked_fill(layer == layers - 1, 0)
    weights = edges.prompt.weights.new_full((len(sets), len(trace)), torch.nan)
    values = weights.new_zeros(*weights.shape, edges.network.blocks[0].d_head)

    def note_weights(current: int, pattern: Tensor) -> None:
        here = (layer == current) & is_run
        weights[:, here] = pattern[:, 0, head[here], place[here], key[here]]

    def note_values(current: int, inputs: Projections) -> None:
        here = layer == current
        values[:, here] = ungrouped(inputs.v, heads)[:, 0, key[here], head[here]]

    noting: Hooks = {"pattern": note_weights, "projections": note_values}
    states = edges.masked(edges.masks(sets, rows), rows, noting, *hooks)
    return Observed(states, weights, values)


def _share(change: Tensor, before: Tensor) -> Tensor:
    """Return `change / before`. Anything that comes from nothing counts as a change of 1."""
    return torch.where(before > 0, change / before, change.sign())
