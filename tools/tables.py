"""Rewrite the tables of the README and the manual from the committed result files.

A page holds one between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function here.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from sparse_circuits.analyses.curves import with_interval
from sparse_circuits.models.adapter import read_card, trained_length
from sparse_circuits.support.files import read_json, write_text

ROOT = Path(__file__).parents[1]
PUBLISHED = read_json(ROOT / "data" / "published.json")
TRACE_SIZES = ROOT / "benchmarks" / "results" / "trace_sizes.csv"
CALLS = TRACE_SIZES.with_name("calls.csv")
Rows = Iterator[list[str]]  # the header comes first


def _headline(figure: str) -> dict[str, Any]:
    return read_json(ROOT / "figures" / f"{figure}.json")["headline"]


def _measured(panel: dict[str, Any]) -> str:
    ratio = with_interval(panel["ratio"], *panel["interval"])
    return f"{panel['dense']['needed']:,} / {panel['sparse']['needed']:,} = {ratio}"


def _beside_published(figure: str, names: dict[str, str]) -> Rows:
    """A row for each panel that `names` has a name for."""
    yield ["GPT-2", "dense / sparse", "published"]
    for title, name in names.items():
        theirs = PUBLISHED[figure]["panels"][title]
        yield [name, _measured(_headline(figure)["panels"][title]), f"{theirs['ratio']}x"]


def heads_needed() -> Rows:
    name = "heads for IOI, which is naming the person who receives something"
    return _beside_published("explained_effect", {"IOI": name})


def edges_of_a_link() -> Rows:
    return _beside_published("cumulative_mass", {"Edges": "attention edges that carry a link"})


def link_carriers() -> Rows:
    return _beside_published("cumulative_mass", {"Edges": "attention edges", "Heads": "heads"})


def _stand_ins() -> Iterator[tuple[str, dict[str, Any], str, dict[str, str]]]:
    """The name and statistics of each drawn model, and of the published one that it replaces."""
    published = PUBLISHED["head_statistics"]
    for name, ours in list(_headline("head_statistics")["panels"].items())[:2]:
        larger = published["stand_ins"][name]
        yield name, ours, larger, published["panels"][larger]


def output_space() -> Rows:
    name, ours, larger, theirs = list(_stand_ins())[-1]
    first, *_, last = ours["output_space"]
    yield ["", name, f"{larger}, published"]
    yield ["output space, by layer", f"from {first:.2f} to {last:.2f}", theirs["output space"]]


def _course(layers: list[float]) -> str:
    top = layers.index(max(layers))
    peak = f"a peak of {layers[top]:.2f} at layer {top}, " if top else ""
    return f"{layers[0]:.2f}, {peak}then {layers[-1]:.2f}"


def head_trends() -> Rows:
    yield ["model", "input skewness", "output space"]
    for name, ours, larger, theirs in _stand_ins():
        yield [f"{larger}, published", theirs["input skewness"], theirs["output space"]]
        yield [name, _course(ours["input_skewness"]), _course(ours["output_space"])]


def every_ratio() -> Rows:
    record = read_json(ROOT / "figures" / "rankings.json")
    panels, published = record["headline"]["panels"], PUBLISHED["rankings"]["panels"]
    method = record["parameters"]["edge_methods"][0].upper()
    tasks, kinds = (dict.fromkeys(title.split(", ", 1)[i] for title in panels) for i in (0, 1))
    models = (panels[f"{task}, heads, shared"]["dense"]["model"] for task in tasks)
    yield ["ranking", *(f"{task}, {model}" for task, model in zip(tasks, models, strict=True))]
    for kind in kinds:
        titles = [f"{task}, {kind}" for task in tasks]
        yield [kind.replace("circuit edges", method), *(_measured(panels[t]) for t in titles)]
        if titles[0] in published:
            yield ["*published*", *(f"*{published[title]['ratio']}x*" for title in titles)]


def learned() -> Rows:
    yield ["task", "circuit edges", "error"]
    headline = _headline("circuits")
    rows = [row for row in headline["methods"] if row["ranking"] == "learned"]
    for dense, sparse in zip(rows[::2], rows[1::2], strict=True):
        errors = f"{dense['error']:.2f} / {sparse['error']:.2f}"
        yield [dense["task"], _measured(headline["panels"][dense["task"]]), errors]


def mib() -> Rows:
    yield ["ranking", "CPR", "published", "CMD", "published"]
    for name, ours in _headline("circuits")["mib"].items():
        both = ours, PUBLISHED["mib"]["scores"][name]
        yield [name, *(f"{side[score]:.2f}" for score in ("CPR", "CMD") for side in both)]


def _explained(test: dict[str, Any]) -> str:
    return f"{test['explained']:.0%} ({test['low']:.0%} to {test['high']:.0%})"


def mechanisms() -> Rows:
    yield ["task", "found in", "median trace", "steps", "explains there", "explains in GPT-2"]
    tests = pd.DataFrame(_headline("mechanism")["tests"])
    for (task, model), rows in tests.groupby(["task", "found"], sort=False):
        own, in_dense = rows.iloc[0], rows.iloc[-1]
        counts = f"{own['size']:g}", str(own["steps"])
        yield [str(task), str(model), *counts, _explained(own), _explained(in_dense)]


def frontier() -> Rows:
    table = pd.read_csv(ROOT / "figures" / "frontier.csv").query("measure != 'heads for a skill'")
    models = table.drop_duplicates("model")
    yield ["", *models["model"]]
    yield ["density", *models["density"].map("{:.1%}".format)]
    yield ["nats above GPT-2's loss", *models["gap"].map("{:.2f}".format)]
    labels = {
        "heads": "heads for {}, dense over sparse",
        "mass": "{} that carry a link, dense over sparse",
        "trace size": "attention edges in a trace, dense / sparse",
        "explains": "what that trace explains in GPT-2, with quartiles",
    }

    def cell(row: Any) -> str:
        if row.measure == "explains":
            return f"{row.value:.0%} ({row.low:.0%} to {row.high:.0%})"
        if row.measure == "trace size":
            return f"{row.dense:.0f} / {row.value:.0f}"
        return with_interval(row.value, row.low, row.high) if row.can_do else "no ratio"

    for (measure, name), rows in table.groupby(["measure", "of"], sort=False):
        part = {"Edges": "attention edges", "Heads": "heads"}.get(name, name)
        yield [labels[measure].format(part), *map(cell, rows.itertuples())]
    skills = _headline("frontier")["skills"]
    yield ["heads for the other skills, mean ratio", *(f"{row['value']:.1f}x" for row in skills)]
    counts = "{fewer} and {more}, of {with_ratio}"
    yield ["skills with clearly fewer, and more, heads", *map(counts.format_map, skills)]


def published_heads() -> Rows:
    kinds = _headline("mechanism")["kinds"]
    yield list(kinds[0])
    for row in kinds:
        yield [cell.replace(" ", ", ") if name != "kind" else cell for name, cell in row.items()]


def trace_sizes() -> Rows:
    yield ["model", "varied", "need attention", "median size", "quartiles", "largest", "stable"]
    table = pd.read_csv(TRACE_SIZES)
    for (varied, model), rows in table.groupby(["varied", "model"]):
        found = rows[rows["needs_attention"]]
        low, median, high, most = found["size"].quantile([0.25, 0.5, 0.75, 1])
        sizes = f"{median:g}", f"{low:.0f} to {high:.0f}", f"{most:.0f}"
        stable = f"{(found['stability'] >= 0.75).sum()} of {len(found)}"
        yield [f"`{model}`", str(varied), f"{len(found)} of {len(rows)}", *sizes, stable]


def chat() -> Rows:
    yield ["question", "token", "size", "whole model", "trace alone", "trace cut", "seconds"]
    for row in pd.read_csv(ROOT / "figures" / "chat.csv").itertuples():
        question = row.question.replace("[", "**").replace("]", "**")
        shares = (f"{share:.0%}" for share in (row.whole, row.alone, row.cut))
        yield [question, row.token.strip(), str(row.size), *shares, f"{row.seconds:.0f}"]


def addition() -> Rows:
    yield ["seed", "density", "loss on the answer", "trace"]
    scores, sizes = (_headline("addition")[key] for key in ("scores", "sizes"))
    for dense, sparse, size in zip(scores[::2], scores[1::2], sizes, strict=True):
        losses = f"{dense['loss']:.4f} / {sparse['loss']:.4f}"
        ratio = with_interval(size["ratio"], size["ratio_low"], size["ratio_high"])
        traced = f"{size['dense']:.1f} / {size['sparse']:.1f} = {ratio}"
        yield [str(size["seed"]), f"{sparse['density']:.1%}", losses, traced]


def _cell(numbers: Any, name: str, style: str) -> str:
    return format(numbers[name], style) if name in numbers else "not measured"


def _model(folder: Path) -> dict[str, str]:
    """Return one adapter's column of the table of models, by the label of each row."""
    card, held_out = read_card(folder), pd.read_csv(folder / "held_out.csv").iloc[0]
    skills = pd.read_csv(folder / "skills.csv", index_col="skill")
    short = card["quality"]
    late = {}  # A model with a short window has no such positions.
    for span in short.get("by_position", []):
        if span["first"] == 128:
            late = span | {"gap": span["loss"] - span["dense_loss"]}
    return {
        "": f"`{folder.name}`",
        "rank": str(card["rank"] or "full"),
        "tokens seen": f"{card['tokens_seen'] / 1e6:.1f} million",
        "longest prompt": str(trained_length(card)),
        "rehearsed": ", ".join(card["rehearsed"]) or "nothing",
        "density": f"{short['density']:.2%}",
        "loss, evaluation text": f"{short['loss'] - short['dense_loss']:.2f}",
        "the same, from position 128 to 255": _cell(late, "gap", ".2f"),
        "open attention edges a token there": _cell(late, "edges_per_token", ".0f"),
        "loss, held-out text": f"{held_out['gap']:.2f}",
        "KL, evaluation text": _cell(short, "kl", ".2f"),
        "KL, held-out text": _cell(held_out, "kl", ".2f"),
        "agreement, evaluation text": _cell(short, "agreement", ".0%"),
        "agreement, held-out text": _cell(held_out, "agreement", ".0%"),
        "kept of all skills": f"{skills['kept'].mean():.0%}",
        "kept of held-back skills": f"{skills['kept'][skills['held_back']].mean():.0%}",
        "weakest skill": f"{skills['kept'].idxmin()}, {skills['kept'].min():.0%}",
    }


