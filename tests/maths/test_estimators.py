import itertools

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from certens.maths import binomial
from certens.maths.gaussian import curvature, estimators


def h(y):
    return np.expm1(y) - y


def chernoff(psi, n, delta, largest):
    def bound(log_theta):
        return (psi(np.exp(log_theta)) - np.log(delta) / n) / np.exp(log_theta)

    return optimize.minimize_scalar(bound, bounds=(-9, np.log(largest)), options={"xatol": 1e-3}).fun


@pytest.mark.parametrize(("count", "n"), [(0, 10), (3, 50), (0, 10**7), (499, 1000), (10**6, 10**7)])
@pytest.mark.parametrize("alpha", [1e-9, 1e-3, 0.2])
def test_clopper_pearson_leaves_just_under_alpha_in_the_tail(count, n, alpha):
    upper = stats.binom.cdf(count, n, binomial.upper_bound(count, n, alpha))
    lower = stats.binom.sf(count, n, binomial.lower_bound(count + 1, n, alpha))
    assert alpha * 0.9999 < upper <= alpha
    assert alpha * 0.9999 < lower <= alpha


@pytest.mark.parametrize("alpha", [1e-6, 0.00075, 0.05])
def test_clopper_pearson_holds_at_the_count_where_scipys_inverse_fails(alpha):
    n, counts = np.geomspace(2000, 10**7, 150).astype(int), np.arange(1000)[:, None]
    for bound in (binomial.upper_bound(999, n, alpha), 1 - binomial.lower_bound(n - 999, n, alpha)):
        tail = stats.binom.pmf(counts, n, bound).sum(0)
        assert ((alpha * 0.999 < tail) & (tail < alpha * (1 + 1e-8))).all()
    assert (stats.binom.sf(999, n, binomial.lower_bound(1000, n, alpha)) <= alpha).all()


def test_unanimous_counts_give_the_trivial_bound_on_their_own_side():
    assert (binomial.upper_bound(7, 7, 0.1), binomial.lower_bound(0, 7, 0.1)) == (1, 0)


@pytest.mark.parametrize("alpha", [0.3, 0.25, 0.001, 2.0**-10])
def test_the_fewest_trials_are_the_first_that_certify(alpha):
    n = binomial.fewest_trials(alpha)
    assert 0.5**n < alpha <= 0.5 ** (n - 1)


@pytest.mark.parametrize(("top", "second"), [(5, 5), (9, 0), (60, 40), (5200, 4800)])
def test_the_tie_test_is_the_two_sided_binomial_test(top, second):
    assert binomial.tie_p_value(top, second) == pytest.approx(stats.binomtest(top, top + second).pvalue)


def test_the_subgaussian_parameter_exceeds_that_of_the_worst_classifier():
    # u·z is ±|s|/2, and the centred moment generating function is largest with + where |s| is past some τ.
    theta, tau = np.meshgrid(np.geomspace(0.01, 20, 300), np.linspace(0, 8, 801))
    k, normal = theta / 2, stats.norm
    generating = 2 * np.exp(k * k / 2) * (normal.sf(k) - normal.sf(tau + k) + normal.sf(tau - k))
    mean = 2 * normal.pdf(tau) - normal.pdf(0)
    sharpest = (2 * (np.log(generating) - theta * mean) / theta**2).max()
    assert sharpest == pytest.approx(0.402, abs=0.001)
    assert sharpest < estimators.SUBGAUSSIAN_PARAMETER == pytest.approx(0.613, abs=0.001)


@pytest.mark.parametrize(
    ("q", "c", "n"), list(itertools.product([1e-5, 0.02, 0.45], [0.5, 0.9, 1.0], [100, 100_000]))
)
def test_the_adaptive_deviation_lies_just_above_chernoffs_bound_by_quadrature(q, c, n):
    tau = stats.norm.isf(q / 2)

    def psi(theta):
        def part(k, low, high):
            return integrate.quad(lambda s: h(k * s) * np.exp(-s * s / 2), low, high, epsabs=0)[0]

        return (part(theta * (1 - c), 0, tau) + part(theta * c, tau, 30)) * np.sqrt(2 / np.pi)

    expected = chernoff(psi, n, 1e-4, 10)
    assert expected * (1 - 1e-6) <= estimators.deviation(np.array(q), np.array(c), n, 1e-4) < expected * 1.002


