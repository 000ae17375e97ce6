"""Running pairs of prompts, and finding what replaces a part of the model that is left out.

A *pair* is a clean prompt, and a corrupt twin with as many tokens. To learn what a part of the
model does, such as a head, we replace its output and see how the answer changes.

1. `PairRun` runs both prompts of some pairs, and records the parts' outputs at some *sites*,
   which are named places in the forward pass.
2. An `Ablation` says what replaces each output: its value on the twin, zeros, or a mean.
3. A method then runs the pairs again with some outputs replaced, and reads the last position.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .host import SIMPLE_HOST, Host
from .metrics import CLEAN, Judge, Metric, Pair
from .network import EVERY, Network
from .run import INPUT, Run
from .sites import Hooks

Prompt = tuple[int, ...]  # token ids
# Takes token ids [prompt, pos] and some sites, and returns their values [layer, prompt, pos, ...].
Record = Callable[[Tensor, Sequence[str]], Mapping[str, Tensor]]

AVERAGED_TOKENS = 512  # in one batch; fixed, so that a mean's rounding never depends on memory


class Replacement(NamedTuple):
    """The outputs at one site. Both fields are [layer, pair, pos, ...]."""

    own: Tensor  # what the parts give in the run that is being patched
    ablated: Tensor  # what takes their place where they are left out


class Ablation:
    """The corrupt ablation: a part that is left out gives its output on the other prompt.

    `side` is the prompt that is run and patched. If that is CORRUPT, the replacements come from
    the clean prompt, which is known as denoising. The subclasses replace outputs by constants.
    """

    def __init__(self, side: int = CLEAN) -> None:
        self.side = side

    def first_changed(self, pair: Pair) -> int:
        """Return the first position at which this ablation can change anything."""
        return pair.first_difference

    def constants(self, pair: Pair, sites: tuple[str, ...]) -> Mapping[str, Tensor | float] | None:
        """Return what stands at each site from that position on, or None for the twin's values."""
        return None

    def replacements(
        self, recorded: Mapping[str, Tensor], pairs: Sequence[Pair], start: int = 0
    ) -> dict[str, Replacement]:
        """Return each site's own and ablated outputs.

        `recorded` holds each site's values [clean or corrupt, layer, pair, pos, ...] from the
        position `start` on. Its tensors are overwritten.
        """
        found = {}
        for site, both in recorded.items():
            own, ablated = both[self.side], both[1 - self.side]
            for index, pair in enumerate(pairs):
                first, end = self.first_changed(pair) - start, len(pair.clean) - start
                # Earlier positions may differ by rounding. Exact equality lets methods skip them.
                ablated[:, index, :first] = own[:, index, :first]
                constants = self.constants(pair, tuple(recorded))
                if constants is not None:
                    ablated[:, index, first:end] = constants[site]
            found[site] = Replacement(own, ablated)
        return found


class ZeroAblation(Ablation):
    """A part that is left out gives zeros, from the position `first` on.

    `first` is 1 if prompts start with a beginning-of-sequence token, which is never ablated.
    """

    def __init__(self, first: int) -> None:
        super().__init__(CLEAN)
        self.first = first

    def first_changed(self, pair: Pair) -> int:
        return self.first

    def constants(self, pair: Pair, sites: tuple[str, ...]) -> Mapping[str, Tensor | float]:
        return dict.fromkeys(sites, 0.0)


