"""Rewrite the tables of the README and the manual from the committed result files.

A page holds one between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function here.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from sparse_circuits.curves import with_interval
from sparse_circuits.files import read_json, write_text

ROOT = Path(__file__).parents[1]
PUBLISHED = read_json(ROOT / "data" / "published.json")
Rows = Iterator[list[str]]  # the header comes first
MEASURES = {  # of one model in a robustness row: the suffix of its column, and a format
    "heads needed": ("", ".0f"),
    "heads active": ("_active", ".0f"),
    "accuracy": ("_accuracy", ".2f"),
    "effect": ("_effect", "z.2f"),
}


def _headline(figure: str) -> dict[str, Any]:
    return read_json(ROOT / "figures" / f"{figure}.json")["headline"]


def _counts(panel: dict[str, Any]) -> str:
    return f"{panel['dense']['needed']:,} / {panel['sparse']['needed']:,}"


def _beside_published(figure: str, names: dict[str, str]) -> Rows:
    """`names` gives the name of a panel's row, where that is not its title."""
    yield ["what is counted", "model", "published", "measured", "dense / sparse", "comparable?"]
    for title, theirs in PUBLISHED[figure]["panels"].items():
        ours = _headline(figure)["panels"][title]
        model = ours["dense"]["model"]
        if theirs["model"] != model:
            model += f", standing in for {theirs['model']}"
        ratios = f"{theirs['ratio']}x", with_interval(ours["ratio"], *ours["interval"])
        yield [names.get(title, title), model, *ratios, _counts(ours), theirs["comparable"]]


def heads_needed() -> Rows:
    asks = {
        "Greater Than": "ending a span of years after it began",
        "IOI": "naming the person who receives something",
        "Docstring": "naming a function's next argument",
        "IOI Long": "IOI in a longer passage",
    }
    names = {title: f"heads for {title}: {what}" for title, what in asks.items()}
    return _beside_published("explained_effect", names)


def link_carriers() -> Rows:
    link = "that carry one neuron-to-neuron link"
    names = {"Edges": f"attention edges {link}", "Heads": f"heads {link}"}
    return _beside_published("cumulative_mass", names)


def head_trends() -> Rows:
    yield ["model", "input skewness", "output space"]
    published = PUBLISHED["head_statistics"]
    for name, ours in list(_headline("head_statistics")["panels"].items())[:2]:
        larger = published["stand_ins"][name]
        theirs = published["panels"][larger]
        yield [f"{larger}, published", theirs["input skewness"], theirs["output space"]]
        layers = (pd.Series(ours[key]) for key in ("input_skewness", "output_space"))
        course = "{:.2f} at layer 0, a peak of {:.2f} at layer {}, and {:.2f} at the end"
        courses = (course.format(x.iloc[0], x.max(), x.idxmax(), x.iloc[-1]) for x in layers)
        yield [f"{name}, standing in for it", *courses]


def depth_trends() -> Rows:
    yield ["model", "heads measured", "skewness peaks in layer", "output space against depth"]
    counts = pd.read_csv(ROOT / "figures" / "head_statistics.csv")["model"].value_counts()
    for name, ours in _headline("head_statistics")["panels"].items():
        peak = pd.Series(ours["input_skewness"]).idxmax()
        measured = f"{counts[name]} of {ours['heads']}"
        yield [name, measured, str(peak), f"{ours['depth_correlation']:+.2f}"]


def rankings() -> Rows:
    return _beside_published("rankings", {})


def protocols() -> Rows:
    yield [
        "ablation",
        "metric on Greater Than",
        "heads for Greater Than",
        "heads for IOI",
        "distance",
    ]
    table = pd.read_csv(ROOT / "figures" / "protocol.csv")
    for ablation, metric, *counts, distance in table.itertuples(index=False):
        mark = ", the smallest" if distance == table["distance"].min() else ""
        yield [f"`{ablation}`", f"`{metric}`", *map(str, counts), f"{distance:.2f}{mark}"]


