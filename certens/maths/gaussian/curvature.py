"""Confidence bounds on `H = E[miss · (wwᵀ − I)]`, the second moment of the missed samples.

An entry of H, or `vᵀHv`, is the mean of `miss · y`. It exceeds its estimate by more than the least
`(Ψ₂(θ) + log(1/δ)/n) / θ` with probability at most δ, where Ψ₂(θ) is the largest `E[miss · h(−θy)]` that
the miss probability allows and `h(y) = eʸ − 1 − y`.
"""

import math
from functools import cache

import numpy as np
from scipy import special

from certens.maths.arrays import Floats, Integers
from certens.maths.normal import cdf

_BEYOND_THE_CELLS = 1e-20  # more than all of E h(−θy) past the last cell


def deviation(miss_probability: Floats, n: Integers, delta: Floats, *, diagonal: bool) -> Floats:
    """For `y = s² − 1` on the diagonal, and for a product of two independent normals off it."""
    rate = -np.log(delta) / n + _BEYOND_THE_CELLS
    bounds = [
        (np.interp(miss_probability, mass, psi) + rate) / theta for theta, mass, psi in _tables(diagonal)
    ]
    return np.min(bounds, axis=0)


@cache
def _tables(diagonal: bool) -> list[tuple[float, Floats, Floats]]:
    """For each θ, Ψ₂ against the miss probability, from above.

    The values of `y` are cut into cells. Each gets at least its probability and the largest `h` within it,
    and the misses fill the worst cells first.
    """
    if diagonal:
        s = np.linspace(0, 12, 4001)
        edges, mass, largest = s * s - 1, -2 * np.diff(cdf(-s)), 8.0
    else:
        t = np.linspace(0, 20, 4001) ** 2
        side = np.minimum(np.diff(t) * special.k0(t[:-1]) / math.pi, 0.5)  # the density falls with |y|
        edges, mass, largest = np.concatenate([-t[:0:-1], t]), np.concatenate([side[::-1], side]), 0.8
    tables = []
    for theta in np.geomspace(1e-5, largest, 90):
        h = np.expm1(-theta * edges) + theta * edges
        worst = np.maximum(h[:-1], h[1:]) * (1 + 1e-6)
        order = np.argsort(-worst)
        filled, psi = (np.concatenate([[0], values[order].cumsum()]) for values in (mass, mass * worst))
        tables.append((theta, filled, psi))
    return tables
