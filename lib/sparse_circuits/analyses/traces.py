"""`trace`: the few attention edges that are enough for one prediction."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from ..core.links import LEAST_CHANGE
from ..core.readout import NO_WORD
from ..models.kernels import bfloat16_pays, in_bfloat16, on_best_kernel
from ..models.model import Model
from ..models.spans import spans_of
from ..support.checks import Number, PathLike, Share, Whole
from ..support.errors import InputError, refuse_unless, warn
from ..support.runtime import analysis
from ..tasks.read import typed_pair
from ..tasks.task import NO_REFERENCE, Task, check_fit
from .cache import Arrays, map_items
from .given import PLACE, carried, carried_variation, chosen
from .questions import (
    Question,
    as_prompts,
    is_one_prompt,
    lone_questions,
    lone_task,
    ordinary_tokens,
    pair_question,
    varied_positions,
)
from .scores import check_able, scores_in
from .trace_results import Neuron, Trace, Traces
from .tracer import MessageAblation, Tracer, check_size

Tolerance = Annotated[Number, Field(gt=0)] | None


class Settings(NamedTuple):
    """The arguments of `trace` that say how to search."""

    threshold: Share
    tolerance: Tolerance
    seed: Whole
    rough: bool = False


@analysis
def trace(
    model: Model,
    prompt: Any,
    corrupt: Any = None,
    answer: Any = None,
    wrong_answer: str | None = None,
    *,
    vary: Any = None,
    threshold: Share = 0.9,
    tolerance: Tolerance = 0.15,
    texts: Any = None,
    ablation: MessageAblation = "corrupt",
    edges: Trace | Traces | pd.DataFrame | None = None,
    rough: bool = False,
    seed: Whole = 0,
    force: bool = False,
    cache: PathLike | None = None,
) -> Any:
    """Find the few attention edges that are enough for a prediction.

    The prompt is compared with 32 copies, in which the tokens `vary` are replaced by stretches of
    ordinary text. An attention edge sends its weight times the value that it reads. Outside the
    trace, it sends only its average over those copies. The *effect* is the difference in the
    prediction between a run with every attention edge live and one with none.

    Args:
        model: A model from `sc.load_model`.
        prompt: Text, a chat or token ids. Or a list of those, or a task from `sc.load_task`.
        corrupt: A twin of the prompt, with as many tokens. It takes the place of the copies.
        answer: What to explain. By default that is the whole prediction of the next token. An
            answer of several tokens gets a trace for each.
        wrong_answer: Explain only why `answer` beats this token.
        vary: The tokens to replace, as words that occur once in the prompt, or as positions. By
            default they are all of its text.
        threshold: The share of the effect that the trace must explain.
        tolerance: How many nats a run with only the trace live may be from the whole model, or None
            for any. That is their KL divergence or, with `answer`, the difference in its log
            probability. This and `threshold` must both be met. A larger one gives a smaller trace.
            It does not apply with a twin or a wrong answer.
        texts: The ordinary text, as passages or a file. By default it is the evaluation text.
        ablation: This is only for a twin. An attention edge outside the trace sends what it sends
            on the "corrupt" twin, or "zero". The trace then explains the difference between the two
            prompts, or the whole computation.
        edges: Measure this set and do not search: a trace, a table like its `.edges`, or traces
            with one for each prompt.
        rough: Take a quick look: the few attention edges with the largest gradients, with no
            search, and without finding where the MLPs are needed. `.explained` is still measured,
            and may be low.
        seed: Of the copies, and of the search.
        force: Go on even if the model cannot do the task, or a twin keeps the answer.
        cache: A folder in which results are kept as they come, so that a stopped call resumes.

    Returns:
        A `Trace`, or `Traces` for several predictions. `.describe()` tells a trace's story, and
        `sc.plot` and `sc.view` draw it.

    Example:
        >>> trace = sc.trace(model, "The capital of Japan is the city of", vary="Japan")
        >>> print(trace.describe())
    """
    if not is_one_prompt(prompt) and any(x is not None for x in (corrupt, answer, wrong_answer)):
        raise InputError(
            "A twin and answers go with one typed prompt, and a task brings its own prompts. Give "
            "any threshold as threshold=."
        )
    if corrupt is not None:
        prompt = typed_pair(model, prompt, corrupt, answer, wrong_answer)

    # Turn the arguments into questions.
    if isinstance(prompt, Task) and all(pair.has_twin for pair in prompt.pairs):
        if vary is not None or texts is not None:
            raise InputError("A twin says what is varied already. Leave vary= and texts= out.")
        task = prompt
        questions = [pair_question(pair, ablation, task.bos) for pair in task.pairs]
    else:
        questions = _lone_questions(model, prompt, answer, wrong_answer, vary, texts, edges, seed)
        task, ablation = lone_task(model, questions), "corrupt"
    check_fit(model, task)
    check_size(model, task.length)
    has_twins = task.pairs[0].has_twin
    is_one = len(task) == 1 and (isinstance(prompt, Task) or is_one_prompt(prompt))
    if has_twins and not is_one:
        check_able(model, task, force, cache)

    # Answer them.
    places = None
    if edges is not None:
        tables = zip(questions, _tables(edges, len(questions)), strict=True)
        places = [carried(table, model, model.labels(q.pair.clean)) for q, table in tables]
    results = _answers(
        model, task, questions, Settings(threshold, tolerance, seed, rough), cache, places
    )

    # Refuse what cannot be explained, and return the rest.
    if is_one and "places" not in results[0]:
        raise _nothing_to_explain(model, questions[0], results[0])
    if has_twins:
        scores = scores_in(results, model, task)
        if reason := scores.nothing_to_explain(ablation):
            refuse_unless(force, [reason])
        if is_one:  # its effect is exact, whichever answer the model prefers
            warn(*scores.warnings)
    digest = model.digest
    traces = [
        _as_trace(model, digest, task, question, found) if "places" in found else None
        for question, found in zip(questions, results, strict=True)
    ]
    if missing := traces.count(None):
        warn(f"There is nothing to explain in {model.name} for {missing} of {len(traces)} prompts.")
    return traces[0] if is_one else Traces(model.name, task, questions, traces)


@analysis
def trace_question(
    model: Model, question: Any, settings: Settings, cache: PathLike | None
) -> Trace:
    """Trace one `Question` that has no twin, such as that of one token of a longer answer."""
    task = lone_task(model, [question])
    check_size(model, task.length)
    (found,) = _answers(model, task, [question], settings, cache)
    if "places" not in found:
        raise _nothing_to_explain(model, question, found)
    return _as_trace(model, model.digest, task, question, found)


def _answers(
    model: Model,
    task: Task,
    questions: Sequence[Question],
    settings: Settings,
    cache: PathLike | None,
    places: Sequence[pd.DataFrame] | None = None,
) -> list[Arrays]:
    """Search for each question's trace or, given `places` for each, measure those."""
    threshold, tolerance, seed, rough = settings
    searches = not (places or rough)
    network = on_best_kernel(model.network, packs=searches)
    # Weights that are kept in bfloat16 need not be widened for the search. Rounding float32 weights
    # would gain too little to pay for their copy.
    rounds = searches and network.is_widened and bfloat16_pays(network)
    rounded = in_bfloat16(network) if rounds else None

    def work(chunk: Sequence[tuple[Question, list[list[int]] | None]]) -> list[Arrays]:
        ((question, given),) = chunk
        tracer = Tracer(model, network, question, task.scorer, threshold, tolerance, bool(places))

        def choose() -> np.ndarray:
            if given is not None:
                return chosen(tracer.edges, pd.DataFrame(given, columns=PLACE))
            return tracer.goal.sketch() if rough else tracer.goal.search(seed, rounded)

        return [tracer.answer(seed, choose, finds_mlps=not rough)]

    # An item's repr keys the cache. That of a table leaves rows out, so a set goes in as a list.
    sets = [table.astype(int).to_numpy().tolist() for table in places or ()]
    return map_items(
        f"Tracing, {task.name}, {model.name}",
        model,
        list(zip_longest(questions, sets)),
        work,
        chunk=1,
        method=("trace", settings),
        task=task,
        cache=cache,
    )


