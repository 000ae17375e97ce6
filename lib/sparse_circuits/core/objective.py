"""The loss that trains a model to use few attention edges, and the controller that weighs it.

An attention edge is one query-key pair in one head. A gate gives each a logit g, and opens it
where g > 0. The sparse model is the student, and the dense model is its teacher. A training step
does this:

1. Run the student with hard gates. A hard gate has no gradient, so it takes that of sigmoid(g).
   A noisy gate adds logistic noise to g first.
2. Take the fit, which is the mean error of the predictions. A gate that distils uses
   KL(teacher || student). Any other uses the cross-entropy on the next token.
3. Measure what the controller needs: the density, which is the share of attention edges that are
   open, and the loss gap, which is the student's cross-entropy minus the teacher's.
4. Add sigmoid(g) up over all attention edges, to get the expected number of open ones. A row's
   first tokens are early, and the rest are late. Late tokens count `late_weight` times.
5. Take the gradient of `fit + multiplier * penalty`. The gate's class chooses the penalty: the
   logarithm of that expected number, or its share of all attention edges.
6. Move the multiplier, so that the density follows a schedule or the loss gap stays at a target.
   Move the late weight, so that late tokens keep to a budget of their own.

Draye and others (2025) minimise `share of open attention edges + L * cross-entropy`. Divided by L,
that is step 5 with a multiplier of 1 / L.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Layout, soft_gradients
from .gates import TrainedGate
from .network import Network

EMPHASIS_FLOOR = 0.05  # nats added to each token's error, so that easy tokens keep some weight
NOISE_MARGIN = 1e-7  # keeps uniform draws away from 0 and 1, whose logits are infinite
FEWEST_EXPECTED = 1e-6  # keeps the gradient of the logarithm finite when every gate is closed

# Given a layer and its gate logits, this returns uniform draws in the shape of those logits.
Draws = Callable[[int, Tensor], Tensor]


class Batch(NamedTuple):
    """One step's rows. Rows of running text come first, and then any rows of rehearsal.

    A rehearsal row holds several short sentences end to end, which practise a skill.
    """

    ids: Tensor  # [row, pos], padded at the end
    positions: Tensor  # [row, pos]; 0 at the start of each text or sentence, and in the padding
    weights: Tensor  # [row, pos], of each position's error; 1 in running text, and 0 in padding
    teacher: Tensor  # [row, pos, width], the dense model's final hidden states
    # To save time, the loss covers the commonest tokens and a random sample of the rest. Each
    # sampled token stands for many that were left out.
    columns: Tensor  # [column], the sorted ids of the part of the vocabulary that the loss covers
    offsets: Tensor  # [column], the logarithm of how many tokens each column stands for


@dataclass(frozen=True)
class Loss:
    """The settings of the loss, which are the same in every step."""

    gate: type[TrainedGate]
    heads: int  # over all layers
    lengths: Sequence[int]  # of each row of a batch
    text_rows: int  # how many of those rows hold running text
    early: int  # how many tokens at the start of a row are early
    emphasis: float  # A token's error is weighted by its own size, to this power.


class Pressure(NamedTuple):
    """How hard one step pushes towards sparsity. The controller sets both numbers."""

    multiplier: float
    late_weight: float


class Terms(NamedTuple):
    """What some rows add to the whole batch's numbers. Each is a scalar, and they add up."""

    fit: Tensor
    density: Tensor
    loss_gap: Tensor
    early_edges: Tensor
    late_edges: Tensor
    expected_edges: Tensor


class Reading(NamedTuple):
    """What one step measured. All but the fit leave the rehearsal rows out."""

    fit: float
    density: float  # among the early tokens
    loss_gap: float  # in nats
    early_edges: float  # open attention edges for each early token
    late_edges: float  # the same for each late token, or 0 if there are none


