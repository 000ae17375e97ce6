"""`decoy`: a control for traces. Could the search have explained a token that is not predicted?

The first step of the search is aimed at a seeded token, one of the model's 11th to 100th likeliest.
It may keep as many attention edges as the real trace has. If that makes the token the top one, then
a small set that gives the right output proves little.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from ..core.goal import JUDGING, JUDGING_ROUNDS, SEARCHING, lead_misfit
from ..core.search import Search, draws
from ..models.model import Model
from ..support.checks import PathLike, Whole
from ..support.errors import InputError
from ..support.runtime import analysis
from .cache import Arrays, map_items
from .trace_results import Trace, Traces
from .traces import check_own, tracer_of

RANKS = range(10, 100)  # among the likeliest tokens, counted from 0
COLUMNS = ["model", "prompt", "size", "token", "alone", "restored"]


def _aim(model: Model, found: Trace, seed: int) -> Arrays:
    """Choose the decoy of one trace, and try to make it win."""
    tracer = tracer_of(model, found)
    logits = tracer.goal.logits[: model.vocab]
    likeliest = logits.argsort(descending=True, stable=True).cpu().numpy()
    candidates = likeliest[min(RANKS.start, len(likeliest) - 1) : RANKS.stop]
    token = int(np.random.default_rng([seed, *tracer.pair.clean]).choice(candidates))

    def misfit(states: Tensor, is_alone: Tensor) -> Tensor:
        return lead_misfit(tracer.network.unembed(states[0]), token)

    # Of the sets that are small enough and win alone, take the one that did best when restored.
    search = Search(tracer.edges, misfit, np.random.default_rng([seed, SEARCHING]))
    winners = [
        (live, misfits.max())
        for live, misfits in search.learn(most=len(found))
        if len(live) <= len(found) and misfits[0] < 1
    ]
    wins_restored = False
    if winners:
        best, _ = min(winners, key=lambda winner: winner[1])
        unseen = draws(np.random.default_rng([seed, JUDGING]), JUDGING_ROUNDS)
        wins_restored = search.misfits([best] * len(unseen), unseen).max() < 1
    return {"token": np.array(token), "wins": np.array([bool(winners), wins_restored])}


@analysis
def decoy(
    model: Model,
    traces: Trace | Traces | Sequence[Trace | None],
    *,
    seed: Whole = 0,
    cache: PathLike | None = None,
) -> pd.DataFrame:
    """Test whether as many attention edges as a trace has could make a wrong token win.

    Args:
        model: The model in which the traces were found.
        traces: One or more traces of prompts that have no twin.
        seed: Chooses each wrong token, and the search's draws.
        cache: A folder in which results are kept as they come, so that a stopped call resumes.

    Returns:
        A table with a row for each trace. The search looks for as many attention edges as the trace
        has, which make an unlikely `token` win. `alone` says whether that token won with only those
        live. `restored` says whether it also won in each of eight runs in which random other
        attention edges were live too. If so, the trace proves little.

    Example:
        >>> sc.decoy(model, sc.trace(model, "The capital of Japan is"))
    """
    given = [traces] if isinstance(traces, Trace) else traces
    found = [trace for trace in given if trace is not None and len(trace)]
    for trace in found:
        check_own(model, trace)
        if trace.has_twin:
            raise InputError("decoy takes traces of prompts with no twin. Give those.")
    by_key = {(trace.question, len(trace)): trace for trace in found}
    results = map_items(
        f"Aiming at decoys, {model.name}",
        model,
        [(trace.question, len(trace)) for trace in found],
        lambda keys: [_aim(model, by_key[key], seed) for key in keys],
        chunk=1,
        method=("decoy", seed),
        cache=cache,
    )
    rows = [
        (model.name, trace.text, len(trace), *model.pieces([int(aim["token"])]), *aim["wins"])
        for trace, aim in zip(found, results, strict=True)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)
