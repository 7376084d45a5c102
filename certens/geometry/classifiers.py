"""Sets that hold every gradient of real classifiers: linear heads, and smoothed classifiers."""

import math
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.geometry.balls import Ball, Ellipsoid, dual
from certens.geometry.certificates import HeadDifferences
from certens.geometry.checks import finite, number
from certens.geometry.sets import ConvexSet, Polytope
from certens.maths.arrays import Floats


def linear_sets(head: Any) -> list[Polytope]:
    """`class_sets` of an `nn.Linear`, or of its weight (classes, features), in the space of its inputs."""
    return [Polytope(row) for row in _weight(head)]


def head_differences(head: Any, lipschitz: Any, dimension: int) -> HeadDifferences:
    """`difference_sets` of a linear head on features that are `lipschitz`-continuous in ℓ2."""
    return HeadDifferences(_weight(head), Ball(2, number(lipschitz, "the Lipschitz constant"), dimension))


def gaussian_smoothing_set(
    sigma: Any = None, dimension: int | None = None, *, covariance: Any = None
) -> ConvexSet:
    """The `uniform_set` of any scores in [0, 1], averaged over Gaussian noise.

    Give `sigma`, one number with the `dimension` or one for each coordinate, or the noise's `covariance`.
    The set is {s : sᵀΣs ≤ 1/(2π)}, and a half-space's indicator reaches every point of its boundary.
    `certificate` refuses it, and sets made from it, for scores outside their range.
    """
    if (sigma is None) == (covariance is None):
        raise InputError("Give exactly one of sigma and covariance.")
    if covariance is not None:
        noise: Ball = Ellipsoid(covariance)
        if dimension not in (None, noise.dimension):
            raise InputError(f"The covariance has dimension {noise.dimension}, not {dimension}.")
    elif finite(sigma, "sigma").ndim > 1:
        raise InputError("Give sigma as one number or a flat vector. A matrix goes in as covariance=...")
    else:
        noise = _noise(2, sigma, dimension, "sigma")
    return _smoothing_set(noise, 1 / math.sqrt(2 * math.pi))


def uniform_smoothing_set(half_width: Any, dimension: int | None = None) -> ConvexSet:
    """The `uniform_set` of any scores in [0, 1], averaged over noise Λu with u uniform on [−1, 1]ᵈ.

    `half_width` is Λ: one number with the `dimension`, one for each coordinate, or an invertible matrix.
    The set is {s : ‖Λᵀs‖∞ ≤ ½}.
    `certificate` refuses it, and sets made from it, for scores outside their range.
    """
    return _smoothing_set(_noise(1, half_width, dimension, "the half width"), 0.5)


def _smoothing_set(noise: Ball, slope: float) -> ConvexSet:
    gradients = dual(noise) * slope
    gradients.score_range = 1.0
    return gradients


def _noise(p: float, scale: Any, dimension: int | None, name: str) -> Ball:
    given = finite(scale, name)
    if given.ndim < 2 and np.any(given <= 0):
        raise InputError(f"Give values above 0 for {name}.")
    return Ball(p, 1.0, dimension, axes=given) if given.ndim else Ball(p, given, dimension)


def _weight(head: Any) -> Floats:
    weight = finite(getattr(head, "weight", head), "the weight")
    if weight.ndim != 2:
        raise InputError(f"A linear head's weight has shape (classes, features), not {weight.shape}.")
    return weight
