"""Running a whole task under edits, in batches.

An edit is written for one prompt. Here it is first made concrete for each pair: its roles become
positions, and a patch gets its source's values. One hook then applies each prompt's own edit to its
row of the batch, so that the costly steps of the forward pass are shared.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.attention import Layout, ungrouped
from ..core.metrics import Judge, Pair
from ..core.pairs import stack_pairs
from ..core.sites import AXES, Hook, Hooks, Sites, Tape, compose
from ..models.edits import Edit, Source, layers_of, own_keys_and_values, sizes_of
from ..models.sampling import KeyValueCache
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
        length = len(pairs[0].clean)
        placed = [[_with_roles(edit, pair) for edit in self.edits] for pair in pairs]
        first = min(edit.first_position(network, length) for own in placed for edit in own)

        # Nothing changes before the position `first`, so that part of each prompt is run once.
        ids, _ = stack_pairs(pairs, network.device)
        clean, corrupt = (self._from(first, side) for side in ids)
        on_twins = {site: Tape() for site in self.corrupt_sites}
        if on_twins:
            corrupt(on_twins)

        # Compile each pair's edits. Its clean and its corrupt prompt get the same ones.
        each = []
        for row, (pair, edits) in enumerate(zip(pairs, placed, strict=True)):
            twin = {
                site: {layer: _padded(x[row], site, first) for layer, x in tape.items()}
                for site, tape in on_twins.items()
            }
            edits = [self._with_source(edit, pair, twin) for edit in edits]
            hooks = (edit.hooks(network, length, length, first) for edit in edits)
            each.append(compose(itertools.chain(*hooks)))

        editing = _by_row(each)
        states = torch.stack([clean(editing), corrupt(editing)], 1)  # [pair, side, width]
        if not metric.peaks_on_clean:
            return Judge(metric, pairs, network.unembed, states)
        # A divergence is measured from the model with no edit.
        judge = self.recorder.judge(pairs)
        clean_metric, corrupt_metric = judge.score(states).T
        judge.baseline = judge.baseline._replace(clean=clean_metric, corrupt=corrupt_metric)
        return judge

    def _from(self, first: int, ids: Tensor) -> Callable[[Hooks], Tensor]:
        """Run `ids` [prompt, pos] up to the position `first`.

        Return a function that runs the rest under some hooks, and gives the last states.
        """
        network, length = self.network, ids.shape[1]
        edits_keys = any(edit.site in ("k", "v") for edit in self.edits)
        apart = own_keys_and_values(network) if edits_keys else {}
        cache = KeyValueCache(length)
        if first:
            network.hidden(ids[:, :first], apart, {"projections": cache})
        cache.start, layout = first, Layout.causal(length, ids.device, first)

        def rest(hooks: Hooks) -> Tensor:
            every: list[Hooks] = [apart, hooks, {"projections": cache}]
            return network.hidden(ids[:, first:], *every, layout=layout)[:, -1]

        return rest

    def _with_source(self, edit: Edit, pair: Pair, twin: Values) -> Edit:
        """Return `edit` with the values that it takes from the twin, or from the mean."""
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


def _with_roles(edit: Edit, pair: Pair) -> Edit:
    """Return `edit`, knowing which positions have each role in this pair."""
    positions = defaultdict(list)
    for at, role in enumerate(roles_of(pair)):
        positions[role].append(at)
    return replace(edit, roles=dict(positions))


def _padded(value: Tensor, site: str, first: int) -> Tensor:
    """Put zeros in the place of the `first` positions, which were not recorded."""
    later_axes = value.ndim - 1 - AXES[site].index("pos")
    return F.pad(value, [0, 0] * later_axes + [first, 0])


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
