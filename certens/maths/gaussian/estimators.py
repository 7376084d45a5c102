"""Confidence bounds on the norms of `m = E[w f]`, σ times the gradient of the smoothed probability.

`statistics` has the entries of `tally.STATISTICS` on its last axis, taken in a subspace of `dimension`
coordinates. Each bound fails with probability at most `delta`. That and `n` broadcast with the rest.
"""

import math
from dataclasses import dataclass

import numpy as np

from certens.maths.arrays import Floats, Integers
from certens.maths.normal import cdf, pdf, quantile

SUBGAUSSIAN_PARAMETER = 0.25 + 3 / math.sqrt(8 * math.pi * math.e)


@dataclass(frozen=True)
class NormBounds:
    """The upper bound on ‖m‖₂ is infinite where the statistics contradict every value."""

    l2_lower: Floats
    l2_upper: Floats
    l1_upper: Floats
    linf_upper: Floats


def subgaussian(statistics: Floats, dimension: Floats, n: Integers, delta: Floats) -> NormBounds:
    """Corollaries 4.1 and 5.1 of Mohapatra et al. 2020, with a tail bound for X·Y that holds at every δ."""
    cross, _, peak, total = np.moveaxis(statistics, -1, 0)
    k, d, n1, n2 = SUBGAUSSIAN_PARAMETER, dimension, n // 2, n - n // 2
    log_term = np.log(2 / delta)
    beta = np.sqrt(2 * k * log_term * (1 / n1 + 1 / n2))
    slack = k * (np.sqrt(2 * d * log_term) + log_term) / np.sqrt(n1 * n2)
    return NormBounds(
        *_split_half(cross, beta, slack),
        l1_upper=total + np.sqrt(2 * k * d * (d * math.log(2) - np.log(delta)) / n),
        linf_upper=peak + np.sqrt(2 * k * np.log(2 * d / delta) / n),
    )


def adaptive(
    statistics: Floats,
    dimension: Floats,
    n: Integers,
    delta: Floats,
    miss_probability: Floats,
    centre: Floats,
) -> NormBounds:
    """Bounds that shrink with the miss probability, which must be bounded from above.

    The direction that attains a norm of the true `m` is fixed, so an upper bound needs no union over
    coordinates. Those on ‖m‖₂ come from X·Y = ‖m‖² + m·(X − m) + X·(Y − m), given X.
    """
    cross, first, peak, total = np.moveaxis(statistics, -1, 0)
    whole = deviation(miss_probability, centre, n, delta)
    half = deviation(miss_probability, centre, n // 2, delta / 2)  # the smaller half's serves for both
    return NormBounds(
        *_split_half(cross, half, first * half),
        l1_upper=total + np.sqrt(dimension) * whole,
        linf_upper=peak + whole,
    )


def deviation(miss_probability: Floats, centre: Floats, n: Integers, delta: Floats) -> Floats:
    """ε such that, for any fixed unit vector u, `u·(mean z − m) ≤ ε` with probability 1 − δ.

    This is Chernoff's bound, the least `(Ψ(θ) + log(1/δ)/n) / θ` on a grid. Every θ is valid.
    """
    q, c, rate = miss_probability[..., None], centre[..., None], np.asarray(-np.log(delta) / n)[..., None]
    tau = -quantile(q / 2)
    variance = (1 - c) ** 2 + (2 * c - 1) * (q + 2 * tau * pdf(tau))
    best = np.minimum(np.sqrt(2 * rate / variance), 4)  # where it would be for a Gaussian
    for spread in (4, 1.2):
        theta = best * np.geomspace(1 / spread, spread, 15)
        psi = _tail(theta * (1 - c), 0) - _tail(theta * (1 - c), tau) + _tail(theta * c, tau)
        values = (psi * (1 + 1e-9) + 1e-14 + rate) / theta
        best = np.take_along_axis(theta, values.argmin(-1)[..., None], -1)
    return values.min(-1)


def _tail(k: Floats, tau: Floats | float) -> Floats:
    """E[h(k|s|); |s| > τ], where h(y) = eʸ − 1 − y."""
    return 2 * (np.exp(k * k / 2) * cdf(k - tau) - cdf(-tau) - k * pdf(tau))


def _split_half(cross: Floats, linear: Floats, slack: Floats) -> tuple[Floats, Floats]:
    """The range of x ≥ 0 for which `|cross − x²| ≤ linear · x + slack`."""
    low, high = linear**2 / 4 + cross - slack, linear**2 / 4 + cross + slack
    lower = np.maximum(np.sqrt(np.maximum(low, 0)) - linear / 2, 0)
    return lower, np.where(high >= 0, np.sqrt(np.abs(high)) + linear / 2, np.inf)
