"""First-order radii a second, beside one SciPy minimisation of the same dual at one distance."""

from functools import partial

import numpy as np
from scipy import optimize, stats

import certens
from benchmarks.timing import timed


def problems(count, smallest_miss):
    """Log-uniform q, and gradients anywhere from a tenth of their cap to just under it."""
    rng = np.random.default_rng(1)
    q = np.exp(rng.uniform(np.log(smallest_miss), np.log(0.49), count))
    g = rng.uniform(0.1, 0.99, count) * stats.norm.pdf(stats.norm.ppf(q))
    return q, g * rng.random(count), g


def scipy_dual(q, a, g):
    """What a root finder on the distance would call about ten times for each radius."""
    r, s = -stats.norm.ppf(q), np.arange(-8, 12, 0.025)

    def dual(logarithms):
        m0, m1, m2 = np.exp(logarithms)
        c = (np.exp(r * s - r * r / 2) - m0 - m1 * s) / m2
        psi = c * stats.norm.cdf(c) + stats.norm.pdf(c)
        return m0 * q + m1 * a - m2 * np.sqrt(g * g - a * a) + m2 * 0.025 * stats.norm.pdf(s) @ psi

    return optimize.minimize(dual, np.full(3, r * r / 2 - 1), method="L-BFGS-B", bounds=[(-30, 30)] * 3).fun


def rows():
    def seconds(function, arguments):
        return timed(partial(function, *arguments))

    certens.first_order_radius(*problems(100, 1e-5))
    singles = list(zip(*problems(200, 1e-5), strict=True))
    peer = np.mean([seconds(scipy_dual, case) for case in singles[:30]])
    for smallest in (1e-5, 1e-9):
        rate = 10_000 / seconds(certens.first_order_radius, problems(10_000, smallest))
        yield f"10,000 radii, `q` from {smallest:g}", f"{rate:,.0f} a second, {rate * peer:.0f}× SciPy"
    times = 1000 * np.array([seconds(certens.first_order_radius, case) for case in singles])
    yield "one radius", f"median {np.median(times):.1f} ms, 99th percentile {np.percentile(times, 99):.1f} ms"
