"""Untrained controls: what any mask does by itself, at a sparse model's density."""

import math
from dataclasses import replace

import torch

from ..errors import InputError, check_share
from ..files import PathLike
from ..models.gates import RandomGate, ThresholdGate
from ..models.model import Model
from ..texts import read_texts
from .quality import measure


def _check(dense: Model, density: float) -> None:
    check_share("density", density)
    if dense.is_sparse:
        raise InputError(f"{dense.name} already has gates. A control starts from a dense model.")


def with_threshold(dense: Model, threshold: float) -> Model:
    """Open only the attention edges whose weight exceeds `threshold`."""
    gates = [ThresholdGate(threshold) for _ in dense.network.blocks]
    return replace(dense, name="Untrained threshold", _network=dense.network.with_gates(gates))


def threshold_control(dense: Model, density: float, cache: PathLike | None = None) -> Model:
    """`with_threshold`, at the threshold that gives `density` on a part of the evaluation text."""
    _check(dense, density)
    sample = list(read_texts(None))[::12]
    low, high = -12.0, 16.0  # bounds on the threshold's logit
    for _ in range(14):
        middle = (low + high) / 2
        control = with_threshold(dense, 1 / (1 + math.exp(-middle)))
        found = measure(control, sample, context=min(64, dense.context), cache=cache).density
        if abs(found / density - 1) < 0.02:
            break
        low, high = (middle, high) if found > density else (low, middle)
    return control


def random_control(dense: Model, density: float, seed: int = 0) -> Model:
    """Open a fixed random share `density` of the attention edges."""
    _check(dense, density)
    rng = torch.Generator().manual_seed(seed)
    gates = [RandomGate(dense.shape[1], density, rng) for _ in dense.network.blocks]
    return replace(dense, name="Random mask", _network=dense.network.with_gates(gates))
