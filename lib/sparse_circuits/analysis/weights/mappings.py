"""Which tokens a head maps to which: its salient tokens, and its scores on a relation.

A relation's score is the share of its pairs whose target is among the source's top k logits.
"""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ...checks import Count, PathLike
from ...models.model import Model
from ...tasks.relations import relation_ids
from ..chunks import Arrays, map_items, stacked
from ..entry import analysis
from .reader import HeadReader, head_frame


@analysis
def salient_tokens(
    model: Model,
    head: Any,
    tokens: Count = 30,
    targets: Count = 5,
    *,
    first_mlp: bool | str = True,
) -> pd.DataFrame:
    """The head's most salient tokens, each with its top targets."""
    (layer, index), reader = model.checked_heads([head])[0], HeadReader(model, first_mlp)
    values, w_out = reader.factors(layer, index)
    saliency, sources = reader.saliency(layer, values, w_out).topk(min(tokens, model.vocab))
    tops = (values[sources] @ w_out @ reader.unembedding.T).topk(min(targets, model.vocab)).indices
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
    """How far each head promotes a relation (`score`), and how far it suppresses it.

    `relation` is a shipped one's name, a list of (source, target) words, or a table with those
    columns. `k` is 1 for a relation that copies, and otherwise 10.
    """
    chosen = model.checked_heads(heads)
    sources, targets = torch.tensor(relation_ids(model, relation), device=model.device).T
    k = (1 if sources.equal(targets) else 10) if k is None else k
    reader = HeadReader(model, first_mlp, sources)

    def work(layer: int, head: int) -> Arrays:
        values, w_out = reader.factors(layer, head)
        outputs, found = w_out @ reader.unembedding.T, []
        for some, wanted in zip(values.split(64), targets.split(64), strict=True):
            logits = some @ outputs
            own = logits.gather(1, wanted[:, None])
            # The (k + 1)th from each end is strictly beyond: ties count against the target.
            ends = [
                (sign * logits).topk(min(k + 1, model.vocab)).values[:, -1:] for sign in (1, -1)
            ]
            found.append(torch.cat([own > ends[0], -own > ends[1]], 1))
        return {"scores": torch.cat(found).cpu().double().mean(0).numpy()}

    results = map_items(
        f"Scoring a relation, {model.name}",
        model,
        chosen,
        lambda part: [work(*head) for head in part],
        chunk=1,
        method=("relation", sources.tolist(), targets.tolist(), k, first_mlp, model.vocab),
        cache=cache,
    )
    score, suppression = stacked(results, "scores").T
    frame = head_frame(model, chosen, score=score, suppression=suppression)
    frame.attrs |= {
        "relation": Path(relation).stem if isinstance(relation, str | Path) else "",
        "pairs": len(sources),
    }
    return frame
