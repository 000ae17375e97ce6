"""Check the committed numbers: against each other, and a sample of them against the models.

1. The manual's tables must equal what the result files give.
2. A figure must come from the adapters that ship, and its CSV must have its recorded checksum.
3. Its counts, ratios, curves and intervals must follow from its finest stored data.
4. A seeded sample of each figure, and one of each adapter's skills, is computed afresh with no
   cache. `--seed` takes another sample.

A check of a figure that was measured under an earlier definition is named, and skipped.
"""

import argparse
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import sparse_circuits as sc
import tables
from sparse_circuits.analyses.curves import Comparison, Curve
from sparse_circuits.models.load import load_pair
from sparse_circuits.models.sources import ADAPTERS, adapter_folder, base_of
from sparse_circuits.notebook.prose import measured_price
from sparse_circuits.notebook.publish import DEFINITIONS, read_record
from sparse_circuits.support.files import checksum, read_json
from sparse_circuits.tasks.read import load_tasks

DERIVED = {"rtol": 1e-3, "atol": 1e-4}  # the files keep six digits
FRESH = {"rtol": 0.02, "atol": 2e-3}  # other hardware rounds otherwise, and can tip a hard gate

Check = tuple[str, Any, Any]  # what it is, the stored numbers, and the ones found


class Figure:
    """A figure's stored files."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.record = folder, name, read_record(folder / f"{name}.json")
        self.headline, self.given = self.record["headline"], self.record["parameters"]
        self.table = pd.read_csv(folder / f"{name}.csv")

    def follows(self, what: str, *definitions: str) -> bool:
        """Whether the figure has today's `definitions`. If not, says that `what` is skipped."""
        stored = self.record["definitions"]
        changed = [name for name in definitions if stored[name] != DEFINITIONS[name]]
        if changed:
            old = "; ".join(f"{name}: {stored[name]}" for name in changed)
            print(f"{self.name}: skipped {what}, for an earlier definition ({old}).")
        return not changed

    def curves(self, panel: str, table: pd.DataFrame | None = None) -> list[pd.DataFrame]:
        """A panel's dense and sparse rows."""
        table = self.table if table is None else table
        names = [self.headline["panels"][panel][side]["model"] for side in ("dense", "sparse")]
        return [table[(table["panel"] == panel) & (table["model"] == name)] for name in names]

    def prompts(self, panel: str) -> list[pd.DataFrame]:
        """The same for each prompt: [prompt, k]."""
        stored = self.curves(panel, pd.read_csv(self.folder / f"{self.name}.prompts.csv"))
        stored = [rows.filter(regex=r"^\d+$").dropna(axis=1) for rows in stored]
        return [rows.rename(columns=int).sort_index(axis=1) for rows in stored]

    def models(self, prefix: str = "") -> Any:
        names = self.given[f"{prefix}dense"], self.given[f"{prefix}sparse"]
        return load_pair(
            *names,
            precision="exact",
            dtype=self.given.get("dtype"),
            context=self.given.get("context") or None,
        )


def _curve(unit: str, x: Any, rows: Any) -> Curve:
    values = np.atleast_2d(rows)
    return Curve("", unit, np.array(x), values, np.arange(len(values)), len(values))


def _against(figure: Figure, panel: str, result: Comparison[Any]) -> Iterator[Check]:
    stored = figure.headline["panels"][panel]
    yield (
        f"{panel}, ratio",
        [stored["ratio"], *stored["interval"]],
        [result.ratio, *result.interval],
    )
    for rows, curve in zip(figure.curves(panel), result.curves, strict=True):
        columns = ["x", "mean", "low", "high"]
        yield f"{panel}, curve", rows[columns], curve.to_frame()[columns]


def _healing(figure: Figure) -> Iterator[Check]:
    """That the two sparse models' counts are the same wherever the robustness figure has them."""
    counts = figure.table.set_index(["factor", "choice"])["sparse"]
    for row in figure.headline.get("healing") or []:
        name = row["choice"]
        later = counts.get(("Reference", name), counts.get(("Task", name)))
        if row["ratio"] is not None:
            earlier = counts["Earlier model", name]
            stored = [row["earlier"], row["later"], row["ratio"]]
            yield f"healing, {name}", stored, [earlier, later, earlier / later]


