"""The search for the multipliers of the dual bound: projected, damped Newton steps on many problems at once.

Nothing here is trusted. Whatever it returns is judged by `dual.proven_bound`.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from certens.maths.arrays import Floats, Integers
from certens.maths.gaussian import dual
from certens.maths.gaussian.dual import Constraints
from certens.maths.gaussian.slab import Slab
from certens.maths.normal import pdf, quantile

_ITERATIONS = 120
# Falls in D, at distances of 1 or more. Closer in, all that μ can change shrinks as r².
_SETTLED = 1e-6  # not worth another step
_CLOSE = 0.02  # small enough for the distance to move too
# Each of 1, s, c and s² − 1, as coefficients of 1, s, s² and c.
_FEATURES = np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [-1, 0, 1, 0]])


@dataclass(frozen=True)
class _Expansion:
    """D near one point (μ, r), without the linear part that the constraints give."""

    shifted_miss: Floats  # E Φ(c) L
    moments: Floats  # what ∇D takes from the constraints' prices
    hessian: Floats
    slope: Floats  # ∂D/∂r
    mixed: Floats  # ∂∇D/∂r


def start_from(slab: Slab, across: Floats) -> Floats:
    """Multipliers whose `c` changes sign at the slab's edges, softly enough to give `b = across`."""
    r, lower, upper = slab.distance, slab.lower, slab.upper
    low, high = np.exp(r * lower - r * r / 2), np.exp(r * upper - r * r / 2)
    tilt = (high - low) / (upper - lower)
    softness = across / (pdf(upper) / (r * high - tilt) + pdf(lower) / (tilt - r * low))
    return np.stack([low - tilt * lower, tilt, softness, np.zeros_like(r)], -1)


def minimise(
    known: Constraints, multipliers: Floats, distance: Floats, goal: Floats | None = None
) -> tuple[Floats, Floats, Floats]:
    """Follow the best μ from `distance` to `goal` or, with no goal, to the distance where D is ½.

    Returns μ, r and ∂D/∂r at the last point where D had fallen.
    """
    mu, r = multipliers.copy(), distance.copy()
    kept_mu, kept_r, slope, kept_value = mu.copy(), r.copy(), np.ones_like(r), np.full_like(r, np.inf)
    active = np.arange(len(r))
    for _ in range(_ITERATIONS):
        if not len(active):
            break
        here = _expand(mu[active], r[active])
        pull = here.moments[:, 1] - (known.along[active] if known.ray else 0)
        sign = np.sign(np.where(mu[active, 1] == 0, pull, mu[active, 1]))
        gradient = known[active].prices(sign) - here.moments
        value = here.shifted_miss + (mu[active] * gradient).sum(-1)

        fell = value <= kept_value[active] + _SETTLED / 10 * np.minimum(r[active], 1) ** 2
        back, on = active[~fell], active[fell]
        mu[back] = kept_mu[back] + (mu[back] - kept_mu[back]) / 4
        kept_mu[on], kept_r[on], kept_value[on], slope[on] = mu[on], r[on], value[fell], here.slope[fell]

        signs = np.ones((len(on), 4))
        signs[:, 1] = sign[fell]
        slopes = np.stack([gradient[fell], here.mixed[fell]], -1)
        step, drift = _directions(mu[on], signs, here.hessian[fell], slopes, known.curvature is not None)
        fall = -(step * gradient[fell]).sum(-1) / 2
        mu[on] = _advance(mu[on], signs, step)
        size, expected = np.minimum(r[on], 1), value[fell] - fall

        if goal is None:
            move = _towards_one_half(expected, slope[on] + (step * here.mixed[fell]).sum(-1))
            move = np.minimum(move, dual.MAX_DISTANCE - r[on])
        else:
            move = goal[on] - r[on]
        settled = (fall < _SETTLED * size**2) & (np.abs(move) < 1e-5 * size)
        settled |= (value[fell] < 0) & (goal is not None)  # the constraints contradict each other
        ready = (fall < _CLOSE * size**2) | ((value[fell] < 0.25) & (goal is None))
        move = np.where(ready, np.clip(move, -0.3 * size, 0.3 * size), 0)
        mu[on], r[on] = _follow(mu[on], signs, drift, move), r[on] + move
        kept_value[on[move != 0]] = np.inf
        active = np.concatenate([back, on[~settled]])
    return kept_mu, kept_r, slope


def _directions(
    mu: Floats, signs: Floats, hessian: Floats, slopes: Floats, second_order: bool
) -> tuple[Floats, Floats]:
    """The Newton step and dμ/dr, with a multiplier held at zero while either would push it past."""
    held = (mu == 0) & (signs * slopes[..., 0] >= 0)
    held[:, 3] |= not second_order
    if second_order:
        # Far from the optimum, plain steps drive μ₂ to zero and jam there. This damping vanishes at it.
        hessian = hessian.copy()
        hessian[:, 2, 2] += np.abs(mu * slopes[..., 0]).sum(-1) / mu[:, 2] ** 2
    scale = 1 / np.sqrt(np.diagonal(hessian, axis1=1, axis2=2) + 1e-200)
    for _ in range(3):
        free = np.where(held, 0, scale)
        system = hessian * free[:, :, None] * free[:, None, :] + np.eye(4) * (held[:, None] + 1e-12)
        solution = -free[..., None] * np.linalg.solve(system, free[..., None] * slopes)
        blocked = (mu == 0) & (signs * solution[..., 0] < 0)
        if not blocked.any():
            break
        held |= blocked
    return solution[..., 0], solution[..., 1]


