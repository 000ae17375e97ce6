"""Running the core's fit of a learned ranking: its batches, its progress bar and its cache."""

import numpy as np

from ..core.circuit_edges import CircuitEdges
from ..core.learned import Fit
from ..support.runtime import bar
from .cache import Store
from .circuit import Graph
from .recorders import CircuitRecorder, digest

UPDATES = 600
PAIRS = 4  # in each update
SAVE_EVERY = 25  # updates
ORDER_STREAM = 0  # sets the order of the batches apart from other draws with the same seed


class Batches:
    """The prompts in fixed batches of like length. As many stay recorded as memory allows."""

    def __init__(self, recorder: CircuitRecorder, seed: int) -> None:
        task, wiring = recorder.task, recorder.wiring
        pairs = sorted(task.pairs, key=lambda pair: (len(pair.clean), pair.first_difference))
        self.groups = [pairs[start : start + PAIRS] for start in range(0, len(pairs), PAIRS)]
        self.recorder, self.seed = recorder, seed
        numbers = 2 * wiring.layers * wiring.width * task.length * PAIRS  # the ablated outputs
        self.room = recorder.host.batch_size(4 * numbers)
        self.recorded: dict[int, CircuitEdges] = {}

    def __getitem__(self, update: int) -> CircuitEdges:
        """Return the batch of that update. Each lap takes all batches, in an order of its own."""
        lap, turn = divmod(update, len(self.groups))
        rng = np.random.default_rng([self.seed, ORDER_STREAM, lap])
        index = rng.permutation(len(self.groups))[turn]
        if index in self.recorded:
            return self.recorded[index]
        edges = self.recorder.edges(self.groups[index])
        if len(self.recorded) < self.room:
            edges.forget_clean()
            self.recorded[index] = edges
        return edges


def learn_ranking(recorder: CircuitRecorder, start: Graph, updates: int, seed: int) -> Graph:
    """Improve the ranking `start`. The new scores are exp(logit), scaled so the largest is 1."""
    model, task, exists = recorder.model, recorder.task, start.wiring.exists
    places = np.argsort(np.argsort(-abs(start.scores[exists]), kind="stable"))

    # Go on from where an earlier call stopped, if the cache has that.
    method = ("learned", updates, seed, recorder.key, digest(places))
    store = Store(recorder.cache, model, task, method)
    stored = store.get(task.pairs)
    fit = Fit(**stored) if stored else Fit.starting_from(places)

    batches, done = Batches(recorder, seed), int(fit.done)
    title = f"Learning a mask, {task.name}, {model.name}"
    progress = bar(range(done, updates), title, initial=done, total=updates)
    for update in progress:
        error = fit.update(batches[update], seed, updates)
        progress.set_postfix_str(f"about {fit.middle:.0f} kept, error {error:.2f}", False)
        if (update + 1) % SAVE_EVERY == 0 or update + 1 == updates:
            store.put(task.pairs, vars(fit))

    scores = np.zeros(exists.shape)
    scores[exists] = np.exp(fit.logits - fit.logits.max())
    return Graph(model.name, start.wiring, scores, fitted_on=task.marks)
