"""`measure`: what a model's sparsity is, and what it costs.

Density is the share of causal query-key pairs that are open, over all heads. It counts value
reads only: a closed key still enters the softmax, and so rescales the open ones.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..errors import InputError, check_count
from ..files import PathLike
from ..progress import bar
from ..texts import read_texts
from .attention import is_open
from .hardware import batch_size, in_batches
from .model import Model


@dataclass(frozen=True)
class Quality:
    loss: float  # next-token cross-entropy, in nats
    density: float
    edges_per_token: float  # open attention edges, over all heads


def _totals(model: Model, ids: torch.Tensor) -> torch.Tensor:
    """The summed loss and the number of open attention edges, for `ids` [batch, pos]."""
    network = model.network
    opened = torch.zeros((), dtype=torch.long, device=ids.device)
    for step in network.steps(ids):
        if step.attention.gate_logits is not None:
            opened += is_open(step.attention.gate_logits).sum()
    logits = network.unembed(network.final_norm(step.resid[:, :-1]))
    loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")
    return torch.stack([loss.cpu().double(), opened.cpu().double()])


def _batches(model: Model, rows: list[list[int]]) -> Iterator[tuple[int, torch.Tensor]]:
    for length in sorted({len(row) for row in rows}):
        ids = torch.tensor([row for row in rows if len(row) == length], device=model.device)
        size = batch_size(model.device, length * (8 * model.vocab + 24 * model.shape[1] * length))
        yield from in_batches(
            lambda part, ids=ids: (len(ids[part]), _totals(model, ids[part])),  # type: ignore[misc]
            len(ids),
            size,
        )


@torch.no_grad()
def measure(
    model: Model, texts: Iterable[str] | PathLike | None = None, *, context: int = 64
) -> Quality:
    """Loss and density on one BOS token and the first `context - 1` tokens of each text.

    `texts` holds strings, or names a text or JSONL file. The default is the shipped evaluation
    text. Shorter texts count as they are, and density is higher on short text.
    """
    check_count("context", context, least=2)
    rows = [model.encode(text)[:context] for text in read_texts(texts)]
    rows = [row for row in rows if len(row) > 1]
    if not rows:
        raise InputError("There is no text to measure on. Give at least one non-empty string.")
    lengths = [len(row) for row in rows]
    model.check_length(max(lengths))

    totals = torch.zeros(2, dtype=torch.float64)
    with bar(None, f"Measuring {model.name}", total=len(rows)) as progress:
        for count, part in _batches(model, rows):
            totals += part
            progress.update(count)
    layers, heads = model.shape
    pairs = layers * heads * sum(n * (n + 1) // 2 for n in lengths)
    opened = totals[1].item() if model.is_sparse else pairs
    predicted = sum(lengths) - len(rows)
    return Quality(totals[0].item() / predicted, opened / pairs, opened / sum(lengths))