def _advance(mu: Floats, signs: Floats, step: Floats) -> Floats:
    """Go along `step` until a multiplier reaches zero, μ₂ falls to a quarter, or μ has grown fourfold."""
    room = np.abs(mu) * [1, 1, 0.75, 1]
    limits = np.where(signs * step < 0, room / (np.abs(step) + 1e-100), np.inf)
    growth = 3 * np.abs(mu).sum(-1) / (np.abs(step).sum(-1) + 1e-100)
    length = np.minimum(np.minimum(limits.min(-1), growth), 1)[:, None]
    return np.where((limits <= length) & [True, True, False, True], 0, mu + length * step)


def _towards_one_half(value: Floats, rate: Floats) -> Floats:
    """A Newton step in the distance, on Φ⁻¹(D), which is nearly linear in it."""
    score = quantile(np.clip(value, 1e-3, 1 - 1e-3))
    return -score * pdf(score) / np.maximum(rate, 1e-12)


def _follow(mu: Floats, signs: Floats, drift: Floats, move: Floats) -> Floats:
    """Carry μ to a new distance. Most of its change is a common factor, which is exponential in the move."""
    rate = np.clip(drift[:, :1] / np.maximum(mu[:, :1], mu[:, 2:3]), -20, 20)
    moved = _advance(mu, signs, np.where(mu == 0, 0, drift - rate * mu) * move[:, None])
    return moved * np.exp(rate * move[:, None])


def _expand(mu: Floats, r: Floats) -> _Expansion:
    # `c` is steepest where it last changes sign, near s = r. The trapezoid rule needs steps of about 1/c′.
    root = np.hypot(r, 1.5)
    rise = r * (mu[:, 0] + mu[:, 1] * root + mu[:, 3] * (root**2 - 1)) - mu[:, 1] - 2 * mu[:, 3] * root
    steepness = (np.abs(rise) + 2 * mu[:, 3]) / mu[:, 2]
    fineness = np.clip(np.ceil(np.log2(steepness / 1.8 + 1)), 3, 10).astype(np.int64)
    sums = np.empty((7, len(r), 5))
    for level in np.unique(fineness):
        for rows in dual.chunks(_by_distance(np.flatnonzero(fineness == level), r), 16 << level):
            sums[:, rows] = _integrals(mu[rows], r[rows], 2.0**-level)

    miss, shifted, edge, edge_c, edge_cc, edge_l, edge_cl = sums
    gram = np.empty((len(r), 4, 4))
    gram[:, :3, :3] = edge[:, [[0, 1, 2], [1, 2, 3], [2, 3, 4]]]
    gram[:, 3, :3] = gram[:, :3, 3] = edge_c[:, :3]
    gram[:, 3, 3] = edge_cc[:, 0]
    pulled = np.column_stack([edge_l[:, 1:4], edge_cl[:, 1]])
    pulled -= r[:, None] * np.column_stack([edge_l[:, :3], edge_cl[:, 0]])
    return _Expansion(
        shifted_miss=shifted[:, 0],
        moments=np.column_stack([miss[:, :3], -edge[:, 0]]) @ _FEATURES.T,
        hessian=_FEATURES @ gram @ _FEATURES.T / mu[:, 2, None, None],
        slope=shifted[:, 1] - r * shifted[:, 0],
        mixed=-pulled @ _FEATURES.T / mu[:, 2:3],
    )


def _by_distance(rows: Integers, r: Floats) -> Integers:
    return rows[np.argsort(r[rows])]


def _integrals(mu: Floats, r: Floats, step: float) -> Floats:
    """E[sᵏ f] for k up to 4 and each f of Φ, ΦL, φ, φc, φc², φL and φcL, as (7, problems, 5)."""
    s = np.arange(-math.ceil(math.hypot(r.max(), 5)), math.ceil(r.max() + 5), step)
    weights = torch.from_numpy(np.vander(s, 5, increasing=True) * (step * pdf(s))[:, None])
    nodes = torch.from_numpy(s)
    ratio = dual.likelihood_ratio(r, nodes)
    c = dual.threshold(ratio, mu, nodes).clamp_(-25, 25)
    miss, edge = dual.normal_cdf(c), dual.normal_pdf(c)
    edge_c = edge * c
    integrands = (miss, miss * ratio, edge, edge_c, edge_c * c, edge * ratio, edge_c * ratio)
    return torch.stack([integrand @ weights for integrand in integrands]).numpy()
