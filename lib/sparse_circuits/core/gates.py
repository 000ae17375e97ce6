"""Gates: the rules that open or close each attention edge.

An attention edge is one query-key pair in one head. Each attention layer of a sparse model has a
gate, which works in four steps:

1. The layer computes its scores as usual, `q.k / sqrt(d_head)`. A key that the query cannot see,
   such as a later token, has the score `HIDDEN`.
2. The gate gives every attention edge a number g, its gate logit. Gates differ in this formula.
3. The attention edge is open where g > 0, and closed elsewhere.
4. The head's output is `gain * (open * softmax(scores)) @ values`. The gain is 1, unless the gate
   learns one. The weights are not renormalised, so those of a query may sum to less than 1.

To add a gate, subclass `TrainedGate` in this file, and give the class a name in `GATES`.

Every exported model carries a copy of this file. So it may import only torch and the standard
library.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

HIDDEN = -1e30  # stands for minus infinity, which would make gradients NaN


class Gate(nn.Module):
    """The gate of one attention layer, for all of its heads. A subclass defines `logits`."""

    # A gate whose `logits` ignores the positions may say so. A model that is exported to
    # transformers then need not keep them in its key-value cache, and gives None for them.
    reads_positions: ClassVar[bool] = True

    def query_term(self, x: Tensor) -> Tensor | None:
        """Return what each token adds to the attention edges that it is the query of, if anything.

        `x` is the attention layer's input after its norm, [..., width]. The term is [..., head].
        """
        return None

    def key_term(self, x: Tensor) -> Tensor | None:
        """Return what each token adds to the attention edges that it is the key of, if anything.

        The shapes are those of `query_term`.
        """
        return None

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the gate logits g, [batch, head, query, key]. This is step 2.

        Args:
            scores: The attention scores, [batch, head, query, key].
            log_p: The log-softmax of `scores` over the keys, plus the query and key terms.
            queries: The position of each query in its text, [batch or 1, query].
            keys: The position of each key in its text, [batch or 1, key].
        """
        raise NotImplementedError

    def amplify(self, pattern: Tensor) -> Tensor:
        """Multiply the gated attention weights, [batch, head, query, key], by the gain."""
        return pattern

    def edge_logits(
        self,
        scores: Tensor,  # [batch, head, query, key]
        query_term: Tensor | None,  # [batch, query, head]
        key_term: Tensor | None,  # [batch, key, head]
        queries: Tensor,  # [batch or 1, query]
        keys: Tensor,  # [batch or 1, key]
    ) -> Tensor:
        """Build `log_p` from the scores and the two terms, and return the gate logits g."""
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
    """A gate that a model can be trained with. Its class attributes tell training what to do.

    Training minimises `loss + multiplier * penalty`, where the penalty grows with the number of
    open attention edges. It adjusts the multiplier as it goes, to reach a target.
    """

    # The default training settings: the `gate_bias`, and a target. The target is a `density`, the
    # share of the causally visible attention edges that stay open, or a `loss_gap`, the nats by
    # which the loss may exceed the dense model's.
    defaults: ClassVar[dict[str, float]]
    # The multiplier starts at this value.
    first_multiplier: ClassVar[float]
    # If true, the loss compares with the dense model's output. If false, with the next token.
    distils: ClassVar[bool]
    # If true, the penalty is a logarithm of the count of open attention edges. If false, it is
    # their share.
    has_log_penalty: ClassVar[bool]
    # If true, training adds logistic noise to g, so that an edge opens with probability sigmoid(g).
    is_noisy: ClassVar[bool]

    def __init__(self, heads: int, width: int, bias: float) -> None:
        """Make the gate of a layer with that many heads, and a residual stream of that width.

        A larger `bias` opens more attention edges.
        """
        super().__init__()
        self.bias = bias

    def extra_repr(self) -> str:
        """Return the settings that are no weights. A model's hash includes this text."""
        return repr(self.bias)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return the parameters, each under the name of the setting that is its learning rate."""
        return {}


class PaperGate(TrainedGate):
    """The gate of the paper by Draye and others: g = score + b.

    The bias b is one fixed number for all heads. The gate has no weights, so the model has to
    close an attention edge by lowering its score.
    """

    defaults: ClassVar = {"gate_bias": 10.0, "loss_gap": 0.1}
    first_multiplier = 3.0
    distils = False
    has_log_penalty = False
    is_noisy = True
    reads_positions = False

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return scores + self.bias


class BudgetGate(TrainedGate):
    """A learned gate: g = |alpha| * (log p + b + u.x_query + v.x_key + c * [key is first]).

    Here p is the edge's attention weight before gating, and x is a token's input to the layer. So
    an attention edge is open where p exceeds a threshold that depends on its two tokens. Each head
    learns its own:

    - b, which sets the threshold: without the other terms, an edge opens where p > exp(-b);
    - u and v, which move the threshold for each query and for each key;
    - c, which moves it for the first token, where heads put attention that they have no use for;
    - alpha, which does not change which edges are open. It only shapes the gradient, since training
      gives the hard gate the gradient of sigmoid(g);
    - a gain, which makes up for the attention weight that closed edges take away.
    """

    defaults: ClassVar = {"gate_bias": 3.0, "density": 0.003}
    first_multiplier = 0.05
    distils = True
    has_log_penalty = True
    is_noisy = False

    def __init__(self, heads: int, width: int, bias: float) -> None:
        super().__init__(heads, width, bias)
        # The shape [head, 1, 1] broadcasts over [batch, head, query, key].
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
        return x.to(self.u.dtype) @ self.u.T  # [..., head]

    def key_term(self, x: Tensor) -> Tensor:
        return x.to(self.v.dtype) @ self.v.T  # [..., head]

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        # `log_p` already holds log p + u.x_query + v.x_key.
        is_first = (keys == 0)[:, None, None, :]  # [batch, 1, 1, key]
        offset = self.b + self.c * is_first  # [batch, head, 1, key]
        return self.alpha.abs() * (log_p + offset)  # a negative alpha would open hidden keys

    def amplify(self, pattern: Tensor) -> Tensor:
        return self.gain * pattern


# These are the gates that can be trained, saved and exported, under the names that users give.
GATES: dict[str, type[TrainedGate]] = {
    "budget": BudgetGate,
    "paper": PaperGate,
}


class ThresholdGate(Gate):
    """A control that needs no training: g = log p - log threshold.

    An attention edge is open where its attention weight p exceeds the threshold.
    """

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def extra_repr(self) -> str:
        return repr(self.threshold)

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return log_p - math.log(self.threshold)


class RandomGate(Gate):
    """A control that needs no training: g is 1 for the chosen attention edges, and else -1.

    The caller chooses at random, once, for each head and pair of positions.
    """

    PERIOD = 128  # the choice repeats beyond this position, which bounds its memory
    chosen: Tensor  # [head, PERIOD, PERIOD], true where an attention edge is open

    def __init__(self, chosen: Tensor) -> None:
        super().__init__()
        self.register_buffer("chosen", chosen)

    def logits(self, scores: Tensor, log_p: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        rows = queries[:, :, None] % self.PERIOD  # [batch, query, 1]
        columns = keys[:, None, :] % self.PERIOD  # [batch, 1, key]
        is_chosen = self.chosen[:, rows, columns].transpose(0, 1)  # [batch, head, query, key]
        is_visible = scores > HIDDEN
        return torch.where(is_chosen & is_visible, 1.0, -1.0)