class StudentRun(NamedTuple):
    """The student's output, and each query's attention edges over all layers and heads."""

    states: Tensor  # [row, pos, width], the final hidden states
    opened: Tensor  # [row, pos], the count of g > 0, before any noise
    expected: Tensor  # [row, pos], the sum of sigmoid(g), before any noise


def run_student(student: Network, ids: Tensor, layout: Layout, draws: Draws | None) -> StudentRun:
    """Step 1: run `ids` [row, pos] with hard gates, which are noisy if `draws` is given."""
    opened: dict[int, Tensor] = {}  # by layer, [row, pos]
    expected: dict[int, Tensor] = {}  # by layer, [row, pos]

    def count(layer: int, logits: Tensor) -> Tensor:  # [row, head, query, key]
        opened[layer] = (logits > 0).sum((1, 3))
        if draws is None:
            expected[layer] = logits.detach().sigmoid().sum((1, 3))
            return logits
        expected[layer] = logits.sigmoid().sum((1, 3))
        return logits + draws(layer, logits).logit(eps=NOISE_MARGIN)

    def borrow_gradient(layer: int, is_open: Tensor) -> None:  # [row, head, query, key]
        # Without noise, `is_open` already has the gradient of sigmoid(g), which `expected` needs.
        # `total - total.detach()` is 0 and has that gradient. This spares a second sigmoid.
        if draws is None:
            total = is_open.sum((1, 3))
            expected[layer] = expected[layer] + (total - total.detach())

    # Hooks run in this order. Those of `soft_gradients` give each gate the gradient of sigmoid(g).
    states = student.hidden(
        ids, {"gate_logits": count}, soft_gradients(), {"open": borrow_gradient}, layout=layout
    )
    zero = torch.zeros_like(ids)
    return StudentRun(states, sum(opened.values(), zero), sum(expected.values(), zero))


def _terms_of_one_length(
    student: Network, loss: Loss, batch: Batch, rows: Tensor, late_weight: float, draws: Draws
) -> Terms:
    """Steps 1 to 4, for the `rows` of the batch, which all have one length."""
    length = loss.lengths[int(rows[0])]
    ids = batch.ids[rows, :length]  # [row, pos]
    positions = batch.positions[rows, :length]  # [row, pos]
    weights = batch.weights[rows, :length]  # [row, pos]

    # Step 1. A token sees only the earlier tokens of its own text or sentence.
    run = run_student(student, ids, Layout.joined(positions), draws if loss.gate.is_noisy else None)

    # Step 2. Both models share the unembedding, which is never trained.
    def log_probs(states: Tensor) -> Tensor:  # [row, pos, column]
        return (student.unembed(states, batch.columns) + batch.offsets).log_softmax(-1)

    sparse, dense = log_probs(run.states), log_probs(batch.teacher[rows, :length])
    has_next = positions.roll(-1, 1) > 0  # [row, pos]
    next_column = torch.searchsorted(batch.columns, ids.roll(-1, 1))[..., None]  # [row, pos, 1]
    sparse_loss = -sparse.gather(-1, next_column)[..., 0]  # [row, pos]
    dense_loss = -dense.gather(-1, next_column)[..., 0]  # [row, pos]
    if loss.gate.distils:
        errors = F.kl_div(sparse, dense, reduction="none", log_target=True).sum(-1)  # [row, pos]
    else:
        # The end of a row or sentence has no next token, so the teacher's output stands in for it.
        errors = torch.where(has_next, sparse_loss, -(dense.exp() * sparse).sum(-1))

    # Emphasis moves weight towards the hard tokens of each row. At 0 it changes nothing.
    stress = (errors.detach() + EMPHASIS_FLOOR) ** loss.emphasis  # [row, pos]
    fit = (errors * weights * stress / stress.mean(1, keepdim=True)).sum() / batch.weights.sum()

    # Step 3. Every divisor is the whole batch's, so that the terms of its parts add up.
    is_text = (rows < loss.text_rows)[:, None]  # [row, 1]
    is_late = positions >= loss.early  # [row, pos]
    tokens = batch.weights[: loss.text_rows].sum(1)  # [text row]
    early_tokens = tokens.clamp(max=loss.early)  # [text row]
    gaps = (sparse_loss - dense_loss).detach() * has_next * is_text  # [row, pos]
    opened = run.opened * (is_text & (weights > 0))  # [row, pos]
    early_opened, late_opened = (opened * ~is_late).sum(), (opened * is_late).sum()
    early_pairs = loss.heads * (early_tokens * (early_tokens + 1) / 2).sum()

    # Step 4. The padding of running text is left out. The few tokens that pad a row of rehearsed
    # sentences are counted with it.
    counts = ((weights > 0) | ~is_text) * torch.where(is_late, late_weight, 1.0)  # [row, pos]
    return Terms(
        fit=fit,
        density=early_opened / early_pairs,
        loss_gap=gaps.sum() / (tokens - 1).sum(),
        early_edges=early_opened / early_tokens.sum(),
        late_edges=late_opened / (tokens - early_tokens).sum().clamp(min=1),
        expected_edges=(run.expected * counts).sum(),
    )


