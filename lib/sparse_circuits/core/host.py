"""What the core asks of the machine that it runs on.

Long work must be cut into batches that fit into memory, and its user wants to see progress. The
core decides neither. It asks a `Host`, which its caller passes in. The plain `Host` here does
everything in one batch and shows nothing, which is right for a small network.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Value = TypeVar("Value")


class Host:
    """A machine with memory for everything, and no screen."""

    # A CPU is fastest if it puts about this many tokens through an MLP at once, since their neurons
    # then stay in its hardware cache. The number comes from timing GPT-2. A GPU ignores it.
    rows_in_cache = 1280

    def batch_size(self, bytes_each: float) -> int:
        """Return how many items fit into memory together, if each needs `bytes_each` bytes."""
        return 2**31

    def in_batches(self, work: Callable[[slice], Value], count: int, size: int) -> Iterator[Value]:
        """Cut `range(count)` into slices of at most `size`, and yield `work(slice)` for each."""
        for start in range(0, count, size):
            yield work(slice(start, min(start + size, count)))

    def progress(self, steps: Iterable[Value], title: str) -> Iterable[Value]:
        """Return `steps` unchanged. A host with a screen shows how many have been taken."""
        return steps


SIMPLE_HOST = Host()
