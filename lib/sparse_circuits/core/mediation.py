"""Mediation: which attention edges carry the link between two MLP neurons?

An *attention edge* is one query position reading one key position through one head, with some
weight P. A *link* is the influence of one neuron, its *source*, on a later one, its *target*.

1. Run one prompt. Then *freeze* it: hold its attention patterns and the scales of its norms, and
   cut the paths through other MLPs. The target's input is now linear in the source's output.
2. The targets are the 4 neurons at the last position, above layer 0, with the largest
   |activation * d(top logit) / d(activation)| in the real model.
3. A link's *strength* is w = source's activation * d(target's pre-activation) / d(activation), in
   the frozen model. Each target's sources are the 3 neurons with the largest |w|, among those in
   earlier layers and at earlier positions, leaving out position 0.
4. An attention edge's *share* of a link is c = P * dw / dP.

w is linear in each layer's P. So c is P times the dot product of two vectors: the target's gradient
at the head's output for the query, and the source's contribution to the head's value at the key.
One backward pass gives all of the first, and one forward pass all of the second.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .attention import ungrouped
from .modules import gain, weight
from .network import Network
from .run import Run, frozen_sites
from .sites import Hook, Hooks, Tape

TARGETS = 4  # in each prompt
SOURCES = 3  # for each target


class Links(NamedTuple):
    """The links of one prompt."""

    sources: np.ndarray  # [link, 3]: layer, position and neuron
    targets: np.ndarray  # [link, 2]: layer and neuron; the position is the last
    strengths: Tensor  # [link]: w
    shares: Iterator[Tensor]  # c [layer, head, query, key], one link at a time since it is large


def find_links(model: "FrozenModel") -> Links:
    """Choose the links of a prompt, and return them with their attention edges' shares."""
    # Step 2: choose the targets.
    targets = _largest(model.importance[1:], TARGETS)
    targets[:, 0] += 1  # layer 0 was left out

    # Step 3: find every neuron's strength on each target, and keep the strongest.
    at_mlps, at_z = model.gradients(targets.tolist())
    at_neurons = [
        (at_mlps[layer] * model.output_gain(layer)) @ weight(block.maps["down"]).T
        for layer, block in enumerate(model.network.blocks)
    ]
    w = torch.stack(at_neurons, 1) * model.neurons  # [target, layer, pos, neuron]
    chosen = [
        _largest(w[index, :layer, 1:-1].abs(), SOURCES) for index, (layer, _) in enumerate(targets)
    ]
    target_of = np.repeat(np.arange(len(targets)), [len(sources) for sources in chosen])  # [link]
    sources = np.concatenate(chosen)
    sources[:, 1] += 1  # position 0 was left out

    # Step 4: share each link out among the attention edges.
    shares = model.shares(sources.tolist(), [at_z[:, target] for target in target_of])
    return Links(sources, targets[target_of], w[target_of, *sources.T], shares)