def prices() -> Rows:
    yield ["model", "attention edges open", "loss above dense", "accuracy, dense / sparse"]
    panels = _headline("explained_effect")["panels"]
    for model in dict.fromkeys(panel["sparse"]["model"] for panel in panels.values()):
        own = {title: p for title, p in panels.items() if p["sparse"]["model"] == model}
        cost = next(iter(own.values()))["price"]
        accuracies = (
            f"{title} {p['dense']['accuracy']:.2f} / {p['sparse']['accuracy']:.2f}"
            for title, p in own.items()
        )
        gap = cost["loss"] - cost["dense_loss"]
        yield [model, f"{cost['density']:.2%}", f"{gap:.2f} nats", "; ".join(accuracies)]


def traces() -> Rows:
    yield [
        "prompts",
        "traced",
        "dense size",
        "sparse size",
        "ratio",
        "median size",
        "stability of 0.75 or more",
        "fell back to all",
        "median share of the MLPs",
    ]
    headline = _headline("mechanism")
    holding, styles = (
        headline["holding"],
        {"size": "g", "stable": ".0%", "fell_back": "d", "mlp_share": ".0%"},
    )
    for row, dense, sparse in zip(headline["sizes"], holding[::2], holding[1::2], strict=True):
        sizes = (
            f"{row[side]:.1f} ({row[side + '_low']:.1f} to {row[side + '_high']:.1f})"
            for side in ("dense", "sparse")
        )
        ratio = with_interval(row["ratio"], row["ratio_low"], row["ratio_high"])
        pairs = (
            f"{dense[name]:{style}} / {sparse[name]:{style}}" for name, style in styles.items()
        )
        yield [row["task"], str(row["prompts"]), *sizes, ratio, *pairs]


def decoys() -> Rows:
    yield ["model", "decoys", "became the top token alone", "and in all eight restorations"]
    for row in _headline("mechanism")["decoys"]:
        yield [str(row[name]) for name in ("model", "tried", "alone", "restored")]


def _robustness_cells(row: dict[str, Any]) -> list[str]:
    ratio = with_interval(row["ratio"], row["low"], row["high"])
    pairs = (
        f"{row['dense' + suffix]:{form}} / {row['sparse' + suffix]:{form}}"
        for suffix, form in MEASURES.values()
    )
    return [f"{ratio}; fails the task" if row["verdict"] == "doubtful" else ratio, *pairs]


def _robustness_rows(factor: str) -> list[dict[str, Any]]:
    return [row for row in _headline("robustness")["rows"] if row["factor"] == factor]


def choices() -> Rows:
    yield ["choice", "ratio", *MEASURES]
    for row in _headline("robustness")["rows"]:
        if row["factor"] not in ("Task", "Control"):
            yield [f"{row['factor']}: {row['choice']}", *_robustness_cells(row)]


def other_tasks() -> Rows:
    yield ["task", "ratio", *MEASURES]
    for row in _robustness_rows("Task"):
        yield [row["choice"], *_robustness_cells(row)]


def healing() -> Rows:
    yield ["task", "heads needed, early / final", "factor on the ratio", "the ratio"]
    trends = {"fewer": "grew", "more": "shrank", "open": "", "doubtful": "means nothing"}
    for row in _headline("robustness")["healing"]:
        factor = "{ratio:.2f} ({low:.2f} to {high:.2f})".format(**row)
        counts = "{earlier:.0f} / {later:.0f}".format(**row)
        yield [row["choice"], counts, factor, trends[row["verdict"]]]


def controls() -> Rows:
    yield ["control", "density", "nats above dense", "ratio", *MEASURES]
    for row in _robustness_rows("Control"):
        cost = _headline("robustness")["prices"][row["choice"].partition(",")[0]]
        density, gap = f"{cost['density']:.2%}", f"{cost['gap']:.2f}"
        yield [row["choice"], density, gap, *_robustness_cells(row)]