def _tables(edges: Trace | Traces | pd.DataFrame | None, count: int) -> list[Any]:
    """Return the table of attention edges that was given for each of `count` predictions."""
    if not isinstance(edges, Traces):
        return [edges.edges if isinstance(edges, Trace) else edges] * count
    if len(edges) != count:
        raise InputError(
            f"edges has {len(edges)} traces, and there are {count} prompts. Give one for each, or "
            "a single trace for all."
        )
    return [pd.DataFrame(columns=PLACE) if each is None else each.edges for each in edges]


def _lone_questions(
    model: Model,
    given: Any,
    answer: Any,
    wrong_answer: Any,
    vary: Any,
    texts: Any,
    edges: Trace | Traces | pd.DataFrame | None,
    seed: int,
) -> list[Question]:
    """Return the questions for prompts that have no twin."""
    if isinstance(given, Task):
        raise InputError("This task has no twins. Give its prompts themselves, as a list.")
    prompts, ordinary = as_prompts(given), ordinary_tokens(model, texts)
    # A given trace brings the words that it was found for. The first one speaks for an answer's.
    tables = _tables(edges, len(edges) if isinstance(edges, Traces) else len(prompts))
    questions = []
    for prompt, table in zip(prompts, tables + [None] * len(prompts), strict=False):
        spans, own = spans_of(model, prompt), vary
        if vary is None and table is not None:
            own = carried_variation(table, model.labels(spans.ids), spans.own)
        varied = varied_positions(spans, own)
        questions += lone_questions(model, spans, answer, wrong_answer, varied, ordinary, seed)
    return questions