def _added(each: Sequence[Terms]) -> Terms:
    return Terms(*torch.stack([torch.stack(terms) for terms in each]).sum(0))


def terms_of(
    student: Network,
    loss: Loss,
    batch: Batch,
    rows: Sequence[int],
    late_weight: float,
    uniform: Callable[[int, torch.Size], Tensor],
) -> Terms:
    """Steps 1 to 4, for any `rows` of the batch. Rows of one length are run together.

    `uniform(layer, shape)` returns the uniform draws for a noisy gate. It must return the same
    ones whenever it is asked again within a step.
    """
    each = []
    for _, group in itertools.groupby(rows, key=lambda row: loss.lengths[row]):
        alike = torch.tensor(list(group), device=batch.ids.device)

        def draws(layer: int, logits: Tensor, alike: Tensor = alike) -> Tensor:
            # Draw for the whole batch, so that a row's noise does not depend on its companions.
            return uniform(layer, torch.Size([len(batch.ids), *logits.shape[1:]]))[alike]

        each.append(_terms_of_one_length(student, loss, batch, alike, late_weight, draws))
    return _added(each)


def add_gradient(
    student: Network,
    loss: Loss,
    batch: Batch,
    parts: Sequence[Sequence[int]],
    pressure: Pressure,
    uniform: Callable[[int, torch.Size], Tensor],
    with_other_rows: Callable[[Tensor], Tensor] = Tensor.detach,
) -> Reading:
    """Step 5: add the gradient of some rows to the student's parameters, and read the batch.

    `parts` lists those rows, in groups that are run one at a time to save memory. If other rows
    of the batch are run elsewhere, `with_other_rows` adds their numbers to a tensor of ours.
    """

    def terms(rows: Sequence[int]) -> Terms:
        return terms_of(student, loss, batch, rows, pressure.late_weight, uniform)

    def of_whole_batch(ours: Terms) -> Terms:
        return Terms(*with_other_rows(torch.stack(ours)))

    # The gradient of log(total) depends on the total. So a batch in parts is counted first.
    whole = None
    if len(parts) > 1:
        with torch.no_grad():
            whole = of_whole_batch(_added([terms(rows) for rows in parts]))

    all_edges = loss.heads * sum(n * (n + 1) / 2 for n in loss.lengths)
    for rows in parts:
        part = terms(rows)
        if whole is None:
            whole = of_whole_batch(part)
        divisor: Tensor | float = all_edges
        if loss.gate.has_log_penalty:
            # The total carries no gradient, so dividing by it gives the gradient of log(total).
            divisor = whole.expected_edges.clamp(min=FEWEST_EXPECTED)
        (part.fit + pressure.multiplier * part.expected_edges / divisor).backward()

    assert whole is not None
    return Reading(*(getattr(whole, name).item() for name in Reading._fields))


