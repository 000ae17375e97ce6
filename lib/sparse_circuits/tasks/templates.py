"""Prompt pairs drawn from templates and word lists.

A specification (see `data/tasks/`) has:
- `words`: lists by name. The draw `name2` is the second distinct pick from the list `name`, and
  `noun1.0` is the first form of a pick that has several.
- `templates`: text with `{slots}`.
- `variants`: which draw fills each slot in the clean and in the corrupt prompt, and which draws
  are the answers. A slot that a variant leaves out is filled by the draw of its own name. A key
  such as `corrupt, subject swapped` gives another way to corrupt the same prompt.
- `joined`, if true: answers follow the prompt without a space.

A pair is kept only if every drawn word is one token for the model at hand.
"""

import random
import string
from collections.abc import Iterator
from typing import Any

from ..models.model import Model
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


def _fill(template: str, slots: dict[str, str], draws: _Draws, model: Model) -> str | None:
    """Return the filled template, or None if a drawn word is not exactly one token in it."""
    text, spans = "", []
    for literal, slot, _, _ in string.Formatter().parse(template):
        text += literal
        if slot:
            word = draws[slots.get(slot, slot)]
            spans.append((word, len(text) + len(word)))
            text += word
    encoded = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    tokens = {(text[start:end].strip(), end) for start, end in encoded["offset_mapping"]}
    return text if tokens.issuperset(spans) else None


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
        row: dict[str, Any] = {
            side: _fill(template, variant.get(side, {}), draws, model)
            for side in ("clean", "corrupt")
        }
        if "label" in variant:
            row["label"] = draws[variant["label"]]
        if None in row.values() or row["clean"] in seen:
            continue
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
