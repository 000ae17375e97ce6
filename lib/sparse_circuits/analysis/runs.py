"""Runs of a batch of prompt pairs that skip the positions on which they cannot differ."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models.attention import Layout, Projections, ungrouped
from ..models.network import Network
from ..models.sites import Hook, Tape
from ..tasks.pair import CLEAN, Pair, at_last, stack_pairs
from ..tasks.task import Task
from .judge import Judge


class Runs:
    """The clean and corrupt runs from position `start` on, and any others that are asked for.

    Hooks see [run, pair, ...]. `recorded` has the values at `sites`, for each layer, and its two
    runs are the clean and the corrupt one.
    """

    def __init__(
        self, network: Network, task: Task, pairs: Sequence[Pair], start: int, sites: Sequence[str]
    ) -> None:
        ids, last = stack_pairs(pairs, network.device)
        self.network, self.start, self.last = network, start, last - start
        self.layout = Layout.causal(ids.shape[2], ids.device, first_query=start)
        self.prefix = Tape()
        if start:
            network.hidden(ids[CLEAN, :, :start], projections=self.prefix)
        self.embedded = network.embed(ids[..., start:], self.layout.queries)
        self.recorded = {site: Tape() for site in sites}
        states = self.states(self.embedded, **self.recorded)
        self.judge = Judge(task, pairs, network.unembed, states)

    def states(self, resid: Tensor, first_layer: int = 0, /, **hooks: Hook) -> Tensor:
        """The last position's final states [pair, run, width], from [run, pair, pos, width]."""
        then = hooks.get("projections", lambda layer, inputs: None)

        def with_prefix(layer: int, fresh: Projections) -> Projections:
            inputs = self._after_prefix(layer, fresh) if self.start else fresh
            return then(layer, inputs) or inputs

        hooks = hooks | {"projections": with_prefix}
        return at_last(self.network.run(resid, self.layout, first_layer, **hooks), self.last)

    def _after_prefix(self, layer: int, fresh: Projections) -> Projections:
        joined = {}
        for name in ("k", "v", "key_term"):
            if (new := getattr(fresh, name)) is not None:
                shared = getattr(self.prefix[layer], name)
                shared = shared if name == "key_term" else ungrouped(shared, new.shape[-2])
                joined[name] = torch.cat([shared.expand(len(new), *shared.shape), new], 2)
        return fresh._replace(**joined)
