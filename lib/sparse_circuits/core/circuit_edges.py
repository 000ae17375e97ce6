"""Running a model with only some of its circuit edges, and the gradient for that choice.

A *circuit edge* leads from a *source* (the input, a head or an MLP) to a later *destination* (a
head's q, k or v input, an MLP's input, or the logits). One that is kept carries what its source
really computes. One that is not kept carries the source's *ablated* output, such as its output on
the corrupt twin of the prompt.

1. Fill the residual stream with every source's ablated output. That is the run with nothing kept.
2. Keep each source's *change*, its real output minus its ablated one, in a table beside the stream.
3. A destination reads the stream, plus the changes of the sources whose circuit edge to it is kept.
   So its input is `stream + kept[:, destination] @ changes`, and `kept` may lie between 0 and 1.
4. The stream is a constant, so each attention layer and MLP depends only on what it reads. The
   gradient for `kept` therefore goes back through one of them at a time, by the chain rule.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .block import Block
from .network import Network
from .pairs import PairRun
from .run import INPUT, gradients
from .sites import Hooks
from .sweep import Parts, Sets
from .wiring import Wiring

CIRCUIT_SITES = ("z", "mlp")
SOURCES = (INPUT, *CIRCUIT_SITES)
SPARSE_SHARE = 1 / 8  # a matrix with fewer nonzero entries is multiplied as a sparse one


def wiring_of(network: Network) -> Wiring:
    """Return the graph of sources and destinations of `network`."""
    return Wiring(*network.shape, network.width, network.blocks[0].parallel)


def head_outputs(block: Block, z: Tensor) -> Tensor:
    """Turn z [..., head, d_head] into what each head writes, [head, ..., width], with no bias."""
    return (z.movedim(-2, 0).flatten(1, -2) @ block.w_out).unflatten(1, z.shape[:-2])


class CircuitEdges(Parts):
    """The circuit edges of a model on some pairs. `run` must hold `CIRCUIT_SITES`.

    A circuit edge's index counts the true entries of `wiring.exists`.
    """

    def __init__(self, run: PairRun) -> None:
        self.run, self.judge, self.wiring = run, run.judge, wiring_of(run.network)
        # The sources' outputs by site, each [layer, pair, pos, ...].
        outputs = run.replacements(*SOURCES)
        self.clean = {site: both.own for site, both in outputs.items()}
        self.ablated = {site: both.ablated for site, both in outputs.items()}
        run.values.clear()  # those were copies, so the originals can go

    def __len__(self) -> int:
        return self.wiring.size

    def top(self, order: np.ndarray, k: int) -> tuple[np.ndarray, int]:
        """Of the first `k`, keep and count those on a path from the input to the logits."""
        kept = self.wiring.without_dead_ends(self.wiring.mask(order[:k]))
        live = np.flatnonzero(kept[self.wiring.exists])
        return live, len(live)

    def masked(self, kept: np.ndarray) -> "MaskedRun":
        """Return the run that keeps the circuit edges `kept` [source, destination]."""
        return MaskedRun(self, torch.tensor(kept).to(self.run.embedded))

    def states(self, sets: Sets) -> Tensor:
        return torch.cat([self.masked(self.wiring.mask(live)).states() for live in sets], 1)

    def differences(self) -> Tensor:
        """Return each source's clean output minus its ablated one, [source, pair, pos, width]."""
        change = {site: self.clean[site] - self.ablated[site] for site in SOURCES}
        each = [change[INPUT]]
        for block, z, mlp in zip(self.run.network.blocks, change["z"], change["mlp"], strict=True):
            each += [head_outputs(block, z), mlp[None]]
        return torch.cat(each)

    def forget_clean(self) -> None:
        """Drop the clean outputs that only `differences` needs, which halves the memory held."""
        self.clean = {INPUT: self.clean[INPUT]}
        # The ablated ones share their storage with the clean ones, which only a copy sets free.
        self.ablated = {site: outputs.clone() for site, outputs in self.ablated.items()}


class Step(NamedTuple):
    """What the backward pass needs: the latest sources' changes, and the inputs read next."""

    change: Tensor  # [source, pair, pos, width]
    sources: slice
    inputs: Tensor  # [destination, 1 run, pair, pos, width]
    destinations: slice


