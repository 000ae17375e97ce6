"""How often a 95% interval holds the value that it estimates.

The 128 prompts of each task, from `interval_data.py`, stand for all prompts. Each trial draws some
of them with replacement, and asks whether its interval holds the value of all 128. A plain
percentile bootstrap of the first crossing, on the same draws, is the yardstick for width.
Trace sizes are those of the 32 whole prompts of `trace_sizes.py`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from sparse_circuits.analyses.curves import Comparison, Curve
from sparse_circuits.core.counts import (
    FEWEST_PROMPTS,
    interval_of,
    resampling,
    weights,
)
from sparse_circuits.support.files import read_tensors, write_json
from timing import RESULTS

TRIALS, SEED, SIZES = 1000, 0, (FEWEST_PROMPTS, 32)
SIDES = ("dense", "sparse")
Estimate = Callable[[np.ndarray], tuple[float, float, float]]  # prompts -> value, low and high
Panel = tuple[str, str, int, Estimate, Estimate]  # kind, name, prompts, ours, the plain one


def stored(part: str) -> dict[str, np.ndarray]:
    tensors, _ = read_tensors(RESULTS / f"prompts_{part}.safetensors")
    return {name: tensor.double().numpy() for name, tensor in tensors.items()}


def curve_estimates(unit: str, curves: list[tuple[np.ndarray, np.ndarray]]) -> list[Estimate]:
    """For the ratio of two curves, each given by its x and its sums [prompt, len(x)]."""

    def ours(drawn: np.ndarray) -> tuple[float, float, float]:
        rows = np.arange(len(drawn))
        both = (
            Curve(side, unit, x, sums[drawn] / sums[drawn, -1].mean(), rows, len(drawn))
            for side, (x, sums) in zip(SIDES, curves, strict=True)
        )
        result = Comparison("", *both)
        return result.ratio, *result.interval

    def plain(drawn: np.ndarray) -> tuple[float, float, float]:
        draws = np.vstack([np.ones(len(drawn)), resampling(len(drawn))])
        means = ((x, draws @ sums[drawn]) for x, sums in curves)
        dense, sparse = (x[(mean / mean[:, -1:] >= 0.9).argmax(1)] for x, mean in means)
        return dense[0] / sparse[0], *interval_of(dense[1:] / sparse[1:])

    return [ours, plain]


def size_estimates(logs: np.ndarray) -> list[Estimate]:
    """For the geometric mean of one number for each prompt."""

    def estimate(draws: Callable[[int], np.ndarray]) -> Estimate:
        return lambda at: np.exp([logs[at].mean(), *interval_of(draws(len(at)) @ logs[at])])

    return [estimate(weights), estimate(lambda count: resampling(count) / count)]


def panels() -> Iterator[Panel]:
    for part, kind in (("heads", "ratio of heads"), ("mass", "ratio of cumulative mass")):
        data = stored(part)
        for task, name in sorted({tuple(key.split("/")[::2]) for key in data}):
            curves = [tuple(data[f"{task}/{s}/{name}/{k}"] for k in ("x", "sums")) for s in SIDES]
            unit = "heads" if part == "heads" else name.removeprefix("mass, ")
            yield kind, f"{task}, {name}", len(curves[0][1]), *curve_estimates(unit, curves)
    traces = pd.read_csv(RESULTS / "trace_sizes.csv").query("varied == 'whole prompt' and size > 0")
    sizes = traces.pivot_table("size", "prompt", "model")[["gpt2", "sparse-gpt2"]].dropna()
    dense, sparse = np.log(sizes.to_numpy().T)
    for name, values in (("dense", dense), ("sparse", sparse), ("ratio", dense - sparse)):
        yield "trace sizes", f"Ordinary text, {name}", len(values), *size_estimates(values)


def trials(estimate: Estimate, prompts: int, size: int) -> dict[str, float]:
    truth = estimate(np.arange(prompts))[0]
    draws = np.random.default_rng([SEED, size]).integers(prompts, size=(TRIALS, size))
    _, low, high = np.array([estimate(drawn) for drawn in draws]).T
    covered = (low <= truth * (1 + 1e-9)) & (truth * (1 - 1e-9) <= high)
    return {"coverage": covered.mean(), "log_width": np.median(np.log(high / low))}


def main() -> None:
    rows: list[dict[str, Any]] = []
    wholes = {}
    for kind, name, prompts, ours, plain in panels():
        wholes[name] = [float(number) for number in ours(np.arange(prompts))]
        for size in SIZES:
            row = {"kind": kind, "panel": name, "prompts": size} | trials(ours, prompts, size)
            rows.append(row | {f"plain_{k}": v for k, v in trials(plain, prompts, size).items()})
            print(rows[-1], flush=True)
    record = {"version": 1, "trials": TRIALS, "rows": rows, "all_prompts": wholes}
    write_json(RESULTS / "intervals.json", record)


if __name__ == "__main__":
    main()
