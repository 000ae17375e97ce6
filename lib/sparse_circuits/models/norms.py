"""A normalisation layer taken apart, for analyses that differentiate through it or freeze it.

Every family's is `gain * scale(x) * centre(x) + bias`. RMS norms do not centre.
"""

from torch import Tensor, nn


def centre(norm: nn.Module, x: Tensor, axis: int = -1) -> Tensor:
    return x if "RMS" in type(norm).__name__ else x - x.mean(axis, keepdim=True)


def scale(norm: nn.Module, x: Tensor) -> Tensor:
    """One over the root mean square of the centred input: [..., 1]."""
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    return (centre(norm, x).square().mean(-1, keepdim=True) + epsilon).rsqrt()


def fold(norm: nn.Module, matrix: Tensor) -> Tensor:
    """`matrix` [width, ...] with the centring and gain that come before it multiplied in."""
    gain = getattr(norm, "weight", None)
    if gain is not None:
        matrix = gain.view(-1, *[1] * (matrix.ndim - 1)) * matrix
    return centre(norm, matrix, axis=0)