class MeanAblation(ZeroAblation):
    """A part that is left out gives its mean output over reference prompts.

    For each pair, the mean is over the prompts `references[group_of(pair)]`, and over their
    positions. If `by_position`, each position has its own mean. A group is then the prompts of one
    template and one length, so that their positions line up.
    """

    def __init__(
        self,
        first: int,
        references: Mapping[Hashable, Sequence[Prompt]],
        group_of: Callable[[Pair], Hashable],
        by_position: bool,
        record: Record,
        host: Host = SIMPLE_HOST,
    ) -> None:
        super().__init__(first)
        self.references, self.group_of, self.by_position = references, group_of, by_position
        self.record, self.host = record, host
        self._means: dict[Hashable, dict[str, Tensor]] = {}  # each is computed on first use

    def constants(self, pair: Pair, sites: tuple[str, ...]) -> Mapping[str, Tensor]:
        group = self.group_of(pair)
        if (group, sites) not in self._means:
            self._means[group, sites] = self._mean(self.references[group], sites)
        return self._means[group, sites]

    def _mean(self, prompts: Sequence[Prompt], sites: tuple[str, ...]) -> dict[str, Tensor]:
        """Return each site's mean output, [layer, pos or 1, ...]."""
        # Batch prompts of equal length together, so that no padding enters the mean.
        batches: list[Tensor] = []
        for length in Counter(map(len, prompts)):
            alike = torch.tensor([ids for ids in prompts if len(ids) == length])
            batches += alike.split(max(1, AVERAGED_TOKENS // length))

        sums: dict[str, Tensor] = {}
        for ids in self.host.progress(batches, "Averaging outputs"):
            for site, outputs in self.record(ids, sites).items():
                exact = torch.promote_types(outputs.dtype, torch.float32)
                total = outputs[:, :, self.first :].sum(1, dtype=exact)  # [layer, pos, ...]
                if not self.by_position:
                    total = total.sum(1, keepdim=True)
                sums[site] = sums.get(site, 0) + total

        tokens = sum(len(ids) - self.first for ids in prompts)
        count = len(prompts) if self.by_position else tokens
        return {site: total / count for site, total in sums.items()}


def record_outputs(network: Network, ids: Tensor, sites: Sequence[str]) -> dict[str, Tensor]:
    """Run `ids` [prompt, pos], and return each site's values [layer, prompt, pos, ...].

    The site INPUT is the embeddings, which a run keeps without being asked.
    """
    run = Run(network, ids[None].to(network.device), [site for site in sites if site != INPUT])
    return {site: run.stacked(site)[0] for site in sites}


def stack_pairs(pairs: Sequence[Pair], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the token ids [clean or corrupt, pair, pos], and each pair's last position.

    Padding goes on the right, where causal attention keeps it from reaching any real token.
    """
    width = max(len(pair.clean) for pair in pairs)
    rows = []
    for pair in pairs:
        padding = (0,) * (width - len(pair.clean))
        rows.append([pair.clean + padding, pair.corrupt + padding])
    last = torch.tensor([len(pair.clean) - 1 for pair in pairs], device=device)
    return torch.tensor(rows, device=device).transpose(0, 1), last


def at_last(states: Tensor, last: Tensor) -> Tensor:
    """Pick each pair's last position: from [run, pair, pos, ...] to [pair, run, ...]."""
    return states[:, torch.arange(len(last), device=last.device), last].transpose(0, 1)


class PairRun(Run):
    """The clean and the corrupt run of some pairs, recorded at `sites`.

    Its tensors begin at the first position that the ablation can change, or at 0 if `whole`.
    Its `judge` computes the metric of any further runs of these pairs.
    """

    def __init__(
        self,
        network: Network,
        pairs: Sequence[Pair],
        metric: Metric,
        ablation: Ablation,
        sites: Sequence[str],
        whole: bool = False,
    ) -> None:
        ids, last = stack_pairs(pairs, network.device)
        start = 0 if whole else min(map(ablation.first_changed, pairs))
        super().__init__(network, ids, sites, start=start)
        self.pairs, self.ablation = pairs, ablation
        self.last = last - start  # [pair]: where each prompt ends, among the recorded positions
        self.states = at_last(self.states, self.last)  # [pair, clean or corrupt, width]
        self.judge = Judge(metric, pairs, network.unembed, self.states)

    def replacements(self, *sites: str) -> dict[str, Replacement]:
        """Return the own and the ablated outputs at each of `sites`."""
        recorded = {site: self.stacked(site) for site in sites}
        return self.ablation.replacements(recorded, self.pairs, self.start)

    def last_states(self, resid: Tensor, *hooks: Hooks, layers: slice = EVERY) -> Tensor:
        """Run several patched variants of the pairs, and return what each predicts from.

        `resid` [variant, pair, pos, width] enters the first of `layers`. The result is the last
        position's state after the final norm, [pair, variant, width].
        """
        return at_last(self.again(resid, *hooks, layers=layers), self.last)
