"""`run`: one prompt's forward pass, with edits, and with every site recorded for the user."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from ..core.sites import AXES, BY_EDGE, FINAL, Tape
from ..models.edits import (
    Edit,
    Index,
    Position,
    Source,
    hooks_of,
    layers_of,
    own_keys_and_values,
    sizes_of,
)
from ..models.edits import indices as checked_indices
from ..models.kernels import on_best_kernel
from ..models.model import Model
from ..support.checks import Count, Integer, Opaque, checked, validated
from ..support.runtime import analysis, check_room, exact_arithmetic, public

BYTES_PER_NUMBER = 4
VECTORS_PER_TOKEN = 20  # that a layer records, in units of the residual stream's width
SiteKey = tuple[str, Integer | None]


class PromptRun(Opaque):
    """One prompt's forward pass. `sc.run` makes one.

    `run["z", 9]` is the value at a site in one layer, and `run["z"]` has all layers. `run.sites`
    lists the sites, and `run.tokens` the prompt's tokens. No value has a batch axis.
    """

    wanted = "a run from sc.run"

    def __init__(self, model: Model, ids: Tensor, edits: Sequence[Edit]) -> None:
        network, length = on_best_kernel(model.network), ids.shape[-1]
        self.model, self.network = model, network
        self.tokens, self.sites = model.labels(ids.flatten()), network.sites
        self.seen = {site: Tape() for site in self.sites}
        keeping = {site: functools.partial(self._keep, site) for site in self.sites}
        editing = hooks_of(edits, network, length, length)
        self.states = network.hidden(ids, own_keys_and_values(network), *editing, keeping)[0]

    def _keep(self, site: str, layer: int, value: Tensor) -> Tensor | None:
        """Record a value. The pass goes on from what is kept, so that it has a gradient."""
        kept = self.seen[site][layer] = value[0]
        return kept[None] if value.requires_grad else None

    def __repr__(self) -> str:
        token, probability = self.top(1).iloc[0]
        return f"{self.model.name} on {len(self.tokens)} tokens: {token!r} ({probability:.1%})"

    def __getitem__(self, key: str | tuple[str, int]) -> Tensor:
        """Return a site's value after any edits: `run["z", 9]`, or `run["z"]` for all layers."""
        site, layer = validated(SiteKey, key if isinstance(key, tuple) else (key, None), "A run")
        values = [self.seen[site][each] for each in layers_of(self.network, site, layer)]
        return torch.stack(values) if layer is None and site not in FINAL else values[0]

    @functools.cached_property
    def logits(self) -> Tensor:
        """The logits of the next token at each position, [pos, vocab]."""
        with torch.set_grad_enabled(self.states.requires_grad), exact_arithmetic():
            return self.network.unembed(self.states)

    def _probs(self, states: Tensor) -> Tensor:
        logits = self.network.unembed(states.detach())
        self.model.check_finite(logits)
        return logits.softmax(-1)[..., : self.model.vocab].cpu()

    @analysis
    def top(self, count: Count = 5) -> pd.DataFrame:
        """Return the `count` likeliest next tokens after the prompt, with their probabilities."""
        probs, ids = self._probs(self.states[-1]).topk(min(count, self.model.vocab))
        return pd.DataFrame({"token": self.model.pieces(ids), "probability": probs.numpy()})

    @analysis
    def lens(self, pos: Integer = -1) -> pd.DataFrame:
        """Return what the position `pos` would predict if the model ended after each layer."""
        (position,) = checked_indices("pos", pos, len(self.tokens))
        after_each = [*list(self.seen["resid"].values())[1:], self["final"]]
        states = self.network.final_norm(torch.stack(after_each)[:, position])
        probs, ids = self._probs(states).max(-1)
        frame = pd.DataFrame({"token": self.model.pieces(ids), "probability": probs.numpy()})
        return frame.rename_axis("layer")


@public
def run(model: Model, prompt: Any, edits: Edit | Sequence[Edit] = ()) -> PromptRun:
    """Run one prompt, perhaps with edits, and record every step of the forward pass.

    Args:
        model: A model from `sc.load_model`.
        prompt: Text, which gets one beginning-of-sequence token. Or a chat, as a list of messages
            with "role" and "content". Or token ids, which are used as they are.
        edits: From `sc.ablate`, `sc.patch`, `sc.steer` and `sc.edit`. They apply in their order,
            and gradients are kept for whatever in them requires one.

    Returns:
        The run. `.top()` lists the likeliest next tokens, `.logits` is [pos, vocab], and
        `run["pattern", 5]` is the value of a site in a layer.

    Example:
        >>> run = sc.run(model, "The capital of France is", edits=[sc.ablate("mlp", layer=8)])
        >>> run.top(3)
    """
    ids = model.checked_ids(model.prompt_ids(prompt))
    network, length = model.network, ids.shape[1]
    by_edge = sum(AXES[site] == BY_EDGE for site in network.sites) * network.shape[1] * length
    numbers = len(network.blocks) * length * (by_edge + VECTORS_PER_TOKEN * network.width)
    needed = BYTES_PER_NUMBER * numbers
    check_room("Recording this prompt", needed, model.device, "Use a shorter one.")
    return PromptRun(model, ids, [edits] if isinstance(edits, Edit) else edits)


@checked
def patch(
    site: str,
    layer: Any = None,
    head: Index = None,
    pos: Position = None,
    key: Position = None,
    *,
    source: PromptRun | Literal["corrupt", "mean"],
) -> Edit:
    """Make an edit that replaces a part of a site's value by the same part in another run.

    Our sparse models' gates also read the query's and the key's token. A patch of "q" or "k" takes
    that reading from the other run too.

    Args:
        site, layer, head, pos, key: The part, as in `sc.ablate`.
        source: A run from `sc.run`. If its prompt has another length, give `pos`. In
            `sc.score_task` it may be "corrupt" for each prompt's twin, or "mean" for the mean over
            up to 256 of the task's corrupt prompts.

    Returns:
        An edit, to give to `sc.run` or `model.generate`.

    Example:
        >>> other = sc.run(model, "The capital of Italy is")
        >>> sc.run(model, "The capital of France is", [sc.patch("resid", 6, pos=4, source=other)])
    """
    if isinstance(source, str):
        return Edit(site, layer, head, pos, key, source, takes_gate_term=True)
    layers_of(source.network, site, None)
    values = Source(source.seen, len(source.tokens), sizes_of(source.network))
    return Edit(site, layer, head, pos, key, values, takes_gate_term=True)
