"""Every public call on GPT-2, on a small and a large input, beside its peers in the same run.

A peer's result must equal ours. A call that has no peer gets its share of the machine's peak: the
arithmetic of its matrix products, over its time, over the rate of the fastest single product.
A short call is repeated, and its best time counts. `python benchmarks/calls.py trace run` times
only the calls whose names start with those words, and keeps the other rows of `results/calls.csv`.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from cases import Case, cases
from sparse_circuits.models import kernels
from sparse_circuits.support.runtime import device_name, has_fast_bf16, pick_device
from sparse_circuits.support.tables import write_table
from timing import RESULTS, peak_flops, timed

FILE = RESULTS / "calls.csv"
PATIENCE, MOST_REPEATS = 1.0, 5  # a call is repeated until that many seconds have passed
DEVICE = pick_device(None)


def best_time(work: Callable[[], Any]) -> tuple[float, Any]:
    times: list[float] = []
    while sum(times) < PATIENCE and len(times) < MOST_REPEATS:
        seconds, value = timed(work)
        times.append(seconds)
    return min(times), value


@contextlib.contextmanager
def counting(flops: dict[torch.dtype, float]) -> Iterator[None]:
    """Add the arithmetic of each product with a weight matrix to `flops`, by its dtype.

    Only those of our oneDNN kernel are seen, so a share of the peak is a lower bound.
    """

    def counted(multiply: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def product(x: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
            y = multiply(x, *rest, **options)
            flops[y.dtype] = flops.get(y.dtype, 0) + 2 * x.shape[-1] * y.numel()
            return y

        return product

    with mock.patch.object(kernels, "_multiply", counted(kernels._multiply)):
        yield


def measured(case: Case, peaks: dict[torch.dtype, float]) -> dict[str, Any]:
    """Time one case and its peers, and return its row."""
    flops: dict[torch.dtype, float] = {}

    def ours() -> Any:
        flops.clear()
        return case.ours()

    with counting(flops):
        seconds, value = best_time(ours)
    row = {"call": case.call, "interface": case.interface, "input": case.input, "seconds": seconds}
    for name, peer in case.peers.items():
        row[name], theirs = best_time(peer)
        if case.tolerance is not None:
            np.testing.assert_allclose(value, theirs, atol=case.tolerance, err_msg=case.call)
    if flops and not case.peers:
        row["share_of_peak"] = sum(flops[dtype] / peaks[dtype] for dtype in flops) / seconds
    return row | {"hardware": device_name(DEVICE)}


@torch.no_grad()
def main(wanted: list[str]) -> None:
    warnings.simplefilter("ignore")
    os.environ["TQDM_DISABLE"] = "1"
    dtypes = [torch.float32, *[torch.bfloat16] * has_fast_bf16(DEVICE)]
    peaks = {dtype: peak_flops(DEVICE, dtype) for dtype in dtypes}
    stored = pd.read_csv(FILE).to_dict("records") if wanted and FILE.exists() else []
    rows = {(row["call"], row["interface"], row["input"]): row for row in stored}
    for case in cases():
        if not wanted or case.call.startswith(tuple(wanted)):
            row = rows[case.call, case.interface, case.input] = measured(case, peaks)
            print(row, flush=True)
            write_table(FILE, pd.DataFrame(rows.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
