"""The sweep: how much of a behaviour is left when only the top k parts of a model are kept?

A *part* is a head, an attention edge (one query-key pair of a head), or a circuit edge (the
connection from one head or MLP to a later one). A part is *live* if it works as usual. Otherwise it
is *ablated*: its output is replaced, for example by its output on a corrupt prompt.

1. Put the parts in an order, the most important first. How is up to the caller.
2. Let m_k be the metric, such as a logit difference, with only the first k parts live.
3. The *explained effect* is mean(m_k - m_0) / mean(m_all - m_0), with means over prompts. It is 0
   for no parts and 1 for all. In between, it is never clipped or smoothed.
4. If there are too many parts to try every k, try a geometric grid. Then add sizes wherever the
   curve crosses the threshold of interest, until each crossing is located well enough.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .counts import loose_crossings
from .metrics import Judge
from .run import as_array

Sets = Sequence[np.ndarray]  # each array holds the indices of the parts that are live in one run
RUNS_AT_ONCE = 256  # whose logits are held in memory together
NO_EFFECT = 1e-5  # a smaller change in a metric is taken for rounding


class Parts:
    """The parts of one kind, in a model that has been run on some pairs of prompts.

    A subclass says how many there are, and how to run the model with only some of them live.
    """

    judge: Judge  # computes the metric from the final state at each prompt's last position

    def __len__(self) -> int:
        raise NotImplementedError

    def states(self, sets: Sets) -> Tensor:
        """Run the model with only each set live, and return the last states [pair, set, width]."""
        raise NotImplementedError

    def metrics(self, sets: Sets) -> np.ndarray:
        """Return the metric [pair, set] with only each set live."""
        batches = self.states(sets).split(RUNS_AT_ONCE, 1)
        return as_array(torch.cat([self.judge.score(batch) for batch in batches], 1))

    def effects(self, chosen: np.ndarray, live: np.ndarray | None = None) -> np.ndarray:
        """Return how the first pair's metric changes when each of `chosen` alone is ablated.

        The run that it is compared with has the parts `live`, by default all.
        """
        live = np.arange(len(self)) if live is None else live
        # That run goes into the same batch as the others, so that it shares their rounding.
        whole, *without = self.metrics([live, *(live[live != part] for part in chosen)])[0]
        return np.array(without) - whole

    def top(self, order: np.ndarray, k: int) -> tuple[np.ndarray, int]:
        """Return the live set for the first `k` parts of `order`, and its *size*.

        The size is usually k. But circuit edges that lead nowhere are dropped, and not counted.
        """
        return order[:k], k

    def active(self) -> int:
        """Return how many parts the ablation changes at all."""
        return len(self)


class Kept(NamedTuple):
    """Runs with the top k parts live, for several k. Both fields are [pair, k]."""

    metrics: np.ndarray
    sizes: np.ndarray


def keep_top(parts: Parts, order: np.ndarray, ks: np.ndarray) -> Kept:
    """Measure m_k for each of `ks`, where `order` lists the parts from the most important on."""
    sets, sizes = zip(*(parts.top(order, int(k)) for k in ks), strict=True)
    # Each set contains the one before, so sets of equal length are equal. Run each only once.
    lengths = [len(live) for live in sets]
    _, distinct, which = np.unique(lengths, return_index=True, return_inverse=True)
    metrics = parts.metrics([sets[index] for index in distinct])[:, which]
    return Kept(metrics, np.tile(sizes, (len(metrics), 1)))


def explained(metrics: np.ndarray, none: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Rescale `metrics` [pair, set] so that their mean over pairs is the explained effect.

    `none` and `whole` [pair] are m_0 and m_all. If there is no effect to explain, it is all NaN.
    """
    gain = (whole - none).mean()
    return (metrics - none[:, None]) / (gain if abs(gain) >= NO_EFFECT else np.nan)


class Resolution(NamedTuple):
    """How finely a sweep locates the places where its curve crosses the threshold."""

    points: int  # values of k that each round spreads over a crossing, its two ends among them
    within: float  # it is located if the k after it is at most (1 + within) times the k before


class Sweep(NamedTuple):
    """An explained-effect curve."""

    sizes: np.ndarray  # [point]: its x axis, the mean size of the live sets, rounded up
    ks: np.ndarray  # [point]: how many parts of the order were taken to get that size
    values: np.ndarray  # [pair, point]: their mean over pairs is the explained effect
    gains: np.ndarray  # [pair]: m_all - m_0


def geometric(most: int, points: int) -> np.ndarray:
    """Return 0, and then about `points` whole numbers that grow geometrically from 1 to `most`."""
    return np.union1d([0], np.geomspace(1, max(1, most), points).round().astype(int))


def sweep(
    measure: Callable[[np.ndarray], Kept],
    most: int,
    grid: int | None = None,
    threshold: float = 0.9,
    resolution: Resolution = Resolution(points=10, within=0.0),  # noqa: B008
) -> Sweep:
    """Return the curve for k from 0 to `most`: at every k, or from a `grid` of about that many.

    `measure(ks)` calls `keep_top` on every pair. It is an argument so that the caller can cache it.
    """
    # Measure the first sizes. They include 0 and `most`, which give m_0 and m_all.
    ks = np.arange(most + 1) if grid is None else geometric(most, grid)
    metrics, sizes = measure(ks)
    none, whole = metrics[:, 0], metrics[:, -1]

    # Add sizes inside each crossing that is not yet located, until there is none.
    while True:
        curve = explained(metrics, none, whole).mean(0)
        loose = loose_crossings(ks, curve, threshold, resolution.within)
        if not len(loose):
            break
        spread = np.linspace(ks[loose], ks[loose + 1], resolution.points).round().astype(int)
        new_ks = np.setdiff1d(spread, ks)
        new = measure(new_ks)
        ks, in_order = np.unique(np.append(ks, new_ks), return_index=True)
        metrics = np.hstack([metrics, new.metrics])[:, in_order]
        sizes = np.hstack([sizes, new.sizes])[:, in_order]

    # Several k may give one size, and become one point. It takes the metric of the largest, so that
    # the curve ends at m_all. With one order for all pairs, they all give the very same live set.
    x, first = np.unique(np.ceil(sizes.mean(0)).astype(int), return_index=True)
    last = np.append(first[1:], len(ks)) - 1
    return Sweep(x, ks[first], explained(metrics, none, whole)[:, last], whole - none)