@pytest.mark.parametrize("diagonal", [True, False])
@pytest.mark.parametrize(("q", "n"), list(itertools.product([1e-4, 0.02, 0.45], [1000, 100_000])))
def test_the_curvature_deviation_lies_just_above_chernoffs_bound_by_quadrature(q, n, diagonal):
    step = 1e-3
    u = np.arange(step / 2, 14, step)
    if diagonal:
        y, mass = u * u - 1, 2 * stats.norm.pdf(u) * step
    else:  # a product of two normals has the density K₀(|y|)/π
        y, mass = np.r_[-u * u, u * u], np.tile(special.k0(u * u) / np.pi * 2 * u * step, 2)

    def psi(theta):
        values = h(-theta * y)

        def dual(log_kappa):
            return np.exp(log_kappa) * q + mass @ np.maximum(values - np.exp(log_kappa), 0)

        ranked = np.argsort(-values)
        return dual(np.log(values[ranked[np.searchsorted(mass[ranked].cumsum(), q)]]))

    expected = chernoff(psi, n, 1e-4, 8 if diagonal else 0.85)
    assert expected <= curvature.deviation(np.array(q), n, 1e-4, diagonal=diagonal) < expected * 1.03


@pytest.mark.parametrize("q", [0.01, 0.3])
def test_the_deviations_hold_where_the_misses_do_most_harm(q):
    n, delta, rng = 200, 0.1, np.random.default_rng(0)
    s, t = rng.standard_normal((2, 4000, n))
    tau, tail = stats.norm.isf(q / 2), stats.norm.isf(q)
    errors = {
        estimators.deviation(np.array(q), np.array(1 - q), n, delta).item(): s * ((np.abs(s) < tau) - 1 + q),
        curvature.deviation(np.array(q), n, delta, diagonal=True).item(): (
            2 * tau * stats.norm.pdf(tau) - (np.abs(s) > tau) * (s * s - 1)
        ),
        curvature.deviation(np.array(q), n, delta, diagonal=False).item(): (s > tail) * s * t,
    }
    for deviation, error in errors.items():
        assert (error.mean(1) > deviation).mean() < delta < (error.mean(1) > deviation / 4).mean()


@pytest.mark.parametrize("d", [1, 50, 3072])
@pytest.mark.parametrize("length", [0.0, 0.05, 0.3])
def test_the_papers_intervals_hold_for_gaussians_with_its_whole_variance(d, length):
    n, delta, rng = 10_000, 0.1, np.random.default_rng(0)
    m = np.full(d, length / d**0.5)
    x, y = m + rng.standard_normal((2, 500, d)) * (2 * estimators.SUBGAUSSIAN_PARAMETER / n) ** 0.5
    z = np.abs(x + y) / 2
    statistics = np.stack([(x * y).sum(1), np.linalg.norm(x, axis=1), z.max(1), z.sum(1)], -1)
    found = estimators.subgaussian(statistics, np.array(float(d)), n, delta)
    failures = [
        found.l2_lower > length,
        found.l2_upper < length,
        found.l1_upper < m.sum(),
        found.linf_upper < m[0],
    ]
    assert np.mean(failures, axis=1).max() < delta


def test_the_split_half_interval_solves_its_inequality_with_half_of_delta_for_each_term():
    q, c = np.array(0.1), np.array(0.9)
    found = estimators.adaptive(np.array([0.02, 0.16, 0.03, 0.9]), np.array(49.0), 10_001, 0.01, q, c)
    half, whole = estimators.deviation(q, c, 5000, 0.005), estimators.deviation(q, c, 10_001, 0.01)
    for x, sign in [(found.l2_lower, 1), (found.l2_upper, -1)]:
        assert x * x + sign * half * (x + 0.16) == pytest.approx(0.02)
    assert (found.linf_upper, found.l1_upper) == pytest.approx((0.03 + whole, 0.9 + 7 * whole))


def test_a_negative_cross_product_gives_no_bound_on_either_side():
    found = estimators.subgaussian(np.array([-1.0, 1, 0, 0]), np.array(5.0), 1000, 0.01)
    assert (found.l2_lower, found.l2_upper) == (0, np.inf)
