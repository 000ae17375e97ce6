"""A ranking of circuit edges that is learned by training a mask.

A *circuit edge* joins two components of a model, and a *circuit* keeps some of them and ablates the
rest. Each circuit edge has one trained number, its *logit*, and the circuit of size k keeps the k
largest. A logit starts at minus the logarithm of its place in some first ranking. One update is:

1. Draw a size k, evenly on a log scale around a *middle size*, so that one ranking serves circuits
   of many sizes.
2. Add noise to the logits, and keep the top k. Near the cut, keep a circuit edge only in part.
3. Run that circuit on a few prompts. The loss grows with the distance between the circuit's metric
   and the whole model's, in either direction. So dropping a negative head is no gain.
4. Take an Adam step. A hard cut has no gradient, so that of a sigmoid stands in for it.
5. Move the middle size up if the circuit was poor, and down if it was good.

Every update draws from a generator of its own, so a fit that was stopped resumes exactly.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from .attention import soft_gradients
from .circuit_edges import CircuitEdges
from .run import as_array
from .sweep import NO_EFFECT

FIRST_MIDDLE = 0.6  # the middle size starts at the number of circuit edges to this power
SPREAD = 4  # k is within this factor of the middle size
AIMED_ERROR = 0.38  # the middle size settles where circuits have this error
DRIFT = 0.1  # how fast it moves
NOISE = 0.3  # the standard deviation of the noise on a logit
RAMP = 0.2  # the range of logits around the cut over which a circuit edge is kept in part
HUBER = 0.4  # smaller errors are squared, so that a circuit that is right is left alone

RATE = 0.25  # Adam's learning rate, which falls to 0 over the second half of the updates
MEAN_DECAY, SQUARE_DECAY = 0.9, 0.99  # Adam's two betas
SHORTEST_SCALED = 0.05  # a gradient is scaled to length 1, but one shorter than this stays shorter
# This share of the typical gradient is added to Adam's divisor, so that idle logits stay put.
DAMPING = 0.3
UPDATE_STREAM = 1  # sets the updates' random numbers apart from others with the same seed


@dataclass
class Fit:
    """The state of a fit. Every field is an array, so that it can be stored as it is."""

    logits: np.ndarray  # [circuit edge]
    mean: np.ndarray  # [circuit edge]: Adam's running mean of the gradient
    square: np.ndarray  # [circuit edge]: and of its square
    middle: np.ndarray  # the middle size
    done: np.ndarray  # the number of updates so far

    @classmethod
    def starting_from(cls, places: np.ndarray) -> "Fit":
        """Begin with a ranking that gives each circuit edge its place, from 0 for the best."""
        count = len(places)
        middle = np.array(count**FIRST_MIDDLE)
        return cls(-np.log(places + 1.0), np.zeros(count), np.zeros(count), middle, np.array(0))

    def update(self, edges: CircuitEdges, seed: int, updates: int) -> float:
        """Take the next of `updates` updates on the prompts of `edges`, and return the error."""
        exists, count = edges.wiring.exists, len(edges)
        rng = np.random.default_rng([seed, UPDATE_STREAM, int(self.done)])
        rate = RATE * min(1, 2 * (1 - int(self.done) / updates))

        # 1 and 2. Choose the circuit.
        k = min(count, math.ceil(self.middle * SPREAD ** rng.uniform(-1, 1)))
        noisy = self.logits + NOISE * rng.standard_normal(count)
        above_cut = noisy - np.partition(noisy, -k)[-k]
        kept = np.zeros(exists.shape)  # [source, destination]
        kept[exists] = np.clip(0.5 + above_cut / RAMP, 0, 1)

        # 3. Run it.
        at_kept, error = mask_gradient(edges, kept)

        # 4. Take the gradient on to the logits. The sigmoids must still add up to k, so raising one
        # logit pushes the cut up for all others. The subtraction accounts for that.
        slope = (1 - np.tanh(above_cut / 2) ** 2) / 4  # the derivative of sigmoid(above_cut)
        grad = slope * at_kept[exists]
        grad -= slope * grad.sum() / slope.sum()
        self.logits -= rate * self._adam_step(grad / max(SHORTEST_SCALED, np.linalg.norm(grad)))

        # 5. Move the middle size.
        excess = min(error, 2 * AIMED_ERROR) - AIMED_ERROR
        self.middle = np.clip(self.middle * math.exp(DRIFT * excess), SPREAD, count)
        return error

    def _adam_step(self, grad: np.ndarray) -> np.ndarray:
        """Update Adam's running means, and return its step for a learning rate of 1."""
        self.done += 1
        self.mean += (1 - MEAN_DECAY) * (grad - self.mean)
        self.square += (1 - SQUARE_DECAY) * (grad**2 - self.square)
        mean = self.mean / (1 - MEAN_DECAY**self.done)
        square = self.square / (1 - SQUARE_DECAY**self.done)
        return mean / (np.sqrt(square) + DAMPING * np.sqrt(square.mean()) + 1e-12)


def mask_gradient(edges: CircuitEdges, kept: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the loss's gradient for `kept` [source, destination], and the circuit's error.

    The *error* is the mean distance between the circuit's metric and the whole model's, in units
    of the mean distance between the metric on the clean prompts and on their corrupt twins.
    """
    run, baseline = edges.masked(kept), edges.judge.baseline
    unit = (baseline.clean - baseline.corrupt).abs().mean().clamp(min=NO_EFFECT)
    with torch.enable_grad():
        # A sparse model has hard gates, which switch attention weights off. These hooks give the
        # gates a gradient, so that a circuit edge also gets credit for switching one on.
        metrics = edges.judge.score(run.states(soft_gradients()))[:, 0]  # [pair]
        loss = F.smooth_l1_loss(metrics / unit, baseline.clean / unit, beta=HUBER)
    error = (metrics - baseline.clean).abs().mean() / unit
    return as_array(run.gradient(loss)), error.item()