def _nothing_to_explain(model: Model, question: Question, found: Arrays) -> InputError:
    metrics = f"{found['clean'][0]:.3f} on the clean prompt,"
    way_out = "Choose another answer, or give none."
    if question.pair.has_twin:
        metrics += f" {found['corrupt'][0]:.3f} on the corrupt one,"
        way_out = "Change an earlier word that the answer depends on."
    return InputError(
        f"There is nothing to explain in {model.name}: the metric is {metrics} and "
        f"{found['none']:.3f} with no attention edge live. Attention must raise it. {way_out}"
    )


def _words(model: Model, ids: np.ndarray) -> str:
    """Return tokens that a part says as text. Special tokens and fragments are left out."""
    said = ([token] for token in ids if token != NO_WORD)
    pieces = (model.tokenizer.decode(token, skip_special_tokens=True).strip() for token in said)
    legible = (p for p in pieces if p and p.isprintable() and "\N{REPLACEMENT CHARACTER}" not in p)
    return ", ".join(dict.fromkeys(legible))


def _in_words(model: Model, task: Task, prediction: str) -> str:
    """Say what the metric of a task of one pair follows."""
    (pair,) = task.pairs
    if not task.scorer.needs_answers:
        kind = "answer" if pair.answers else "prediction"
        return task.scorer.name if pair.has_twin else f"the {kind} {prediction!r}"
    sides = []
    for words in map(model.pieces, (pair.answers, pair.wrong_answers)):
        sides.append(repr(words[0]) if len(words) == 1 else f"{words[0]!r} to {words[-1]!r}")
    return " over ".join(sides)


def _edge_table(model: Model, question: Question, found: Arrays) -> pd.DataFrame:
    tokens, edges = model.labels(question.pair.clean), pd.DataFrame(found["places"], columns=PLACE)
    edges = edges.assign(
        query_token=[tokens[at] for at in edges["query"]],
        key_token=[tokens[at] for at in edges["key"]],
        open=found["weight"] != 0,
        effect=found["effect"],
        weight=found["weight"],
        says=[_words(model, ids) for ids in found["says"]],
        direct=found["direct"],
        without=found["each_without"],
        cost=found["cost"],
    )
    # With these, the table can be carried to another prompt.
    edges.attrs["tokens"] = tuple(tokens)
    if not question.pair.has_twin and len(question.varied) < len(tokens) - len(
        {0} | question.template
    ):
        edges.attrs["varied"] = question.varied
    return edges


