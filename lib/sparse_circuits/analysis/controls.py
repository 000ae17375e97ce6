"""Untrained controls: what a mask or damage does by itself, at a sparse model's density or loss."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from ..errors import InputError, check_choice, check_share
from ..models.families import describe
from ..models.gates import RandomGate, ThresholdGate
from ..models.model import Model, sharing_weights
from ..results.quality import Quality
from ..storage.files import PathLike
from ..storage.texts import read_texts
from .entry import analysis
from .quality import measure


def _check(dense: Model) -> None:
    if dense.is_sparse:
        raise InputError(f"{dense.name} already has gates. A control starts from a dense model.")


def _on_sample(model: Model, every: int, cache: PathLike | None) -> Quality:
    texts = list(read_texts(None))[::every]
    return measure(model, texts, cache=cache)


def _bisect(
    make: Callable[[float], Model], reached: Callable[[Model], float], start: float, end: float
) -> Model:
    """The model at which `reached`, which rises from `start` to `end`, is within 2% of 1."""
    for _ in range(14):
        middle = (start + end) / 2
        share = reached(model := make(middle))
        if abs(share - 1) < 0.02:
            break
        start, end = (middle, end) if share < 1 else (start, middle)
    return model


def with_threshold(dense: Model, threshold: float) -> Model:
    """Open only the attention edges whose weight exceeds `threshold`."""
    gates = [ThresholdGate(threshold) for _ in dense.network.blocks]
    return replace(dense, name="Untrained threshold", _network=dense.network.with_gates(gates))


def threshold_control(dense: Model, density: float, cache: PathLike | None = None) -> Model:
    """`with_threshold`, at the threshold that gives `density` on a part of the evaluation text."""
    _check(dense)
    check_share("density", density)
    return _bisect(
        lambda logit: with_threshold(dense, 1 / (1 + math.exp(-logit))),
        lambda control: _on_sample(control, 12, cache).density / density,
        start=16,
        end=-12,
    )


def random_control(dense: Model, density: float, seed: int = 0) -> Model:
    """Open a fixed random share `density` of the attention edges."""
    _check(dense)
    check_share("density", density)
    rng = torch.Generator().manual_seed(seed)
    gates = [RandomGate(dense.shape[1], density, rng) for _ in dense.network.blocks]
    return replace(dense, name="Random mask", _network=dense.network.with_gates(gates))


def with_noise(dense: Model, scale: float, seed: int) -> Model:
    """Add Gaussian noise, `scale` times its own spread, to each linear map of the blocks."""
    hf, rng = sharing_weights(dense._hf), torch.Generator().manual_seed(seed)
    noisy = replace(dense, name="Weight noise", _hf=hf, _network=describe(hf))
    for block in noisy.network.blocks:
        for linear in block.maps.values():
            matrix = linear.get_parameter("weight")
            noise = torch.randn(matrix.shape, generator=rng).to(matrix)
            matrix.data = matrix + scale * matrix.std() * noise
    return noisy


def noise_control(dense: Model, gap: float, seed: int = 0, cache: PathLike | None = None) -> Model:
    """`with_noise`, at the scale that costs `gap` nats on a part of the evaluation text."""
    _check(dense)
    if gap <= 0:  # there is no damage to match
        return with_noise(dense, 0.0, seed)
    before = _on_sample(dense, 4, cache).loss
    return _bisect(
        lambda log_scale: with_noise(dense, math.exp(log_scale), seed),
        lambda control: (_on_sample(control, 4, cache).loss - before) / gap,
        start=-5,
        end=1,
    )


@analysis(lambda size, tokens: 100 * 64 * (size.blocks + size.unembedding))
def control(
    dense: Model, kind: str, level: float, seed: int = 0, *, cache: PathLike | None = None
) -> Model:
    """A "threshold" or "random" mask of density `level`, or "noise" that costs `level` nats."""
    check_choice("control", kind, ["threshold", "random", "noise"])
    if kind == "threshold":
        return threshold_control(dense, level, cache)
    if kind == "random":
        return random_control(dense, level, seed)
    return noise_control(dense, level, seed, cache)
