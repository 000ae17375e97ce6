"""What every analysis has in common: its first argument, its mode, and a formula for its cost."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ..models.model import check_model

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = Callable[Arguments, Result]

# For each analysis, the arithmetic on one model as `formula(size, tokens, **options)`. `tokens`
# counts the positions that are run, over all prompts.
FORMULAS: dict[Any, Callable[..., float]] = {}


def passes(count: float) -> Callable[..., float]:
    """The formula of work that equals about `count` forward passes."""
    return lambda size, tokens: count * tokens * size.blocks


def analysis(
    formula: Callable[..., float],
) -> Callable[[Function[Arguments, Result]], Function[Arguments, Result]]:
    """Check the model, and run without gradients unless asked, whatever the caller's mode."""

    def decorate(function: Function[Arguments, Result]) -> Function[Arguments, Result]:
        @functools.wraps(function)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            for model in args[:1] or [kwargs[k] for k in ("model", "dense") if k in kwargs]:
                check_model(model, function.__name__)
            with torch.inference_mode(False), torch.no_grad():
                return function(*args, **kwargs)

        FORMULAS[checked] = formula
        return checked

    return decorate
