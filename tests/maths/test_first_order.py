import itertools

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats

from certens import InputError, first_order_radius
from certens.maths.checking import witness
from certens.maths.gaussian import dual, first_order


def cap(q):
    return stats.norm.pdf(stats.norm.ppf(q))


def radius(q, a, g):
    """With `a` and `g` as shares of the largest gradient."""
    return first_order_radius(q, a * cap(q), g * cap(q)).numpy()


def random_cases(count, least_q=1e-6):
    rng = np.random.default_rng(0)
    return np.exp(rng.uniform(np.log(least_q), np.log(0.45), count)), *rng.uniform(0, 0.98, (2, count))


def slab_radius(q, a):
    def edges(tail):
        return stats.norm.ppf(tail), stats.norm.isf(q - tail)

    tail = optimize.brentq(lambda t: np.diff(stats.norm.pdf(edges(t)))[0] - a, 0, q / 1.9, xtol=1e-300)
    lower, upper = edges(tail)
    return optimize.brentq(lambda r: stats.norm.cdf(lower - r) + stats.norm.cdf(r - upper) - 0.5, 0, 20)


def test_the_table_of_solved_cases_is_matched_from_below(shared):
    q, a, g, zeroth, slab, first = np.loadtxt(shared / "first-order-radii.csv", delimiter=",", skiprows=1).T
    for arguments, expected in [((q, 1.0, 0.0), zeroth), ((q, a, 0.0), slab), ((q, a, g), first)]:
        found = first_order_radius(*arguments).numpy()
        assert (found <= expected + 5e-7).all()
        assert (found >= expected * 0.999).all()


@pytest.mark.parametrize(
    ("q", "a", "g", "slab", "first"),
    [
        (0.1, 0.05, 0.7, 1.61827, 1.82728),
        (0.3, 0.1, 0.9, 0.91323, 1.22590),
        (0.01, 0.02, 0.95, 2.56874, 3.22391),
        (0.4, 0.6, 0.8, 0.35242, 0.36606),
    ],
)
def test_worked_values_are_matched_from_below(q, a, g, slab, first):
    assert radius(q, a, 0) == pytest.approx(slab, abs=5e-6)
    assert first * 0.999 <= radius(q, a, g) <= first + 5e-6


def test_a_steep_case_that_fools_a_coarse_grid_is_not_overrated():
    assert 3.968 < radius(7e-5, 0.02, np.hypot(0.02, 0.051)) <= 3.9720805


@pytest.mark.parametrize(("q", "a", "g"), list(zip(*random_cases(16, 1e-3), strict=True)))
def test_the_dual_agrees_with_a_primal_linear_program(q, a, g, worst_miss):
    assert 0.497 < worst_miss(q, a * cap(q), g * cap(q), float(radius(q, a, g))) <= 0.5


@pytest.mark.parametrize(("q", "a"), list(itertools.product([1e-9, 1e-4, 0.2, 0.4999], [0, 0.3, 0.999])))
def test_the_slab_agrees_with_a_root_finder(q, a):
    expected = slab_radius(q, a * cap(q))
    assert expected - 1e-6 < radius(q, a, 0) <= expected


def test_the_radius_falls_with_q_and_a_and_grows_with_g():
    q, a, g = random_cases(400)
    a, g = a * cap(q), g * cap(q)
    found = first_order_radius(q, a, g)
    for weaker in [(q * 1.05, a, g), (q, a * 1.1 + 0.01 * cap(q), g), (q, a, g * 0.9)]:
        assert (first_order_radius(*weaker) <= found * (1 + 1e-4)).all()


def test_each_kind_of_information_adds_radius():
    q, a, g = random_cases(400)
    assert (stats.norm.isf(q) < radius(q, a, 0)).all()
    assert (radius(q, a, 0) <= radius(q, a, g)).all()


