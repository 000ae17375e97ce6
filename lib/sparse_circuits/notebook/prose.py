"""What a notebook or command says of a result: its price in loss, its caption, its verdict."""

import copy
import html
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from IPython.display import display

from ..analyses.curves import Comparison, distinct, with_interval
from ..analyses.explained_effect import EffectCurve
from ..analyses.quality import measure
from ..core.counts import FEWEST_PROMPTS
from ..models.adapter import load_adapter
from ..models.identity import has_weights, weights_hash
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
    """Return an HTML paragraph that shows `text` as it is, and not as markup or mathematics."""
    look = 'class="mathjax_ignore tex2jax_ignore" style="white-space: pre-wrap; line-height: 1.5"'
    return f"<p {look}>{html.escape(str(text))}</p>"


def tell(*sentences: object) -> None:
    """Show prose that was computed from results."""
    text = " ".join(map(str, sentences))
    display({"text/html": as_html(text), "text/plain": text}, raw=True)


PUBLISHED: Any = read_data("published.json")
COST = ("loss", "density", "edges_per_token", "dense_loss", "kl", "agreement")


def measured_price(dense: Model, sparse: Model, cache: PathLike | None) -> dict[str, Any]:
    """Measure every number of `COST` on the evaluation text."""
    return measure(sparse, dense=dense, cache=cache).summary()


def _is_as_shipped(dense: Model, sparse: Model) -> bool:
    """Return whether these are the two models on which a shipped card's numbers were measured."""
    if sparse.folder is None or sparse.folder.parent != ADAPTERS:
        return False
    if not all(name in sparse.card.get("quality", {}) for name in COST):
        return False
    if {dense.stored.dtype, sparse.stored.dtype} != {torch.float32}:
        return False
    if dense.is_sparse or not has_weights(dense.stored, sparse.card["base"]):
        return False
    # The sparse model may have been edited since it was loaded, so compare it with a fresh one.
    spare = dense.stored.with_maps(lambda layer, name, linear: copy.deepcopy(linear))
    fresh = load_adapter(sparse.folder, dense.stored).merged(spare)
    return weights_hash(fresh) == weights_hash(sparse.stored)


def price(dense: Model, sparse: Model, cache: PathLike | None) -> dict[str, Any]:
    """Return what `sparse` saves and loses against `dense`, on the evaluation text.

    The result has each number of `COST`, and a sentence as its "text". The numbers come from the
    card of a shipped model that is set against its own base, and are otherwise measured.
    """
    if not (dense.is_fast and sparse.is_fast):
        return {"text": f"The density and loss of {sparse.name} were not measured."}
    if _is_as_shipped(dense, sparse):
        cost = {name: sparse.card["quality"][name] for name in COST}
    else:
        cost = measured_price(dense, sparse, cache)

    facts = [
        f"density {cost['density']:.2%}",
        f"loss {cost['loss']:.2f} against {cost['dense_loss']:.2f} nats "
        f"({cost['loss'] - cost['dense_loss']:+.2f})",
        f"KL {cost['kl']:.2f} nats",
        f"top-token agreement {cost['agreement']:.0%}",
    ]
    text = ", ".join(facts)
    if sparse.card:
        rehearsed = ", ".join(sparse.card.get("rehearsed", [])) or "nothing"
        text = f"{sparse.card['gate']} gate, {text}; rehearsed: {rehearsed}"
    return cost | {"text": f"{sparse.name}: {text}."}


def bands(results: Sequence[Comparison[Any]]) -> str:
    """Return a sentence on the bands around the curves, or on why some have none."""
    if all(result.dense.prompts >= FEWEST_PROMPTS for result in results):
        return "Bands: 95% intervals over prompts."
    return f"A 95% band is drawn only for {FEWEST_PROMPTS} prompts or more."


def caption(results: Sequence[Comparison[Any]], notes: Sequence[str] = ()) -> str:
    """Return the caption of a figure of `results`.

    It gives the price of each sparse model that has one, the `notes`, how to read the figure, and
    any doubts about its curves.
    """
    sentences = []
    prices = {result.sparse.model: result.price for result in results if result.price}
    for name, cost in prices.items():
        if "density" in cost:
            gap = cost["loss"] - cost["dense_loss"]
            sentences.append(f"{name}: density {cost['density']:.2%}, loss {gap:+.2f} nats.")
    sentences += [note for note in notes if note]

    units = " or ".join(dict.fromkeys(result.dense.unit for result in results))
    sentences.append(
        f"Small type: the ratio's 95% interval, and the {units} needed for "
        f"{results[0].threshold:g}, dense / sparse."
    )
    sentences.append(bands(results))
    for result in results:
        for curve in result.curves:
            sentences += getattr(curve, "warnings", ())
    return " ".join(sentences)


def protocol_notes(results: Sequence[Comparison[EffectCurve]]) -> list[str]:
    """Return notes for a caption: the accuracies, and how heads were ranked and ablated."""
    accuracies = "; ".join(
        f"{result.title} {result.dense.scores.accuracy:.2f} / {result.sparse.scores.accuracy:.2f} "
        f"({result.dense.prompts} prompts)"
        for result in results
    )
    first = results[0].dense
    ranking = "estimated from gradients" if first.ranking == "gradient" else first.ranking
    return [
        f"Accuracy, dense / sparse: {accuracies}.",
        f"Ranking: {ranking}. Ablation: {first.ablation}.",
    ]


def verdict(result: Comparison[Any]) -> str:
    """Return a sentence on whether the sparse model needs fewer parts than the dense one."""
    if result.dense.prompts < FEWEST_PROMPTS:
        return "That is too few prompts for a verdict."
    if result.verdict == "open":
        return "These prompts cannot tell the two apart."
    return f"The sparse model needs {result.verdict}."


def beside_published(figure: str, results: Sequence[Comparison[Any]]) -> pd.DataFrame:
    """Return a table that sets each result beside the published panel of the same title."""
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
