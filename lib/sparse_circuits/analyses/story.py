"""A trace in sentences. Every statement is read from the trace's own tables."""

from typing import Any

import pandas as pd

from .curves import counted

MOST_CAUSES = 3  # that one sentence names
MOST_STEPS = 6  # MLP steps that a story tells
# An attention edge has stand-ins if it has a sizeable effect, and yet removing it from the trace
# costs less than this share of that effect.
SIZEABLE, SPARED = 0.05, 0.1


def percent(share: float) -> str:
    """Write a share in percent, with a decimal where it would otherwise show as none."""
    return f"{share:.1%}" if abs(share) < 0.01 else f"{share:.0%}"


def has_stand_ins(trace: Any) -> pd.Series:
    """Return for each attention edge whether the rest of its trace makes up for its removal."""
    effect = trace.edges["effect"].abs()
    is_spared = trace.edges["cost"].abs() < SPARED * effect
    if not trace.has_twin:  # the prediction must also keep its probability
        is_spared &= trace.edges["without"] > (1 - SPARED) * trace.probabilities["trace"]
    return (effect >= SIZEABLE) & is_spared


def why_empty(trace: Any) -> str:
    """Say why a trace has no attention edges."""
    if not trace.depends:
        return f"It does not depend on {trace.varied_text}"
    return "Attention is not needed"


def tell(trace: Any, count: int) -> str:
    """Return the story of a `Trace`: its numbers, and then its steps from the lowest layer up."""
    probabilities = {run: percent(value) for run, value in trace.probabilities.items()}
    opening = f"{trace.model} gives {trace.prediction!r} {probabilities['whole']}."
    if not trace.depends:
        return f"{opening} {why_empty(trace)}: with other text there, it predicts the same."

    if trace.needs_attention:
        lines = [
            f"{opening} We ask how that depends on {trace.varied_text}. The trace has "
            f"{trace.count}. With only those live, the probability is {probabilities['trace']}, "
            f"and with only those removed, it is {probabilities['without']}. They explain "
            f"{trace.explained:.0%} of {trace.answer}, with a stability of {trace.stability:.2f}."
        ]
    else:
        lines = [f"{opening} {why_empty(trace)}: the last token alone predicts as much."]

    # Within a layer, attention comes before the MLP.
    told, mlps = trace.strongest(count), trace.mlps.nsmallest(MOST_STEPS, "without")
    links = trace.direct_links
    steps = [((e.layer, 0, e.query, e.head), _edge(trace, e, links)) for e in told.itertuples()]
    steps += [((m.layer, 1, m.position, 0), _mlp(trace, m)) for m in mlps.itertuples()]
    lines += [sentences for _, sentences in sorted(steps)]

    if len(told) < len(trace):
        lines.append(f"Not told here: {counted(len(trace) - len(told), 'weaker attention edge')}.")
    if len(mlps) < len(trace.mlps):
        lines.append(f"Not told here: {counted(len(trace.mlps) - len(mlps), 'weaker MLP step')}.")
    return "\n".join(lines)


def _word(trace: Any, position: int) -> str:
    token = trace.tokens[position]
    if position == 0 and token.startswith("<"):
        return "the start"
    return f"{token!r} (position {position})" if trace.tokens.count(token) > 1 else repr(token)


def _edge(trace: Any, edge: Any, links: pd.DataFrame) -> str:
    """Tell of one attention edge, which is a row of the trace's table."""
    read = "itself" if edge.key == edge.query else _word(trace, edge.key)
    verb = "reads" if edge.open else "no longer reads"
    sentences = [
        f"In head {edge.layer}.{edge.head}, {_word(trace, edge.query)} {verb} {read} "
        f"({edge.effect:+.0%} of the effect)."
    ]

    incoming = links[links["target"] == edge.Index]
    for kind, opening in (("why", "Where it looks"), ("what", "What it carries")):
        own = incoming[incoming["kind"] == kind].sort_values("change", ascending=False)
        causes = trace.edges.loc[own["source"]].drop_duplicates(["layer", "head", "query"])
        names = [f"{c.layer}.{c.head} at {_word(trace, c.query)}" for c in causes.itertuples()]
        if names[MOST_CAUSES:]:
            names[MOST_CAUSES:] = [f"{len(names) - MOST_CAUSES} more"]
        if names:
            sentences.append(f"{opening} depends on {' and '.join(names)}.")

    # That can only be said if every attention edge below it was removed in turn.
    below = trace.edges[trace.edges["layer"] < edge.layer]
    if incoming.empty and below["cost"].notna().all():
        sentences.append("It needs no other single attention edge.")
    if has_stand_ins(trace)[edge.Index]:
        sentences.append("Others stand in for it when it is removed.")
    return " ".join(sentences + _writes(edge.direct, edge.says))


def _mlp(trace: Any, step: Any) -> str:
    """Tell of one MLP step."""
    sentences = [
        f"MLP {step.layer} works at {_word(trace, step.position)}: without that, the probability "
        f"is {percent(step.without)}.",
        *_writes(step.direct, step.says),
    ]
    for neuron in step.neurons:
        if neuron.says:
            sentences.append(f"Its neuron {neuron.number} says “{neuron.says}”.")
    return " ".join(sentences)


def _writes(direct: float, says: str) -> list[str]:
    """Tell what a part writes straight into the logits, if that is anything to speak of."""
    if not abs(direct) >= 0.005:  # also if it is NaN
        return []
    words = f", and says “{says}”" if says else ""
    return [f"It writes {direct:+.0%} of the logit directly{words}."]
