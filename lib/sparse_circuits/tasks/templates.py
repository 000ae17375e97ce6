"""Prompt pairs drawn from templates and word lists.

A specification (see `data/tasks/`) has:
- `words`: lists by name. The draw `name2` is the second distinct pick from the list `name`, and
  `noun1.0` is the first form of a pick that has several.
- `templates`: text with `{slots}`.
- `variants`: which draw fills each slot in the clean and in the corrupt prompt, and which draws
  are the answers. A slot that a variant leaves out is filled by the draw of its own name. A key
  such as `corrupt, subject swapped` gives another way to corrupt the same prompt.
- `roles`, in a variant: the task's own names for positions, each with the slot that stands there.
- `joined`, if true: answers follow the prompt without a space.

A pair is kept only if every drawn word is one token for the model at hand.
"""

import random
import string
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..models.model import Model
from ..models.spans import text_spans
from ..support.errors import InputError, TokenizerSplits

PATIENCE = 2000  # failed draws in a row, after which no more pairs are thought to exist


class _Draws:
    def __init__(self, words: dict[str, list[Any]], rng: random.Random) -> None:
        self.picks = {name: rng.sample(pool, min(len(pool), 20)) for name, pool in words.items()}

    def __getitem__(self, draw: str) -> str:
        pick, _, form = draw.partition(".")
        name = pick.rstrip(string.digits)
        word = self.picks[name][int(pick[len(name) :] or 1) - 1]
        return word[int(form)] if form else word


class Filled(NamedTuple):
    """A template with words in its slots."""

    text: str
    positions: dict[str, list[int]]  # of each slot's tokens, counted from the end


def _fill(template: str, slots: dict[str, str], draws: _Draws, model: Model) -> Filled | None:
    """Fill a template. Return None if a drawn word is not exactly one token in it."""
    text, drawn = "", []
    for literal, slot, _, _ in string.Formatter().parse(template):
        text += literal
        if slot:
            word = draws[slots.get(slot, slot)]
            text += word
            drawn.append((slot, word, len(text)))

    spans = text_spans(model, text, bos=False).spans
    tokens = {(text[a:b].strip(), b): at - len(spans) for at, (a, b) in enumerate(spans)}
    positions = defaultdict(list)
    for slot, word, end in drawn:
        if (word, end) not in tokens:
            return None
        positions[slot].append(tokens[word, end])
    return Filled(text, positions)


def corruptions(spec: dict[str, Any]) -> list[str]:
    return [key.removeprefix("corrupt, ") for key in spec["variants"][0] if ", " in key]


def draw_rows(
    name: str, spec: dict[str, Any], model: Model, seed: int | str, corruption: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yield distinct rows. With one seed, a task of 8 is so the first 8 rows of a task of 32."""
    rng, seen, failures = random.Random(seed), set(), 0
    while failures < PATIENCE:
        failures += 1
        template, variant = rng.choice(spec["templates"]), rng.choice(spec["variants"])
        draws = _Draws(spec["words"], rng)
        if corruption:
            variant = variant | {"corrupt": variant[f"corrupt, {corruption}"]}
        filled = _fill(template, variant.get("clean", {}), draws, model)
        twin = _fill(template, variant.get("corrupt", {}), draws, model)
        if filled is None or twin is None or filled.text in seen:
            continue
        row: dict[str, Any] = {"clean": filled.text, "corrupt": twin.text}
        if "label" in variant:
            row["label"] = draws[variant["label"]]
        if "roles" in variant:
            row["roles"] = {role: filled.positions[s] for role, s in variant["roles"].items()}
        clean, space = model.encode(row["clean"]), "" if spec.get("joined") else " "
        fits = len(clean) == len(model.encode(row["corrupt"]))
        for side in {"answers", "wrong_answers"} & variant.keys():
            whole = [model.encode(row["clean"] + space + draws[draw]) for draw in variant[side]]
            row[f"{side[:-1]}_ids"] = [ids[-1] for ids in whole]
            fits &= all(ids[:-1] == clean for ids in whole)
        if fits:
            failures = 0
            seen.add(row["clean"])
            yield row | {"template": template}
    if seen:
        raise InputError(f"The task {name!r} has about {len(seen)} distinct pairs. Ask for fewer.")
    raise TokenizerSplits(
        f"{model.name} cannot do the task {name!r}: its tokenizer splits {spec['needs']} into "
        "several tokens. Choose another task, or write a task file for this model."
    )
