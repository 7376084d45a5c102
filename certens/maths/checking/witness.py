"""Checking the distances of orders 1 and 2 from their witnesses.

Each check returns the distance that its witness proves, in units of σ, and 0 if it proves nothing.
"""

import math
from functools import cache

import numpy as np
import torch

from certens.maths.arrays import Floats
from certens.maths.bounds import Bounds
from certens.maths.method import Method
from certens.maths.normal import cdf, largest_gradient, pdf, quantile
from certens.maths.proofs import March, Marches

_STEP = 2.0**-9
_END = 20
_HUGE = 1e100  # no product of two entries under this overflows


def proven_distances(
    known: Bounds, method: Method, free: Floats, witnesses: Floats, marches: Marches
) -> Floats:
    """(inputs, classifiers, balls), where the votes alone prove `free`."""
    distance = np.maximum(free, _slabs(known, witnesses))
    for i, k, ball in np.argwhere(np.isfinite(witnesses[..., 3])):
        r, mu = witnesses[i, k, ball, 0], [*witnesses[i, k, ball, 3:], 0.0]
        q, a, g = known.miss_probability[i, k], known.along[i, k, ball], known.norm[i, k]
        # The safe region of first order is convex, so the extreme points at the last distance decide.
        if q < 0.5 and dual_bound(q, a, g, 0.0, r, *mu, ray=method.balls[ball].ray) <= 0.5:
            distance[i, k, ball] = max(distance[i, k, ball], r)
    for place, march in marches.items():
        distance[place] = max(distance[place], _march(known, method, place, march, distance[place[:2]]))
    return distance


def dual_bound(q: float, a: float, g: float, eta: float, r: float, *mu: float, ray: bool = False) -> float:
    """An upper bound on the miss probability at distance `r`, from any multipliers (μ₀, μ₁, μ₂, μ₃)."""
    m0, m1, m2, m3 = mu
    if not ((np.abs([a, eta, *mu]) < _HUGE).all() and 0 <= r <= 12 and min(m0, m3) >= 0 and m2 > 1 / _HUGE):
        return math.inf
    b = math.sqrt(max(min(g, float(largest_gradient(q))) ** 2 - a**2, 0))
    s, weights = _nodes()
    # ψ of a convex function lies under its chords, and −μ₃s² rises at most μ₃h²/4 above its own.
    c = ((r * s - r * r / 2).exp() - m0 - m1 * s - m3 * (s * s - 1 - _STEP**2 / 4)) / m2
    near = c.clamp(-25, 25)  # below it ψ(c) < ψ(−25); above it ψ(c) < ψ(25) + c − 25
    psi = near * (-near / math.sqrt(2)).erfc() / 2 + (-near * near / 2).exp() / math.sqrt(2 * math.pi)
    integral = m2 * float((psi + (c - 25).clamp(min=0)) @ weights)
    beyond = float(2 * cdf(r - _END) + 2 * (abs(m1) + m2) * pdf(_END))
    # With g > |a|, some direction has m·v = −a exactly, and it is no safer than the ray.
    tilt = m1 * a if ray and b > 0 else max(m1 * a, abs(m1) * a)
    terms = [m0 * q, tilt, -m2 * b, m3 * eta, integral, beyond]
    return math.fsum(terms) + 2e-9 * sum(map(abs, terms))


def _slabs(known: Bounds, witnesses: Floats) -> Floats:
    """A slab proves its distance if it has at least the misses and the gradient that the bounds allow."""
    r, lower, upper = np.moveaxis(witnesses[..., :3].clip(-_HUGE, _HUGE), -1, 0)
    q = known.miss_probability[..., None]
    holds = (q < 0.5) & (lower < 0) & (upper > 0) & (cdf(lower) + cdf(-upper) >= q)
    holds &= (pdf(upper) - pdf(lower) >= known.along) & (cdf(lower - r) + cdf(r - upper) <= 0.5)
    return np.where(holds, r, 0)


def _march(known: Bounds, method: Method, place: tuple[int, int, int], march: March, first: Floats) -> float:
    """Every step must start within what is covered and prove more, and together they must reach the end."""
    i, k, ball = place
    if not (0 < march.distance < _END and march.steps.shape[1:] == (5,)):
        return 0.0
    is_l1 = method.balls[ball].norm == "l1"
    covered = first[0] if is_l1 else first[ball]
    for rho, *mu in march.steps:
        if not (1 / _HUGE < rho <= covered + 1e-12 and known.miss_probability[i, k] < 0.5):
            return 0.0
        spread = max(march.distance / rho, 1) if is_l1 else 1.0
        a = min(known.along[place] * spread, known.along[i, k, 0])
        eta = known.curvature[place] * spread**2
        bound = dual_bound(known.miss_probability[i, k], a, known.norm[i, k], eta, rho, *mu)
        if not bound < 0.5:
            return 0.0
        covered = max(covered, rho - float(quantile(max(bound, 1e-9))))
    return march.distance if covered >= march.distance else 0.0


@cache
def _nodes() -> tuple[torch.Tensor, torch.Tensor]:
    """Each node, and the integral of its hat function against φ, by Gauss–Legendre on both sides."""
    s = np.arange(-_END, _END + _STEP / 2, _STEP)
    points, shares = np.polynomial.legendre.leggauss(4)
    t = (points + 1) / 2
    density = pdf(s[:, None] + _STEP * t) + pdf(s[:, None] - _STEP * t)
    return torch.from_numpy(s), torch.from_numpy(density @ (shares * (1 - t)) * _STEP / 2)
