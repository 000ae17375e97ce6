"""The search for a *trace*: a small set of attention edges that is enough for a prediction.

An *attention edge* is one position reading another through one head. We run the model with only a
set of them *live*. The run's *misfit* is its distance from the whole model's result, in units of
the distance that is allowed. So a run *fits* if its misfit is at most 1.

A set can fit by luck, and a strong search finds such luck. So a set is also run in *restorations*,
each of which makes a random share of the other attention edges live too. The set *holds* if it fits
alone, and in many restorations in a row. The search has three steps:

1. `learn` a score for each attention edge by gradient descent. The top k are live. k shrinks while
   they fit, and grows while they do not.
2. `trim` the weakest ones away, for as long as the rest still fits.
3. `mend` the set: try new restorations, and whenever one fails, add the attention edges that help
   most. At worst that adds all of them, which is the whole model.

The search is the same for every model. How long it works depends on the number of attention edges,
and never on the speed of the machine.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .attention_edges import ALONE, AttentionEdges, Restoration
from .run import as_array

# Takes the last states [1, run, width] of some runs, and whether each run is of a set alone [run].
Misfit = Callable[[Tensor, Tensor], Tensor]

SHARES = (0.1, 0.3, 0.5, 0.7)  # of the other attention edges, in the restorations of one round
AIM = 0.8  # the misfit that the search aims for, which leaves a margin for unseen restorations

# The *effort* is the number of updates in step 1. It grows with the number of attention
# edges that one position has.
LEAST_EFFORT = 12
EFFORT_PER_DOUBLING = 4

# Step 1. Scores start at minus the logarithm of a rank, and all sizes below are in those units.
FIRST_POINTS = 2  # gradients that are averaged for the first ranking
FIRST_SHARE = 1 / 4  # of all attention edges, which are live at first
LEARNING_RATE = 1.0
LAST_RATE = 0.1  # the rate falls over the second half of the updates, to this share
MEAN_DECAY, SQUARE_DECAY = 0.7, 0.95  # Adam's two betas
# An attention edge with a large gradient of either sign changes the result, and a restoration that
# happens to include it may fail. So this share of the gradient's size is added in its favour.
RESTLESS = 0.25
CEILING = 3.0  # no score is further above the cut, so that it can still fall below
RESIZE_RATE, LAST_RESIZE_RATE = 0.4, 0.05  # log k moves by this much times log(misfit / AIM),
FASTEST_SHRINK, FASTEST_GROWTH = -1.0, 0.5  # with that logarithm kept between these two

# Step 2.
FIRST_CUT = 8  # it first tries to cut one attention edge in this many

# Step 3.
FEWEST_PASSES, MOST_PASSES = 5, 12  # pairs of rounds that must pass in a row
EDGES_PER_PASS = 8  # a larger set has more rare ways to fail, and so needs more passes
EDGES_PER_ADDED = 50  # a repair adds at least one attention edge for every 50 in the set
REPAIR_SIZES = (1, 2, 4, 8)  # multiples of that least number, which one repair tries
FAILURES_PER_DOUBLING = 3  # once failures outnumber the effort, repairs grow, so that it ends


def draws(rng: np.random.Generator, rounds: int = 1) -> list[Restoration]:
    """Draw new restorations: one of each share in each round."""
    return [Restoration(share, int(rng.integers(2**62))) for share in SHARES * rounds]


class Scores:
    """A score for each attention edge, and the Adam optimiser that moves them."""

    def __init__(self, strength: Tensor) -> None:
        ranks = strength.argsort(descending=True, stable=True).argsort() + 1.0
        self.values = -ranks.log()
        self.mean, self.square = torch.zeros(2, len(strength))
        self.updates = 0

    def top(self, k: int) -> Tensor:
        """Return the indices of the k highest scores, the highest first."""
        return self.values.topk(k).indices

    def update(self, grad: Tensor, live: Tensor, rate: float) -> None:
        """Take one step, given the loss's gradient for the mask in which `live` were live."""
        self.updates += 1
        grad = grad / grad.norm().clamp(min=1e-12)
        self.mean = self.mean.lerp(grad, 1 - MEAN_DECAY)
        self.square = self.square.lerp(grad**2, 1 - SQUARE_DECAY)
        spread = (self.square / (1 - SQUARE_DECAY**self.updates)).sqrt()

        # Plain Adam would move every score equally fast. Adding the live set's typical gradient
        # to the divisor keeps the thousands of attention edges with tiny gradients in place.
        divisor = spread + spread[live].median() + 1e-12
        self.values += rate * (RESTLESS * grad.abs() - self.mean) / divisor

        # Measure the scores from the cut between the live ones and the rest.
        cut = self.values.topk(len(live)).values[-1]
        self.values = (self.values - cut).clamp(max=CEILING)


