"""Running one prompt many times, each time with other heads patched, without repeating any work.

To *patch* a head is to replace its output z by a given one, the *ablated* z. A *run* is described
by a mask [layer, head] of the heads that it patches. The result equals that of one ordinary forward
pass for each mask, but no number is computed twice, and none that cannot reach the last position:

1. Runs whose masks agree up to some layer are identical up to there, and share one *branch*. The
   branches form a tree. Branch 0 is the unpatched run, so a patch at layer l costs nothing below l.
2. A *row* is one branch's residual stream at one position. A branch has rows of its own only where
   a patch changed something: at the positions where an ablated z differs from the head's own, and
   from the next layer on at all later positions. Elsewhere it uses the rows of branch 0.
3. All rows of all branches go through a layer's linear maps together, as one matrix.
4. After the last layer's attention, only the last position is kept.

The positions before the first difference, the *prefix*, are not run at all, since their keys and
values were recorded. `plan` works out the tree from the masks alone, before any tensor is touched,
so the loop over layers never has to wait for a GPU.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .attention import Layout, Projections
from .block import Block
from .differences import Rounding
from .host import SIMPLE_HOST, Host
from .network import Network

# Rough bounds on the memory that one run needs, for choosing a batch size.
BYTES_PER_STREAM_ENTRY = 96
BYTES_PER_ATTENTION_EDGE = 24


class Recording(NamedTuple):
    """The unpatched run of one prompt."""

    network: Network
    ids: Tensor  # [pos]
    projections: Sequence[Projections]  # each layer's queries, keys and values, [pos, ...]


class Level(NamedTuple):
    """One layer of the tree. "Old" is before this layer, and "new" is after it.

    Positions count from the end of the prefix.
    """

    rows_of: np.ndarray  # [old branch, pos]: the old row that holds that position
    parent: np.ndarray  # [new row]: the old branch that it comes from
    position: np.ndarray  # [new row]
    patched: np.ndarray  # [new row, head]: whether that head is patched in this layer


def plan(masks: np.ndarray, differs: np.ndarray) -> tuple[list[Level], np.ndarray]:
    """Return a level for each layer, and the row in which each run ends.

    `masks` is [run, layer, head]. `differs` [layer, pos, head] is true where the ablated z is not
    the head's own.
    """
    # Put the unpatched run first. It sorts first below, and so stays branch 0 in every layer.
    masks = np.concatenate([np.zeros_like(masks[:1]), masks])
    positions = np.arange(differs.shape[1])
    branch = np.zeros(len(masks), int)  # [run]
    rows_of = positions[None]
    needs_row = np.zeros((len(masks), len(positions)), bool)  # [run, pos]
    needs_row[0] = True

    levels = []
    for layer, patched in enumerate(masks.transpose(1, 0, 2)):  # patched is [run, head]
        # Attention carries a change to all later positions, and this layer's patches add more.
        needs_row = np.logical_or.accumulate(needs_row, 1) | (patched @ differs[layer].T)

        # Runs stay together if they were together, and patch the same heads in this layer.
        history = np.column_stack([branch, np.packbits(patched, axis=1)])
        _, example, new_branch = np.unique(history, axis=0, return_index=True, return_inverse=True)
        has_row = needs_row[example]  # [new branch, pos]; `example` is one run of each branch
        if layer == masks.shape[1] - 1:
            has_row[:] = positions == positions[-1]

        # Number the new rows by branch and then by position, so branch 0 has position p in row p.
        owner, position = has_row.nonzero()
        parent = branch[example][owner]
        levels.append(Level(rows_of, parent, position, patched[example][owner]))
        # A branch with no row at a position uses that of branch 0. For example, has_row
        # [[1, 1, 1], [0, 1, 1]] gives rows_of [[0, 1, 2], [0, 3, 4]].
        rows_of = np.where(has_row, has_row.cumsum().reshape(has_row.shape) - 1, positions)
        branch = new_branch.ravel()

    # In the last layer each branch has one row, so a run's row is the number of its branch.
    return levels, branch[1:]


def replay(
    recording: Recording,
    ablated: Tensor,
    differs: np.ndarray,
    masks: np.ndarray,
    host: Host = SIMPLE_HOST,
    rounding: Rounding | None = None,
) -> Tensor:
    """Return each run's normalised final state at the last position, [run, width].

    `ablated` is [layer, pos, head, d_head], and `differs` and `masks` are as in `plan`. With a
    `rounding`, the linear maps are computed in bfloat16, which is faster and a little less exact.
    """
    network, ids, _ = recording

    # A run that replaces outputs only by their equals is the unpatched run. Run equal masks once.
    changes_anything = (masks & differs.any(1)).any((1, 2), keepdims=True)
    flat = (masks & changes_anything).reshape(len(masks), -1)
    distinct, which = np.unique(flat, axis=0, return_inverse=True)
    distinct = distinct.reshape(-1, *masks.shape[1:])

    def run_batch(batch: slice) -> Tensor:
        return _run_tree(recording, ablated, differs, distinct[batch], host, rounding)

    for_each_token = (
        BYTES_PER_STREAM_ENTRY * network.width + BYTES_PER_ATTENTION_EDGE * differs[0].size
    )
    size = host.batch_size(len(ids) * for_each_token)
    states = torch.cat(list(host.in_batches(run_batch, len(distinct), size)))
    return states[torch.from_numpy(which.ravel()).to(states.device)]


def _run_tree(
    recording: Recording,
    ablated: Tensor,
    differs: np.ndarray,
    masks: np.ndarray,
    host: Host,
    rounding: Rounding | None,
) -> Tensor:
    """Return the last state of each run in one batch."""
    network, ids, projections = recording
    device, length = network.device, len(ids)

    # Plan the tree for the positions from the first one that any of these runs changes.
    _, changed_positions, _ = (differs & masks.max(0)[:, None]).nonzero()
    prefix = int(changed_positions.min(initial=length - 1))
    levels, final_rows = plan(masks, differs[:, prefix:])

    def block_for(layer: int, positions: Tensor) -> Block:
        """Return a layer. A rounded one starts from the unpatched values at the rows' positions."""
        return rounding.block(layer, prefix + positions) if rounding else network.blocks[layer]

    # At first there is only branch 0, with a row for each position.
    position = torch.arange(length - prefix, device=device)  # [row]
    resid = network.embed(ids[prefix:], prefix + position)  # [row, width]
    rotations = network.rotations(prefix + position[None])

    for layer, level in enumerate(levels):
        # Compute each old row's query, key and value.
        block, rotation = block_for(layer, position), rotations[layer]
        if rotation is not None:
            cos, sin = rotation
            rotation = cos[0, position], sin[0, position]
        fresh = block.project(resid, rotation)

        # Lay the rows out as one whole text for each old branch, and attend.
        rows_of, parent, position, patched = (
            torch.from_numpy(array).to(device, non_blocking=True) for array in level
        )
        first_query = length - 1 if layer == len(levels) - 1 else prefix
        layout = Layout.causal(length, device, first_query)
        inputs = _as_texts(fresh, projections[layer].at(slice(prefix)), rows_of, first_query)
        z = block.attend(inputs, layout)
        del fresh, inputs

        # Give each new row its parent's z and residual stream, and patch its heads.
        z = z[parent, prefix + position - first_query]  # [new row, head, d_head]
        z = torch.where(patched[..., None], ablated[layer, prefix + position], z)
        resid = _take(resid, rows_of[parent, position])

        # Finish the layer. A CPU is faster on tiles of rows whose neurons fit into its cache.
        tiles = math.ceil(len(z) / host.rows_in_cache) if z.is_cpu else 1
        for rows, their_z, their_positions in zip(
            resid.tensor_split(tiles),
            z.tensor_split(tiles),
            position.tensor_split(tiles),
            strict=True,
        ):
            rows.copy_(block_for(layer, their_positions).finish(rows, their_z))

    return network.final_norm(resid[torch.from_numpy(final_rows).to(device)])


def _as_texts(
    fresh: Projections, recorded: Projections, rows_of: Tensor, first_query: int
) -> Projections:
    """Turn the rows' projections [row, ...] into each branch's, [branch, pos, ...].

    Keys and values start with those `recorded` for the prefix. Queries start at `first_query`.
    """
    prefix = len(recorded.k)
    query_rows = rows_of[:, first_query - prefix :]
    fields = {"q": _take(fresh.q, query_rows)}
    if fresh.query_term is not None:
        fields["query_term"] = _take(fresh.query_term, query_rows)

    # Keys are looked up in one table, which holds the prefix and then the rows.
    in_prefix = torch.arange(prefix, device=rows_of.device).expand(len(rows_of), -1)
    key_rows = torch.cat([in_prefix, prefix + rows_of], 1)
    for name, rows in fresh.of_keys().items():
        fields[name] = _take(torch.cat([getattr(recorded, name), rows]), key_rows)
    return fresh._replace(**fields)


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[index]`, by a kernel that is faster on a CPU."""
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)
