"""`decoy`: a control for traces. Could the search have explained a token that is not predicted?

The search's learned mask is aimed at a seeded token, one of the model's 11th to 100th likeliest. It
may keep as many attention edges as the real trace has. If that makes the token the top one, then a
small set that gives the right output proves little.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..models.model import Model
from ..support.checks import PathLike, Whole
from ..support.errors import InputError
from ..support.runtime import analysis
from .cache import Arrays, map_items
from .search import Search, draws
from .story import Trace, Traces
from .traces import JUDGING, SEARCHING, check_own, lead_misfit, tracer_of

RANKS = range(10, 100)


def _aim(model: Model, found: Trace, seed: int) -> Arrays:
    tracer = tracer_of(model, found)
    likeliest = tracer.logits[: model.vocab].argsort(descending=True, stable=True).cpu().numpy()
    choice = np.random.default_rng([seed, *tracer.pair.clean])
    token = int(choice.choice(likeliest[min(RANKS.start, len(likeliest) - 1) : RANKS.stop]))

    def misfit(states: Tensor, _: Tensor) -> Tensor:
        return lead_misfit(tracer.run.network.unembed(states[0]), token)

    search = Search(tracer.edges, misfit, np.random.default_rng([seed, SEARCHING]))
    tried = [pair for pair in search.learn(most=len(found)) if len(pair[0]) <= len(found)]
    winners = [(live, misfits) for live, misfits in tried if misfits[0] < 1]
    restored = False
    if winners:
        best, _ = min(winners, key=lambda pair: pair[1].max())
        others = draws(np.random.default_rng([seed, JUDGING]), 2)
        restored = search.misfits([best] * len(others), others).max() < 1
    return {"token": np.array(token), "wins": np.array([bool(winners), restored])}


@analysis
def decoy(
    model: Model,
    traces: Trace | Traces | Sequence[Trace | None],
    *,
    seed: Whole = 0,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """A row for each trace: the token, and whether it won `alone`, and in all eight `restored`."""
    given: Any = [traces] if isinstance(traces, Trace) else getattr(traces, "each", traces)
    found = [trace for trace in given if trace is not None and len(trace)]
    for trace in found:
        check_own(model, trace)
        if trace.has_twin:
            raise InputError("decoy takes traces of prompts with no twin. Give those.")
    by_key = {(trace.task.pairs[0], len(trace)): trace for trace in found}
    results = map_items(
        f"Aiming at decoys, {model.name}",
        model,
        [(trace.task.pairs[0], len(trace)) for trace in found],
        lambda keys: [_aim(model, by_key[key], seed) for key in keys],
        chunk=1,
        method=("decoy", seed),
        cache=cache,
    )
    rows = (
        (model.name, "".join(t.tokens[1:]), len(t), *model.pieces([int(r["token"])]), *r["wins"])
        for t, r in zip(found, results, strict=True)
    )
    return pd.DataFrame(rows, columns=["model", "prompt", "size", "token", "alone", "restored"])
