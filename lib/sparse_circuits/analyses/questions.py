"""From the arguments of `sc.trace` to *questions*: a prediction, and what it is compared with.

A pair's prediction is compared with its corrupt twin. A prompt with no twin is compared with its
*references*: seeded copies of it, in which the *varied* tokens are replaced by ordinary text.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.metrics import Likelihood, Pair
from ..models.model import Model
from ..models.prompts import is_chat
from ..models.spans import Spans, spans_of
from ..models.tokens import continuation
from ..support.errors import InputError
from ..support.texts import read_texts
from ..tasks.answers import BadRow, shown, spell
from ..tasks.task import NO_REFERENCE, Task

REFERENCES = 32
FEWEST_DISTINCT = 8  # references that must differ from each other
MOST_ORDINARY = 100_000  # tokens of the ordinary text that are read
Ids = tuple[int, ...]


@dataclass(frozen=True)
class Question:
    """One prediction to explain. Its repr holds all that decides a trace, and keys the cache."""

    pair: Pair  # a prompt with no twin is its own twin
    references: tuple[Ids, ...]  # the twin; or the copies; or none, for the zero ablation
    start: int  # the first position at which an attention edge may be switched off
    varied: Ids  # the positions that the references replace
    text: str = field(repr=False)
    template: frozenset[int] = field(default=frozenset(), repr=False)  # a chat's fixed positions


def pair_question(pair: Pair, ablation: str, bos: bool) -> Question:
    """Ask why the clean prompt differs from its twin, or under "zero", why it gives its answer."""
    varied = tuple(np.flatnonzero(np.not_equal(pair.clean, pair.corrupt)).tolist())
    text, template = str(pair.row.get("clean", "")), frozenset(pair.row.get("template_at", ()))
    if ablation == "zero":
        return Question(pair, (), int(bos), varied, text, template)
    return Question(pair, (pair.corrupt,), pair.first_difference, varied, text, template)


def is_one_prompt(given: Any) -> bool:
    """Return whether `given` is one prompt, as text, a chat or token ids, and not several."""
    if isinstance(given, str | Mapping) or is_chat(given):
        return True
    if isinstance(given, list | tuple):
        return len(given) > 0 and all(isinstance(item, int | np.integer) for item in given)
    return hasattr(given, "shape") and np.asarray(given.tolist()).dtype.kind == "i"


def as_prompts(given: Any) -> list[Any]:
    """Return a list of prompts, from one prompt or from several."""
    if is_one_prompt(given):
        return [given]
    if not isinstance(given, list | tuple | pd.Series | np.ndarray):
        raise InputError(
            f"trace cannot take {given!r:.60}. Give a prompt, a list of prompts, or a task from "
            "load_task."
        )
    return list(given)


def varied_positions(prompt: Spans, vary: Any) -> list[int]:
    """Return the positions that `vary` names: by text, by number, or by default all that may be."""
    if not prompt.own:
        raise InputError("The prompt is empty. Type some text.")
    if vary is None:
        return prompt.own
    positions = prompt.positions(vary)
    if not positions or not set(positions) <= set(prompt.own):
        raise InputError(
            f"vary={vary!r:.60} must name some of the prompt's own tokens. The first position, and "
            "those of a chat's template, are never varied."
        )
    return positions


def ordinary_tokens(model: Model, texts: Any) -> np.ndarray:
    """Return the passages' tokens end to end, without special and unknown ones."""
    special = {model.bos, *model.tokenizer.all_special_ids}
    special |= {n for n, token in model.tokenizer.added_tokens_decoder.items() if token.special}
    tokens = (
        token
        for passage in read_texts(texts)
        for token in model.encode(" " + passage.lstrip(), bos=False, most=MOST_ORDINARY)
        if token not in special
    )
    return np.fromiter(itertools.islice(tokens, MOST_ORDINARY), int)


def runs_of(positions: Sequence[int]) -> list[list[int]]:
    """Split sorted positions into runs of neighbours."""
    gaps = np.flatnonzero(np.diff(positions) > 1) + 1
    return [run.tolist() for run in np.split(np.array(positions), gaps)]


