"""The standard normal distribution, accurate far into its tails."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from certens.maths.arrays import Floats


def pdf(s: ArrayLike) -> Floats:
    """φ(s)."""
    return np.exp(-0.5 * np.square(s)) / math.sqrt(2 * math.pi)


def cdf(s: ArrayLike) -> Floats:
    """Φ(s)."""
    return special.ndtr(s)


def quantile(probability: ArrayLike) -> Floats:
    """Φ⁻¹(probability)."""
    return special.ndtri(probability)


def largest_gradient(miss_probability: ArrayLike) -> Floats:
    """M(q) = φ(Φ⁻¹(q)): the largest ‖m‖₂ of any classifier with this miss probability."""
    return pdf(quantile(miss_probability))


def zeroth_order(miss_probability: Floats) -> Floats:
    """Cohen et al.'s distance `−Φ⁻¹(q)`, rounded down; 0 from one half upwards."""
    return np.maximum(-quantile(np.clip(miss_probability, 1e-300, 0.5)) * (1 - 1e-14), 0.0)
