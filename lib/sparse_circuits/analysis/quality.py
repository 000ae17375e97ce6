"""`measure`: how sparse a model is, and what that costs it.

Density is the share of causal query-key pairs that are open, over all heads. It counts value
reads only: a closed key still enters the softmax, and so rescales the open ones.
"""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F

from ..errors import InputError, check_count
from ..models.hardware import batch_size
from ..models.model import Model
from ..results.quality import Quality
from ..storage.files import PathLike
from ..storage.texts import read_texts
from .chunks import Arrays, map_items, stacked
from .entry import analysis


@analysis(lambda size, tokens: tokens * (size.blocks + size.unembedding))
def measure(
    model: Model,
    texts: Iterable[str] | PathLike | None = None,
    *,
    context: int = 64,
    cache: PathLike | None = None,
) -> Quality:
    """Loss and density on one BOS token and the first `context - 1` tokens of each text.

    `texts` holds strings, or names a text or JSONL file. The default is the shipped evaluation
    text. Shorter texts count as they are, and density is higher on short text.
    """
    check_count("context", context, least=2)
    network = model.network
    rows = [row for text in read_texts(texts) if len(row := model.encode(text, most=context)) > 1]
    if not rows:
        raise InputError("There is no text to measure on. Give at least one non-empty string.")
    lengths = [len(row) for row in rows]
    longest = max(lengths)
    model.check_length(longest)

    def work(some: Sequence[list[int]]) -> list[Arrays]:
        padded = torch.tensor([row + [-1] * (longest - len(row)) for row in some]).to(model.device)
        opened = torch.zeros_like(padded)  # [text, query]

        def count(layer: int, is_open: torch.Tensor) -> None:
            opened.add_(is_open.sum((1, 3)))

        states = network.hidden(padded.clamp(min=0), open=count)
        logits = network.unembed(states[:, :-1]).flatten(0, 1)
        losses = F.cross_entropy(logits, padded[:, 1:].flatten(), ignore_index=-1, reduction="none")
        totals = losses.view(len(some), -1).sum(1).cpu(), (opened * (padded >= 0)).sum(1).cpu()
        return [{"loss": a.numpy(), "opened": b.numpy()} for a, b in zip(*totals, strict=True)]

    results = map_items(
        f"Measuring {model.name}",
        model,
        rows,
        work,
        chunk=batch_size(model.device, longest * (8 * model.vocab + 24 * model.shape[1] * longest)),
        passes=longest * (1 + 2 * network.unembedding.numel() / model.flops_per_token),
        method="measure",
        cache=cache,
    )
    pairs = math.prod(model.shape) * sum(n * (n + 1) // 2 for n in lengths)
    opened = int(stacked(results, "opened").sum()) if model.is_sparse else pairs
    loss = float(stacked(results, "loss").sum(dtype=float)) / (sum(lengths) - len(rows))
    return Quality(loss, opened / pairs, opened / sum(lengths))
