"""Reading a model's linear maps and norms in one way, however its family stores them.

Every family's norm can be written as `gain * scale(x) * centre(x) + bias`:

1. `centre` subtracts the mean over the width. An RMS norm skips this.
2. `scale` is one over the root mean square of what is left. It is the only step that is not linear.
3. `gain` and `bias` are learned vectors.

So a method that holds the scale fixed may treat a norm as a linear map, plus a constant.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .sites import Sites

DEFAULT_EPSILON = 1e-5  # OLMo's norm has this one built in


def weight(linear: Any) -> Tensor:
    """Return a linear map's weight as [in, out].

    GPT-2's Conv1D stores it that way, and torch's Linear stores the transpose.
    """
    return linear.weight if type(linear).__name__ == "Conv1D" else linear.weight.T


def stored_weight(linear: Any) -> Tensor:
    """Return a linear map's weight as [in, out], in the dtype in which it is kept.

    A float32 wrapper around a bfloat16 map makes a copy whenever its `.weight` is read. This reads
    the map that it wraps, `.stored`, which is free.
    """
    return weight(getattr(linear, "stored", linear))


def bias(linear: Any) -> Tensor:
    """Return a linear map's bias [out], which is zeros if it has none."""
    return torch.zeros_like(weight(linear)[0]) if linear.bias is None else linear.bias


def centre(norm: nn.Module, x: Tensor, axis: int = -1) -> Tensor:
    """Subtract the mean along `axis` if `norm` does so."""
    return x if "RMS" in type(norm).__name__ else x - x.mean(axis, keepdim=True)


def norm_scale(norm: nn.Module, x: Tensor) -> Tensor:
    """Return the scale [..., 1] by which `norm` multiplies its centred input [..., width]."""
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", DEFAULT_EPSILON)
    return (centre(norm, x).square().mean(-1, keepdim=True) + epsilon).rsqrt()


def gain(norm: nn.Module) -> Tensor | float:
    """Return a norm's gain [width]. Gemma stores it with 1 subtracted, and OLMo has none."""
    stored = getattr(norm, "weight", None)
    if stored is None:
        return 1.0
    return stored + 1 if "Gemma" in type(norm).__name__ else stored


def fold(norm: nn.Module, matrix: Tensor) -> Tensor:
    """Return a matrix [width, ...] that does the centring and gain of `norm`, and then `matrix`."""
    with_gain = (gain(norm) * matrix.movedim(0, -1)).movedim(-1, 0)
    return centre(norm, with_gain, axis=0)


def normalise(norm: nn.Module | None, x: Tensor, at: Sites, site: str) -> Tensor:
    """Return `norm(x)`, and let hooks read or replace its scale on the way.

    `site` names the hook point, and `at(site, value)` calls the hooks that it has.
    """
    if norm is None:
        return x
    if site not in at.hooks:
        return norm(x)
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    own_scale = norm_scale(norm, exact)
    scale = at(site, own_scale)
    if scale is own_scale:  # the hooks only read it, so keep the module's own rounding
        return norm(x)
    normalised = gain(norm) * scale * centre(norm, exact)
    if (bias := getattr(norm, "bias", None)) is not None:
        normalised = normalised + bias
    return normalised.to(x.dtype)
