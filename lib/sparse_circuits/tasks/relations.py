"""Relations: pairs of a source word and a target word, as token ids."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, check_choice, warn
from ..models.model import Model
from ..storage.files import read_data
from ..storage.tables import read_table

COLUMNS = ("source", "target")
SHIPPED = read_data("relations.json")["relations"]  # a lone word stands for itself twice


def _word_pairs(relation: Any) -> list[tuple[str, str]]:
    if isinstance(relation, str) and not Path(relation).suffix:
        check_choice("relation (or file)", relation, SHIPPED)
        return [(item.split(">")[0], item.split(">")[-1]) for item in SHIPPED[relation].split()]
    where = relation if isinstance(relation, str | os.PathLike) else "The relation"

    def is_header(keys: Sequence[str]) -> bool:
        return set(COLUMNS) <= set(keys)

    rows = read_table(relation, where, is_header, "the columns source and target.", COLUMNS)
    for place, row in rows:
        if not is_header(list(row)):
            raise InputError(f"{where}, {place}, needs both a source and a target word.")
    return [(str(row["source"]).strip(), str(row["target"]).strip()) for _, row in rows]


def relation_ids(model: Model, relation: Any, only_targets: bool = False) -> list[tuple[int, int]]:
    """The pairs whose words, each after a space, are one token for `model`."""
    words = _word_pairs(relation)
    if only_targets:
        words = [(target, target) for _, target in words]
    lead = len(model.encode("a"))  # tokenised in context, since some tokenizers add a space
    encoded = [[model.encode(f"a {word}")[lead:] for word in pair] for pair in words]
    pairs = [
        (source[0], target[0]) for source, target in encoded if len(source) == len(target) == 1
    ]
    if not pairs and not only_targets:
        raise InputError(
            f"No pair of this relation is two single tokens for {model.name}. Add some."
        )
    if len(pairs) < len(words) and not (isinstance(relation, str) and relation in SHIPPED):
        warn(f"Left out {len(words) - len(pairs)} of {len(words)} pairs: a word is several tokens.")
    return pairs
