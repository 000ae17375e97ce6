"""What the user of the explorer asks about, and how one model answers that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..analyses.questions import (
    Question,
    lone_questions,
    ordinary_tokens,
    varied_positions,
)
from ..analyses.trace_results import Trace
from ..analyses.traces import Settings, trace, trace_question
from ..models.model import Model
from ..models.spans import spans_of
from ..support.errors import InputError
from ..viewer.data import Data, heading
from ..viewer.words import token_names

TOLERANCE = 0.15  # of a faithful trace, if the notebook has no such parameter
ANSWER_TOKENS = 32  # the most that a chat model may answer


@dataclass(frozen=True)
class Request:
    """What the user asks about."""

    prompt: str
    corrupt: str = ""
    answer: str = ""
    wrong_answer: str = ""
    chat: bool = False  # whether the prompt is a user's message
    vary: tuple[int, ...] = ()  # positions; none stands for the whole prompt
    answer_ids: tuple[int, ...] = ()  # the answer's tokens, once they are known
    token: int = 0  # which of those to trace

    def wrapped(self, text: str) -> Any:
        """Return a prompt or its twin as `sc.trace` takes it."""
        return [{"role": "user", "content": text}] if self.chat else text


def _questions(model: Model, request: Request, answer: Any, seed: int) -> list[Question]:
    spans = spans_of(model, request.wrapped(request.prompt))
    varied = varied_positions(spans, list(request.vary) or None)
    return lone_questions(model, spans, answer, None, varied, ordinary_tokens(model, None), seed)


def answer_ids_of(model: Model, request: Request, seed: int) -> tuple[int, ...]:
    """Return the tokens of the answer that was typed, or else of a chat model's own answer."""
    if request.corrupt or request.wrong_answer or not (request.answer or request.chat):
        return ()
    if request.answer:
        return tuple(q.pair.answers[0] for q in _questions(model, request, request.answer, seed))
    chat = request.wrapped(request.prompt)
    spans = spans_of(model, chat)
    room = (model.context or model.window) - len(spans.ids)
    answer = model.generate(chat, max(1, min(ANSWER_TOKENS, room)))
    # Encode it after the prompt, since some tokenizers put a space before a first word.
    ids, length = tuple(model.encode(spans.text + answer, bos=False)), len(spans.ids)
    return ids[length:] if ids[:length] == spans.ids else tuple(model.encode(answer, bos=False))


def find_trace(
    model: Model, request: Request, settings: Mapping[str, Any], is_rough: bool
) -> Trace:
    """Return the rough or the faithful trace of one model."""
    threshold, tolerance = settings["threshold"], settings.get("tolerance", TOLERANCE)
    seed, cache = settings["seed"], settings["cache"]
    if request.answer_ids:
        so_far = list(request.answer_ids[: request.token + 1])
        question = _questions(model, request, so_far, seed)[-1]
        return trace_question(
            model, question, Settings(threshold, tolerance, seed, is_rough), cache
        )
    return trace(
        model,
        request.wrapped(request.prompt),
        request.wrapped(request.corrupt) if request.corrupt else None,
        request.answer or None,
        request.wrong_answer or None,
        vary=list(request.vary) or None,
        threshold=threshold,
        tolerance=tolerance,
        rough=is_rough,
        seed=seed,
        force=settings["force"],
        cache=cache,
    )


def heading_of(model: Model, request: Request) -> Data:
    """Return what the page shows of a request before it has a trace, or refuse the request."""
    if not request.prompt.strip(" "):
        raise InputError("The prompt is empty. Type some text.")
    spans = spans_of(model, request.wrapped(request.prompt))
    varied: Sequence[int] = request.vary
    if request.corrupt:
        twin = model.prompt_ids(request.wrapped(request.corrupt))
        varied = [at for at, (a, b) in enumerate(zip(spans.ids, twin, strict=False)) if a != b]
    labels, answer = model.labels(spans.ids), token_names(model.labels(request.answer_ids))
    above = heading(labels, spans.text, spans.template, varied, request.corrupt or None)
    return above | {"answer": answer, "token": request.token}
