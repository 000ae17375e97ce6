"""`(sources @ targets.T).argmax(1)` for two tall, thin matrices, without holding that product.

With 50,000 rows in each matrix, the product has 2.5 billion *scores*. So the targets are cut into
*tiles* of a few hundred rows.

1. Find each source's highest score in each tile. A maximum is many times cheaper than an argmax.
2. For each source, keep only the tiles that can hold its winner, its *contenders*.
3. Search those tiles, and keep the best target.

Step 1 may run in bfloat16, which is faster on some CPUs. Its rounding error has a known bound, and
every tile within that bound of the best is a contender. So the result is still exact.
"""

import torch
from torch import Tensor

# How many sources and targets are multiplied at once. A CPU's product should fit into its cache.
CPU_TILE = (1024, 512)
GPU_TILE = (65536, 2048)
# A score in bfloat16 is off by at most this share of |source| * |target|. It is rounded three times
# (both factors, and the sum), each by at most 2**-8, and the rest is room to spare.
BF16_ERROR = 3.1 * 2**-8


def top_targets(
    sources: Tensor, targets: Tensor, tile: tuple[int, int] | None = None, screen: bool = False
) -> Tensor:
    """Return for each source [source, d] the index of the target [target, d] that scores highest.

    Of equal scores, the first wins. If `screen`, step 1 runs in bfloat16.
    """
    rows, columns = tile or (CPU_TILE if sources.is_cpu else GPU_TILE)
    is_contender = _contenders(sources, targets, rows, columns, screen)  # [tile, source]
    sources_by_tile = is_contender.nonzero()[:, 1].split(is_contender.sum(1).tolist())

    # Step 3: go through the tiles, and keep each source's best score and target so far.
    best = sources.new_full((len(sources),), -torch.inf)
    top = torch.zeros_like(best, dtype=torch.long)
    for number, tile_targets in enumerate(targets.split(columns)):
        for some in sources_by_tile[number].split(rows):
            scores, places = (sources[some] @ tile_targets.T).max(1)
            wins = scores > best[some]
            top[some] = torch.where(wins, places + number * columns, top[some])
            best[some] = torch.where(wins, scores, best[some])
    return top


def _contenders(sources: Tensor, targets: Tensor, rows: int, columns: int, screen: bool) -> Tensor:
    """Steps 1 and 2: return whether each tile can hold each source's winner, [tile, source]."""
    if screen:  # centring moves all of a source's scores alike, and tightens the error bound
        targets = targets - targets.mean(0)
    dtype = torch.bfloat16 if screen else sources.dtype
    tiles = targets.to(dtype).split(columns)
    maxima = torch.cat([_maxima(some, tiles) for some in sources.to(dtype).split(rows)], 1)
    if not screen:
        return maxima == maxima.amax(0)

    # A tile contends if the most that it could hold reaches the least that the best tile holds.
    longest = torch.stack([lengths.max() for lengths in targets.norm(dim=1).split(columns)])
    error = BF16_ERROR * longest[:, None] * sources.norm(dim=1)
    # Where `_maxima` gives a negative number, all that it tells us is that the maximum is below 0.
    at_most = maxima.clamp(min=0) + error
    at_least = maxima - error
    return at_most >= at_least.amax(0)


def _maxima(sources: Tensor, tiles: tuple[Tensor, ...]) -> Tensor:
    """Return each source's highest score in each tile, [tile, source].

    A CPU compares 16-bit integers much faster than bfloat16 numbers, so their bits are read as
    integers. That keeps positive numbers in order, and above all negative ones. But it reverses the
    order of the negative ones. So if a tile has no positive score, its lowest is returned.
    """
    compared_as = torch.int16 if sources.dtype == torch.bfloat16 else sources.dtype
    columns = sources.T.contiguous()
    buffer = sources.new_empty(len(tiles[0]), len(sources))  # reused for every tile's scores
    maxima = sources.new_empty(len(tiles), len(sources))
    for tile, maximum in zip(tiles, maxima.view(compared_as), strict=True):
        scores = torch.mm(tile, columns, out=buffer[: len(tile)])
        torch.amax(scores.view(compared_as), 0, out=maximum)
    return maxima
