"""The two runs that attribution and evaluation start from: the clean one, and the ablated one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.block import Block
from ..model.model import Model
from ..model.network import Network
from ..model.sites import Hook, Tape
from ..run import Ablation, Outputs, Runs, gradients
from ..runtime import batch_size
from ..tasks.task import CLEAN, CORRUPT, Pair, Task, check_fit
from .circuit import Wiring


def wiring_of(network: Network) -> Wiring:
    return Wiring(*network.shape, network.width, network.blocks[0].parallel)


def source_ablation(model: Model, task: Task, name: str) -> Ablation:
    """An ablation of every source of a circuit edge: the input, each head and each MLP."""
    check_fit(model, task)
    model.check_additive("Circuit edges")

    def record(ids: Tensor) -> Outputs:
        resid, z, mlp = Tape(), Tape(), Tape()
        model.network.hidden(ids, resid=resid, z=z, mlp=mlp)
        return {"input": resid[0][None], "z": z.stack(), "mlp": mlp.stack()}

    return Ablation(name, model, task, record)


def head_outputs(block: Block, z: Tensor) -> Tensor:
    """What each head writes, [head, ..., width], without the bias that they share."""
    return (z.movedim(-2, 0).flatten(1, -2) @ block.w_out).unflatten(1, z.shape[:-2])


class Baselines(Runs):
    """`clean` and `ablated` hold what the sources give: by name, [layer, pair, pos, ...]."""

    def __init__(self, network: Network, pairs: Sequence[Pair], ablation: Ablation) -> None:
        start = min(map(ablation.first_changed, pairs))
        super().__init__(network, ablation.task, pairs, start, ["z", "mlp"])
        both = {site: self.recorded.pop(site).stack(1) for site in ("z", "mlp")}
        both["input"] = self.embedded[:, None]
        self.clean, self.ablated = ({k: x[i] for k, x in both.items()} for i in (CLEAN, CORRUPT))
        for name, outputs in self.ablated.items() if ablation.name != "corrupt" else ():
            for index, pair in enumerate(pairs):
                outputs[:, index, : len(pair.clean) - start] = ablation.constant(pair, name)

    def for_masked_runs(self) -> "Baselines":
        """Itself, less the clean outputs that only `differences` needs. That halves its memory."""
        if len(self.clean) > 1:
            self.clean = {"input": self.clean["input"]}
            self.ablated = {name: outputs.clone() for name, outputs in self.ablated.items()}
        return self

    def differences(self) -> Tensor:
        """Each source's clean output minus its ablated output: [source, pair, pos, width]."""
        change = {name: self.clean[name] - self.ablated[name] for name in self.clean}
        parts = [change["input"]]
        for block, z, mlp in zip(self.network.blocks, change["z"], change["mlp"], strict=True):
            parts += [head_outputs(block, z), mlp[None]]
        return torch.cat(parts)


def pairs_at_once(network: Network, ablation: Ablation, runs: int) -> int:
    """A batch size for work that keeps every source's output, and `runs` runs' activations."""
    (layers, heads), task = network.shape, ablation.task
    changed = task.length - min(map(ablation.first_changed, task.pairs))
    floats = network.width * (2 * heads + 8 + 12 * runs) + 4 * runs * heads * task.length
    return batch_size(network.device, 4 * layers * changed * floats)


# Running a model with only some of its circuit edges, and the gradient for that choice.
#
# A circuit edge outside the circuit carries its source's ablated output. So the residual stream is
# given every source's ablated output, and the sources' changes from those travel beside it. A
# destination reads the stream, plus the changes of its kept sources.
#
# The stream is then a constant, and each attention layer and MLP depends only on what it reads. So
# the gradient goes back through one of them at a time, and along the circuit edges in between.


def _add_mixed(total: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    """`total += weights @ rows`. A CPU skips the zeros, which are most of a small circuit."""
    is_sparse = weights.is_cpu and weights.count_nonzero() < weights.numel() / 8
    return total.addmm_(weights.to_sparse() if is_sparse else weights, rows)


class Link(NamedTuple):
    """What some sources wrote, and what the next destinations read."""

    change: Tensor  # [source, pair, pos, width]
    sources: slice
    inputs: Tensor  # [destination, 1, pair, pos, width]
    destinations: slice


class MaskedRun:
    """One run of a batch, with `kept` [source, destination] between 0 and 1."""

    def __init__(self, base: Baselines, kept: Tensor) -> None:
        self.base, self.kept, self.wiring = base, kept, wiring_of(base.network)
        self.changes = kept.new_empty(len(kept), base.ablated["input"].numel())
        self.written = slice(0)  # the latest sources
        self.links: list[Link] = []

    def states(self, **hooks: Hook) -> Tensor:
        """The last position's final states, [pair, 1, width]."""
        start = self.base.ablated["input"]
        self.write(self.base.clean["input"] - start)
        sites = ("head_inputs", "z", "mlp_input", "mlp", "final")
        return self.base.states(start, **{site: getattr(self, site) for site in sites}, **hooks)

    @torch.enable_grad()
    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of `loss`, a function of `states()`, for `kept`."""
        at_kept, at_changes = torch.zeros_like(self.kept), torch.zeros_like(self.changes)
        for change, sources, inputs, destinations in reversed(self.links):
            slopes, before = gradients(loss, [inputs])[0].flatten(1), slice(sources.stop)
            at_kept[before, destinations] = self.changes[before] @ slopes.T
            _add_mixed(at_changes[before], self.kept[before, destinations], slopes)
            loss = change.flatten() @ at_changes[sources].flatten()  # as steep as the true one
        return at_kept

    def write(self, change: Tensor) -> None:
        """Keep the next sources' changes, [source, pair, pos, width]."""
        self.change, self.written = (
            change,
            slice(self.written.stop, self.written.stop + len(change)),
        )
        self.changes[self.written] = change.detach().flatten(1)

    def read(self, resid: Tensor, destinations: slice) -> Tensor:
        """Their inputs, [destination, 1, pair, pos, width]."""
        before = slice(self.written.stop)
        weights = self.kept[before, destinations].T
        inputs = _add_mixed(resid.flatten().repeat(len(weights), 1), weights, self.changes[before])
        inputs = inputs.view(-1, *resid.shape)
        if torch.is_grad_enabled():
            self.links.append(
                Link(self.change, self.written, inputs.requires_grad_(), destinations)
            )
        return inputs

    def head_inputs(self, layer: int, resid: Tensor) -> Tensor:
        return self.read(resid, self.wiring.head_destinations(layer)).unflatten(0, (3, -1))

    def z(self, layer: int, z: Tensor) -> Tensor:
        ablated = self.base.ablated["z"][layer]
        self.write(head_outputs(self.base.network.blocks[layer], z[0] - ablated))
        return ablated[None]

    def mlp_input(self, layer: int, resid: Tensor) -> Tensor:
        index = self.wiring.head_destinations(layer).stop
        return self.read(resid, slice(index, index + 1))[0]

    def mlp(self, layer: int, output: Tensor) -> Tensor:
        ablated = self.base.ablated["mlp"][layer]
        self.write(output - ablated)
        return ablated[None]

    def final(self, layer: int, resid: Tensor) -> Tensor:
        return self.read(resid, slice(-1, None))[0]
