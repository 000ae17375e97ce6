"""Running a whole task under edits, in batches.

An edit is written for one prompt. Here it is first made concrete for each pair: its roles become
positions, and a patch gets its source's values. One hook then applies each prompt's own edit to its
row of the batch, so that the costly steps of the forward pass are shared.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.attention import ungrouped
from ..core.metrics import Judge, Pair
from ..core.sites import AXES, Hook, Hooks, Sites, Tape, compose
from ..models.edits import Edit, Source, layers_of, own_keys_and_values, sizes_of
from ..support.errors import InputError
from ..tasks.roles import roles_of
from .ablations import make_ablation
from .recorders import Recorder

Values = Mapping[str, Mapping[int, Tensor]]  # by site and layer


class EditedRuns:
    """Runs the pairs of a recorder's task, with `edits` applied to both of their prompts."""

    def __init__(self, recorder: Recorder, edits: Sequence[Edit]) -> None:
        self.recorder, self.network, self.edits = recorder, recorder.network, edits
        self.mean_sites, self.corrupt_sites = self._sites_from("mean"), self._sites_from("corrupt")
        if by_edge := [site for site in self.mean_sites if AXES[site][0] != "pos"]:
            raise InputError(
                f"The site {by_edge[0]!r} has a value for each key, and so no mean over positions. "
                'Patch "z", or give source="corrupt".'
            )
        name = "mean" if self.mean_sites else "corrupt"
        self.means = make_ablation(recorder.model, recorder.task, name, "noise", recorder.outputs)

    def _sites_from(self, source: str) -> tuple[str, ...]:
        """Return the sites at which some edit takes its values from `source`."""
        edits = (edit for edit in self.edits if edit.change == source)
        return tuple(dict.fromkeys(site for edit in edits for site in edit.sites(self.network)))

    def judge(self, pairs: Sequence[Pair]) -> Judge:
        """Return a judge whose baseline is of the edited runs. The pairs must be equally long."""
        network, metric = self.network, self.recorder.task.scorer
        clean, corrupt = (
            torch.tensor([getattr(pair, side) for pair in pairs], device=network.device)
            for side in ("clean", "corrupt")
        )
        on_twins = {site: Tape() for site in self.corrupt_sites}
        if on_twins:
            network.hidden(corrupt, own_keys_and_values(network), on_twins)

        # Compile each pair's edits. Its clean and its corrupt prompt get the same ones.
        each = []
        for row, pair in enumerate(pairs):
            twin = {site: {n: x[row] for n, x in tape.items()} for site, tape in on_twins.items()}
            edits = [self._concrete(edit, pair, twin) for edit in self.edits]
            length = len(pair.clean)
            each.append(compose(hooks for e in edits for hooks in e.hooks(network, length, length)))
        hooks = [_by_row(each + each)]
        if any(edit.site in ("k", "v") for edit in self.edits):
            hooks.insert(0, own_keys_and_values(network))

        states = network.hidden(torch.cat([clean, corrupt]), *hooks)[:, -1]
        states = states.unflatten(0, (2, -1)).transpose(0, 1)  # [pair, clean or corrupt, width]
        if not metric.peaks_on_clean:
            return Judge(metric, pairs, network.unembed, states)
        # A divergence is measured from the model with no edit.
        judge = self.recorder.judge(pairs)
        clean_metric, corrupt_metric = judge.score(states).T
        judge.baseline = judge.baseline._replace(clean=clean_metric, corrupt=corrupt_metric)
        return judge

    def _concrete(self, edit: Edit, pair: Pair, twin: Values) -> Edit:
        """Return `edit` with the positions of this pair's roles, and with its source's values."""
        positions = defaultdict(list)
        for at, role in enumerate(roles_of(pair)):
            positions[role].append(at)
        edit = replace(edit, roles=dict(positions))
        if not isinstance(edit.change, str):
            return edit
        values = twin if edit.change == "corrupt" else self._mean_values(pair)
        first = int(self.recorder.task.bos) if edit.change == "mean" else 0
        return replace(edit, change=Source(values, len(pair.clean), sizes_of(self.network), first))

    def _mean_values(self, pair: Pair) -> Values:
        """Return each site's mean over the task's reference prompts, at every position."""
        means, values = self.means.constants(pair, self.mean_sites), {}
        assert means is not None
        for site, mean in means.items():  # [layer, 1, ...]
            assert isinstance(mean, Tensor)
            mean = ungrouped(mean, self.network.shape[1]) if site in ("k", "v") else mean
            everywhere = mean.expand(-1, len(pair.clean), *mean.shape[2:])
            values[site] = dict(zip(layers_of(self.network, site, None), everywhere, strict=True))
        return values


def _by_row(each: Sequence[Mapping[str, Sequence[Hook]]]) -> Hooks:
    """Return hooks that put each row of a batch through hooks of its own."""

    def hook_for(site: str) -> Hook:
        def hook(layer: int, value: Tensor) -> Tensor | None:
            rows = value.unbind()
            edited = [Sites(own, layer)(site, row) for own, row in zip(each, rows, strict=True)]
            is_unchanged = all(new is old for new, old in zip(edited, rows, strict=True))
            return None if is_unchanged else torch.stack(edited)

        return hook

    return {site: hook_for(site) for site in each[0]}