def _stages(adapter: str) -> Rows:
    folder = ROOT / "data" / "adapters" / adapter
    totals = pd.DataFrame(read_json(folder / "card.json")["stages"])[["tokens", "seconds"]].cumsum()
    totals = totals.assign(stage=totals.index + 1, hours=totals["seconds"] / 3600)
    table = _adapter_table(adapter, "stages").merge(totals, on="tokens")
    rows = table.to_dict("records")
    yield [f"`{adapter}`", *(f"stage {row['stage']}" for row in rows)]
    for label, form in {
        "hours of training, in all": "{hours:.1f}",
        "tokens seen, in all": "{tokens:,}",
        "density: evaluation text, held-out text": "{density:.2%}, {held_out_density:.2%}",
        "nats above dense, on the same two": "{gap:.2f}, {held_out_gap:.2f}",
    }.items():
        yield [label, *(form.format(**row) for row in rows)]
    for task in (name for name in table if f"dense {name}" in table):
        label = f"accuracy on `{task}` (dense {rows[-1][f'dense {task}']:.2f})"
        yield [label, *(f"{row[task]:.2f}" for row in rows)]
    if "ratio" in table:
        ratios = (with_interval(row["ratio"], row["ratio_low"], row["ratio_high"]) for row in rows)
        yield ["IOI ratio", *ratios]


def gpt2_stages() -> Rows:
    return _stages("sparse-gpt2")


def smollm2_stages() -> Rows:
    return _stages("sparse-smollm2")


def _adapter_table(adapter: str, name: str) -> pd.DataFrame:
    return pd.read_csv(ROOT / "data" / "adapters" / adapter / f"{name}.csv")


def short_runs() -> Rows:
    yield ["run", "density", "nats above dense"]
    for row in _adapter_table("sparse-gpt2", "runs").itertuples():
        yield [row.run, f"{row.density:.3%}", f"{row.gap:.3f}"]


def _skills(adapter: str, *others: str) -> Rows:
    """`others` are adapters of the same model, whose shares kept stand beside this one's."""
    table = _adapter_table(adapter, "skills").set_index("skill")
    kept = table[["kept"]].copy()
    for name in others:
        kept[f"kept by `{name}`"] = _adapter_table(name, "skills").set_index("skill")["kept"]
    yield [f"`{adapter}`", "use", "accuracy, dense / sparse", "effect, dense / sparse", *kept]
    for row in table.itertuples():
        yield [
            f"`{row.Index}`",
            "rehearsed" if row.rehearsed else "held back" if row.held_back else "",
            f"{row.dense_accuracy:.2f} / {row.accuracy:.2f}",
            f"{row.dense_effect:.1f} / {row.effect:.1f}",
            *(f"{share:.0%}" for share in kept.loc[row.Index]),
        ]
    yield ["mean", "held back", "", "", *(f"{x:.0%}" for x in kept[table["held_back"]].mean())]


def smollm2_skills() -> Rows:
    return _skills("sparse-smollm2")


def gpt2_skills() -> Rows:
    return _skills("sparse-gpt2", "sparse-gpt2-early")


def _benchmark(name: str) -> dict[str, Any]:
    path = ROOT / "benchmarks" / "results" / f"{name}.json"
    return read_json(path) if path.exists() else {}


def _hardware(records: Iterable[dict[str, Any]]) -> str:
    return "; ".join(sorted({record["hardware"] for record in records if record}))


def speed() -> Rows:
    heads, training = records = [_benchmark(name) for name in ("heads", "training")]
    jobs = {"statistics of one head": heads, "a training step on ten rows of 64 tokens": training}
    return _times(records, jobs)


