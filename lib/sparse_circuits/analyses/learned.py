"""A ranking of circuit edges that is learned by training a mask.

Each circuit edge has one number, its logit, which starts at -log(its place under EAP-IG). An
update then does this:

1. Draw a size k, evenly on a log scale around a middle size, so that one ranking serves circuits
   of all those sizes. The middle drifts to where circuits begin to work.
2. Add noise to the logits, and keep the top k, with a short ramp at the cut.
3. Run that circuit on a few prompts. The loss is |the circuit's metric - the full model's|, so
   there is nothing to gain by dropping what works against the answer.
4. Take an Adam step, with the gradient of a sigmoid in place of the ramp's. Gates take a
   sigmoid's gradient too, so that it shows what works by opening one.

Every update draws from a generator of its own, so a stopped fit resumes exactly.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from ..core.attention import soft_gradients
from ..support.runtime import bar, batch_size
from .cache import Arrays, Store, as_array
from .circuit import Graph
from .edges import CircuitEdges
from .experiment import Experiment
from .parts import digest
from .scores import NO_EFFECT

UPDATES = 600
PAIRS = 4  # in each update
SPREAD = 4  # k is within this factor of the middle size, which
AIM, DRIFT = 0.38, 0.1  # moves at this rate towards circuits of this error
HUBER = 0.4  # smaller errors are squared, so that a circuit that is right is left alone
NOISE, RAMP = 0.3, 0.2  # in units of logit
RATE, BETAS, CLIP = 0.25, (0.9, 0.99), 0.05  # a longer gradient is scaled to length 1
SHARED = 0.3  # of the typical gradient, added to Adam's divisor: idle circuit edges stay put
SAVE_EVERY = 25


def mask_gradient(edges: CircuitEdges, kept: np.ndarray) -> tuple[np.ndarray, float]:
    """The loss's gradient for the mask `kept` [source, destination], and the mean error."""
    run, (clean, corrupt, _) = edges.masked(kept), edges.run.baseline.T
    unit = (clean - corrupt).abs().mean().clamp(min=NO_EFFECT)
    with torch.enable_grad():
        metrics = edges.run.metric(run.states(soft_gradients()))[:, 0]
        loss = F.smooth_l1_loss(metrics / unit, clean / unit, beta=HUBER)
    return as_array(run.gradient(loss)), ((metrics - clean).abs().mean() / unit).item()


class Batches:
    """The prompts in fixed batches of like length. As many stay recorded as memory allows."""

    def __init__(self, experiment: Experiment, seed: int) -> None:
        network, task = experiment.model.network, experiment.task
        pairs = sorted(task.pairs, key=lambda p: (len(p.clean), p.first_difference))
        self.parts = [pairs[start : start + PAIRS] for start in range(0, len(pairs), PAIRS)]
        self.experiment, self.seed = experiment, seed
        floats = 2 * len(network.blocks) * network.width * task.length * PAIRS
        self.room = batch_size(network.device, 4 * floats)
        self.recorded: dict[int, CircuitEdges] = {}

    def __getitem__(self, update: int) -> CircuitEdges:
        lap, turn = divmod(update, len(self.parts))
        index = np.random.default_rng([self.seed, 0, lap]).permutation(len(self.parts))[turn]
        if index in self.recorded:
            return self.recorded[index]
        edges = CircuitEdges(self.experiment, self.parts[index])
        if len(self.recorded) < self.room:
            edges.forget_clean()
            self.recorded[index] = edges
        return edges


def _adam_step(state: Arrays, grad: np.ndarray) -> np.ndarray:
    state["done"] += 1
    state["mean"] += (1 - BETAS[0]) * (grad - state["mean"])
    state["square"] += (1 - BETAS[1]) * (grad**2 - state["square"])
    mean = state["mean"] / (1 - BETAS[0] ** state["done"])
    square = state["square"] / (1 - BETAS[1] ** state["done"])
    return mean / (np.sqrt(square) + SHARED * np.sqrt(square.mean()) + 1e-12)


def _update(state: Arrays, edges: CircuitEdges, seed: int, rate: float) -> float:
    """Advance `state` by one update, and return the circuit's error."""
    exists, count = edges.wiring.exists, len(edges)
    rng = np.random.default_rng([seed, 1, int(state["done"])])
    k = min(count, math.ceil(state["middle"] * SPREAD ** rng.uniform(-1, 1)))
    noisy = state["logit"] + NOISE * rng.standard_normal(count)
    margin = noisy - np.partition(noisy, -k)[-k]
    kept = np.zeros(exists.shape)
    kept[exists] = np.clip(0.5 + margin / RAMP, 0, 1)

    at_kept, error = mask_gradient(edges, kept)
    bell = 1 - np.tanh(margin / 2) ** 2  # the shape of a sigmoid's derivative
    grad = bell * at_kept[exists] / 4
    grad -= bell * grad.sum() / bell.sum()  # the cut moves too, since k stays
    state["logit"] -= rate * _adam_step(state, grad / max(CLIP, np.linalg.norm(grad)))
    middle = state["middle"] * math.exp(DRIFT * (min(error, 2 * AIM) - AIM))
    state["middle"] = np.clip(middle, SPREAD, count)
    return error


def learn_ranking(experiment: Experiment, start: Graph, updates: int, seed: int) -> Graph:
    """A graph whose scores are exp(logit), scaled so that the largest is 1."""
    model, task, exists = experiment.model, experiment.task, start.wiring.exists
    places = np.argsort(np.argsort(-abs(start.scores[exists]), kind="stable"))
    method = ("learned", updates, seed, experiment.key, digest(places))
    store = Store(experiment.cache, model, task, method)
    state = store.get(task.pairs) or {
        "logit": -np.log(places + 1.0),
        "mean": np.zeros(len(places)),
        "square": np.zeros(len(places)),
        "middle": np.array(len(places) ** 0.6),
        "done": np.array(0),
    }
    what, done = f"Learning a mask, {task.name}, {model.name}", int(state["done"])
    batches = Batches(experiment, seed)
    progress = bar(range(done, updates), what, initial=done, total=updates)
    for update in progress:
        rate = RATE * min(1, 2 * (1 - update / updates))
        error = _update(state, batches[update], seed, rate)
        progress.set_postfix_str(f"about {state['middle']:.0f} kept, error {error:.2f}", False)
        if (update + 1) % SAVE_EVERY == 0 or update + 1 == updates:
            store.put(task.pairs, state)
    scores = np.zeros(exists.shape)
    scores[exists] = np.exp(state["logit"] - state["logit"].max())
    return Graph(model.name, start.wiring, scores, fitted_on=task.marks)
