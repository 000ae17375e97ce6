"""Find the paper's way of counting heads from dense GPT-2 alone, and write figures/protocol.csv.

Every ablation is tried with both of Greater Than's metrics. The rule takes the cell whose two
counts are nearest to the paper's, by the sum of |log(ours / paper's)|.
"""

import math
from pathlib import Path
from typing import get_args

import pandas as pd

import sparse_circuits as sc
from sparse_circuits.analyses.ablations import AblationName
from sparse_circuits.support.tables import write_table

ROOT = Path(__file__).parents[1]
PAPER = {"greater-than": 50, "ioi": 75}  # heads for 0.9, read off the published figure
METRICS = ["prob-diff", "log-sum-exp"]
PROMPTS, GRID = 32, 24


def main() -> None:
    dense, rows = sc.load_model("gpt2", precision="exact"), []

    def needed(name: str, ablation: str, metric: str | None = None) -> int:
        task = sc.load_task(name, dense, PROMPTS, metric=metric)
        options = {"ablation": ablation, "grid": GRID, "force": True, "cache": "runs/cache"}
        return sc.explained_effect(dense, task, **options).needed(0.9)

    for ablation in get_args(AblationName):
        ioi = needed("ioi", ablation)
        for metric in METRICS:
            counts = {"greater-than": needed("greater-than", ablation, metric), "ioi": ioi}
            distance = sum(abs(math.log(counts[name] / PAPER[name])) for name in PAPER)
            rows.append({"ablation": ablation, "metric": metric, **counts, "distance": distance})
            print(rows[-1], flush=True)
    write_table(ROOT / "figures" / "protocol.csv", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