def patching() -> Rows:
    record = _benchmark("patching")
    jobs = {
        "dense": "all heads of GPT-2, 20 prompts",
        "sparse": "the same in `sparse-gpt2`",
        "dense_curve": "GPT-2's explained effect with `grid=32`, 3 prompts",
        "sparse_curve": "the same in `sparse-gpt2`",
    }
    yield [f"seconds on {record['hardware']}", "TransformerLens", "exact", "fast"]
    for name, job in jobs.items():
        peer, ours = record[name].get("peer"), (record[name][key] for key in ("exact", "fast"))
        cells = (f"{time:.1f}" + (f" ({peer / time:.1f}x)" if peer else "") for time in ours)
        yield [job, f"{peer:.1f}" if peer else "", *cells]


def kernels() -> Rows:
    yield ["without", "exact patching takes"]
    for name, factor in _benchmark("patching")["kernels"].items():
        yield [name, f"{factor:.2f} times as long"]


def rounding() -> Rows:
    yield [
        "error in head effects, and in the curve",
        "float32, fast",
        "bfloat16, fast",
        "bfloat16, exact",
    ]
    for model, rows in pd.DataFrame(_benchmark("rounding")["rows"]).groupby("model", sort=False):
        yield [str(model), *(f"{row.effects:.2%}, {row.curve:.3f}" for row in rows.itertuples())]


def edge_speed() -> Rows:
    gradients, learning = _benchmark("gradients"), _benchmark("learning")
    jobs = {
        "EAP-IG, 20 prompts": gradients["eap_ig"],
        "one update of a mask, 4 prompts": gradients["update"],
        "a whole default fit, 400 prompts": learning,
    }
    return _times([gradients, learning], jobs)


def learned_800() -> Rows:
    yield ["the top 800 circuit edges by", "faithfulness", "error"]
    for name, found in _benchmark("learning")["circuits"].items():
        yield [name, f"{found['faithfulness']:.2f}", f"{found['error']:.3f}"]


def circuit_searches() -> Rows:
    columns = ["circuit edges needed", "ratio", "error", "CPR", "CMD"]
    yield ["task", "ranking", *columns]
    headline = _headline("circuits")
    rows, panels = headline["methods"], headline["panels"]
    for dense, sparse in sorted(
        zip(rows[::2], rows[1::2], strict=True), key=lambda r: r[0]["task"]
    ):
        panel = panels.get(f"{dense['task']}, {dense['ranking']}") or panels[dense["task"]]
        scores = (f"{dense[key]:.2f} / {sparse[key]:.2f}" for key in columns[2:])
        ratio = with_interval(panel["ratio"], *panel["interval"])
        yield [dense["task"], dense["ranking"], _counts(panel), ratio, *scores]


def addition() -> Rows:
    yield [
        "seed",
        "attention edges open",
        "loss on the answer",
        "accuracy",
        "typical trace",
        "ratio",
    ]
    scores, sizes = (_headline("addition")[key] for key in ("scores", "sizes"))
    for dense, sparse, size in zip(scores[::2], scores[1::2], sizes, strict=True):
        yield [
            str(size["seed"]),
            f"{sparse['density']:.1%}",
            f"{dense['loss']:.4f} / {sparse['loss']:.4f}",
            f"{dense['accuracy']:.1%} / {sparse['accuracy']:.1%}",
            f"{size['dense']:.1f} / {size['sparse']:.1f}",
            with_interval(size["ratio"], size["ratio_low"], size["ratio_high"]),
        ]


def training_memory() -> Rows:
    yield ["Pythia-410m, ten rows of 64 tokens", "estimated GiB", "measured GiB"]
    for name, run in _benchmark("memory")["runs"].items():
        label = f"`{name}`" if name.startswith("--") else name
        yield [label, f"{run['estimated_gib']:.2f}", f"{run['measured_gib']:.2f}"]


