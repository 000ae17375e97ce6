"""Path patching, as in Wang and others (2022): a head's effect by way of chosen receivers only.

1. Run the prompt with the output z of one head, the *sender*, replaced by an ablated one, such as
   its z on a corrupt prompt. Hold every other head's z as it was. MLPs are recomputed, so the
   change reaches a later layer directly and through MLPs, but through no other head.
2. If the *receiver* is the logits, that run's change in the metric is the sender's effect.
3. Otherwise the receivers are some heads. Take their queries, keys or values from that run, put
   them into an ordinary run, and recompute all that follows. The effect is that run's change
   in the metric.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .attention import Projections, ungrouped
from .host import SIMPLE_HOST, Host
from .pairs import PairRun, Replacement
from .run import as_array
from .sites import Hook, Hooks, Tape

PATH_SITES = ("resid", "z")
# A sparse model has a gate, which sets most attention weights to 0. To decide which, it may read
# one more number beside each query and each key, its term. That is patched along with them.
GATE_TERMS = {"q": "query_term", "k": "key_term"}

# Rough bounds on the memory that one run needs, for choosing a batch size.
BYTES_PER_ENTRY_OF_Z = 16
BYTES_PER_ATTENTION_EDGE = 24


class Receivers(NamedTuple):
    """The heads through which a change may pass, and by which of their inputs."""

    heads: Tensor  # [layer, head]: true for a receiver
    via: str  # "q", "k" or "v"


def path_effects(run: PairRun, receivers: Receivers | None, host: Host = SIMPLE_HOST) -> np.ndarray:
    """Return each head's effect as the sender, [layer, head].

    `run` is of one pair, and holds `PATH_SITES`. With no `receivers`, the logits receive.
    """
    # The heads' own and ablated outputs, each [layer, 1 pair, pos, head, d_head].
    (z,) = run.replacements("z").values()
    layers = range(len(run.network.blocks))
    return np.stack([_effects_of_layer(run, z, layer, receivers, host) for layer in layers])


def _effects_of_layer(
    run: PairRun, z: Replacement, layer: int, receivers: Receivers | None, host: Host
) -> np.ndarray:
    """Return the effect of each head of `layer` as the sender."""
    layers, heads = run.network.shape
    later: list[int] = []  # the layers above the sender that have a receiver
    if receivers is not None:
        later = [above for above in range(layer + 1, layers) if receivers.heads[above].any()]
        if not later:
            return np.zeros(heads)

    # There is one run for each sender. An extra first run has none, and gives the baseline.
    is_sender = torch.eye(heads + 1, dtype=torch.bool, device=z.own.device)[:, 1:]  # [run, head]

    def run_batch(batch: slice) -> np.ndarray:
        senders = is_sender[batch, None, None, :, None]  # lines up with z's axes

        def hold(current: int, _: Tensor) -> Tensor:
            return torch.where(senders & (current == layer), z.ablated[current], z.own[current])

        def input_of(first: int) -> Tensor:
            """Return a layer's input on the prompt that is patched, [run, 1 pair, pos, width]."""
            return run.values["resid"][first][run.ablation.side].expand(len(senders), -1, -1, -1)

        if receivers is None:  # steps 1 and 2
            states = run.last_states(input_of(layer), {"z": hold}, layers=slice(layer, None))
            return as_array(run.judge.score(states)[0])

        # Step 1, as far as the last receiver, keeping what every head reads.
        sent = Tape()
        holding: Hooks = {"z": hold, "projections": sent}
        run.again(input_of(layer), holding, layers=slice(layer, later[-1] + 1))

        # Step 3, from the first receiver on.
        taking = {"projections": _receiving(sent, receivers)}
        states = run.last_states(input_of(later[0]), taking, layers=slice(later[0], None))
        return as_array(run.judge.score(states)[0])

    attention_edges = heads * run.layout.visible.numel()
    size = host.batch_size(
        BYTES_PER_ENTRY_OF_Z * z.own.numel() + BYTES_PER_ATTENTION_EDGE * attention_edges
    )
    baseline, *patched = np.concatenate(list(host.in_batches(run_batch, heads + 1, size)))
    return np.array(patched) - baseline


def _receiving(sent: Tape, receivers: Receivers) -> Hook:
    """Return a hook that gives the receivers the queries, keys or values that `sent` recorded."""

    def receive(layer: int, own: Projections) -> Projections | None:
        if layer not in sent:
            return None
        is_receiver, via = receivers.heads[layer], receivers.via

        # Where heads share a key or a value, a receiver gets a copy of its own.
        ours, theirs = (ungrouped(getattr(x, via), len(is_receiver)) for x in (own, sent[layer]))
        taken = {via: torch.where(is_receiver[:, None], theirs, ours)}

        term = GATE_TERMS.get(via)
        if term is not None and getattr(own, term) is not None:
            taken[term] = torch.where(is_receiver, getattr(sent[layer], term), getattr(own, term))
        return own._replace(**taken)

    return receive