def derived(figure: Figure) -> Iterator[Check]:
    """What follows from the files alone."""
    names = [*map(figure.given.get, ("sparse", "second_sparse", "earlier"))]
    if figure.name == "frontier":
        names = figure.given["sparse"]
    names = [*names, *figure.given.get("others", [])]
    drawn_from = [model["adapter_sha256"] for model in figure.record["models"]]
    for folder in filter(None, map(adapter_folder, filter(None, names))):
        is_current = read_json(folder / "card.json")["sha256"] in drawn_from
        yield f"drawn from today's {folder.name}", True, is_current
    if figure.name == "robustness":
        numbers = figure.table.select_dtypes("number")
        yield "rows", pd.DataFrame(figure.headline["rows"])[numbers.columns], numbers
        yield "ratios", numbers["ratio"], numbers["dense"] / numbers["sparse"]
        yield from _healing(figure)
    if figure.name == "frontier":
        numbers = figure.table[["value", "low", "high", "dense", "sparse", "gap"]]
        yield "rows", pd.DataFrame(figure.headline["rows"])[numbers.columns], numbers
    if figure.name == "addition":
        numbers = figure.table.select_dtypes("number")
        yield "scores", pd.DataFrame(figure.headline["scores"])[numbers.columns], numbers
    if figure.name == "mechanism" and figure.follows("its steps", "trace"):
        for test in figure.headline["tests"]:
            is_own = (figure.table["task"] == test["task"]) & (
                figure.table["model"] == test["found"]
            )
            yield f"{test['task']}, {test['found']}, steps", test["steps"], is_own.sum()
    panels = figure.headline.get("panels", {})
    if panels and figure.name != "head_statistics" and not figure.follows("its counts", "count"):
        panels = {}
    for panel, stored in panels.items():
        if figure.name == "head_statistics":
            layers = figure.table[figure.table["model"] == panel].groupby("layer")
            for column in ("input_skewness", "output_space"):
                yield f"{panel}, {column}", stored[column], layers[column].mean()
            continue
        sides, level = [stored["dense"], stored["sparse"]], stored["threshold"]
        yield f"{panel}, ratio", stored["ratio"], sides[0]["needed"] / sides[1]["needed"]
        for side, rows in zip(sides, figure.curves(panel), strict=True):
            curve = _curve(stored["unit"], rows["x"], rows["mean"])
            needed = curve.needed(level, lasting=stored["lasting"])
            yield f"{panel}, {side['model']}, needed", side["needed"], needed
        if figure.name in ("explained_effect", "rankings"):
            prompts = figure.prompts(panel)
            gains = [rows.iloc[:, -1].mean() for rows in prompts]
            yield f"{panel}, effect", [side["effect"] for side in sides], gains
            curves = [
                _curve(stored["unit"], r.columns, r / e)
                for r, e in zip(prompts, gains, strict=True)
            ]
            result = Comparison(panel, *curves, level, stored["lasting"])
            yield from _against(figure, panel, result)
    table = f"{figure.name}.csv"
    is_whole = checksum(figure.folder / table) == figure.record["files"][table]
    yield "the CSV is as it was written", True, is_whole


