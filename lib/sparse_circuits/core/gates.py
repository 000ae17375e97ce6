"""Gates: the rules that open or close each attention edge.

A gate gives every query-key pair a logit g. The attention edge is open where g > 0, and the
head's output is `gain * (open * softmax(scores)) @ values`, not renormalised.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

HIDDEN = -1e30  # the score of a key that a query cannot see; finite, so that gradients stay so


class Gate(nn.Module):
    reads_positions: ClassVar[bool] = True  # if false, `logits` may be given None for `keys`

    def query_term(self, x: Tensor) -> Tensor | None:
        """What the normalised input adds to the logits of its query: [..., head]."""
        return None

    def key_term(self, x: Tensor) -> Tensor | None:
        """What the normalised input adds to the logits of its key: [..., head]."""
        return None

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """g, [batch, head, query, key]. `queries` and `keys` are positions, [batch, pos].

        `log_p` is the log-softmax of `scores`, plus the query and key terms.
        """
        raise NotImplementedError

    def amplify(self, pattern: Tensor) -> Tensor:
        return pattern

    def edge_logits(
        self,
        scores: Tensor,  # [batch, head, query, key]
        query_term: Tensor | None,  # [batch, query, head]
        key_term: Tensor | None,  # [batch, key, head]
        queries: Tensor,  # [batch, query]
        keys: Tensor,  # [batch, key]
    ) -> Tensor:
        """Return g, [batch, head, query, key], from the scores and this gate's own terms."""
        log_p = scores.log_softmax(-1)
        if query_term is not None:
            log_p = log_p + query_term.mT[..., :, None]
        if key_term is not None:
            log_p = log_p + key_term.mT[..., None, :]
        return self.logits(scores, log_p, queries, keys)

    def forward(
        self,
        scores: Tensor,
        query_term: Tensor | None,
        key_term: Tensor | None,
        queries: Tensor,
        keys: Tensor,
    ) -> Tensor:
        """Return 1 for an open attention edge and 0 for a closed one: [batch, head, query, key]."""
        gate_logits = self.edge_logits(scores, query_term, key_term, queries, keys)
        return (gate_logits > 0).to(scores.dtype)


class TrainedGate(Gate):
    """A gate that `sparsify` can train. The class says how."""

    defaults: ClassVar[dict[str, float]]  # of the recipe
    first_multiplier: ClassVar[float]  # of the penalty, whose scale differs between gates
    distils: ClassVar[bool]  # it fits the dense model's output, and not the next token
    has_log_penalty: ClassVar[bool]  # on the count of open attention edges, and not on their share
    is_noisy: ClassVar[bool]  # training adds logistic noise to its logits

    def __init__(self, heads: int, width: int, bias: float) -> None:
        super().__init__()
        self.bias = bias

    def extra_repr(self) -> str:
        return repr(self.bias)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Its parameters, by the setting of the recipe that is their learning rate."""
        return {}


class PaperGate(TrainedGate):
    """g = score + b, with one fixed b (Draye and others)."""

    defaults: ClassVar = {"gate_bias": 10.0, "loss_gap": 0.1}
    first_multiplier, distils, has_log_penalty, is_noisy = 3.0, False, False, True
    reads_positions = False

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return scores + self.bias


class BudgetGate(TrainedGate):
    """g = alpha * (log p + b + u.x_query + v.x_key + c * [key is first]), learned per head."""

    defaults: ClassVar = {"gate_bias": 3.0, "density": 0.003}
    first_multiplier, distils, has_log_penalty, is_noisy = 0.05, True, True, False

    def __init__(self, heads: int, width: int, bias: float) -> None:
        super().__init__(heads, width, bias)
        self.alpha = nn.Parameter(torch.full((heads, 1, 1), 2.0))
        self.b = nn.Parameter(torch.full((heads, 1, 1), bias))
        self.c = nn.Parameter(torch.zeros(heads, 1, 1))
        self.gain = nn.Parameter(torch.ones(heads, 1, 1))
        self.u = nn.Parameter(torch.zeros(heads, width))
        self.v = nn.Parameter(torch.zeros(heads, width))

    def extra_repr(self) -> str:
        return ""  # the bias is only where b starts

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        scalars = [self.alpha, self.b, self.c, self.gain]
        return {"scalar_rate": scalars, "vector_rate": [self.u, self.v]}

    def query_term(self, x: Tensor) -> Tensor:
        return x.to(self.u.dtype) @ self.u.T

    def key_term(self, x: Tensor) -> Tensor:
        return x.to(self.v.dtype) @ self.v.T

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        offset = self.b + self.c * (keys == 0)[:, None, None, :]
        return self.alpha.abs() * (log_p + offset)  # a negative alpha would open hidden keys

    def amplify(self, pattern: Tensor) -> Tensor:
        return self.gain * pattern


GATES: dict[str, type[TrainedGate]] = {"budget": BudgetGate, "paper": PaperGate}


class ThresholdGate(Gate):
    """A control without training: open where the attention weight exceeds a threshold."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def extra_repr(self) -> str:
        return repr(self.threshold)

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return log_p - math.log(self.threshold)


class RandomGate(Gate):
    """A control without training: a fixed random choice for each head and pair of positions."""

    PERIOD = 128  # the mask repeats beyond this position, which bounds its memory
    chosen: Tensor

    def __init__(self, chosen: Tensor) -> None:
        super().__init__()
        self.register_buffer("chosen", chosen)  # [head, PERIOD, PERIOD]

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        chosen = self.chosen[:, queries[:, :, None] % self.PERIOD, keys[:, None, :] % self.PERIOD]
        return torch.where(chosen.transpose(0, 1) & (scores > HIDDEN), 1.0, -1.0)
