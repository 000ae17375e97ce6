"""What may be said of a result: its price in loss, and the published value."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..analysis.quality import measure
from ..checks import PathLike
from ..models.model import Model
from ..results.curves import Comparison, distinct
from ..results.graph import Circuit
from ..results.heads import EffectCurve
from ..results.intervals import FEWEST_PROMPTS, with_interval
from ..results.traces import Traces
from ..storage.files import read_data

PUBLISHED = read_data("published.json")


def price(dense: Model, sparse: Model, cache: PathLike | None) -> dict[str, Any]:
    """What `sparse` saves and loses against `dense`, on the evaluation text, with a sentence."""
    if not (dense.is_fast and sparse.is_fast):
        return {"text": f"The density and loss of {sparse.name} were not measured."}
    before, after = (measure(model, cache=cache) for model in (dense, sparse))
    gate = f"{sparse.card['gate']} gate, " if sparse.card else ""
    rehearsed = ", ".join(sparse.card.get("rehearsed", [])) or "nothing"
    text = (
        f"{sparse.name}: {gate}density {after.density:.2%}, loss {after.loss:.2f} against "
        f"{before.loss:.2f} nats ({after.loss - before.loss:+.2f})"
        + (f"; rehearsed: {rehearsed}." if sparse.card else ".")
    )
    return after.summary() | {"dense_loss": before.loss, "text": text}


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
            *(doubt for r in results for curve in r.curves for doubt in curve.doubts),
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


def stand_ins(figure: str, names: Sequence[str]) -> list[str]:
    """A sentence for each model that takes the place of a published one."""
    known = PUBLISHED.get(figure, {}).get("stand_ins", {})
    return [f"{name} stands in for {known[name]}." for name in names if name in known]


def published_heads(*results: Traces) -> pd.DataFrame:
    """For each published IOI head, its role and the share of each model's traces that have it."""
    known, rows = PUBLISHED["ioi_heads"], {}
    if (results[0].model, results[0].title) == (known["model"], "IOI"):
        shares = {r.model: r.heads().set_index(["layer", "head"])["share"] for r in results}
        for role, names in known["classes"].items():
            for layer, head in (map(int, name[1:].split(".h")) for name in names):
                found = {model: share.get((layer, head), 0.0) for model, share in shares.items()}
                rows[f"{layer}.{head}"] = {"role": role} | found
    return pd.DataFrame.from_dict(rows, orient="index")


def published_roles(
    task: str, circuits: Mapping[str, Circuit], by_name: bool = False
) -> pd.DataFrame:
    """How many of the published IOI heads of each role are in each circuit, or which."""
    known, columns = PUBLISHED["ioi_heads"], {}
    for name, circuit in circuits.items():
        if circuit.model.removeprefix("Sparse ") == known["model"] and task == "IOI":
            ours = {node for node in circuit.nodes if node.startswith("a")}
            found = {
                f"{role}, of {len(heads)}": [h[1:].replace("h", "") for h in heads if h in ours]
                for role, heads in known["classes"].items()
            }
            totals = {
                "published heads, of 26": sum(map(len, found.values())),
                "all heads": len(ours),
            }
            show: Any = " ".join if by_name else len
            columns[name] = {role: show(heads) for role, heads in found.items()} | totals
    return pd.DataFrame(columns)
