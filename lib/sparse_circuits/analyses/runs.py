"""A run: one recorded forward pass, which can be read, and repeated with some parts replaced."""

import functools
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..core.attention import Layout, Projections, ungrouped
from ..core.network import EVERY, Network
from ..core.sites import AXES, BY_EDGE, FINAL, SCALE, Hook, Hooks, Tape
from ..models.edits import Edit, Index, Source, layers_of
from ..models.model import Model
from ..models.plain import Plain
from ..support.checks import Count, Integer, Opaque, checked, validated
from ..support.errors import InputError
from ..support.runtime import check_room

RECORD_BYTES = 4  # for each recorded number


class Run(Opaque):
    """`values[site][layer]` holds what passed each of `sites`, with the axes [side, prompt] first.

    Positions before `start` are run once, on the first side, and only their keys and values kept.
    """

    wanted = "a run from sc.run"

    def __init__(
        self,
        model: Model,
        engine: Network | Plain,
        ids: Tensor,
        sites: Sequence[str],
        *hooks: Hooks,
        start: int = 0,
    ) -> None:
        self.model, self.engine, self.ids, self.start = model, engine, ids, start
        self.values = {site: Tape() for site in sites}
        if isinstance(engine, Plain):
            self.states = engine.record(ids, self.values.get("z"))
            return
        self.layout, self.prefix = Layout.causal(ids.shape[2], ids.device, start), Tape()
        if start:
            engine.hidden(ids[0, :, :start], {"projections": self.prefix})
        self.embedded = engine.embed(ids[..., start:], self.layout.queries)
        self.states = self.again(self.embedded, *hooks, self.values)

    @property
    def network(self) -> Network:
        return self.engine if isinstance(self.engine, Network) else self.model.network

    def again(self, resid: Tensor, *hooks: Hooks, layers: slice = EVERY) -> Tensor:
        """The final states of other runs of these prompts, from resid [run, prompt, pos, width]."""
        prefix = {"projections": self._after_prefix} if self.start else {}
        return self.network.run(resid, self.layout, prefix, *hooks, layers=layers)

    def _after_prefix(self, layer: int, fresh: Projections) -> Projections:
        joined = {}
        for name in ("k", "v", "key_term"):
            if (new := getattr(fresh, name)) is not None:
                shared = getattr(self.prefix[layer], name)
                shared = shared if name == "key_term" else ungrouped(shared, new.shape[-2])
                joined[name] = torch.cat([shared.expand(len(new), *shared.shape), new], 2)
        return fresh._replace(**joined)

    def frozen(self) -> Hooks:
        """Hooks that hold the patterns, norm scales and MLP outputs at their recorded values.

        Under them, a later value is a linear function of whatever is added to the residual stream.
        """

        def holding(tape: Tape) -> Hook:
            return lambda layer, _: tape[layer].detach()

        return {site: holding(self.values[site]) for site in frozen_sites(self.network)}


def frozen_sites(network: Network) -> list[str]:
    return [site for site in network.sites if site in ("pattern", "mlp") or AXES[site] == SCALE]


class PromptRun(Run):
    """A run of one prompt, as its user reads it: with no batch axis."""

    def __init__(self, model: Model, ids: Tensor, edits: Sequence[Edit]) -> None:
        network, length = model.network, ids.shape[-1]
        self.seen = {site: Tape() for site in network.sites}
        hooks = [edit.hooks(network, length, length) for edit in edits]
        keeping = {site: functools.partial(self._keep, site) for site in self.seen}
        super().__init__(model, network, ids.view(1, 1, -1), (), *hooks, keeping)
        self.tokens, self.sites = model.labels(ids.flatten()), network.sites

    def _keep(self, site: str, layer: int, value: Tensor) -> Tensor | None:
        """What is kept lies on the way to the logits, so that a gradient can be taken for it."""
        kept = self.seen[site][layer] = value[0, 0]
        return kept[None, None] if value.requires_grad else None

    def __repr__(self) -> str:
        token, probability = self.top(1).iloc[0]
        return f"{self.model.name} on {len(self.tokens)} tokens: {token!r} ({probability:.1%})"

    def __getitem__(self, key: str | tuple[str, int]) -> Tensor:
        """A site's value after any edits: `run["z", 9]`, or `run["z"]` with a first axis layer."""
        site, layer = validated(SiteKey, key if isinstance(key, tuple) else (key, None), "A run")
        values = [self.seen[site][each] for each in layers_of(self.network, site, layer)]
        return torch.stack(values) if layer is None and site not in FINAL else values[0]

    @functools.cached_property
    def logits(self) -> Tensor:
        """[pos, vocab]"""
        with torch.set_grad_enabled(self.states.requires_grad):
            return self.network.unembed(self.states[0, 0])

    def _probs(self, states: Tensor) -> Tensor:
        return self.network.unembed(states.detach()).softmax(-1)[..., : self.model.vocab].cpu()

    @checked
    def top(self, count: Count = 5) -> pd.DataFrame:
        """The likeliest next tokens after the last position."""
        probs, ids = self._probs(self.states[0, 0, -1]).topk(min(count, self.model.vocab))
        return pd.DataFrame({"token": self.model.pieces(ids), "probability": probs.numpy()})

    def lens(self) -> pd.DataFrame:
        """What the last position would predict, if the model ended after each layer."""
        after = [*list(self.seen["resid"].values())[1:], self["final"]]
        probs, ids = self._probs(self.network.final_norm(torch.stack(after)[:, -1])).max(-1)
        frame = pd.DataFrame({"token": self.model.pieces(ids), "probability": probs.numpy()})
        return frame.rename_axis("layer")


SiteKey = tuple[str, Integer | None]


@torch.inference_mode(False)
@checked
def run(model: Model, prompt: Any, edits: Edit | Sequence[Edit] = ()) -> PromptRun:
    """Run one prompt, given as text or as token ids, with `edits` applied in their order.

    Every site is recorded. Gradients are kept for whatever in an edit requires them.
    """
    ids = model.checked_ids(model.prompt_ids(prompt) if isinstance(prompt, str) else prompt)
    if len(ids) != 1:
        raise InputError(f"run takes one prompt, and got {len(ids)}. Call it for each.")
    network, length = model.network, ids.shape[1]
    patterns = sum(AXES[site] == BY_EDGE for site in network.sites) * network.shape[1] * length
    numbers = len(network.blocks) * length * (patterns + 20 * network.width)
    check_room("Recording this prompt", RECORD_BYTES * numbers, model.device, "Use a shorter one.")
    return PromptRun(model, ids, [edits] if isinstance(edits, Edit) else edits)


@checked
def patch(
    site: str,
    layer: Index = None,
    head: Index = None,
    pos: Index = None,
    key: Index = None,
    *,
    source: PromptRun,
) -> Edit:
    """Replace the chosen part of a site's value by the same part in the run `source`."""
    layers_of(source.network, site, layer)
    return Edit(site, layer, head, pos, key, Source(source.seen[site], len(source.tokens)))
