"""The search for a small set of attention edges whose explained effect is near 1.

1. Score every attention edge, keep a part of them with the largest absolute scores, and repeat
   until nothing that small fits. Scores depend on what is live, so an attention edge that was
   dropped is still scored, and can come back.
2. Take the smallest set that fitted, and leave out its weakest attention edges one at a time, in
   exact runs. Drop as many of the least missed as can go together, and repeat.

Attention edges that work against the answer are as welcome as any. Without them, a few large ones
would reach 1 by chance, on their way far past it. Each step stops after a fixed amount of work, so
the result does not depend on the machine's speed.
"""

import numpy as np

from .messages import Messages

POINTS = 2  # masks over which a gradient is averaged
MISSES = 3  # rounds in a row without a set that fits, after which the first step ends
WORK = 20  # of the second step: exact runs times their positions, for each attention edge


class Search:
    def __init__(self, messages: Messages, threshold: float) -> None:
        self.messages, self.slack = messages, 1 - threshold + 1e-6
        self.gain = messages.all - messages.none
        self.best = np.arange(len(messages.edges))

    def explained(self, sets: list[np.ndarray]) -> np.ndarray:
        """Of each set, by an exact run. The smallest that fits is remembered."""
        values = (self.messages.metrics(sets) - self.messages.none) / self.gain
        fitting = [s for s, value in zip(sets, values, strict=True) if abs(value - 1) <= self.slack]
        self.best = min([self.best, *fitting], key=len)
        return values

    def run(self) -> np.ndarray:
        scores = self._shrink()
        self._trim(scores)
        return self.best

    def _shrink(self) -> np.ndarray:
        live, strength, misses = self.best, np.zeros(len(self.best)), 0
        while misses < MISSES and len(live) > 1:
            strength = strength / 2 + abs(self.messages.scores(live, POINTS))
            order, before = np.argsort(-strength, kind="stable"), len(self.best)
            shares = [0.15, 0.4] if len(live) > 1000 else [0.65, 0.75, 0.87]
            shares = [0.45, 0.7] if len(live) == len(strength) <= 1000 else shares  # the first cut
            sets = [order[: int(share * len(live))] for share in shares]
            self.explained(sets)
            live, misses = sets[0], misses + 1 if len(self.best) == before else 0
        return strength

    def _trim(self, strength: np.ndarray) -> None:
        trials = max(24, WORK * min(len(self.best), 120) // self.messages.patterns.shape[2])
        while trials > 0:
            live = self.best[np.argsort(strength[self.best], kind="stable")]
            tried = live[: max(8, min(60, trials // 2))]
            whole, *without = self.explained([live, *(live[live != edge] for edge in tried)])
            spare = tried[np.argsort(abs(without - whole), kind="stable")]
            counts = np.unique(np.geomspace(2, max(2, len(spare)), 6).astype(int))
            self.explained([np.setdiff1d(live, spare[:count]) for count in counts])
            trials -= len(tried) + len(counts)
            if len(self.best) == len(live):
                break