def explained_effect(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """Each pair's loss and density, each accuracy, and one prompt of each curve."""
    given, ablation = figure.given, figure.given.get("ablation", "corrupt")
    has_curves = "mean" not in ablation or figure.follows("a fresh prompt of each curve", "mean")
    for prefix in ("", "second_") if given["second_dense"] else ("",):
        models = figure.models(prefix)
        cost = measured_price(*models, None)
        protocol = given.get("metric", ""), given.get("corruption", "")
        names, n = given[f"{prefix}tasks"], given[f"{prefix}n_prompts"]
        for task in load_tasks(names, models[0], n, given["seed"], *protocol):
            stored, at = figure.headline["panels"][task.title], int(rng.integers(len(task)))
            yield from _same_price(stored["price"], cost)
            for side, model, rows in zip(
                ("dense", "sparse"), models, figure.prompts(task.title), strict=True
            ):
                what = f"{task.title}, {model.name}"
                yield (
                    f"{what}, accuracy",
                    stored[side]["accuracy"],
                    sc.score_task(model, task).accuracy,
                )
                if not has_curves:
                    continue
                options = {"ranking": given["ranking"], "ablation": ablation, "force": True}
                curve = sc.explained_effect(model, task[at], **options)
                # Heads whose effects tie can swap places, so the two are compared on average.
                error = (curve.by_prompt()[rows.columns].iloc[0] - rows.iloc[at]).abs().mean()
                yield f"{what}, prompt {at}", 1, 1 + error / abs(stored[side]["effect"])


def _same_price(stored: dict[str, Any], found: dict[str, Any]) -> Iterator[Check]:
    def numbers(cost: dict[str, Any]) -> list[float]:
        return [100 * cost["density"], cost["loss"] - cost["dense_loss"], cost["dense_loss"]]

    yield "density in percent, loss gap and dense loss", numbers(stored), numbers(found)


def cumulative_mass(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """Both panels in full."""
    if not figure.follows("both fresh panels", "count", "interval"):
        return
    given = figure.given
    prompts = figure.headline["prompts"]
    dense, sparse = (sc.mediation(model, prompts) for model in figure.models())
    for result in dense.against(sparse, given["threshold"]):
        yield from _against(figure, result.title, result)


def head_statistics(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """Two heads of each model."""
    for name in figure.given["models"]:
        model = sc.load_model(name, dtype=figure.given["dtype"])
        rows = figure.table[figure.table["model"] == model.name].sample(2, random_state=rng)
        first_mlp = "all" if figure.given.get("first_mlp_in_layer_0") else True
        found = sc.head_statistics(model, rows[["layer", "head"]].to_numpy(), first_mlp=first_mlp)
        yield f"{model.name}, two heads", rows[found.columns], found


def circuits(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """The faithfulness of the two stored circuits."""
    if not figure.follows("its circuits", "split"):
        return
    given, models = figure.given, figure.models()
    task = sc.load_task(given["tasks"][-1], models[0], given["n_prompts"], given["seed"])
    for side, model, rows in zip(
        ("dense", "sparse"), models, figure.curves(task.title), strict=True
    ):
        circuit = sc.load_circuit(figure.folder / f"circuits.{side}.json")
        found = sc.evaluate_circuit(model, task, circuit, force=True).faithfulness
        yield f"the {side} circuit", rows["mean"][rows["x"] == len(circuit)], [found]


def robustness(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """The row of one skill or, without any, the reference."""
    if not figure.follows("a fresh row", "count", "interval"):
        return
    given, models = figure.given, figure.models()
    name, n = given["tasks"][0], given["n_prompts"]
    if given["skills"]:
        name, n = str(rng.choice(given["skills"])), min(n, given["few_prompts"])
    task = sc.load_task(name, models[0], n, given["seed"])
    options = {"ablation": given["ablation"], "grid": given["grid"] or None, "force": True}
    result = sc.compare(*models, task, given["threshold"], **options)
    rows = figure.table[figure.table["factor"].isin(["Reference", "Task"])]
    stored = rows[rows["choice"] == task.title][["dense", "sparse", "low", "high"]]
    yield task.title, stored, [[*result.counts, *result.interval]]


def mechanism(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """That the stored traces of the first pair do what they are said to."""
    if not figure.follows("its traces", "trace"):
        return
    pair = [figure.given[name] for name in ("clean", "corrupt", "answer", "wrong_answer")]
    names = ("edges", "explained", "stability", "without")
    for model, stored in zip(figure.models(), figure.headline["first"], strict=True):
        edges = pd.DataFrame(stored["places"], columns=["layer", "head", "query", "key"])
        found = sc.trace(model, *pair, edges=edges, seed=figure.given["seed"], force=True)
        numbers = ([each[name] for name in names] for each in (stored, found.summary()))
        yield f"the first trace, {model.name}", *numbers


def rankings(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """The first task's circuit edges, under the shared ranking."""
    if not figure.follows("a fresh panel", "count", "split"):
        return
    given, models = figure.given, figure.models()
    n = min(given["n_prompts"], given["edge_prompts"])
    task = sc.load_task(given["tasks"][0], models[0], 2 * n, given["seed"])
    options = {"over": "circuit-edges", "method": given["edge_methods"][0], "force": True}
    fit_on = task[n : n + given["fit_prompts"]]
    options |= {"ranking": "shared", "fit_on": fit_on, "ablation": given["edge_ablation"]}
    found = sc.compare(*models, task[:n], given["threshold"], grid=given["grid"] or None, **options)
    stored = figure.headline["panels"][f"{task.title}, circuit edges, shared"]
    yield task.title, [stored[side]["needed"] for side in ("dense", "sparse")], found.counts


def frontier(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """One model's ratio of heads for one skill."""
    given, rows = figure.given, figure.table.query("measure == 'heads for a skill'")
    if not len(rows):
        return
    dense, sparse = load_pair(given["dense"], str(rng.choice(given["sparse"])))
    name = str(rng.choice(given["skills"]))
    task = sc.load_task(name, dense, given["skill_prompts"], given["seed"])
    row = rows[(rows["of"] == task.title) & (rows["model"] == sparse.name)].iloc[0]
    if row["can_do"]:
        options = {"ablation": "mean", "grid": given["grid"], "seed": given["seed"]}
        found = sc.compare(dense, sparse, task, given["threshold"], **options)
        yield f"{task.title}, {sparse.name}", row[["dense", "sparse"]], found.counts


def addition(figure: Figure, rng: np.random.Generator) -> Iterator[Check]:
    """Nothing: its models are not kept, and training on other hardware gives other ones."""
    yield from ()


SAMPLES = [explained_effect, cumulative_mass, head_statistics, mechanism, circuits, robustness]
SAMPLES += [rankings, addition, frontier]


def failures(folder: Path, seed: int | None) -> Iterator[str]:
    """What is wrong with the figures in `folder`. Without a seed, no model is run."""
    present = [sample for sample in SAMPLES if (folder / f"{sample.__name__}.json").exists()]
    if not present:
        yield f"{folder} holds no figures."
    for sample in present:
        figure = Figure(folder, sample.__name__)
        fresh = () if seed is None else sample(figure, np.random.default_rng(seed))
        for checks, tolerance in ((derived(figure), DERIVED), (fresh, FRESH)):
            yield from _differences(figure.name, checks, tolerance)


def skill_failures(adapters: Path, seed: int) -> Iterator[str]:
    """What is wrong with the adapters' tables of skills. One row of each is computed afresh."""
    for file in sorted(adapters.glob("*/skills.csv")):
        table, dense = pd.read_csv(file), sc.load_model(base_of(file.parent)[0])
        shares = "shares kept", table["kept"], table["effect"] / table["dense_effect"]
        yield from _differences(file.parent.name, [shares], DERIVED)
        row = table.sample(1, random_state=seed)
        found = sc.skills(sc.load_model(file.parent, base=dense), dense, list(row["skill"]))
        numbers = found.select_dtypes("number")
        check = row["skill"].item(), row[numbers.columns], numbers
        yield from _differences(file.parent.name, [check], FRESH)


def _differences(name: str, checks: Iterable[Check], tolerance: dict[str, float]) -> Iterator[str]:
    for what, *both in checks:
        stored, found = (np.asarray(numbers, float) for numbers in both)
        if stored.shape != found.shape:
            yield f"{name}: {what}: stored {stored.shape}, found {found.shape}."
        elif (off := ~np.isclose(stored, found, equal_nan=True, **tolerance)).any():
            yield f"{name}: {what}: stored {stored[off][0]:g}, found {found[off][0]:g}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, default=tables.ROOT / "figures")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*cannot do")  # of a single prompt
    wrong = [f"{page.name}: a table differs from the results." for page in tables.outdated()]
    wrong += failures(args.figures, args.seed)
    wrong += skill_failures(ADAPTERS, args.seed)
    print("\n".join(wrong) or "Every check passed.")
    sys.exit(bool(wrong))
