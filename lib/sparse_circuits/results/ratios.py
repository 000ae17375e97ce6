"""Many comparisons side by side: a row for each, with what its interval allows one to say."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .curves import Comparison
from .heads import EffectCurve


def _row(result: Comparison[EffectCurve]) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(["ratio", "low", "high", "dense", "sparse"], np.nan)
    if all(np.isfinite(curve.mean).all() for curve in result.curves):
        row = dict(zip(row, [result.ratio, *result.interval, *result.counts], strict=True))
    is_doubtful = any(curve.doubts for curve in result.curves)
    row["verdict"] = "doubtful" if is_doubtful else result.verdict
    for side, curve in zip(("dense", "sparse"), result.curves, strict=True):
        row[f"{side}_accuracy"] = curve.scores.accuracy
        row[f"{side}_effect"] = float(curve.gains.mean())
        row[f"{side}_active"] = float(curve.active.mean())
    return row


def ratio_table(results: Mapping[tuple[str, str], Comparison[EffectCurve]]) -> pd.DataFrame:
    """From comparisons by (factor, choice). A doubtful row has a model that fails the task."""
    return pd.DataFrame(
        {"factor": factor, "choice": choice, **_row(result)}
        for (factor, choice), result in results.items()
    )