class Search:
    """One seeded search. A set of attention edges is an array of indices, the strongest first."""

    def __init__(self, edges: AttentionEdges, misfit: Misfit, rng: np.random.Generator) -> None:
        self.edges, self.misfit, self.rng, self.host = edges, misfit, rng, edges.prompt.host
        per_position = len(edges) / len(edges.all_rows)
        self.effort = max(LEAST_EFFORT, round(EFFORT_PER_DOUBLING * math.log2(1 + per_position)))

    def run(self) -> np.ndarray:
        """Take the three steps, and return a set that holds."""
        *_, (live, _) = self.learn()
        return self.mend(self.trim(live))

    def learn(self, most: int | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Step 1. Yield each update's live set and its misfits, first alone and then restored.

        `most` serves a control that must not use more attention edges than a real trace. With it,
        k ignores the misfit. It falls geometrically to `most` by halfway, and stays there.
        """
        count = len(self.edges)
        strength = abs(self.edges.integrated_gradients(np.arange(count), FIRST_POINTS))
        scores = Scores(torch.tensor(strength))
        size = first_size = max(1, FIRST_SHARE * count)
        retried: list[Restoration] = []

        for update in self.host.progress(range(self.effort), "Ranking attention edges"):
            left = 1 - update / self.effort  # falls from 1 towards 0
            if most is not None:
                size = most * max(1, first_size / most) ** max(0, 2 * left - 1)

            # Run the top k alone and in one round of restorations.
            live = scores.top(min(count, round(size)))
            restorations = [ALONE, *retried, *draws(self.rng)[len(retried) :]]
            grad, misfits = self._gradient(live.numpy(), restorations)
            yield live.numpy(), misfits

            # If a restoration failed, the worst one is tried again in the next update.
            worst = 1 + misfits[1:].argmax()
            retried = [restorations[worst]] if misfits[worst] > 1 else []

            # Move the scores, and then k.
            scores.update(grad, live, LEARNING_RATE * min(1, 2 * left + LAST_RATE))
            excess = math.log(max(misfits.max(), 1e-3) / AIM)
            excess = min(FASTEST_GROWTH, max(FASTEST_SHRINK, excess))
            size *= math.exp((RESIZE_RATE * left + LAST_RESIZE_RATE) * excess)
            size = min(count, max(1, size))

    def trim(self, live: np.ndarray) -> np.ndarray:
        """Step 2. Return `live` without those of its weakest attention edges that it can spare."""
        # Of the weakest, find those that the set fits without, taken one at a time.
        weakest = live[1:][::-1][: 2 * self.effort]
        if not len(weakest):
            return live
        alone = self.misfits([live[live != edge] for edge in weakest], [ALONE] * len(weakest))
        spare = weakest[alone <= 1]

        # Try to cut several at once. After a failure try half as many, or else keep that one.
        cut = max(1, len(live) // FIRST_CUT)
        for _ in self.host.progress(range(self.effort // 2), "Trimming"):
            if not len(spare):
                break
            rest = live[~np.isin(live, spare[:cut])]
            restorations = [ALONE, *draws(self.rng)]
            if self.misfits([rest] * len(restorations), restorations).max() <= AIM:
                live, spare = rest, spare[cut:]
            elif cut == 1:
                spare = spare[1:]
            else:
                cut //= 2
        return live

    def mend(self, live: np.ndarray, most_passes: int = MOST_PASSES) -> np.ndarray:
        """Step 3. Add attention edges until the set passes enough restorations in a row."""
        passes = failures = 0
        while len(live) < len(self.edges):
            if passes >= min(most_passes, FEWEST_PASSES + len(live) // EDGES_PER_PASS):
                break
            restorations = draws(self.rng, rounds=2)
            if passes == 0:  # this set has not yet been run alone
                restorations.insert(0, ALONE)
            misfits = self.misfits([live] * len(restorations), restorations)
            if misfits.max() <= 1:
                passes += 1
                continue

            passes, failures = 0, failures + 1
            haste = 2 ** (max(0, failures - self.effort) // FAILURES_PER_DOUBLING)
            fewest = haste * max(1, len(live) // EDGES_PER_ADDED)
            live = self._repaired(live, restorations[misfits.argmax()], fewest)
        return live

    def _repaired(self, live: np.ndarray, failed: Restoration, fewest: int) -> np.ndarray:
        """Return `live` with at least `fewest` more: those that help most in the `failed` run."""
        # Rank the attention edges that were not live, by two gradients: in the failed run, and
        # halfway from there to the whole model.
        grad, _ = self._gradient(live, [failed, failed], floors=(0, 0.5))
        mask = self.edges.masks([live], self.edges.all_rows, [failed])
        was_live = mask.flatten()[self.edges.candidates].cpu() > 0
        order = grad.masked_fill(was_live, torch.inf).argsort(stable=True).numpy()
        order = order[~np.isin(order, live)]

        # Take the smallest addition that reaches the aim, or else the one that comes nearest.
        sets = [np.append(live, order[: fewest * multiple]) for multiple in REPAIR_SIZES]
        misfits = self.misfits(sets, [failed] * len(sets))
        return sets[int(np.argmax(misfits <= max(AIM, misfits.min())))]

    def misfits(
        self, sets: Sequence[np.ndarray], restorations: Sequence[Restoration]
    ) -> np.ndarray:
        """Return the misfit of each set, with the attention edges of its restoration live too."""
        return as_array(self._misfits_of(self.edges.states(sets, restorations), restorations))

    def _misfits_of(self, states: Tensor, restorations: Sequence[Restoration]) -> Tensor:
        is_alone = [restoration == ALONE for restoration in restorations]
        return self.misfit(states, states.new_tensor(is_alone, dtype=torch.bool))

    def _gradient(
        self, live: np.ndarray, restorations: Sequence[Restoration], floors: Sequence[float] = (0,)
    ) -> tuple[Tensor, np.ndarray]:
        """Run `live` in each restoration. Return the loss's gradient for the mask, and the misfits.

        In each run, an attention edge that is not live gets that run's floor as its mask.
        """
        rows, misfits = self.edges.all_rows, np.zeros(len(restorations))
        masks = self.edges.masks([live] * len(restorations), rows, restorations)
        masks.clamp_(min=masks.new_tensor(floors).view(-1, 1, 1, 1, 1))

        def loss(states: Tensor, batch: slice) -> Tensor:
            misfit = self._misfits_of(states, restorations[batch])
            misfits[batch] = as_array(misfit)
            # The logarithm keeps one very bad run from drowning out the others.
            return misfit.relu().square().log1p()

        return self.edges.mask_gradients(masks, rows, loss).float().cpu(), misfits
