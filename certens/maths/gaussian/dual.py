"""The dual bound on the miss probability at a distance (Mohapatra et al. 2020, Theorem 3).

With `L(s) = exp(rs − r²/2)`, `ψ(c) = cΦ(c) + φ(c)` and `s ~ N(0, 1)`, for any μ₀, μ₃ ≥ 0 and μ₂ > 0
the miss probability at distance `r` is at most

    D(μ, r) = μ₀ q + |μ₁| a − μ₂ b + μ₃ η + μ₂ E ψ(c(s)),
    c(s) = (L(s) − μ₀ − μ₁ s − μ₃ (s² − 1)) / μ₂.

At first order μ₃ = 0. A ray has `μ₁ a` in the place of `|μ₁| a`, and its `a` can be negative. Its worst
gradient has `m·v = −a` exactly, since turning `v` towards `m` never adds misses (docs/guarantees.md).

Every array here has one row for each problem. `proven_bound` is all that a
certificate rests on: the search for good multipliers, in `newton.py`, can only lose radius.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from certens.maths.arrays import Floats, Integers
from certens.maths.normal import cdf, pdf

MAX_DISTANCE = 10.0  # the safe region can be unbounded, as it is along a linear classifier's boundary
STEP = 2.0**-7
_POINTS_AT_ONCE = 2**16  # keeps the work in the processor's cache
_ROUNDING = 1e-8  # relative; the weights of the nodes lose about 1e-10, and all else far less


@dataclass(frozen=True)
class Constraints:
    """What is known of a classifier, for a perturbation along the unit vector `v`."""

    miss_probability: Floats  # q, from above
    along: Floats  # a ≥ |m·v|; for a ray, a ≥ −m·v
    across: Floats  # b = √max(g² − a², 0), for the part of m across v
    curvature: Floats | None = None  # η ≥ vᵀHv, at second order
    ray: bool = False

    def __getitem__(self, rows: Integers) -> "Constraints":
        curvature = None if self.curvature is None else self.curvature[rows]
        return Constraints(
            self.miss_probability[rows], self.along[rows], self.across[rows], curvature, self.ray
        )

    def prices(self, sign: Floats) -> Floats:
        """(problems, 4) coefficients of μ in the linear part of D, where μ₁ has this sign."""
        curvature = np.zeros_like(self.along) if self.curvature is None else self.curvature
        along = self.along if self.ray else sign * self.along
        return np.stack([self.miss_probability, along, -self.across, curvature], -1)


def proven_bound(known: Constraints, multipliers: Floats, distance: Floats) -> Floats:
    """A true upper bound on `D(μ, r)`: nothing is left to estimate about the quadrature's error.

    At first order ψ(c(s)) is convex in `s`, so it lies under its chords, whose integral against φ is a
    weighted sum of its values at the nodes. The concave term of second order rises at most μ₃h²/4
    above its own chord on a cell of width `h`, and is added to `c`.
    """
    bound = np.empty(len(distance))
    for rows in chunks(np.argsort(distance), int(24 / STEP)):
        mu, r = multipliers[rows], distance[rows]
        left, right = 10, math.ceil(r.max()) + 7
        nodes, weights = _chord_rule(left, right)
        lifted = mu - np.outer(mu[:, 3], [STEP**2 / 4, 0, 0, 0])
        c = threshold(likelihood_ratio(r, nodes), lifted, nodes)
        inside = mu[:, 2] * (normal_cdf(c).mul_(c).add_(normal_pdf(c)) @ weights).numpy()

        # Beyond the nodes, which end past ±1, μ₂ψ(c) ≤ L + |μ₁ s| + μ₂ φ(0).
        tails = cdf(-left - r) + cdf(r - right) + (np.abs(mu[:, 1]) + mu[:, 2]) * (pdf(left) + pdf(right))
        linear = mu * known[rows].prices(np.sign(mu[:, 1]))
        bound[rows] = linear.sum(-1) + inside + tails + _ROUNDING * (np.abs(linear).sum(-1) + inside)
    allowed = (multipliers[:, 0] >= 0) & (multipliers[:, 2] > 0) & (multipliers[:, 3] >= 0)
    if known.ray:  # unless g > |a|, there may be no direction with m·v = −a
        allowed &= (multipliers[:, 1] >= 0) | (known.across > 0)
    return np.where(allowed & np.isfinite(bound), bound, np.inf)


def likelihood_ratio(distance: Floats, nodes: Tensor) -> Tensor:
    """L(s), as (problems, nodes)."""
    r = torch.from_numpy(distance)[:, None]
    return torch.addcmul(-r * r / 2, r, nodes).exp_()


def threshold(ratio: Tensor, multipliers: Floats, nodes: Tensor) -> Tensor:
    """c(s), as (problems, nodes). The worst classifier misses where its noise across `v` is under it."""
    mu = torch.from_numpy(multipliers)
    features = torch.stack([torch.ones_like(nodes), nodes, nodes * nodes - 1])
    return torch.addmm(ratio, mu[:, [0, 1, 3]], features, alpha=-1).div_(mu[:, 2:3])


def normal_cdf(c: Tensor) -> Tensor:
    # Not torch's ndtr, which goes through erf and loses the lower tail.
    return c.mul(-math.sqrt(0.5)).clamp_(-25, 25).erfc_().mul_(0.5)


def normal_pdf(c: Tensor) -> Tensor:
    # The clamp keeps clear of subnormal numbers, which are slow, and errs upwards by under 1e-130.
    return c.square().clamp_(max=600).mul_(-0.5).exp_().mul_(1 / math.sqrt(2 * math.pi))


def chunks(rows: Integers, nodes: int) -> Iterator[Integers]:
    size = max(1, _POINTS_AT_ONCE // nodes)
    return (rows[start : start + size] for start in range(0, len(rows), size))


@cache
def _chord_rule(left: int, right: int) -> tuple[Tensor, Tensor]:
    """Nodes on [−left, right], and the integral against φ of the hat function at each."""
    nodes = np.arange(-left, right + STEP / 2, STEP)
    s = -np.abs(nodes) + np.array([[-STEP], [0], [STEP]])
    psi = s * cdf(s) + pdf(s)  # ψ″ = φ
    return torch.from_numpy(nodes), torch.from_numpy((psi[0] - 2 * psi[1] + psi[2]) / STEP)
