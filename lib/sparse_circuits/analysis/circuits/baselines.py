"""The two runs that attribution and evaluation start from: the clean one, and the ablated one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...models.block import Block
from ...models.hardware import batch_size
from ...models.model import Model
from ...models.network import Network
from ...models.sites import Tape
from ...results.wiring import Wiring
from ...tasks.pair import CLEAN, CORRUPT, Pair
from ...tasks.task import Task, check_fit
from ..ablation import Ablation, Outputs
from ..runs import Runs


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
