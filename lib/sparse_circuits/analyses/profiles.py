"""`profile_heads`: what each head does on ordinary text. `core/profiles.py` has the rules."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from ..core.profiles import RULES, reads_in
from ..models.model import Model
from ..models.tokens import continuation
from ..support.checks import Count, Length, PathLike, checked
from ..support.errors import InputError
from ..support.runtime import analysis
from ..support.texts import read_texts
from .cache import Arrays, map_items

CONTEXT = 64  # tokens of each text, by default
FAVOURITES = 5  # tokens that a head's row lists
FEWEST_READS = 3  # of a token, for it to be a favourite
KEPT_EXAMPLES = 20  # for each head
LEAD = 6  # tokens that an example shows before its key
NAMING_SHARE = 0.5


class Profiles(pd.DataFrame):
    """A table with a row for each head. `.examples((layer, head))` shows one of them at work."""

    _metadata: ClassVar = ["_examples"]

    @property
    def _constructor(self) -> type["Profiles"]:
        return Profiles

    @checked
    def examples(self, head: tuple[int, int], count: Count = 3) -> pd.DataFrame:
        """Return a head's strongest reads, with up to 20 rows: `read`, `reader`, `weight`, `text`.

        The text ends with the reader, and the token that is read stands in square brackets.
        """
        if head not in self._examples:
            raise InputError(f"{head} is not a head of this model. Give a (layer, head).")
        return self._examples[head].head(count).copy()


@analysis
def profile_heads(
    model: Model,
    texts: Any = None,
    *,
    context: Length = CONTEXT,
    cache: PathLike | None = None,
) -> Profiles:
    """Say what each head does on ordinary text.

    A head *reads* a token if that attention edge is open or, in a dense model, has a weight over
    0.2. Reads of the first position are left out.

    Args:
        model: A model from `sc.load_model`.
        texts: A list of strings, or a text or JSONL file. By default it is the evaluation text.
        context: How many tokens of each text are used.
        cache: A folder in which results are kept as they come, so that a stopped call resumes.

    Returns:
        A table with a row for each head. `rate` is its reads per token, and `distance` is how far
        back they go, as a median. `tokens` are those that it reads most beyond their frequency.
        `itself`, `previous`, `duplicate` and `induction` are the shares of reads that fit each
        rule, and `name` is a rule that over half fit. `.examples((layer, head))` gives examples.

    Example:
        >>> profiles = sc.profile_heads(model)
        >>> profiles.examples((4, 11))
    """
    length = min(context, model.window)
    rows = [row for text in read_texts(texts) if len(row := model.encode(text, most=length)) > 1]
    if not rows:
        raise InputError("There is no text to read. Give at least one non-empty string.")

    def work(chunk: Sequence[list[int]]) -> list[Arrays]:
        (ids,) = chunk
        patterns = model.patterns(ids)[0]
        model.check_finite(patterns)
        return [reads_in(patterns, np.array(ids), not model.is_sparse)._asdict()]

    title = f"Profiling heads, {model.name}"
    results = map_items(title, model, rows, work, chunk=1, method="profiles", cache=cache)
    reads = pd.concat(
        (
            _as_table(found, number, ids)
            for number, (found, ids) in enumerate(zip(results, rows, strict=True))
        ),
        ignore_index=True,
    )

    counts = pd.Series([token for ids in rows for token in ids[1:]]).value_counts()
    by_head = dict(list(reads.groupby(["layer", "head"])))
    every = {head: by_head.get(head, reads[:0]) for head in np.ndindex(model.shape)}
    table = Profiles([_profile(model, head, own, counts) for head, own in every.items()])
    table._examples = {head: _examples(model, own, rows) for head, own in every.items()}
    table.attrs["model"] = model.name
    return table


def _as_table(found: Arrays, text: int, ids: list[int]) -> pd.DataFrame:
    """Return a row for each read in the text of that number."""
    columns = {name: values for name, values in found.items() if name != "fits"}
    columns |= dict(zip(RULES, found["fits"].T, strict=True))
    tokens = np.array(ids)
    return pd.DataFrame(columns).assign(
        text=text, read=tokens[found["key"]], reader=tokens[found["query"]]
    )


def _profile(
    model: Model, head: tuple[int, ...], reads: pd.DataFrame, counts: pd.Series
) -> dict[str, Any]:
    """Return one head's row. `counts` says how often each token stands in the texts."""
    shares = reads[list(RULES)].mean()
    is_named = len(reads) > 0 and shares.max() > NAMING_SHARE

    # A token's part in the KL divergence between what is read and what is there is large if it is
    # read often, and more often than its frequency would suggest.
    times_read = reads["read"].value_counts()
    read, there = times_read / len(reads), counts[times_read.index] / counts.sum()
    excess = (read * np.log(read / there))[times_read >= FEWEST_READS]
    return {
        "layer": head[0],
        "head": head[1],
        "name": shares.idxmax() if is_named else "",
        "rate": len(reads) / counts.sum(),
        "distance": (reads["query"] - reads["key"]).median(),
        "tokens": model.pieces(excess[excess > 0].nlargest(FAVOURITES).index),
        **shares,
    }


def _examples(model: Model, reads: pd.DataFrame, rows: Sequence[list[int]]) -> pd.DataFrame:
    """Return a head's strongest reads in context, with at most one for each pair of tokens."""
    strongest = reads.sort_values("weight", ascending=False, kind="stable")
    strongest = strongest.drop_duplicates(["read", "reader"]).head(KEPT_EXAMPLES)
    examples = []
    for read in strongest.itertuples():
        ids = rows[read.text]
        before, key, after, reader = (
            continuation(model.tokenizer, ids[start:end])
            for start, end in (
                (max(1, read.key - LEAD), read.key),
                (read.key, read.key + 1),
                (read.key + 1, read.query + 1),
                (read.query, read.query + 1),
            )
        )
        examples.append((key, reader, read.weight, f"{before}[{key}]{after}"))
    return pd.DataFrame(examples, columns=["read", "reader", "weight", "text"])
