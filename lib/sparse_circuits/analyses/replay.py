"""The kernel of heads: many runs of one prompt, each with some heads' z replaced.

A run is a mask [layer, head] of the heads that take their z from a donor. No number is computed
twice, and none that cannot reach the metric:

1. Runs whose masks agree up to a layer share one *state* up to there. States form a tree whose
   root is the unpatched run, so a patch at layer l costs nothing below l.
2. A state has *rows* only where a donor's z differs, and from the next layer on at all later
   positions. The others read the root's rows, and the prefix that all share is recorded once.
3. All rows of all states go through a layer's linear maps as one matrix.
4. After the last layer's attention, only the last position is kept.

The tree is planned on the host from the masks alone, so the loop never waits for the device.
Given a `CleanRun`, the linear maps multiply differences from it in bfloat16.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.attention import Layout, Projections
from ..core.block import Block
from ..core.network import Network
from ..core.sites import Sites, Tape
from ..models.kernels import packing_pays
from ..support.runtime import batch_size, in_batches
from .differences import CleanRun

# Rows that go through an MLP together. More would push its neurons out of the cache, but the
# default kernel lays the weights out anew for each product, and so gains from fewer products.
CPU_ROWS = 640 if packing_pays(torch.device("cpu"), torch.float32) else 1280


class Level(NamedTuple):
    """One layer of the tree. Positions count from the end of the shared prefix."""

    rows_of: np.ndarray  # [state before, pos]: the row that holds it
    parent: np.ndarray  # [row after]: its state before this layer
    position: np.ndarray  # [row after]
    patched: np.ndarray  # [row after, head]
    state: np.ndarray  # [run]: its state before this layer


def plan(masks: np.ndarray, differs: np.ndarray) -> tuple[list[Level], np.ndarray]:
    """The levels, and each run's row at the end.

    `differs` [layer, pos, head] says where the donor's z is not the run's own.
    """
    masks = np.concatenate([np.zeros_like(masks[:1]), masks])  # the root is state 0 throughout
    state, positions = np.zeros(len(masks), int), np.arange(differs.shape[1])
    changed = np.zeros((len(masks), len(positions)), bool)  # [run, pos]
    changed[0] = True
    rows_of, levels = positions[None], []
    for layer, patched in enumerate(masks.transpose(1, 0, 2)):
        changed = np.logical_or.accumulate(changed, 1) | (patched @ differs[layer].T)
        keys = np.column_stack([state, np.packbits(patched, axis=1)])
        _, run, child = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        owned = changed[run]  # [state, pos]
        if layer == masks.shape[1] - 1:
            owned[:] = positions == positions[-1]
        owner, position = owned.nonzero()
        levels.append(Level(rows_of, state[run][owner], position, patched[run][owner], state[1:]))
        rows_of = np.where(owned, owned.cumsum().reshape(owned.shape) - 1, positions)
        state = child.ravel()
    return levels, state[1:]


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)


def _gather(fresh: Projections, shared: Projections, rows_of: Tensor, queries: int) -> Projections:
    """From rows to [state, pos, ...]: the last `queries` queries, and every key and value."""
    prefix = len(shared.k)
    before = torch.arange(prefix, device=rows_of.device).expand(len(rows_of), -1)
    asked, seen = rows_of[:, -queries:], torch.cat([before, rows_of + prefix], 1)
    inputs = {}
    for name, rows in fresh._asdict().items():
        if rows is not None and name in ("q", "query_term"):
            rows = _take(rows, asked)
        elif rows is not None:
            rows = _take(torch.cat([getattr(shared, name), rows]), seen)
        inputs[name] = rows
    return Projections(**inputs)


def _replay_tree(
    network: Network,
    ids: Tensor,
    projections: Sequence[Projections],
    donor: Tensor,
    differs: np.ndarray,
    masks: np.ndarray,
    clean: CleanRun | None,
) -> tuple[Tensor, Tensor]:
    """Each run's last state, and whether rounding may have tipped one of its gates."""
    device, length = network.device, len(ids)
    prefix = int((differs & masks.max(0)[:, None]).nonzero()[1].min(initial=length - 1))
    levels, final_rows = plan(masks, differs[:, prefix:])
    position = torch.arange(length - prefix, device=device)
    rotations = network.rotations(prefix + position[None])
    resid = network.embed(ids[prefix:], prefix + position)  # [row, width]
    is_doubtful, gate_logits = torch.zeros(len(masks), dtype=torch.bool, device=device), Tape()

    def block(layer: int, positions: Tensor) -> Block:
        return clean.block(layer, prefix + positions) if clean else network.blocks[layer]

    for layer, level in enumerate(levels):
        angles, reading = rotations[layer], block(layer, position)
        rotation = angles and (angles[0][0, position], angles[1][0, position])
        rows_of, parent, position, patched, state = (
            torch.from_numpy(array).to(device, non_blocking=True) for array in level
        )
        start = length - 1 if layer == len(levels) - 1 else prefix  # the first query
        shared = projections[layer].at(slice(prefix))
        layout = Layout.causal(length, device, first_query=start)
        z = reading.attend(
            _gather(reading.project(resid, rotation), shared, rows_of, length - start),
            layout,
            Sites({"gate_logits": [gate_logits]}, layer),
        )[parent, prefix + position - start]  # [row, head, d_head]
        if clean and reading.gate:
            is_doubtful |= clean.is_close(layer, gate_logits[layer], layout)[state]
        gate_logits.clear()
        z = torch.where(patched[..., None], donor[layer, prefix + position], z)
        resid = _take(resid, rows_of[parent, position])
        tiles = math.ceil(len(z) / CPU_ROWS) if z.is_cpu else 1
        for rows, heads, at in zip(
            *(x.tensor_split(tiles) for x in (resid, z, position)), strict=True
        ):
            rows.copy_(block(layer, at).finish(rows, heads))
    return network.final_norm(resid[torch.from_numpy(final_rows).to(device)]), is_doubtful


def replay(
    network: Network,
    ids: Tensor,
    projections: Sequence[Projections],
    donor: Tensor,
    differs: np.ndarray,
    masks: np.ndarray,
    clean: CleanRun | None = None,
) -> Tensor:
    """The last position's normalised final state [run, width], for masks [run, layer, head].

    `projections` are each layer's in the unpatched run of `ids`. `differs` [layer, pos, head] says
    where the `donor`'s z is not that run's own.
    """
    # A run that replaces only outputs by their equals is the unpatched run.
    masks = masks & (masks & differs.any(1)).any((1, 2), keepdims=True)
    distinct, which = np.unique(masks.reshape(len(masks), -1), axis=0, return_inverse=True)
    distinct = distinct.reshape(-1, *masks.shape[1:])

    def work(part: slice) -> Tensor:
        given, own = (network, ids, projections, donor, differs), distinct[part]
        states, is_doubtful = _replay_tree(*given, own, clean)
        if clean and network.blocks[0].gate and is_doubtful.any():
            states[is_doubtful], _ = _replay_tree(*given, own[is_doubtful.cpu().numpy()], None)
        return states

    size = batch_size(network.device, 4 * len(ids) * (24 * network.width + 6 * differs[0].size))
    states = torch.cat(list(in_batches(work, len(distinct), size)))
    return states[torch.from_numpy(which.ravel()).to(states.device)]
