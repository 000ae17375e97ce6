"""What a set of attention edges has to achieve, in order to count as the trace of a prediction.

An *attention edge* is one query-key pair of one head. One that is *live* works as usual, and any
other sends its mean message, its weight times its value, over copies of the prompt in which some
tokens were replaced. A set is run *alone* if no other attention edge is live.

Let m be a metric of the prediction with only the set live, m_0 with none, and m_all with all. The
metric is a task's own, or an answer's log probability, or minus the KL divergence from the whole
model's prediction.

1. The set *explains* (m - m_0) / (m_all - m_0). That must be within `1 - threshold` of 1.
2. With a `tolerance`, m must also be within that much of m_all. This matters where m_0 is many nats
   away, since a tenth of that distance is still a very different prediction.
3. If the metric is the KL divergence, the set must also keep the whole model's top token.
4. A *restoration* makes a random 10% to 70% of the other attention edges live too. Such a mixture
   is noisy, so there the margins of rules 1 and 2 are doubled, and rule 3 does not apply.

The set's *stability* is the lowest value of 1 - |1 - explained|, over eight restorations that the
search for it never saw.
"""

import numpy as np
import torch
from torch import Tensor

from .attention_edges import ALONE, AttentionEdges
from .network import Network
from .search import FIRST_POINTS, Search, draws

SEARCHING, JUDGING = 0, 1  # two streams of random numbers for each seed, which never meet
JUDGING_ROUNDS = 2  # of four restorations each
ROUNDING = 1e-6  # the margin that is left even at a threshold of 1
SAFE_LEAD = 0.25  # in logits
HARMLESS_MISFIT = 0.1  # that rounding alone may cause, with every attention edge live
SKETCH_SIZES = (3, 6, 12, 24)


def lead_misfit(logits: Tensor, token: int) -> Tensor:
    """Return for each run a number that is at most 1 exactly where `token` is the top one.

    Near a tie it is steep, so that a search feels a close race: it goes from 0 to 2 as the token
    goes from leading by `SAFE_LEAD` to trailing by as much. Beyond, it rises by 1 for each logit.
    """
    rivals = logits.index_fill(1, logits.new_tensor([token], dtype=torch.long), -torch.inf)
    behind = rivals.amax(-1) - logits[:, token]
    return 1 + behind + (1 / SAFE_LEAD - 1) * behind.clamp(max=SAFE_LEAD)


class Goal:
    """The rules above, for one prompt's `edges`. `keeps_top` turns rule 3 on."""

    def __init__(
        self,
        edges: AttentionEdges,
        threshold: float = 0.9,
        tolerance: float | None = None,
        keeps_top: bool = False,
    ) -> None:
        self.edges, self.keeps_top = edges, keeps_top
        self.gain = edges.all - edges.none
        self.logits = edges.network.unembed(edges.prompt.state)  # [vocab], of the whole model
        self.margin = (1 - threshold + ROUNDING) * abs(self.gain)  # in the metric's units
        if tolerance is not None:
            self.margin = min(self.margin, tolerance)

    def explained(self, states: Tensor) -> Tensor:
        """Return what each run explains, given their last states [1, run, width]."""
        return (self.edges.judge.score(states)[0] - self.edges.none) / self.gain

    def misfit(self, states: Tensor, is_alone: Tensor) -> Tensor:
        """Return each run's distance from the whole model, where 1 is the most that is allowed."""
        judge, margins = self.edges.judge, torch.where(is_alone, self.margin, 2 * self.margin)
        if not self.keeps_top:
            return (judge.score(states)[0] - self.edges.all).abs() / margins

        # Here the metric is minus the KL divergence, so m_all is 0.
        logits = self.edges.network.unembed(states[0])  # once, for both rules
        misfit = -judge.metric.score(judge.pairs[0], logits, self.logits) / margins
        # Penalise a run only if another token has overtaken the top one. A narrow lead is fine,
        # since the whole model's may be narrow too.
        lead = lead_misfit(logits, int(self.logits.argmax()))
        return torch.where(is_alone & (lead > 1), misfit.maximum(lead), misfit)

    def search(self, seed: int, rounded: Network | None = None) -> np.ndarray:
        """Return a small set that meets this goal.

        `rounded` is a faster and less exact copy of the network. If its rounding is harmless on
        this prompt, it does the search. The set must then pass a last check in the exact network,
        and gains attention edges until it does.
        """
        rng = np.random.default_rng([seed, SEARCHING])
        exact = Search(self.edges, self.misfit, rng)
        if rounded is not None:
            quick = Search(self.edges.run_by(rounded), self.misfit, rng)
            (of_rounding,) = quick.misfits([np.arange(len(self.edges))], [ALONE])
            if of_rounding <= HARMLESS_MISFIT:
                return exact.mend(quick.run(), most_passes=1)
        return exact.run()

    def sketch(self) -> np.ndarray:
        """Return a few strong attention edges at once, with no search. They may miss this goal."""
        every = np.arange(len(self.edges))
        order = np.argsort(-self.edges.integrated_gradients(every, FIRST_POINTS) / self.gain)
        sets = [order[:size] for size in SKETCH_SIZES]
        is_alone = torch.ones(len(sets), dtype=torch.bool, device=self.logits.device)
        misfits = self.misfit(self.edges.states(sets), is_alone)
        # Take the smallest set that fits, or else the one that comes nearest.
        return sets[int(misfits.clamp(min=1).argmin())]

    def stability(self, live: np.ndarray, seed: int) -> float:
        """Return the stability of the set `live`."""
        unseen = draws(np.random.default_rng([seed, JUDGING]), JUDGING_ROUNDS)
        explained = self.explained(self.edges.states([live] * len(unseen), unseen))
        return float(1 - (1 - explained).abs().max())
