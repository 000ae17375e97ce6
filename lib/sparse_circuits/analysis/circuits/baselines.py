"""The clean and corrupt runs that attribution and evaluation both start from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...models.attention import Layout, Projections, attend, ungrouped
from ...models.hardware import batch_size
from ...models.network import Block, Network
from ...results.wiring import Wiring
from ...tasks.task import Pair, Task, stack_pairs


def wiring_of(network: Network) -> Wiring:
    return Wiring(*network.shape, network.width, network.blocks[0].parallel)


def head_outputs(block: Block, z: Tensor) -> Tensor:
    """What each head writes, [head, ..., width], without the bias that they share."""
    return (z.movedim(-2, 0).flatten(1, -2) @ block.w_out).unflatten(1, z.shape[:-2])


class Baselines:
    """The clean and corrupt runs of a batch, from its first differing position on."""

    def __init__(self, network: Network, task: Task, pairs: Sequence[Pair]) -> None:
        self.network, self.task, self.pairs = network, task, pairs
        ids, last = stack_pairs(pairs, network.device)
        start = min(pair.first_difference for pair in pairs)
        self.layout = Layout.causal(ids.shape[2], ids.device, first_query=start)
        self.rotation, self.last = network.rotation(self.layout.queries), last - start
        self.prefix: list[Projections] = []
        if start:
            self.prefix = [step.projections for step in network.steps(ids[0, :, :start])]

        # Each of these holds a [clean or corrupt, pair, pos, ...] for each layer.
        self.inputs = [network.embed(ids[:, :, start:], self.layout.queries)]
        self.mids, self.z = [], []
        for layer, block in enumerate(network.blocks):
            resid = self.inputs[-1]
            self.z.append(self.attend(layer, block.project(resid, self.rotation)))
            self.mids.append(resid + block.maps["out"](self.z[-1].flatten(-2)))
            self.inputs.append(
                self.mids[-1] + block.mlp(resid if block.parallel else self.mids[-1])
            )
        self.metrics = self.metric(self.inputs[-1])  # [pair, clean or corrupt]

    def attend(self, layer: int, fresh: Projections) -> Tensor:
        """z for projections [run, pair, pos, ...] that follow the shared prefix."""
        runs = len(fresh.q)
        fields: dict[str, Any] = {
            name: x if x is None else x.flatten(0, 1) for name, x in fresh._asdict().items()
        }
        for name in ("k", "v", "key_term") if self.prefix else ():
            if (new := fields[name]) is not None:
                shared = getattr(self.prefix[layer], name)
                shared = shared if name == "key_term" else ungrouped(shared, new.shape[-2])
                fields[name] = torch.cat([torch.cat([shared] * runs), new], 1)
        gate = self.network.blocks[layer].gate
        return attend(Projections(**fields), self.layout, gate).z.unflatten(0, (runs, -1))

    def metric(self, resid: Tensor) -> Tensor:
        """[pair, run], from the final residual stream [run, pair, pos, width]."""
        final = resid[:, torch.arange(len(self.pairs), device=resid.device), self.last]
        hidden = self.network.final_norm(final).transpose(0, 1)
        return self.task.from_hidden(self.network, self.pairs, hidden)

    def differences(self) -> Tensor:
        """Each source's clean output minus its corrupt output: [source, pair, pos, width]."""
        parts = [self.inputs[0][:1] - self.inputs[0][1:]]
        for layer, block in enumerate(self.network.blocks):
            mlp = self.inputs[layer + 1] - self.mids[layer]
            parts += [head_outputs(block, self.z[layer][0] - self.z[layer][1]), mlp[:1] - mlp[1:]]
        return torch.cat(parts)


def pairs_at_once(network: Network, task: Task, runs: int) -> int:
    """A batch size for work that keeps every source's output, and `runs` runs' activations."""
    layers, heads = network.shape
    length = max(len(pair.clean) for pair in task.pairs)
    changed = length - min(pair.first_difference for pair in task.pairs)
    floats = network.width * (2 * heads + 8 + 12 * runs) + 4 * runs * heads * length
    return batch_size(network.device, 4 * layers * changed * floats)
