"""The radius from an upper bound on the gradient alone (Mohapatra et al. 2020, Corollary 3.1).

Distances are in units of σ. The worst classifier hits on a slab `lower < s < upper`, where `s` is
the noise along the perturbation.
"""

from dataclasses import dataclass

import numpy as np

from certens.maths.arrays import Floats
from certens.maths.gaussian.dual import MAX_DISTANCE
from certens.maths.normal import cdf, largest_gradient, pdf, quantile, zeroth_order

_MARGIN = 1e-10  # every inequality holds by this much, so that rounding cannot turn it


@dataclass(frozen=True)
class Slab:
    distance: Floats
    lower: Floats
    upper: Floats


def worst_slab(miss_probability: Floats, along: Floats) -> Slab:
    """The slab with this miss probability `q < ½` and `−m·v = along`, and the distance that it allows."""
    q = miss_probability * (1 + _MARGIN)
    a = along + _MARGIN * largest_gradient(q)
    lower, upper = _edges_downhill(q, np.maximum(a, _MARGIN * largest_gradient(q)))
    if (uphill := a < 0).any():
        lower[uphill], upper[uphill] = _edges_uphill(q[uphill], a[uphill])

    safe, unsafe = zeroth_order(miss_probability), upper
    for _ in range(36):
        middle = (safe + unsafe) / 2
        holds = cdf(lower - middle) + cdf(middle - upper) <= 0.5 - _MARGIN
        safe, unsafe = np.where(holds, middle, safe), np.where(holds, unsafe, middle)
    return Slab(safe, lower, upper)


def _edges_downhill(q: Floats, a: Floats) -> tuple[Floats, Floats]:
    # φ(upper) − φ(lower) falls convexly in the lower tail's mass, so Newton's method from the left
    # approaches `a` from above: every iterate is safe.
    tail = q * 1e-20
    for _ in range(8):
        lower, upper = quantile(tail), -quantile(q - tail)
        tail = tail + np.maximum(pdf(upper) - pdf(lower) - a, 0) / (upper - lower)
    return lower, upper


def _edges_uphill(q: Floats, a: Floats) -> tuple[Floats, Floats]:
    """Under zero the fall is concave, and Newton's method would overshoot. So bisect on the upper edge."""
    safe = -quantile(q / 2)
    unsafe = np.maximum(safe, MAX_DISTANCE)
    for _ in range(40):
        middle = (safe + unsafe) / 2
        holds = pdf(middle) - pdf(quantile(q - cdf(-middle))) >= a
        safe, unsafe = np.where(holds, middle, safe), np.where(holds, unsafe, middle)
    return quantile(q - cdf(-safe)), safe
