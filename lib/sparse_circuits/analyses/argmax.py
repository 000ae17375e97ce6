"""`(sources @ targets.T).argmax(1)` for two tall, thin matrices, without holding that product.

1. A maximum is many times cheaper than an argmax, so a first pass takes only each source's
   maximum over each tile of targets.
2. That leaves each source a few tiles that can hold its winner. A second pass searches those.

On a CPU with fast bfloat16 the first pass uses it. Its rounding error has a known bound, every
tile within that bound is searched at full precision, and so the result stays exact.
"""

import torch
from torch import Tensor

from ..support.runtime import has_fast_bf16

CPU_TILE = (1024, 512)  # sources and targets; small enough to stay in the cache
GPU_TILE = (65536, 2048)
# Of |source| * |target|: three roundings to bfloat16 (both factors, the sum), and room to spare.
BF16_ERROR = 3.1 * 2**-8


def _maxima(sources: Tensor, tiles: tuple[Tensor, ...]) -> Tensor:
    """[tile, source]. In bfloat16, a tile with no positive score gives one of its scores."""
    columns = sources.T.contiguous()
    product, maxima = (sources.new_empty(n, len(sources)) for n in (len(tiles[0]), len(tiles)))
    # Positive floats sort as their bits do, and a CPU compares 16-bit integers much faster.
    kind = torch.int16 if sources.dtype == torch.bfloat16 else sources.dtype
    for tile, maximum in zip(tiles, maxima.view(kind), strict=True):
        torch.amax(torch.mm(tile, columns, out=product[: len(tile)]).view(kind), 0, out=maximum)
    return maxima


def _contenders(sources: Tensor, targets: Tensor, rows: int, columns: int) -> Tensor:
    """Whether each tile can hold each source's winner: [tile, source]."""
    screen = sources.is_cpu and sources.dtype == torch.float32 and has_fast_bf16(sources.device)
    if screen:  # centring moves all of a source's scores alike, and tightens the bound
        targets = targets - targets.mean(0)
    dtype = torch.bfloat16 if screen else sources.dtype
    tiles = targets.to(dtype).split(columns)
    maxima = torch.cat([_maxima(part, tiles) for part in sources.to(dtype).split(rows)], 1)
    if not screen:
        return maxima == maxima.amax(0)
    longest = torch.stack([lengths.max() for lengths in targets.norm(dim=1).split(columns)])
    error = BF16_ERROR * longest[:, None] * sources.norm(dim=1)
    return maxima.clamp(min=0) + error >= (maxima - error).amax(0)


def top_targets(sources: Tensor, targets: Tensor, tile: tuple[int, int] | None = None) -> Tensor:
    rows, columns = tile or (CPU_TILE if sources.is_cpu else GPU_TILE)
    best = sources.new_full((len(sources),), -torch.inf)
    top = torch.zeros_like(best, dtype=torch.long)
    contenders = _contenders(sources, targets, rows, columns)
    groups = contenders.nonzero()[:, 1].split(contenders.sum(1).tolist())
    for number, (some, group) in enumerate(zip(targets.split(columns), groups, strict=True)):
        for part in group.split(rows):
            scores, places = (sources[part] @ some.T).max(1)
            wins = scores > best[part]
            top[part] = torch.where(wins, places + number * columns, top[part])
            best[part] = torch.where(wins, scores, best[part])
    return top