class FrozenModel:
    """Step 1: the real run of the prompt `ids` [pos], and the linear model that freezing leaves.

    The linear model is run on *changes* to the residual stream, and not on the stream itself.
    Recorded tensors have two batch axes, [run, prompt]. There is only one prompt here.
    """

    def __init__(self, network: Network, ids: Tensor) -> None:
        self.network, self.linear = network, _without_constants(network)

        # Run the real model, and take the top logit's gradient at every neuron.
        tracked: Hooks = {"resid": lambda _, resid: resid.requires_grad_()}
        with torch.enable_grad():
            run = Run(network, ids[None, None], [*frozen_sites(network), "v", "neurons"], tracked)
            top_logit = network.unembed(run.states[0, 0, -1]).max()
            grads = torch.autograd.grad(top_logit, list(run.values["neurons"].values()))

        # Keep the values, and let go of the graph behind them.
        self.run, self.top_logit = run, top_logit.detach()
        run.states, run.embedded = run.states.detach(), run.embedded.detach()
        for tape in run.values.values():
            tape.update({layer: value.detach() for layer, value in tape.items()})

        self.neurons = run.values["neurons"].stack()[:, 0, 0]  # [layer, pos, neuron]
        attributions = self.neurons * torch.stack(grads)[:, 0, 0]
        self.importance = attributions[:, -1].abs()  # [layer, neuron], at the last position

    @torch.enable_grad()
    def gradients(self, targets: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Return the gradient of each target's pre-activation, at two places.

        The first is at what each MLP writes, [layer, target, pos, width]. The second is at each
        head's output z, [layer, target, pos, head, d_head].
        """
        # Each target gets a run of its own, so one backward pass keeps their gradients apart.
        written = self._no_change(len(targets)).requires_grad_()
        z, preactivations = Tape(), Tape()
        target_layers = [layer for layer, _ in targets]
        self._spread(written, target_layers, {"z": z, "preactivations": preactivations})
        each = [
            preactivations[layer][run, 0, -1, neuron] for run, (layer, neuron) in enumerate(targets)
        ]
        at_mlps, *at_z = torch.autograd.grad(
            torch.stack(each).sum(), [written, *z.values()], materialize_grads=True
        )
        return at_mlps[:, :, 0], torch.stack(at_z)[:, :, 0]

    def shares(self, sources: Sequence[Sequence[int]], at_z: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield each link's c, given its source, and its target's gradient `at_z`."""
        # Give each link a run in which only its source writes, and record the heads' values.
        written, values = self._no_change(len(sources)), Tape()
        for link, (layer, position, neuron) in enumerate(sources):
            direction = weight(self.network.blocks[layer].maps["down"])[neuron]
            direction = direction * self.output_gain(layer)[position]
            written[layer, link, 0, position] = self.neurons[layer, position, neuron] * direction
        self._spread(written, (), {"v": values})

        patterns = self.run.values["pattern"].stack()[:, 0, 0]  # [layer, head, query, key]
        for grads, changes in zip(at_z, values.stack(1)[:, :, 0], strict=True):
            changes = ungrouped(changes, patterns.shape[1])  # [layer, key, head, d_head]
            yield patterns * torch.einsum("lqhd,lkhd->lhqk", grads, changes)

    def output_gain(self, layer: int) -> Tensor:
        """Return what a norm after the MLP, if there is one, multiplies by: [pos, width]."""
        norm = self.network.blocks[layer].after_mlp
        if norm is None:
            return torch.ones_like(self.run.embedded[0, 0])
        scale = self.run.values["mlp_output_scale"][layer][0, 0]
        return (gain(norm) * scale).to(self.neurons.dtype)

    def _no_change(self, runs: int) -> Tensor:
        """Return zeros for what each MLP writes in some runs, [layer, run, 1, pos, width]."""
        embedded = self.run.embedded
        return embedded.new_zeros(len(self.neurons), runs, *embedded.shape[1:])

    def _spread(self, written: Tensor, target_layers: Collection[int], *hooks: Hooks) -> None:
        """Run the linear model, in which each MLP's output is the change given in `written`."""

        def only_targets(layer: int, value: Tensor) -> Tensor:
            # An MLP's own output is thrown away, so it need run only where a target reads.
            return value[..., -1:, :] if layer in target_layers else value[..., :0, :]

        def unless_clipped(layer: int, change: Tensor) -> Tensor | None:
            # Some families clip their values. One that was clipped passes on no change.
            clip = self.network.blocks[layer].clip
            return None if clip is None else change * (self.run.values["v"][layer].abs() < clip)

        changes: dict[str, Hook] = {
            "v": unless_clipped,
            "mlp_input": only_targets,
            "mlp_scale": only_targets,
            "mlp_output_scale": only_targets,
            "mlp": lambda layer, _: written[layer],
        }
        no_change = 0 * written[0]  # a product, so that every layer's z has a gradient
        # The frozen hooks act first, and `changes` then replaces each MLP's output.
        self.linear.run(no_change, self.run.layout, self.run.frozen(), changes, *hooks)


def _without_constants(network: Network) -> Network:
    """Return a view which, once frozen, turns an input of zeros into an output of zeros.

    It has no biases and no clipping. It also has no sparse model's attention gate, since the frozen
    patterns already hold what that did.
    """
    unbiased = network.with_maps(lambda layer, name, linear: _unbiased(linear))
    blocks = tuple(
        replace(
            block, norm1=_unbiased(block.norm1), norm2=_unbiased(block.norm2), clip=None, gate=None
        )
        for block in unbiased.blocks
    )
    return replace(network, blocks=blocks)


def _unbiased(module: Any) -> Any:
    """Return a view of a linear map or a norm whose bias is 0. The module itself is unchanged."""
    if getattr(module, "bias", None) is None:
        return module
    view = copy.copy(module)
    vars(view)["bias"] = torch.zeros_like(module.bias)  # this hides the shared parameter
    return view


def _largest(values: Tensor, count: int) -> np.ndarray:
    """Return the indices [count, axis] of the largest entries of `values`."""
    flat = values.flatten().topk(min(count, values.numel())).indices.cpu().numpy()
    return np.column_stack(np.unravel_index(flat, values.shape))
