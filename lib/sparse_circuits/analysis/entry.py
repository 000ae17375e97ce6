"""What every analysis has in common."""

from collections.abc import Callable

import torch

from ..checks import Arguments, Result, checked


def analysis(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Check the arguments, and run without gradients unless asked, whatever the caller's mode."""
    return torch.inference_mode(False)(torch.no_grad()(checked(function)))
