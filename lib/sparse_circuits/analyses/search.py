"""The search for the smallest set of attention edges that holds. It is the same for every model.

A set can give the right output by luck, and a strong search finds such luck. So a set is also run
with a random share of the other attention edges restored. It holds if it fits alone, and in every
such draw. The search has three steps:

1. Learn a score for each attention edge. The top k are live, and each update runs them alone and in
   new draws. k shrinks while they fit, and grows while they do not.
2. Leave out the weakest ones, in exact runs, for as long as the rest fits.
3. Try new draws. Whenever one fails, add the attention edges that mend it. Stop after a long enough
   row of draws with no failure. At worst that is all of them, which is the whole model.

The amount of work follows from the number of attention edges, and never from the machine's speed.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.run import as_array
from ..support.runtime import bar
from .messages import ALONE, AttentionEdges, Restoration

# Takes last states [1, run, width], and whether each run is alone. Is at most 1 where a run fits.
Misfit = Callable[[Tensor, Tensor], Tensor]

SHARES = (0.1, 0.3, 0.5, 0.7)  # of the other attention edges, in the draws of one round
LEARNING_RATE = 1.0  # in the units of the first scores, which are minus the logarithm of a rank
CEILING = 3.0  # a score stays within this much above the cut, so that it can still fall below
RESTLESS = 0.25  # a gradient of either sign raises a score by this share, since that edge matters
AIM = 0.8  # the worst misfit of an update at which k stays as it is


def draws(rng: np.random.Generator, rounds: int = 1) -> list[Restoration]:
    return [Restoration(share, int(rng.integers(2**62))) for share in SHARES * rounds]


def passes_needed(size: int) -> int:
    """Times in a row that eight new draws must fit. A larger set has more rare ways to fail."""
    return min(12, 5 + size // 8)


class Search:
    def __init__(self, edges: AttentionEdges, misfit: Misfit, rng: np.random.Generator) -> None:
        self.edges, self.misfit, self.rng = edges, misfit, rng
        for_each_token = len(edges) / edges.patterns.shape[2]
        self.effort = max(12, round(4 * math.log2(1 + for_each_token)))

    def run(self) -> np.ndarray:
        *_, (live, _) = self.learn()
        return self.mend(self.trim(live))

    def _measure(self, states: Tensor, others: Sequence[Restoration]) -> Tensor:
        return self.misfit(
            states, states.new_tensor([o == ALONE for o in others], dtype=torch.bool)
        )

    def misfits(self, sets: Sequence[np.ndarray], others: Sequence[Restoration]) -> np.ndarray:
        """Of each set in its restoration."""
        return as_array(self._measure(self.edges.states(sets, others), others))

    def _gradient(
        self, live: np.ndarray, others: Sequence[Restoration], floor: Sequence[float] = (0,)
    ) -> tuple[Tensor, np.ndarray]:
        """Of a loss that grows with the misfit, with no mask under `floor`. Also each misfit."""
        rows, found = self.edges.rows([live], [Restoration(1)]), np.zeros(len(others))
        masks = self.edges.masks([live] * len(others), rows, others)
        masks.clamp_(min=masks.new_tensor(floor).view(-1, 1, 1, 1, 1))

        def loss(states: Tensor, part: slice) -> Tensor:
            misfit = self._measure(states, others[part])
            found[part] = as_array(misfit)
            return misfit.relu().square().log1p()

        return self.edges.mask_gradients(masks, rows, loss).float().cpu(), found

    def learn(self, most: int | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each update's live set, strongest first, and its misfits, of which the first is alone.

        With `most`, the set is brought down to that size by halfway, whether it fits or not.
        """
        count = len(self.edges)
        strength = torch.tensor(abs(self.edges.gradients(np.arange(count), 2)))
        scores = -(strength.argsort(descending=True, stable=True).argsort() + 1.0).log()
        mean, square = torch.zeros(2, count)
        size = first = max(1, count / 4)
        failed: list[Restoration] = []
        for step in bar(range(self.effort), "Ranking attention edges", leave=False):
            left = 1 - step / self.effort
            if most is not None:
                size = most * max(1, first / most) ** max(0, 2 * left - 1)
            live = scores.topk(min(count, round(size))).indices
            others = [ALONE, *failed, *draws(self.rng)[len(failed) :]]
            grad, misfits = self._gradient(live.numpy(), others)
            yield live.numpy(), misfits
            failed = [others[1 + misfits[1:].argmax()]] if misfits[1:].max() > 1 else []

            # Adam, but that a gradient far below those of the live set moves a score only a little.
            grad = grad / grad.norm().clamp(min=1e-12)
            mean, square = mean.lerp(grad, 0.3), square.lerp(grad**2, 0.05)
            spread = (square / (1 - 0.95 ** (step + 1))).sqrt()
            change = (RESTLESS * grad.abs() - mean) / (spread + spread[live].median() + 1e-12)
            scores += LEARNING_RATE * min(1, 2 * left + 0.1) * change
            scores = (scores - scores.topk(len(live)).values[-1]).clamp(max=CEILING)
            excess = np.clip(math.log(max(misfits.max(), 1e-3) / AIM), -1, 0.5)
            size = min(count, max(1, size * math.exp((0.4 * left + 0.05) * excess)))

    def trim(self, live: np.ndarray) -> np.ndarray:
        """`live` without those of its weakest that it can spare."""
        weakest = live[:0:-1][: 2 * self.effort]
        if not len(weakest):
            return live
        alone = self.misfits([live[live != edge] for edge in weakest], [ALONE] * len(weakest))
        spare, chunk = weakest[alone <= 1], max(1, len(live) // 8)
        for _ in bar(range(self.effort // 2), "Trimming and testing", leave=False):
            if not len(spare):
                continue  # so that the bar ends
            rest, others = live[~np.isin(live, spare[:chunk])], [ALONE, *draws(self.rng)]
            if self.misfits([rest] * len(others), others).max() <= AIM:
                live, spare = rest, spare[chunk:]
            elif chunk == 1:
                spare = spare[1:]
            else:
                chunk //= 2
        return live

    def mend(self, live: np.ndarray) -> np.ndarray:
        """`live`, with what it lacks to hold."""
        passed = failures = 0
        while passed < passes_needed(len(live)) and len(live) < len(self.edges):
            others = [*[ALONE] * (passed == 0), *draws(self.rng, 2)]
            misfits = self.misfits([live] * len(others), others)
            if misfits.max() <= 1:
                passed += 1
                continue
            passed, failures = 0, failures + 1
            haste = 2 ** (max(0, failures - self.effort) // 3)  # so that every search ends
            fewest = haste * max(1, len(live) // 50)
            live = self._mended(live, others[misfits.argmax()], fewest)
        return live

    def _mended(self, live: np.ndarray, failed: Restoration, fewest: int) -> np.ndarray:
        """`live`, with the few that help most on the way from the failed run to the whole model."""
        grad, _ = self._gradient(live, [failed] * 2, floor=(0, 0.5))
        rows = self.edges.rows([live], [Restoration(1)])
        was_live = self.edges.masks([live], rows, [failed]).flatten()[self.edges.edges].cpu() > 0
        order = grad.masked_fill(was_live, torch.inf).argsort(stable=True).numpy()
        order = order[~np.isin(order, live)]
        sets = [np.append(live, order[: fewest * 2**doubling]) for doubling in range(4)]
        misfits = self.misfits(sets, [failed] * len(sets))
        return sets[int(np.argmax(misfits <= max(AIM, misfits.min())))]