def models() -> Rows:
    folders = sorted(card.parent for card in (ROOT / "data" / "adapters").glob("*/card.json"))
    cards = [_model(folder) for folder in folders]
    return ([label, *(card[label] for card in cards)] for label in cards[0])


def _benchmark(name: str) -> dict[str, Any]:
    return read_json(ROOT / "benchmarks" / "results" / f"{name}.json")


def coverage() -> Rows:
    yield ["interval", "mean coverage", "worst panel"]
    rows = pd.DataFrame(_benchmark("intervals")["rows"]).query("prompts == 20")
    for kind, shares in rows.groupby("kind", sort=False)["coverage"]:
        yield [str(kind), f"{shares.mean():.1%}", f"{shares.min():.1%}"]


def _seconds(value: float) -> str:
    return "" if pd.isna(value) else f"{value:.{2 if value < 10 else 0}f}"


def speed() -> Rows:
    table, peers = pd.read_csv(CALLS), ["transformers", "TransformerLens", "auto-circuit"]
    edges = _benchmark("gradients")["eap_ig"]
    own_run = {"call": "attribute_edges", "interface": "Python", "input": "20 prompts"}
    own_run |= {"seconds": edges["seconds"], "auto-circuit": edges["peer_seconds"]}
    table = pd.concat([table, pd.DataFrame([own_run])], ignore_index=True)
    table["lead"] = table[peers].min(axis=1) / table["seconds"]
    # Bring the rows of each call together, in the order in which the calls first appear.
    table = pd.concat(rows for _, rows in table.groupby(["interface", "call"], sort=False))
    yield ["call", "from", "input", "ours", *peers, "lead", "share of peak"]
    for _, row in table.iterrows():
        name, comma, variant = row["call"].partition(",")
        call = f"`{name}`{comma}{variant}" if row["interface"] != "explorer" else name
        lead = "" if pd.isna(row["lead"]) else f"{row['lead']:.1f}x"
        share = "" if pd.isna(row["share_of_peak"]) else f"{row['share_of_peak']:.0%}"
        times = map(_seconds, row[["seconds", *peers]])
        yield [call, row["interface"], row["input"], *times, lead, share]


def fast_paths() -> Rows:
    yield ["fast path", "job", "times as fast"]
    for name, row in _benchmark("fast_paths")["gains"].items():
        yield [name, f"one {row['job']}", f"{row['gain']:.1f}"]


def _filled(marked: re.Match[str]) -> str:
    header, *rows = globals()[marked[1]]()
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"<!-- table: {marked[1]} -->", *lines, "", "<!-- end -->"])


def outdated() -> dict[Path, str]:
    """The pages whose tables differ from the result files, with their right text."""
    pages = {p: p.read_text("utf-8") for p in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    marked = re.compile(r"<!-- table: (\w+) -->.*?<!-- end -->", re.DOTALL)
    return {p: new for p, old in pages.items() if (new := marked.sub(_filled, old)) != old}


if __name__ == "__main__":
    for page, text in outdated().items():
        write_text(page, text)
        print(f"Rewrote {page.name}.")
