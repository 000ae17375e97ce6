"""Two statistics of a head, over the whole vocabulary.

- A token's saliency is |e W_V W_O| / |e|. Input skewness is its skewness over the vocabulary.
- Output space is the share of tokens that are some token's top target, with U at unit length.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from ...checks import PathLike, Whole
from ...models.model import Model
from ...tasks.relations import relation_ids
from ..chunks import Arrays, map_items, stacked
from ..entry import analysis
from .argmax import top_targets
from .reader import HeadReader, head_frame, row_lengths, sample_heads


def reference_shares(model: Model) -> dict[str, float]:
    """The output space of a head that copies every capitalised word, and of one for capitals."""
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
    """Input skewness and output space over the whole vocabulary.

    Without `heads`, it takes a seeded choice of `per_layer` heads in each layer, or all for 0.
    """
    heads = sample_heads(model, per_layer, seed) if heads is None else heads
    chosen, reader = model.checked_heads(heads), HeadReader(model, first_mlp)
    target_lengths = row_lengths(reader.unembedding)[:, None]

    def work(layer: int, head: int) -> Arrays:
        values, w_out = reader.factors(layer, head)
        saliency = reader.saliency(layer, values, w_out).cpu().double()
        spread = saliency - saliency.mean()
        skewness = spread.pow(3).mean() / spread.square().mean() ** 1.5
        reached = top_targets(values, reader.unembedding @ w_out.T / target_lengths).unique()
        return {"skewness": skewness.numpy(), "space": np.array(len(reached) / model.vocab)}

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