def draw_references(ids: Ids, varied: Sequence[int], ordinary: np.ndarray, seed: int) -> np.ndarray:
    """Return copies [reference, pos] of `ids`, with ordinary text in each run of varied tokens."""
    rng, references = np.random.default_rng(seed), np.tile(ids, (REFERENCES, 1))
    if len(ordinary):
        for run in runs_of(varied):
            starts = rng.integers(len(ordinary), size=(REFERENCES, 1))
            references[:, run] = ordinary.take(starts + np.arange(len(run)), mode="wrap")
    if len(np.unique(references, axis=0)) < FEWEST_DISTINCT:
        raise InputError(
            "The ordinary text has too few different tokens for this model, so the copies of the "
            "prompt would hardly differ. Give texts=, a list of passages that the model can read."
        )
    return references


def _answer_tokens(model: Model, prompt: Spans, answer: Any, wrong: Any) -> tuple[Ids, Ids]:
    """Return the tokens of the answer and of the wrong answer. Either may have none."""
    if wrong and not answer:
        raise InputError("A wrong answer needs an answer beside it. Give both, or neither.")
    if answer and not isinstance(answer, str) and not wrong:
        return tuple(model.prompt_ids(answer)), ()
    try:
        spelt = spell(model, prompt.text, [word for word in (answer, wrong) if word])
    except BadRow as problem:
        raise InputError(f"This prompt cannot be used: {problem}") from None
    if not wrong:
        return tuple(spelt[0] if answer else ()), ()
    for tokens in spelt:
        if len(tokens) > 1:
            raise InputError(
                f"The answer {shown(model, tokens)} is {len(tokens)} tokens, and a contrast needs "
                "two single tokens. Give their first tokens that differ, or no wrong answer."
            )
    if spelt[0] == spelt[1]:
        raise InputError("The answer is also the wrong answer. Give two different ones.")
    return tuple(spelt[0]), tuple(spelt[1])


def _repeats(model: Model, prompt: Spans, varied: Sequence[int], answer: Ids) -> dict[int, int]:
    """Map each position at which `answer` repeats varied text to the position that it repeats."""
    # The first token stands in for the prompt, so that the answer's first token counts as text.
    spans, sources = spans_of(model, [model.bos, *answer]), {}
    for run in runs_of(varied):
        words = prompt.text[prompt.spans[run[0]][0] : prompt.spans[run[-1]][1]]
        for positions in spans.occurrences(words) if words.strip() else []:
            for count, at in enumerate(positions):  # it may be cut into more or fewer tokens
                sources[len(prompt.ids) + at - 1] = run[count % len(run)]
    return sources


def lone_questions(
    model: Model,
    prompt: Spans,
    answer: Any,
    wrong_answer: Any,
    varied: Sequence[int],
    ordinary: np.ndarray,
    seed: int,
) -> list[Question]:
    """Ask about a prompt with no twin: once, or for each token of an answer that has several."""
    answer, wrong = _answer_tokens(model, prompt, answer, wrong_answer)
    ids = prompt.ids + answer[:-1]
    model.check_length(len(ids))
    references = draw_references(ids, varied, ordinary, seed)

    # Where the answer repeats the varied text, it repeats that text's replacement.
    repeats = _repeats(model, prompt, varied, answer) if len(answer) > 1 else {}
    repeats = {at: source for at, source in repeats.items() if at < len(ids)}
    references[:, list(repeats)] = references[:, list(repeats.values())]

    questions = []
    for length in range(len(prompt.ids), len(ids) + 1):
        given, own = ids[:length], answer[length - len(prompt.ids) :][:1]
        text = prompt.text + continuation(model.tokenizer, given[len(prompt.ids) :])
        positions = tuple(at for at in sorted({*varied, *repeats}) if at < length)
        copies = tuple(map(tuple, references[:, :length].tolist()))
        pair = Pair(given, given, own, wrong, {"clean": text})
        questions.append(Question(pair, copies, positions[0], positions, text, prompt.template))
    return questions


def lone_task(model: Model, questions: Sequence[Question]) -> Task:
    """Return a task with the prompts of `questions`, which have no twins, and their metric."""
    pairs = tuple(question.pair for question in questions)
    task = Task("prompts", "Prompts", pairs, "kl", True, model.vocabulary_digest, NO_REFERENCE)
    if pairs and pairs[0].wrong_answers:
        return replace(task, metric="logit-diff")
    return replace(task, metric=Likelihood()) if pairs and pairs[0].answers else task
