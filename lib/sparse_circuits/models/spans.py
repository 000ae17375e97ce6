"""Where each token of a prompt stands in its text, so that tokens can be named by their words."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from ..support.checks import Integer, validated
from ..support.errors import InputError
from .edits import indices
from .model import Model
from .prompts import Chat, chat_text, is_chat
from .tokens import continuation

Span = tuple[int, int]  # the characters text[start:end]
PLACEHOLDER = "\ue000"  # a character for private use, which no template has


@dataclass(frozen=True)
class Spans:
    """A prompt's tokens and its text."""

    ids: tuple[int, ...]
    text: str
    spans: tuple[Span, ...]  # of each token; an added first token has an empty one
    template: frozenset[int] = frozenset()  # the positions that a chat's template wrote

    @property
    def own(self) -> list[int]:
        """The positions of the user's own text. The first position is never among them."""
        return [at for at in range(1, len(self.ids)) if at not in self.template]

    def occurrences(self, words: str) -> list[list[int]]:
        """Return the positions of each occurrence of `words` in the user's own text.

        If they occur as whole words, then occurrences inside a longer word do not count.
        """
        pattern = re.escape(words.strip() or words)
        for regex in (rf"(?<!\w){pattern}(?!\w)", pattern):
            found = [self.covering(match.span()) for match in re.finditer(regex, self.text)]
            found = [
                positions
                for positions in found
                if positions and self.template.isdisjoint(positions)
            ]
            if found:
                return found
        return []

    def find(self, words: str) -> list[int]:
        """Return the positions of `words`, which must occur exactly once."""
        found = self.occurrences(words) if words else []
        if not found:
            raise InputError(f"{words!r:.60} is not in the prompt. Spell it as the prompt does.")
        if len(found) > 1:
            places = " and ".join(map(str, found[:3]))
            raise InputError(
                f"{words!r:.60} is in the prompt {len(found)} times, such as at the positions "
                f"{places}. Give the positions that you mean."
            )
        return found[0]

    def positions(self, given: Any) -> list[int]:
        """Return the sorted positions that `given` names: by words, by numbers, or by both."""
        items = given.tolist() if hasattr(given, "tolist") else given
        positions: set[int] = set()
        for item in items if isinstance(items, list | tuple | range) else [items]:
            if isinstance(item, str):
                positions.update(self.find(item))
            else:
                number = validated(Integer, item, "A position")
                positions.update(indices("position", number, len(self.ids)).tolist())
        return sorted(positions)

    def covering(self, span: Span) -> list[int]:
        """Return the positions of the tokens that overlap these characters."""
        first, last = span
        return [at for at, (start, end) in enumerate(self.spans) if start < last and end > first]


def text_spans(model: Model, text: str, bos: bool = True) -> Spans:
    """Tokenise `text` as `Model.encode` does, and find each token in it."""
    ids = tuple(model.encode(text, bos))
    encoded = model.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    spans = [(0, 0), *encoded["offset_mapping"]]  # the first is for an added token, if there is one
    return Spans(ids, text, tuple(spans[len(spans) - len(ids) :]))


def spans_of(model: Model, prompt: Any) -> Spans:
    """Tokenise any prompt as `Model.prompt_ids` does, and find each token in its text."""
    ids = tuple(model.prompt_ids(prompt))
    if isinstance(prompt, str):
        return text_spans(model, prompt)
    if is_chat(prompt):
        chat = text_spans(model, chat_text(model.tokenizer, prompt, model.name), bos=False)
        messages = _message_spans(model, prompt, chat.text)
        own = {at for span in messages for at in chat.covering(span)}
        return replace(chat, template=frozenset(range(len(ids))) - own)

    pieces = [continuation(model.tokenizer, [token]) for token in ids]
    if ids[0] == model.bos:
        pieces[0] = ""
    ends = itertools.accumulate(map(len, pieces), initial=0)
    return Spans(ids, "".join(pieces), tuple(itertools.pairwise(ends)))


def _message_spans(model: Model, chat: Chat, text: str) -> list[Span]:
    """Find the messages in a chat's `text`: they are the gaps between the template's own parts."""
    blank: Chat = [{**message, "content": PLACEHOLDER} for message in chat]
    parts = chat_text(model.tokenizer, blank, model.name).split(PLACEHOLDER)
    match = re.fullmatch("(.*?)".join(map(re.escape, parts)), text, re.DOTALL)
    if match is None:
        raise InputError(
            f"The chat template of {model.name} changes with the messages, so its own tokens "
            "cannot be told from theirs. Give the chat's token ids, and name the words with vary=."
        )
    return [match.span(group) for group in range(1, len(parts))]
