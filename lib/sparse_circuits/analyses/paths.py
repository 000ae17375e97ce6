"""Path patching, as in Wang and others (2022): a head's effect by way of chosen receivers.

1. Run the prompt with the sender's z replaced, and every other head's z held as it was. MLPs are
   recomputed, so the change reaches a later layer directly and through MLPs, but through no head.
2. If the receiver is the logits, that run's change in the metric is the effect.
3. Otherwise take the receivers' queries, keys or values from that run, put them into an ordinary
   run, and recompute all that follows. In a sparse model, the gate's query term goes with the
   query, and its key term with the key.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core.attention import Projections, ungrouped
from ..core.sites import Hook, Hooks, Tape
from ..models.model import Model
from ..support.checks import PathLike
from ..support.errors import InputError, check_choice
from ..support.runtime import analysis, batch_size, in_batches
from ..tasks.task import Pair, Task
from .cache import Arrays, as_array, stacked
from .experiment import AblationName, Direction, Experiment, PairRun
from .nodes import Effects, as_effects

FIELDS = {"q": ("q", "query_term"), "k": ("k", "key_term"), "v": ("v",)}  # of `Projections`


def _taking(sent: Tape, receivers: Tensor, via: str) -> Hook:
    """A hook that gives the `receivers` [layer, head] what they read in the run of `sent`."""

    def take(layer: int, own: Projections) -> Projections:
        is_receiver, taken = receivers[layer], {}
        for name in FIELDS[via] if layer in sent else ():
            ours, theirs = getattr(own, name), getattr(sent[layer], name)
            if name == via:  # a receiver gets its own copy of a key or value that heads share
                ours, theirs = (ungrouped(x, len(is_receiver)) for x in (ours, theirs))
                taken[name] = torch.where(is_receiver[:, None], theirs, ours)
            elif ours is not None:
                taken[name] = torch.where(is_receiver, theirs, ours)
        return own._replace(**taken)

    return take


def _from_layer(
    run: PairRun, own: Tensor, donor: Tensor, layer: int, receivers: Tensor | None, via: str
) -> np.ndarray:
    """The effect of each head of `layer` as the sender."""
    heads, resid = own.shape[-2], run.values["resid"]
    later = [] if receivers is None else [at for at in resid if at > layer and receivers[at].any()]
    if receivers is not None and not later:
        return np.zeros(heads)
    # The first run has no sender, and shares the others' rounding.
    senders = torch.eye(heads + 1, dtype=torch.bool, device=own.device)[:, None, None, 1:, None]

    def work(part: slice) -> np.ndarray:
        def hold(at: int, z: Tensor) -> Tensor:
            return torch.where(senders[part] & (at == layer), donor[at], own[at])

        def start(at: int) -> Tensor:
            return resid[at][run.experiment.side].expand(len(senders[part]), -1, -1, -1)

        if receivers is None:
            states = run.last_states(start(layer), {"z": hold}, layers=slice(layer, None))
        else:
            hooks: Hooks = {"z": hold, "projections": (sent := Tape())}
            run.again(start(layer), hooks, layers=slice(layer, later[-1] + 1))
            hooks = {"projections": _taking(sent, receivers, via)}
            states = run.last_states(start(later[0]), hooks, layers=slice(later[0], None))
        return as_array(run.metric(states)[0])

    each = 16 * own.numel() + 24 * heads * run.layout.visible.numel()
    metrics = np.concatenate(list(in_batches(work, heads + 1, batch_size(own.device, each))))
    return metrics[1:] - metrics[0]


@analysis
def patch_paths(
    model: Model,
    task: Task,
    receivers: Any = "logits",
    via: Literal["q", "k", "v"] | None = None,
    *,
    direction: Direction = "noise",
    ablation: AblationName = "corrupt",
    cache: PathLike | None = None,
) -> Effects:
    """Each head's effect [prompt, layer, head] straight on the logits, or through `receivers`.

    `receivers` is "logits", or a list of (layer, head)s that read it `via` "q", "k" or "v".
    """
    chosen, mask = None, None
    if isinstance(receivers, str):
        check_choice("receiver (or list of heads)", receivers, ["logits"])
    else:
        chosen, mask = model.checked_heads(receivers), torch.zeros(model.shape, dtype=torch.bool)
        mask[tuple(torch.tensor(chosen).T)] = True
        mask = mask.to(model.device)
    if (mask is None) != (via is None):
        raise InputError("A list of receivers needs via='q', 'k' or 'v', and the logits take none.")
    experiment = Experiment(model, task, ablation, direction, cache=cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        run = PairRun(experiment, pairs, ["resid", "z"])
        own, donor = run.outputs("z")["z"]
        effects = [
            _from_layer(run, own, donor, layer, mask, via or "") for layer in range(len(own))
        ]
        return [{"effects": np.stack(effects), "baseline": as_array(run.baseline[0])}]

    results = experiment.map("Patching paths", work, task.pairs, chunk=1, options=(chosen, via))
    return as_effects(experiment, results, stacked(results, "effects"))
