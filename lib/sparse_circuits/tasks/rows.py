"""From one row of text to a `Pair` of token ids: what the user meant, or why not."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..errors import InputError
from ..models.model import Model
from ..models.tokens import continuation
from ..storage.texts import tidy
from .answers import after_year, shared_lead, spell
from .cells import BadRow, as_list, shown, whole_number
from .pair import Pair

SIDES = {"answers": "answer_ids", "wrong_answers": "wrong_answer_ids"}  # as words, and as ids


def has_stray_space(prompts: Sequence[str]) -> bool:
    """Whether a prompt ends in a space, or only one of the two starts with one."""
    clean, corrupt = map(tidy, prompts)
    return " " in (clean[-1], corrupt[-1]) or (clean[0] == " ") != (corrupt[0] == " ")


@dataclass(frozen=True)
class RowReader:
    model: Model
    _: KW_ONLY
    bos: bool = True
    needs_answers: bool = True
    whole_answers: bool = True  # or their first tokens that differ
    way_out: str = 'give answer_tokens="first" (--answer-tokens first)'  # of a longer answer

    def _answers(self, prompt: str, row: dict[str, Any]) -> tuple[list[int], list[list[int]]]:
        """The tokens that join the prompt, and then the answers and the wrong answers."""
        if "label" in row and not {"answers", "answer_ids"} & row.keys():
            try:
                return [], after_year(self.model, prompt, row["label"])
            except InputError:
                if self.needs_answers:  # to any other metric, a label may mean anything
                    raise
        words = [[] if ids in row else as_list(row.get(name, [])) for name, ids in SIDES.items()]
        spelt = spell(self.model, prompt, words[0] + words[1])
        for answer in spelt if self.whole_answers else ():
            if len(answer) != 1:
                text, pieces = continuation(self.model.tokenizer, answer), shown(self.model, answer)
                raise BadRow(
                    f"the answer {text!r:.80} is {len(answer)} tokens, not one: {pieces}. To "
                    f"compare the first tokens that differ, {self.way_out}"
                )
        lead = shared_lead(spelt) if all(words) else []
        tokens, sides = (ids[len(lead)] for ids in spelt), []
        for (name, ids), given in zip(SIDES.items(), words, strict=True):
            numbers = [whole_number(item) for item in as_list(row.get(ids, []))]
            if None in numbers:
                raise BadRow(f"the token id {row[ids]!r} is not a whole number")
            sides.append([n for n in numbers if n is not None] + [next(tokens) for _ in given])
            if self.needs_answers and not sides[-1]:
                raise BadRow(f"it has no {name.replace('_', ' ')}")
        return lead, sides

    def _drops_trailing_space(self, prompt: str, row: dict[str, Any]) -> bool:
        """True unless the space belongs to the prompt, as before a digit for some tokenizers."""
        try:
            _, (answers, _) = self._answers(prompt.rstrip(" "), row)
        except BadRow:
            return False
        return "answer_ids" not in row or self.model.pieces(answers)[0].startswith(" ")

    def __call__(self, row: dict[str, Any]) -> Pair:
        model = self.model
        for side in ("clean", "corrupt"):
            if not isinstance(row.get(side), str) or not row[side].strip():
                raise BadRow(f"its {side} prompt is missing or is not text")
        texts = [tidy(row["clean"]), tidy(row["corrupt"])]
        if has_stray_space(texts):  # a leading space is kept only where it looks meant
            texts = [text.lstrip(" ") for text in texts]
        if any(len(model.encode(text, most=model.window + 1)) > model.window for text in texts):
            raise BadRow(f"a prompt is beyond the context window of {model.window} tokens")
        bare = [text.rstrip(" ") for text in texts]
        if bare != texts and self._drops_trailing_space(texts[0], row):
            texts = bare
        clean, corrupt = (model.encode(text, self.bos) for text in texts)
        if len(clean) != len(corrupt) or clean == corrupt:
            problem = f"the prompts have unequal lengths, {len(clean)} and {len(corrupt)} tokens"
            raise BadRow(
                ("the clean and corrupt prompts are identical" if clean == corrupt else problem)
                + f"\n  clean:   {shown(model, clean)}\n  corrupt: {shown(model, corrupt)}"
            )

        lead, sides = self._answers(texts[0], row)
        right, wrong = (tuple(dict.fromkeys(ids)) for ids in sides)
        if both := sorted(set(right) & set(wrong)):
            raise BadRow(f"{shown(model, both)} is an answer and also a wrong answer")
        read = {
            "clean": texts[0] + continuation(model.tokenizer, lead),
            "corrupt": texts[1] + continuation(model.tokenizer, lead),
            "answers": model.pieces(right),
            "wrong_answers": model.pieces(wrong),
            "answer_ids": list(right),
            "wrong_answer_ids": list(wrong),
        }
        return Pair((*clean, *lead), (*corrupt, *lead), right, wrong, row | read)