def _mlp_table(model: Model, tokens: list[str], found: Arrays) -> pd.DataFrame:
    neurons = [
        [
            Neuron(int(number), float(share), _words(model, ids))
            for number, share, ids in zip(numbers, direct[1:], says[1:], strict=True)
            if number >= 0
        ]
        for numbers, direct, says in zip(
            found["mlp_neurons"], found["mlp_direct"], found["mlp_says"], strict=True
        )
    ]
    steps = pd.DataFrame(found["mlp_places"], columns=["layer", "position"])
    return steps.assign(
        token=[tokens[at] for at in steps["position"]],
        without=found["mlp_without"],
        direct=found["mlp_direct"][:, 0],
        says=[_words(model, says[0]) for says in found["mlp_says"]],
        neurons=pd.Series(neurons, dtype=object),
    )


def _measured(model: Model, found: Arrays) -> dict[str, Any]:
    """Return the fields of a `Trace` that come from `Tracer.measure`."""
    top = {
        "run": np.repeat(["whole", "trace"], found["top_ids"].shape[1]),
        "token": model.pieces(found["top_ids"].ravel().tolist()),
        "probability": found["top_probs"].ravel(),
    }
    probabilities = zip(("whole", "trace", "without"), found["probabilities"].tolist(), strict=True)
    numbers = ("explained", "stability", "divergence", "without")
    tables = {"top": pd.DataFrame(top), "probabilities": dict(probabilities)}
    return {name: float(found[name]) for name in numbers} | tables


def _as_trace(model: Model, digest: str, task: Task, question: Question, found: Arrays) -> Trace:
    pair, tokens = question.pair, model.labels(question.pair.clean)
    task = replace(task, pairs=(pair,), reference=NO_REFERENCE)
    (prediction,) = model.pieces([int(found["prediction"])])
    source, target, kind = found["links"].T
    links = {"source": source, "target": target, "kind": np.array(list(LEAST_CHANGE))[kind]}
    metrics = {"all": found["clean"][0], "none": found["none"], "trace": found["metric"]}
    return Trace(
        model=model.name,
        model_digest=digest,
        task=task,
        question=question,
        tokens=tokens,
        corrupt_tokens=model.labels(pair.corrupt),
        answer=_in_words(model, task, prediction),
        prediction=prediction,
        edges=_edge_table(model, question, found),
        links=pd.DataFrame(links | {"change": found["change"]}),
        mlps=_mlp_table(model, tokens, found),
        mlp_share=float(found["mlp_share"]),
        metrics={name: float(value) for name, value in metrics.items()},
        patterns=model.patterns(pair.clean)[0].half().cpu().numpy(),
        candidates=int(found["candidates"]),
        depends=bool(found["depends"]),
        needs_attention=bool(found["needs_attention"]),
        **_measured(model, found),
    )


def check_own(model: Model, found: Trace) -> None:
    """Refuse a trace that was found in a model with other weights, whatever its name."""
    if model.digest != found.model_digest:
        raise InputError(
            f"This trace was found in {found.model}, with other weights than those of the model "
            "that is given with it. Give the model that it was found in."
        )


def tracer_of(model: Model, found: Trace, every: bool = False) -> Tracer:
    """Return a tracer for the question that `found` answers."""
    check_own(model, found)
    network = on_best_kernel(model.network)
    return Tracer(model, network, found.question, found.task.scorer, every=every)


@analysis
def switched(model: Model, found: Trace, rows: Sequence[int], seed: Whole = 0) -> Trace:
    """Run a trace again with the attention edges of `rows` off, in it and in the whole model.

    An attention edge that is off sends its mean message, or in a pair, its message on the twin.
    They stay in the table, marked in the column `off`. Its other columns are as they were found.
    """
    tracer, is_off = tracer_of(model, found, every=True), found.edges.index.isin(rows)
    off, live = (chosen(tracer.edges, found.edges[which]) for which in (is_off, ~is_off))
    whole = tracer.edges.states_without(off)[0, 0]
    tracer.edges.switched_off = tracer.edges.candidates[off]
    now = tracer.measure(live, whole, seed, is_share=found.needs_attention)
    metrics = found.metrics | {"trace": float(now["metric"])}
    fields: dict[str, Any] = _measured(model, now) | {"without": found.without}
    fields["probabilities"]["without"] = found.probabilities["without"]  # that is of all of them
    return replace(found, edges=found.edges.assign(off=is_off), metrics=metrics, **fields)
