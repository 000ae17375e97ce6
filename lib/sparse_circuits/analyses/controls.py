"""Untrained controls: what a mask or damage does by itself, at a sparse model's density or loss."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field

from ..core.gates import RandomGate, ThresholdGate
from ..models.families import describe
from ..models.model import Model, sharing_weights
from ..support.checks import Number, PathLike, Share, Whole, validated
from ..support.errors import InputError
from ..support.runtime import analysis
from ..support.texts import read_texts
from .quality import SHORT, Quality, measure

TOLERANCE = 0.02  # of the level that is asked for
ROUNDS = 18  # of bisection
# A control is tuned on a part of the evaluation text: one passage in this many.
DENSITY_STRIDE, LOSS_STRIDE = 12, 4


def _check(dense: Model) -> None:
    if dense.is_sparse:
        raise InputError(f"{dense.name} already has gates. A control starts from a dense model.")


def _on_sample(model: Model, every: int, cache: PathLike | None) -> Quality:
    """Measure `model` on one in `every` passages of the evaluation text."""
    texts = list(read_texts(None))[::every]
    return measure(model, texts, cache=cache)


def _bisect(
    make: Callable[[float], Model],
    level_of: Callable[[Model], float],
    level: float,
    start: float,
    end: float,
) -> Model:
    """Search for a setting at which the model `make(setting)` has `level`, to within 2%.

    `level_of` measures a model. Its result must rise as the setting goes from `start` to `end`.
    """
    nearest = math.inf
    for _ in range(ROUNDS):
        middle = (start + end) / 2
        model = make(middle)
        found = level_of(model)
        if abs(found / level - 1) < TOLERANCE:
            return model
        nearest = min(nearest, found, key=lambda other: abs(other - level))
        start, end = (middle, end) if found < level else (start, middle)
    raise InputError(
        f"No control of this kind has the level {level:g}. The nearest has {nearest:.3g}, so ask "
        "for that."
    )


def with_threshold(dense: Model, threshold: float) -> Model:
    """Open only the attention edges whose weight exceeds `threshold`."""
    gates = [ThresholdGate(threshold) for _ in dense.stored.blocks]
    return replace(dense, name="Untrained threshold", _network=dense.stored.with_gates(gates))


def threshold_control(dense: Model, density: float, cache: PathLike | None = None) -> Model:
    """Close the weakest attention edges, until a part of the evaluation text has `density`."""
    _check(dense)
    return _bisect(
        lambda logit: with_threshold(dense, 1 / (1 + math.exp(-logit))),
        lambda control: _on_sample(control, DENSITY_STRIDE, cache).density,
        density,
        start=16,
        end=-40,
    )


def random_control(dense: Model, density: float, seed: Whole = 0) -> Model:
    """Open a fixed random share `density` of the attention edges."""
    _check(dense)
    rng = torch.Generator().manual_seed(seed)
    draws = torch.rand(*dense.shape, RandomGate.PERIOD, RandomGate.PERIOD, generator=rng)

    # A density is stated for the first SHORT tokens, so count the draws of their causal pairs.
    queries, keys = torch.tril_indices(SHORT, SHORT)
    counted = draws[..., queries, keys].flatten()
    wanted = density * len(counted)
    if abs(round(wanted) / wanted - 1) >= TOLERANCE:
        raise InputError(
            f"A density of {density:g} is {wanted:.2g} attention edges on {SHORT} tokens, which no "
            "mask can have. Ask for a higher one."
        )
    is_open = draws <= counted.kthvalue(round(wanted)).values  # [layer, head, query, key]
    gates = [RandomGate(chosen) for chosen in is_open]
    return replace(dense, name="Random mask", _network=dense.stored.with_gates(gates))


def with_noise(dense: Model, scale: float, seed: int) -> Model:
    """Add Gaussian noise, `scale` times its own spread, to each linear map of the blocks."""
    hf, rng = sharing_weights(dense._hf), torch.Generator().manual_seed(seed)
    # These weights are stored nowhere, so the copy has no source.
    noisy = replace(
        dense, name="Weight noise", _hf=hf, _network=describe(hf), source=None, revision=None
    )
    for block in noisy.stored.blocks:
        for linear in block.maps.values():
            matrix = linear.get_parameter("weight")
            noise = torch.randn(matrix.shape, generator=rng).to(matrix)
            matrix.data = matrix + scale * matrix.std() * noise
    return noisy


def noise_control(
    dense: Model, gap: float, seed: Whole = 0, cache: PathLike | None = None
) -> Model:
    """Add as much noise to the weights as costs `gap` nats on a part of the evaluation text."""
    _check(dense)
    if gap == 0:  # There is no damage to match.
        return with_noise(dense, 0.0, seed)
    before = _on_sample(dense, LOSS_STRIDE, cache).loss
    return _bisect(
        lambda log_scale: with_noise(dense, math.exp(log_scale), seed),
        lambda control: _on_sample(control, LOSS_STRIDE, cache).loss - before,
        gap,
        start=-11,
        end=1,
    )


@analysis
def control(
    dense: Model,
    kind: Literal["threshold", "random", "noise"],
    level: Annotated[Number, Field(ge=0)],
    seed: Whole = 0,
    *,
    cache: PathLike | None = None,
) -> Model:
    """Make a dense model as sparse, or as damaged, as a sparse one, without any training.

    A sparse model is both sparser and worse than its dense one. Running an analysis on a control
    shows how much of a finding comes from one of those alone.

    Args:
        dense: The dense model, which is left unchanged.
        kind: "threshold" closes every attention edge whose weight is below a threshold.
            "random" closes a fixed random set of attention edges. "noise" closes none, and adds
            Gaussian noise to the matrices of the blocks.
        level: For a mask, this is the density to reach. For noise, it is the loss to add, in
            nats. It is met to within 2%, and a level that cannot be met is refused.
        seed: The seed of the random mask or of the noise.
        cache: A folder that keeps the measurements by which a threshold or the noise is tuned.
            They are made on a part of the evaluation text.

    Returns:
        A `Model`, which the analyses take like any other.

    Example:
        >>> dense = sc.load_model("gpt2")
        >>> masked = sc.control(dense, "threshold", 0.003)
        >>> sc.measure(masked, dense=dense).kl
    """
    if kind != "noise":
        validated(Share, level, "A mask's density")
    if kind == "threshold":
        return threshold_control(dense, level, cache)
    if kind == "random":
        return random_control(dense, level, seed)
    return noise_control(dense, level, seed, cache)