class MaskedRun:
    """One forward pass, in which `kept` [source, destination] weighs each circuit edge."""

    def __init__(self, edges: CircuitEdges, kept: Tensor) -> None:
        self.edges, self.kept, self.wiring = edges, kept, edges.wiring
        # The table of step 2, [source, pair * pos * width]. Sources fill it in their order.
        self.changes = kept.new_empty(len(kept), edges.ablated[INPUT].numel())
        self.latest = slice(0)  # the sources that wrote last
        self.steps: list[Step] = []

    def states(self, *hooks: Hooks) -> Tensor:
        """Run the model, and return the final states at the last position, [pair, 1, width]."""
        stream = self.edges.ablated[INPUT]
        self._write(self.edges.clean[INPUT] - stream)
        rewiring: Hooks = {
            "head_inputs": self._heads_read,
            "z": self._heads_write,
            "mlp_input": self._mlp_reads,
            "mlp": self._mlp_writes,
            "final": self._logits_read,
        }
        return self.edges.run.last_states(stream, rewiring, *hooks)

    @torch.enable_grad()
    def gradient(self, loss: Tensor) -> Tensor:
        """Step 4: return the gradient for `kept` of a `loss` that was computed from `states()`."""
        at_kept, at_changes = torch.zeros_like(self.kept), torch.zeros_like(self.changes)
        for change, sources, inputs, destinations in reversed(self.steps):
            (at_inputs,) = gradients(loss, [inputs])
            at_inputs, earlier = at_inputs.flatten(1), slice(sources.stop)

            # The inputs were kept.T @ changes, so pass their gradient on to both factors.
            at_kept[earlier, destinations] = self.changes[earlier] @ at_inputs.T
            _add_product(at_changes[earlier], self.kept[earlier, destinations], at_inputs)

            # Every reader of these sources is done, so the loss's gradient for their `change` is
            # complete. This dot product has the same gradient for `change`. The next turn of the
            # loop differentiates it in place of the loss, back to the inputs of these sources.
            loss = change.flatten() @ at_changes[sources].flatten()
        return at_kept

    def _write(self, change: Tensor) -> None:
        """Step 2: enter the next sources' changes [source, pair, pos, width] into the table."""
        self.latest = slice(self.latest.stop, self.latest.stop + len(change))
        self.latest_change = change
        self.changes[self.latest] = change.detach().flatten(1)

    def _read(self, stream: Tensor, destinations: slice) -> Tensor:
        """Step 3: return the inputs of `destinations`, [destination, 1, pair, pos, width]."""
        earlier = slice(self.latest.stop)
        weights = self.kept[earlier, destinations].T
        inputs = stream.flatten().repeat(len(weights), 1)
        inputs = _add_product(inputs, weights, self.changes[earlier]).view(-1, *stream.shape)
        if torch.is_grad_enabled():
            inputs.requires_grad_()
            self.steps.append(Step(self.latest_change, self.latest, inputs, destinations))
        return inputs

    # The hooks. Those that write return the ablated output, which is what joins the stream.

    def _heads_read(self, layer: int, stream: Tensor) -> Tensor:
        inputs = self._read(stream, self.wiring.head_destinations(layer))
        return inputs.unflatten(0, (3, -1))  # [q k or v, head, ...]

    def _heads_write(self, layer: int, z: Tensor) -> Tensor:
        ablated = self.edges.ablated["z"][layer]
        self._write(head_outputs(self.edges.run.network.blocks[layer], z[0] - ablated))
        return ablated[None]

    def _mlp_reads(self, layer: int, stream: Tensor) -> Tensor:
        index = self.wiring.head_destinations(layer).stop
        return self._read(stream, slice(index, index + 1))[0]

    def _mlp_writes(self, layer: int, output: Tensor) -> Tensor:
        ablated = self.edges.ablated["mlp"][layer]
        self._write(output - ablated)
        return ablated[None]

    def _logits_read(self, layer: int, stream: Tensor) -> Tensor:
        return self._read(stream, slice(-1, None))[0]


def _add_product(total: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    """Do `total += weights @ rows`. A CPU skips the zeros, which are most of a small circuit."""
    is_sparse = weights.is_cpu and weights.count_nonzero() < SPARSE_SHARE * weights.numel()
    return total.addmm_(weights.to_sparse() if is_sparse else weights, rows)
