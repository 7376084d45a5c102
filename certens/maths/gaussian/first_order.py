"""The largest distance that zeroth- and first-order information certify, with what proves it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from certens.errors import InputError
from certens.maths.arrays import Floats, as_floats
from certens.maths.gaussian import dual, newton
from certens.maths.gaussian.slab import Slab, worst_slab
from certens.maths.normal import largest_gradient, zeroth_order

_SLAB_BELOW = 0.05  # of M(q): with less gradient across the perturbation, the dual gains next to nothing
_GRADIENT_CAP = 0.9999  # of M(q): at the cap itself, the best multipliers are infinite
_SMALLEST_MISS = 1e-15  # under this the dual's nodes no longer cover the misses
_NEAREST = 1e-3  # closer in, L(s) is so nearly a line that the multipliers cannot be told apart


@dataclass(frozen=True)
class Solution:
    """Distances in units of σ. A row of `multipliers` is NaN where the slab is the witness."""

    distance: Floats
    slab: Slab
    multipliers: Floats


def constraints(
    miss_probability: Floats, along: Floats, norm: Floats, *, ray: bool = False
) -> dual.Constraints:
    """From `a ≥ |m·v|` and `g ≤ ‖m‖₂` to the bounds along and across `v`."""
    cap = largest_gradient(miss_probability)
    a, g = np.minimum(along, cap), np.minimum(norm, _GRADIENT_CAP * cap)
    return dual.Constraints(miss_probability, a, np.sqrt(np.maximum((g - a) * (g + a), 0)), ray=ray)


def solve(miss_probability: Floats, along: Floats, norm: Floats, *, ray: bool = False) -> Solution:
    """Solve a vector of problems, each with `0 < q < ½`. For a `ray`, `along ≥ −m·v` has a sign."""
    known = constraints(miss_probability, along, norm, ray=ray)
    slab = worst_slab(miss_probability, known.along)
    distance, multipliers = slab.distance.copy(), np.full((len(along), 4), np.nan)

    worthwhile = known.across >= _SLAB_BELOW * largest_gradient(miss_probability)
    rows = np.flatnonzero(worthwhile & (miss_probability >= _SMALLEST_MISS) & (distance >= _NEAREST))
    begin = Slab(slab.distance[rows], slab.lower[rows], slab.upper[rows])
    mu = newton.start_from(begin, known.across[rows])
    mu, r, slope = newton.minimise(known[rows], mu, begin.distance)

    # The proven bound lies a little above the search's, by about h²r²/24. Step back until it holds.
    r -= 2e-5 * np.minimum(r, 1) + (dual.STEP * r) ** 2 / 18 / np.maximum(slope, 0.01)
    for attempt in range(8):
        gains = r > distance[rows]
        rows, mu, r, slope = rows[gains], mu[gains], r[gains], slope[gains]
        excess = dual.proven_bound(known[rows], mu, r) - 0.5
        holds = excess <= 0
        distance[rows[holds]], multipliers[rows[holds]] = r[holds], mu[holds]
        r = np.where(holds, 0, r - (1.05 + attempt) * excess / np.maximum(slope, 1e-6) - 1e-8)
    return Solution(distance, slab, multipliers)


def first_order_radius(q: Any, a: Any, g: Any) -> torch.Tensor:
    """The certified distance in units of σ, as a float64 tensor of the arguments' broadcast shape.

    `q` bounds the miss probability from above, `a` bounds `|m·v|` from above for the directions `v` in
    question, and `g` bounds `‖m‖₂` from below, where `m` is σ times the smoothed classifier's gradient.
    The result is rounded down, is 0 for `q ≥ ½`, and exceeds 10 only where Cohen et al.'s does.
    """
    miss_probability, along, norm = np.broadcast_arrays(as_floats(q), as_floats(a), as_floats(g))
    if not np.all((miss_probability >= 0) & (miss_probability <= 1)):
        raise InputError("q is a probability: every entry must lie between 0 and 1.")
    if not np.all((along >= 0) & (norm >= 0)):
        raise InputError("a and g bound norms: no entry may be negative or NaN.")
    distance = np.array(zeroth_order(miss_probability))
    solvable = (distance > 0) & (distance < dual.MAX_DISTANCE)
    solved = solve(miss_probability[solvable], along[solvable], norm[solvable]).distance
    distance[solvable] = np.minimum(solved, dual.MAX_DISTANCE)
    return torch.from_numpy(distance).to(q.device if isinstance(q, torch.Tensor) else "cpu")
