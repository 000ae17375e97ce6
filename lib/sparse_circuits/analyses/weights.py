"""What a head's weights do, with no prompt. `core/maps.py` has the definitions."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.maps import HeadReader, HeadTable
from ..models.kernels import on_best_kernel
from ..models.model import Model
from ..support.checks import Count, PathLike, Whole
from ..support.errors import InputError, check_choice, warn
from ..support.files import read_data
from ..support.runtime import analysis, has_fast_bf16
from ..support.tables import read_table
from .cache import Arrays, map_items, stacked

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
    """Return the token ids of the pairs whose words, each after a space, are single tokens."""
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


def head_tables(
    model: Model, first_mlp: bool | str, sources: Tensor | None = None
) -> Callable[[int, int], HeadTable]:
    """Return a function from a layer and a head to its table, for a model that has such tables."""
    model.check_additive("Reading a head's weights")
    if first_mlp not in (True, False, "all"):
        raise InputError(f"first_mlp must be True, False or 'all'; got {first_mlp!r}.")
    reader = HeadReader(on_best_kernel(model.network), model.vocab, first_mlp, sources)
    model.check_finite(reader.unembedding)

    def table_of(layer: int, head: int) -> HeadTable:
        table = reader.table(layer, head)
        model.check_finite(table.values, table.w_out)
        return table

    return table_of


def sample_heads(model: Model, per_layer: int, seed: Whole = 0) -> list[tuple[int, int]]:
    """Draw `per_layer` heads from each layer, or take all of them if that is 0."""
    (layers, heads), rng = model.shape, np.random.default_rng(seed)
    chosen = (sorted(rng.permutation(heads)[: per_layer or None].tolist()) for _ in range(layers))
    return [(layer, head) for layer, some in enumerate(chosen) for head in some]


def head_frame(model: Model, heads: list[tuple[int, int]], **columns: Any) -> pd.DataFrame:
    frame = pd.DataFrame(heads, columns=["layer", "head"]).assign(**columns)
    frame.attrs = {"model": model.name, "heads": int(np.prod(model.shape))}
    return frame


@analysis
def salient_tokens(
    model: Model,
    head: Any,
    tokens: Count = 30,
    targets: Count = 5,
    *,
    first_mlp: bool | str = True,
) -> pd.DataFrame:
    """List the tokens to which one head's weights respond most, and what it promotes for each.

    Args:
        model: A model from `sc.load_model`.
        head: A `(layer, head)`.
        tokens: How many tokens to list.
        targets: How many promoted tokens to give for each.
        first_mlp: As in `sc.head_statistics`.

    Returns:
        A table with the columns `token`, `saliency` and `targets`.

    Example:
        >>> sc.salient_tokens(model, (9, 8))
    """
    table = head_tables(model, first_mlp)(*model.checked_heads([head])[0])
    saliency, sources = table.saliency().topk(min(tokens, model.vocab))
    tops = table.logits(sources).topk(min(targets, model.vocab)).indices
    return pd.DataFrame(
        {
            "token": model.pieces(sources),
            "saliency": saliency.cpu().numpy(),
            "targets": [model.pieces(row) for row in tops],
        }
    )


@analysis
def relation_scores(
    model: Model,
    relation: Any,
    heads: Any = None,
    *,
    k: Count | None = None,
    first_mlp: bool | str = True,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """Measure how far each head's weights map the words of a relation to their partners.

    Args:
        model: A model from `sc.load_model`.
        relation: A list of `(source, target)` words, a table with those two columns, or one of
            "copy-names", "country-capital", "country-language", "antonym" and "verb-past".
        heads: A list of `(layer, head)`. By default, all are scored.
        k: A target counts if it is among its source's top k tokens. By default that is 10, or 1
            for a relation that copies.
        first_mlp, cache: As in `sc.head_statistics`.

    Returns:
        A table with a row for each head. `score` is the share of targets in the top k, and
        `suppression` is the share in the bottom k.

    Example:
        >>> sc.relation_scores(model, "country-capital").nlargest(3, "score")
    """
    chosen = model.checked_heads(heads)
    sources, targets = torch.tensor(relation_ids(model, relation), device=model.device).T
    top = k or (1 if sources.equal(targets) else 10)
    table_of = head_tables(model, first_mlp, sources)

    def work(layer: int, head: int) -> Arrays:
        return {"scores": table_of(layer, head).relation_scores(targets, top).numpy()}

    results = map_items(
        f"Scoring a relation, {model.name}",
        model,
        chosen,
        lambda part: [work(*head) for head in part],
        chunk=1,
        method=("relation", sources.tolist(), targets.tolist(), top, first_mlp, model.vocab),
        cache=cache,
    )
    score, suppression = stacked(results, "scores").T
    frame = head_frame(model, chosen, score=score, suppression=suppression)
    frame.attrs |= {
        "relation": Path(relation).stem if isinstance(relation, str | Path) else "",
        "pairs": len(sources),
    }
    return frame


def reference_shares(model: Model) -> dict[str, float]:
    """Return the output spaces of two imagined heads: one for all names, and one for capitals."""
    tokens = model.tokenizer.convert_ids_to_tokens(list(range(model.vocab)))
    capitalised = sum(bool(re.match("[Ġ▁ ][A-Z]", token or "")) for token in tokens)
    cities = {city for _, city in relation_ids(model, "country-capital", only_targets=True)}
    return {"global": capitalised / model.vocab, "specific": len(cities) / model.vocab}


@analysis
def head_statistics(
    model: Model,
    heads: Any = None,
    *,
    per_layer: Whole = 0,
    seed: Whole = 0,
    first_mlp: bool | str = True,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """Measure two properties of each head's weights, over the whole vocabulary.

    Both are of its OV circuit, applied to each token's embedding. A token's *saliency* is the
    length of the result over that of the embedding. *Input skewness* is the skewness of that, which
    is high if a few tokens stand out. *Output space* is the share of the vocabulary that comes out
    as the top token for some input.

    Args:
        model: A model from `sc.load_model`.
        heads: A list of `(layer, head)`. By default, `per_layer` decides.
        per_layer: How many heads to draw from each layer. 0 takes all.
        seed: Of that draw.
        first_mlp: Whether an embedding passes the first MLP before a head reads it: True for heads
            above layer 0, False for none, and "all" for all.
        cache: A folder in which results are kept as they come, so that a stopped call resumes.

    Returns:
        A table with the columns `layer`, `head`, `input_skewness` and `output_space`.

    Example:
        >>> sc.plot(sc.head_statistics(model, per_layer=2))
    """
    heads = sample_heads(model, per_layer, seed) if heads is None else heads
    chosen, table_of = model.checked_heads(heads), head_tables(model, first_mlp)
    device = model.device
    screens = (
        device.type == "cpu" and model.network.dtype == torch.float32 and has_fast_bf16(device)
    )

    def work(layer: int, head: int) -> Arrays:
        table = table_of(layer, head)
        skewness, space = table.input_skewness(), table.output_space(screens)
        return {"skewness": np.array(skewness), "space": np.array(space)}

    results = map_items(
        f"Reading heads, {model.name}",
        model,
        chosen,
        lambda part: [work(*head) for head in part],
        chunk=1,
        method=("head statistics", first_mlp, model.vocab),
        cache=cache,
    )
    frame = head_frame(
        model,
        chosen,
        input_skewness=stacked(results, "skewness"),
        output_space=stacked(results, "space"),
    )
    frame.attrs |= reference_shares(model)
    return frame
