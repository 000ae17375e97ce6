"""One question, put to the core: the search for its trace, and all the numbers of that trace."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..core.attention_edges import AttentionEdges
from ..core.counts import WITHIN
from ..core.goal import Goal
from ..core.links import MOST_REMOVED, removals
from ..core.metrics import Divergence, Judge, Metric, Pair
from ..core.mlp_steps import LEAST_LOSS, probability_without_mlps
from ..core.network import Network
from ..core.readout import NO_WORD, WORDS, Readout
from ..core.references import Prompt
from ..core.run import as_array
from ..core.sweep import Resolution
from ..models.model import Model
from ..support.errors import InputError
from ..support.runtime import Machine, check_room
from .cache import Arrays
from .questions import Question, pair_question
from .recorders import Recorder, baseline_of
from .scores import LEAST_SHARE

MessageAblation = Literal["corrupt", "zero"]
MOST_ATTENTION_EDGES = 40_000_000  # counting both halves of each pattern: 527 tokens in GPT-2
BYTES_PER_ATTENTION_EDGE = 100  # at the peak
POINTS = 4  # masks over which a reported gradient is averaged

# A smaller effect than these leaves nothing to explain.
LEAST_GAIN = 1e-4  # for a pair, in the units of its metric
LEAST_DIVERGENCE = 0.05  # for a whole prediction, in nats
LEAST_NATS = 0.1  # for an answer

TOP = 5  # next tokens that a trace lists
NEURONS = 3  # that an MLP step lists
MOST_WORDED = 200  # attention edges whose words are looked up: those with the largest direct share


def check_size(model: Model, length: int) -> None:
    """Refuse a prompt that has too many attention edges to trace."""
    heads = math.prod(model.shape)
    if heads * length**2 > MOST_ATTENTION_EDGES:
        raise InputError(
            f"A prompt of {length:,} tokens is over the limit for tracing {model.name}, which is "
            f"{math.isqrt(MOST_ATTENTION_EDGES // heads):,}. Use a shorter one."
        )
    needed = BYTES_PER_ATTENTION_EDGE * heads * length**2
    check_room("Tracing", needed, model.device, "Use a shorter prompt.")


def attention_edges(
    network: Network,
    question: Question,
    metric: Metric,
    every: bool = False,
) -> AttentionEdges:
    """Run a question's prompt and its references, and return the prompt's attention edges."""
    pair, device = question.pair, network.device
    ids = torch.tensor(pair.clean, device=device)
    references = torch.tensor(question.references, dtype=torch.long, device=device)
    prompt = Prompt(network, ids, references.view(-1, len(ids)), question.start, Machine(device))
    twin = prompt.state
    if pair.has_twin:
        twin = network.hidden(torch.tensor([pair.corrupt], device=device))[0, -1]
    judge = Judge(metric, [pair], network.unembed, torch.stack([prompt.state, twin])[None])
    return AttentionEdges(prompt, judge, every)


class AttentionEdgeRecorder(Recorder[AttentionEdges]):
    """The attention edges of a task's pairs."""

    unit = "attention edges"
    resolution = Resolution(points=6, within=WITHIN)
    every = False  # whether those that are closed on both prompts of a pair are parts too

    def parts(self, pairs: Sequence[Pair]) -> Iterable[AttentionEdges]:
        for pair in pairs:
            question = pair_question(pair, self.ablation_name, self.task.bos)
            yield attention_edges(self.network, question, self.task.scorer, self.every)

    def most(self) -> int:
        length = self.task.length
        return math.prod(self.model.shape) * length * (length + 1) // 2