@pytest.mark.parametrize("q", [1e-12, 1e-9, 1e-3, 0.3, 0.4999, 0.5 - 1e-12])
def test_at_the_largest_gradient_the_radius_is_cohens(q):
    for a, g in [(1, 0), (1, 1), (5, 5), (np.inf, 0)]:
        assert radius(q, a, g) == pytest.approx(stats.norm.isf(q), rel=1e-12)
        assert radius(q, a, g) <= stats.norm.isf(q)


def test_no_edge_exceeds_a_linear_classifier_that_fits_it():
    # A halfspace whose normal has the cosine `a` with the perturbation meets the bounds for every g ≤ 1.
    grid = [1e-16, 1e-9, 1e-3, 0.3, 0.499, 0.5 - 1e-9], [0, 1e-9, 0.01, 0.5, 0.99], [0, 0.05, 0.9, 0.9999, 1]
    q, a, g = np.meshgrid(*grid)
    found, margin = radius(q, a, g), stats.norm.isf(q)
    assert (found * a <= margin).all()
    assert (found >= margin * (1 - 1e-12)).all()
    assert (found <= 10).all()


@pytest.mark.parametrize("q", [1e-9, 1e-3, 0.3, 0.49])
def test_the_radius_grows_all_the_way_to_the_cap_on_g(q):
    assert stats.norm.isf(q) / 0.9 > radius(q, 0.9, 1) > radius(q, 0.9, 0.99) > radius(q, 0.9, 0)
    assert radius(q, 0, 1) >= radius(q, 0, 0.99) > radius(q, 0, 0.5) > radius(q, 0, 0)


def test_q_from_one_half_gives_nothing_and_q_of_zero_is_finite():
    assert first_order_radius([0.5, 0.7, 1.0], 0.0, 0.3).tolist() == [0, 0, 0]
    assert 10 < first_order_radius(0.0, 0.0, 0.0) < np.inf


def test_arguments_broadcast_to_a_float64_tensor():
    found = first_order_radius(torch.tensor([[0.1], [0.2]]), torch.tensor([0.01, 0.02, 0.03]), 0.1)
    assert (found.shape, found.dtype) == ((2, 3), torch.float64)
    assert first_order_radius([], 0.1, 0.1).shape == (0,)


@pytest.mark.parametrize("bad", [(-0.1, 0, 0), (1.1, 0, 0), (np.nan, 0, 0), (0.1, -1, 0), (0.1, 0, np.nan)])
def test_impossible_arguments_are_refused(bad):
    with pytest.raises(InputError):
        first_order_radius(*bad)


@pytest.mark.parametrize("softer", [1, 1e-3])
@pytest.mark.parametrize("m3", [0.0, 0.5])
def test_both_quadratures_lie_just_above_the_integral(softer, m3):
    q, a, g = random_cases(12)
    a, g = a * cap(q) / 2, (1 + g) * cap(q) / 2
    solved, eta = first_order.solve(q, a, g), q
    b, mu = np.sqrt(g * g - a * a), solved.multipliers * [1, 1, softer, 1] + [0, 0, 0, m3]
    coarse = dual.proven_bound(dual.Constraints(q, a, b, eta), mu, solved.distance)
    s = np.linspace(-12, 20, 2**16 + 1)
    for i, (r, (m0, m1, m2, _)) in enumerate(zip(solved.distance, mu, strict=True)):
        c = (np.exp(r * s - r * r / 2) - m0 - m1 * s - m3 * (s * s - 1)) / m2
        integral = integrate.simpson(stats.norm.pdf(s) * (c * stats.norm.cdf(c) + stats.norm.pdf(c)), x=s)
        truth = m0 * q[i] + abs(m1) * a[i] - m2 * b[i] + m3 * eta[i] + m2 * integral
        fine = witness.dual_bound(q[i], a[i], g[i], eta[i], r, *mu[i])
        assert truth <= fine <= coarse[i] < truth + 1e-3
