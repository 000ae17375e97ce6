"""What a head does on ordinary text, read from its attention patterns.

1. A *read* is a query-key pair with an attention weight over 0.2. In a sparse model, where most
   weights are exactly 0, any other weight makes a read. Reads of the first position do not count,
   since heads put attention there that they have no use for.
2. Each read is checked against four plain rules. The key may be the query *itself*, the *previous*
   token, an earlier *duplicate* of the query's token, or the token after such a duplicate, which
   is what an *induction* head reads.

A read may fit several rules. The caller pools the reads of many texts, and names the heads.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

LEAST_DENSE_WEIGHT = 0.2
RULES = ("itself", "previous", "duplicate", "induction")


class Reads(NamedTuple):
    """The reads of all heads in one text. Every field has a row for each read."""

    layer: np.ndarray
    head: np.ndarray
    query: np.ndarray
    key: np.ndarray
    weight: np.ndarray
    fits: np.ndarray  # [read, rule]


def reads_in(patterns: Tensor, ids: np.ndarray, is_dense: bool) -> Reads:
    """Take steps 1 and 2, for the `patterns` [layer, head, query, key] of the tokens `ids`."""
    is_read = patterns > LEAST_DENSE_WEIGHT if is_dense else patterns != 0
    is_read[..., 0] = False
    layer, head, query, key = is_read.nonzero().cpu().numpy().T
    fits = [
        key == query,
        key == query - 1,
        (ids[key] == ids[query]) & (key < query),
        ids[key - 1] == ids[query],
    ]
    weight = patterns[is_read].float().cpu().numpy()
    return Reads(layer, head, query, key, weight, np.column_stack(fits))