def _times(records: list[dict[str, Any]], jobs: dict[str, Any]) -> Rows:
    yield [_hardware(records), "seconds", "its peer", "speed-up", "share of peak"]
    forms = {"seconds": "{:.1f}", "peer_seconds": "{:.1f}", "speedup": "{:.1f}x"}
    for job, row in jobs.items():
        if not row:
            yield [job, "not measured", "", "", ""]
            continue
        cells = [form.format(row[key]) if key in row else "" for key, form in forms.items()]
        peak = "{share_of_peak:.0%} of {peak_gflops:.0f} GFLOP/s in {dtype}"
        yield [job, *cells, peak.format(**row) if "share_of_peak" in row else ""]


def single_jobs() -> Rows:
    tracing, tokens = _benchmark("tracing"), _benchmark("tokens")
    yield ["job", "result", "hardware"]
    for side, name in (("sparse", "`sparse-gpt2`"), ("dense", "GPT-2")):
        seconds = ", ".join(f"{each:.1f}" for each in tracing[side]["seconds"])
        job = f"tracing three IOI prompts of 15 tokens, {name}"
        yield [job, f"{seconds} seconds", tracing["hardware"]]
    long = "{seconds:.0f} seconds, with a peak of {peak_gib:.1f} GiB".format(**tracing["long"])
    yield [f"tracing {tracing['long']['tokens']} tokens, `sparse-gpt2`", long, tracing["hardware"]]
    rate = "{tokens_per_second:.0f} tokens a second, {share_of_peak:.0%} of the peak"
    yield [
        "training GPT-2 on fresh text, sampling included",
        rate.format(**tokens),
        tokens["hardware"],
    ]


def coverage() -> Rows:
    yield ["interval", "prompts", "mean coverage", "worst panel", "plain bootstrap", "widest"]
    rows = pd.DataFrame(_benchmark("intervals")["rows"])
    for (kind, prompts), own in rows.groupby(["kind", "prompts"], sort=False):
        shares = own["coverage"].mean(), own["coverage"].min(), own["plain_coverage"].mean()
        widest = (own["log_width"] / own["plain_log_width"]).max()
        yield [kind, str(prompts), *(f"{share:.1%}" for share in shares), f"{widest:.2f}"]


def all_prompts() -> Rows:
    yield ["GPT-2 over sparse GPT-2, on 128 prompts", "Greater Than", "IOI"]
    found = _benchmark("intervals")["all_prompts"]
    names = {
        "heads, mean": "heads, under the mean ablation",
        "heads, corrupt": "heads, under the corrupt ablation",
        "mass, attention edges": "attention edges that carry a link",
        "mass, heads": "heads that carry a link",
    }
    for key, name in names.items():
        yield [name, *(with_interval(*found[f"{task}, {key}"]) for task in ("greater-than", "ioi"))]


def scaling() -> Rows:
    yield ["job", "size", "seconds", "peak GiB", "of which beyond the loaded model"]
    for job in ("patch_heads", "attribute_edges", "head_statistics"):
        record = _benchmark(f"scaling_{job}")
        if not record:
            yield [f"`{job}`", "not measured", "", "", ""]
        for run in record.get("runs", []):
            size = f"{run['count']:,} {'prompts' if record['task'] else 'heads'}"
            memory = (f"{run[key]:.2f}" for key in ("peak_gib", "beyond_loading_gib"))
            yield [f"`{job}`", size, f"{run['seconds']:.1f}", *memory]


def commands() -> Rows:
    jobs = {
        "run": "draws one trace and the three figures on small settings, into `runs/quick/`",
        "verify": "checks the committed numbers, and computes a sample afresh",
        "test": "runs the tests, and most notebooks on tiny models",
    }
    records = {target: _benchmark(f"make_{target}") for target in jobs}
    yield ["command", "what it does", "minutes", "on"]
    for target, record in records.items():
        minutes = f"{record['seconds'] / 60:.0f}" if record else "not measured"
        yield [f"`make {target}`", jobs[target], minutes, _hardware([record])]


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
