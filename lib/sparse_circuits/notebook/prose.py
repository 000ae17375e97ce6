"""What a notebook or command says of a result: its price in loss, its caption, its verdict."""

import html
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from IPython.display import display

from ..analyses.curves import Comparison, distinct, with_interval
from ..analyses.heads import EffectCurve
from ..analyses.quality import measure
from ..core.counts import FEWEST_PROMPTS
from ..models.model import Model
from ..models.sources import ADAPTERS
from ..support.checks import PathLike
from ..support.files import read_data
from ..support.runtime import show_warnings_plainly


def prepare() -> None:
    """Make warnings and tables read well."""
    show_warnings_plainly()
    warnings.filterwarnings("ignore", "Glyph .* missing from")
    pd.set_option("display.html.use_mathjax", False, "display.precision", 3)
    pd.set_option("display.max_colwidth", 160)


def as_html(text: object) -> str:
    """A paragraph in which `text` stays text."""
    look = 'class="mathjax_ignore tex2jax_ignore" style="white-space: pre-wrap; line-height: 1.5"'
    return f"<p {look}>{html.escape(str(text))}</p>"


def tell(*sentences: object) -> None:
    """Show prose that was computed from results."""
    text = " ".join(map(str, sentences))
    display({"text/html": as_html(text), "text/plain": text}, raw=True)


PUBLISHED: Any = read_data("published.json")
COST = ("loss", "density", "edges_per_token", "dense_loss")


def measured_price(dense: Model, sparse: Model, cache: PathLike | None) -> dict[str, Any]:
    before, after = (measure(model, cache=cache) for model in (dense, sparse))
    return after.summary() | {"dense_loss": before.loss}


def price(dense: Model, sparse: Model, cache: PathLike | None) -> dict[str, Any]:
    """What `sparse` saves and loses against `dense`, on the evaluation text, with a sentence.

    A shipped model's card holds those numbers already.
    """
    if not (dense.is_fast and sparse.is_fast):
        return {"text": f"The density and loss of {sparse.name} were not measured."}
    is_shipped = sparse.folder is not None and sparse.folder.parent == ADAPTERS
    is_as_measured = {m.stored.dtype for m in (dense, sparse)} == {torch.float32}
    is_its_base = not dense.is_sparse and (dense.source, dense.revision) == (
        sparse.source,
        sparse.revision,
    )
    if is_shipped and is_as_measured and is_its_base:
        cost = {name: sparse.card["quality"][name] for name in COST}
    else:
        cost = measured_price(dense, sparse, cache)
    loss, before = cost["loss"], cost["dense_loss"]
    gate = f"{sparse.card['gate']} gate, " if sparse.card else ""
    rehearsed = ", ".join(sparse.card.get("rehearsed", [])) or "nothing"
    text = (
        f"{sparse.name}: {gate}density {cost['density']:.2%}, loss {loss:.2f} against "
        f"{before:.2f} nats ({loss - before:+.2f})"
        + (f"; rehearsed: {rehearsed}." if sparse.card else ".")
    )
    return cost | {"text": text}


def bands(results: Sequence[Comparison[Any]]) -> str:
    if all(result.dense.prompts >= FEWEST_PROMPTS for result in results):
        return "Bands: 95% intervals over prompts."
    return f"A 95% band is drawn only for {FEWEST_PROMPTS} prompts or more."


def explained_caption(results: Sequence[Comparison[EffectCurve]], notes: Sequence[str]) -> str:
    accuracies = "; ".join(
        f"{r.title} {r.dense.scores.accuracy:.2f} / {r.sparse.scores.accuracy:.2f} "
        f"({r.dense.prompts} prompts)"
        for r in results
    )
    first = results[0].dense
    ranking = "estimated from gradients" if first.ranking == "gradient" else first.ranking
    return " ".join(
        [
            *notes,
            f"Accuracy, dense / sparse: {accuracies}.",
            f"Ranking: {ranking}. Ablation: {first.ablation}. Small type: heads needed for "
            f"{results[0].threshold:g}, dense / sparse.",
            bands(results),
            *(doubt for r in results for curve in r.curves for doubt in curve.warnings),
        ]
    )


def verdict(result: Comparison[Any]) -> str:
    if result.dense.prompts < FEWEST_PROMPTS:
        return "That is too few prompts for a verdict."
    if result.verdict == "open":
        return "These prompts cannot tell the two apart."
    return f"The sparse model needs {result.verdict}."


def beside_published(figure: str, results: Sequence[Comparison[Any]]) -> pd.DataFrame:
    rows = {}
    for result, renamed in zip(results, distinct(results), strict=True):
        theirs = PUBLISHED.get(figure, {"panels": {}})["panels"].get(result.title, {})
        rows[renamed.title] = {
            "published model": theirs.get("model", "none"),
            "published ratio": f"{theirs['ratio']}x" if theirs else "",
            "published dense count": theirs.get("dense", ""),
            "our model": result.dense.model,
            "our ratio": with_interval(result.ratio, *result.interval),
            "our dense count": result.counts[0],
        }
    return pd.DataFrame(rows).T