class Tracer:
    """Finds and measures sets of attention edges for one question. Results are plain arrays."""

    def __init__(
        self,
        model: Model,
        network: Network,
        question: Question,
        metric: Metric,
        threshold: float = 0.9,
        tolerance: float | None = None,
        every: bool = False,
    ) -> None:
        self.model, self.network, self.pair, self.metric = model, network, question.pair, metric
        self.edges = attention_edges(network, question, metric, every)
        self.prompt, self.judge = self.edges.prompt, self.edges.judge
        model.check_finite(torch.tensor([self.edges.all, self.edges.none]))

        # A pair and a contrast of two answers have no tolerance, since their metrics are not nats.
        pair = question.pair
        self.follows_all = not pair.has_twin and not pair.answers  # the whole distribution
        if pair.has_twin or pair.wrong_answers:
            tolerance = None
        self.goal = Goal(self.edges, threshold, tolerance, keeps_top=self.follows_all)
        has_one_answer = len(pair.answers) == 1
        self.prediction = pair.answers[0] if has_one_answer else int(self.goal.logits.argmax())

    @property
    def least_gain(self) -> float:
        """The least that attention must add to the metric, for there to be something to explain."""
        if not self.pair.has_twin:
            return LEAST_DIVERGENCE if self.follows_all else LEAST_NATS
        share = LEAST_SHARE * abs(self.edges.all) if self.metric.is_signed else 0
        return max(LEAST_GAIN, share)

    @property
    def depends(self) -> bool:
        """Whether the references predict anything else than the prompt does."""
        if self.pair.has_twin:
            return True
        theirs = self.judge.score(self.prompt.background.states[None])
        return float((theirs - self.edges.all).abs().mean()) >= self.least_gain

    def answer(self, seed: int, choose: Callable[[], np.ndarray], finds_mlps: bool) -> Arrays:
        """Return the numbers of the set that `choose` gives, if there is something to explain.

        If attention works against the answer, only the baselines are returned.
        """
        found = baseline_of(self.judge) | {"none": np.array(self.edges.none)}
        gain = self.goal.gain if self.metric.is_signed else abs(self.goal.gain)
        depends = self.depends
        needs_attention = depends and gain >= self.least_gain
        if needs_attention:
            live = choose()
        elif self.pair.has_twin or (depends and gain <= -self.least_gain):
            return found
        else:
            live = np.arange(0)

        # Put the strongest first.
        effects = np.zeros(0)
        if len(live):
            effects = self.edges.integrated_gradients(live, POINTS)[live] / self.goal.gain
        order = np.argsort(-abs(effects), kind="stable")
        live = live[order]

        # A pair's direct shares are of the difference between its two prompts.
        answers = self.pair.answers or (self.prediction,)
        of_difference = self.pair.has_twin and len(self.prompt.background.states) > 0
        readout = Readout(
            self.prompt, self.model.vocab, answers, self.pair.wrong_answers, of_difference
        )
        found |= {
            "effect": effects[order],
            "prediction": np.array(self.prediction),
            "candidates": np.array(len(self.edges)),
            "depends": np.array(depends),
            "needs_attention": np.array(needs_attention),
        }
        found |= self.measure(live, self.prompt.state, seed, is_share=needs_attention)
        return found | self._each_edge(live, readout) | self._mlps(readout, depends and finds_mlps)

    def measure(self, live: np.ndarray, whole: Tensor, seed: int, is_share: bool = True) -> Arrays:
        """Return the numbers of the set `live`. `whole` is the whole model's last state.

        Unless `is_share`, there is no effect for the set to explain a share of.
        """
        alone, without = self.edges.states([live]), self.edges.states_without(live)
        logits = self.network.unembed(torch.cat([whole[None], alone[0], without[0]]))
        log_probs = logits.log_softmax(-1)  # [whole, trace or without it, vocab]
        top = log_probs[:2, : self.model.vocab].exp().topk(min(TOP, self.model.vocab))

        divergence = -Divergence().score(self.pair, logits[1:2], logits[0])[0]
        if self.pair.answers and not self.pair.wrong_answers:
            divergence = (log_probs[0] - log_probs[1])[self.prediction].abs()
        without_it = log_probs[2, self.prediction].exp()
        if self.pair.has_twin:
            without_it = self.goal.explained(without)[0]
        return {
            "metric": as_array(self.judge.score(alone)[0, 0]),
            "explained": np.array(float(self.goal.explained(alone)) if is_share else np.nan),
            "stability": np.array(self.goal.stability(live, seed) if is_share else np.nan),
            "divergence": as_array(divergence),
            "without": as_array(without_it),
            "probabilities": as_array(log_probs[:, self.prediction].exp()),
            "top_ids": top.indices.cpu().numpy(),
            "top_probs": as_array(top.values),
        }

    def _each_edge(self, live: np.ndarray, readout: Readout) -> Arrays:
        """Return the columns of the table of attention edges, and their links."""
        places, removed = self.edges.places(live), removals(self.edges, live)
        without, cost = np.full((2, len(live)), np.nan)
        if len(live):
            explained = self.goal.explained(removed.states)
            probs = self.network.unembed(removed.states[0]).softmax(-1)[:, self.prediction]
            without[:MOST_REMOVED] = as_array(explained if self.pair.has_twin else probs)
            cost[:MOST_REMOVED] = as_array(
                self.goal.explained(self.edges.states([live])) - explained
            )

        messages = readout.messages(places)
        direct = as_array(readout.direct(messages))
        worded = np.argsort(-abs(direct), kind="stable")[:MOST_WORDED]
        worded = worded[(direct[worded] != 0) & self._is_late(places[worded, 0])]
        says = np.full((len(live), WORDS), NO_WORD)
        says[worded] = readout.says(messages[worded])
        return {
            "places": places,
            "weight": as_array(self.prompt.weights.flatten()[self.edges.candidates[live]]),
            "direct": direct,
            "says": says,
            "each_without": without,
            "cost": cost,
            "links": removed.links,
            "change": removed.changes,
        }

    def _mlps(self, readout: Readout, may_have_steps: bool) -> Arrays:
        """Return the MLP steps. Those at the last position are also read out."""
        layers, rows = self.prompt.background.mlps.shape[:2]
        probability = float(self.goal.logits.softmax(-1)[self.prediction])
        without = np.full((layers, rows), probability)
        if may_have_steps:
            without = as_array(probability_without_mlps(self.prompt, self.prediction))
        layer, row = np.nonzero(without < (1 - LEAST_LOSS) * probability)

        written = readout.mlps()
        shares = as_array(readout.direct(written))  # [layer]
        # A step's first entry is the whole MLP, and the others are its strongest neurons.
        neurons, direct = (
            np.full((len(layer), NEURONS), -1),
            np.full((len(layer), 1 + NEURONS), np.nan),
        )
        says = np.full((len(layer), 1 + NEURONS, WORDS), NO_WORD)
        for step in np.flatnonzero(row == rows - 1):
            each = readout.neurons(int(layer[step]))
            strongest = readout.direct(each).topk(NEURONS).indices
            vectors = torch.cat([written[layer[step], None], each[strongest]])
            neurons[step], direct[step] = strongest.tolist(), as_array(readout.direct(vectors))
            if self._is_late(layer[step]):
                says[step] = readout.says(vectors)
        return {
            "mlp_share": np.array(shares.sum()),
            "mlp_places": np.column_stack([layer, self.prompt.start + row]),
            "mlp_without": without[layer, row],
            "mlp_direct": direct,
            "mlp_says": says,
            "mlp_neurons": neurons,
        }

    def _is_late(self, layer: np.ndarray) -> np.ndarray:
        """Only in the later half of the layers does the unembedding read more than noise."""
        return 2 * layer >= len(self.network.blocks)