# The controller's constants. Its errors and integrals are in the logarithm of what it sets.
SMOOTHING = 0.2  # the share of the way that a smoothed error moves to each new one
LARGEST_ERROR = 0.5  # Errors are clipped to this size, so that one odd batch moves little.
PROPORTIONAL_GAIN = 3
INTEGRAL_GAIN = 0.1
LATE_INTEGRAL_GAIN = 0.05
ERROR_PER_NAT = 4  # puts a miss in the loss gap on the scale of a miss in log density
LOWEST_INTEGRAL, HIGHEST_INTEGRAL = -9.0, 5.0
LATE_BOUND = 1.5  # on the late weight's integral, so that neither kind of token is ever ignored
LOWEST_DENSITY = 1e-9  # keeps the logarithm finite when every gate is closed


class Goal(NamedTuple):
    """What the controller aims for: a density or, if that is None, a loss gap."""

    density: float | None
    loss_gap: float
    ramp_steps: float  # over which the target falls from the first step's density to `density`
    late_budget: float  # a late token's open attention edges, over an early token's


def _clipped(value: float, lowest: float, highest: float) -> float:
    return max(lowest, min(highest, value))


def _smoothed(before: float, error: float) -> float:
    return before + SMOOTHING * (_clipped(error, -LARGEST_ERROR, LARGEST_ERROR) - before)


@dataclass
class Controller:
    """Step 6: a proportional-integral controller for the multiplier, and one for the late weight.

    Each sets a logarithm to `integral + PROPORTIONAL_GAIN * error`, where the integral adds up
    the errors so far. The integral alone is the update of GECO (Rezende and Viola). The
    proportional part damps the swings that it makes on small batches.
    """

    integral: float
    error: float = 0.0  # smoothed; positive where the model should get sparser
    first_density: float | None = None  # as the first step measured it
    late_integral: float = 0.0
    late_error: float = 0.0  # smoothed; positive where late tokens are over their budget

    @property
    def pressure(self) -> Pressure:
        """The multiplier and the late weight for the next step."""
        return Pressure(
            multiplier=math.exp(self.integral + PROPORTIONAL_GAIN * self.error),
            late_weight=math.exp(self.late_integral + PROPORTIONAL_GAIN * self.late_error),
        )

    def target(self, goal: Goal, step: int) -> float:
        """Return the loss gap to hold, or else the density, which falls geometrically."""
        if goal.density is None:
            return goal.loss_gap
        start = self.first_density or goal.density
        progress = min(1.0, (step + 1) / max(1.0, goal.ramp_steps))
        return start * (goal.density / start) ** progress

    def update(self, goal: Goal, step: int, reading: Reading) -> None:
        """Move the multiplier and the late weight, after a step that measured `reading`."""
        if self.first_density is None:
            self.first_density = reading.density

        # Push harder if the model is denser than its target, or has loss to spare.
        target = self.target(goal, step)
        if goal.density is None:
            error = ERROR_PER_NAT * (target - reading.loss_gap)
        else:
            error = math.log(max(reading.density, LOWEST_DENSITY) / target)
        self.error = _smoothed(self.error, error)
        moved = self.integral + INTEGRAL_GAIN * self.error
        self.integral = _clipped(moved, LOWEST_INTEGRAL, HIGHEST_INTEGRAL)

        # Under a density, weigh late tokens more if they open more than their budget.
        if goal.density is not None and reading.early_edges and reading.late_edges:
            excess = reading.late_edges / (goal.late_budget * reading.early_edges)
            self.late_error = _smoothed(self.late_error, math.log(excess))
            moved = self.late_integral + LATE_INTEGRAL_GAIN * self.late_error
            self.late_integral = _clipped(moved, -LATE_BOUND, LATE_BOUND)
