"""Ill-conditioned sets, against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from certens import geometry as g
from certens.errors import InputError

exact = np.vectorize(Fraction, otypes=[object])
CONDITIONS = [1e1, 1e6, 1e9, 1e12]
BELOW_PI = Fraction(math.pi)


def inverse(matrix):
    """Gauss–Jordan elimination on fractions."""
    size = len(matrix)
    rows = np.hstack([matrix, exact(np.eye(size))])
    for k in range(size):
        rows[k] = rows[k] / rows[k, k]
        others = np.arange(size) != k
        rows[others] -= np.outer(rows[others, k], rows[k])
    return rows[:, size:]


def polar(gradients, **options):
    return g.certificate([1, 0], difference_sets={(1, 0): gradients}, **options)


def assert_bracketed(radius, square, loss):
    """The true radius has this square, and the margin costs at most the share `loss`."""
    assert Fraction(radius) ** 2 <= square <= Fraction(radius / (1 - loss - 2e-12)) ** 2
    if hasattr(radius, "at_most"):
        assert square <= Fraction(radius.at_most * (1 + 1e-14)) ** 2


@pytest.fixture
def slanted(rng):
    """Makes symmetric matrices of one condition number, each with its thinnest and its longest axis."""

    def make(condition):
        for dimension in (2, 3, 5) * 5:
            turn = np.linalg.qr(rng.normal(size=(dimension, dimension))).Q
            matrix = turn * np.geomspace(1 / condition, 1, dimension) @ turn.T
            yield (matrix + matrix.T) / 2, turn[:, 0], turn[:, -1]

    return make


@pytest.mark.parametrize("condition", CONDITIONS)
def test_an_ellipsoid_is_safe_as_gradients_ball_norm_region_and_noise(condition, slanted):
    loss = 1e-14 * condition
    for covariance, *axes in slanted(condition):
        shape, matrix = g.Ellipsoid(covariance), exact(covariance)
        for v in axes:
            forward, backward = exact(v) @ matrix @ exact(v), exact(v) @ inverse(matrix) @ exact(v)
            line, flat = g.Polytope([v, -v]), g.Polytope(0 * v)
            assert_bracketed(polar(shape).reach(v), 1 / forward, loss)
            assert_bracketed(polar(shape).radius(line), 1 / forward, loss)
            assert_bracketed(polar(line).radius(2 * shape), 1 / (4 * forward), loss)
            assert_bracketed(1 / g.lipschitz_constant(line, shape), 1 / forward, loss)
            assert_bracketed(g.lipschitz_certificate([2, 0], 1, 1 * shape).radius(line), 1 / backward, loss)
            assert_bracketed(polar(flat, region=shape).radius(line), 1 / backward, loss)
            smooth = g.certificate([1, 0], uniform_set=g.gaussian_smoothing_set(covariance=covariance))
            assert_bracketed(smooth.radius(line), BELOW_PI / 2 / backward, loss)
        assert_bracketed(smooth.radius(shape), BELOW_PI / 2, 2 * loss)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_the_round_ball_in_a_thin_gaussian_is_below_its_least_eigenvalue(condition, slanted):
    for covariance, _, _ in slanted(condition):
        radius = g.certificate([1, 0], uniform_set=g.gaussian_smoothing_set(covariance=covariance)).radius(2)
        for size, fits in [(radius, True), (radius.at_most * (1 + 1e-14), False)]:
            rest = exact(covariance) - exact(np.eye(len(covariance))) * Fraction(size) ** 2 * 2 / BELOW_PI
            # Sylvester's criterion: these are the ratios of successive leading minors.
            assert all(inverse(rest[:k, :k])[-1, -1] > 0 for k in range(1, len(rest) + 1)) == fits


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_matrix_of_axes_is_safe_inverted_or_not(condition, slanted):
    loss = 1e-13 * condition
    for axes, thin, long in slanted(condition):
        smooth = g.certificate([1, 0], uniform_set=g.uniform_smoothing_set(axes))
        for v in (thin, long):
            pulled, solved = exact(v) @ exact(axes), inverse(exact(axes)) @ exact(v)
            assert_bracketed(smooth.reach(v), 1 / abs(solved).sum() ** 2, loss)
            assert_bracketed(polar(g.CrossPolytope(axes)).reach(v), 1 / abs(pulled).max() ** 2, loss)
            for p, square in [(1, abs(pulled).max() ** 2), (2, pulled @ pulled)]:
                assert_bracketed(polar(g.Polytope(v)).radius(g.Ball(p, axes=axes)), 1 / square, loss)
        assert_bracketed(smooth.radius(g.CrossPolytope(axes)), 1, loss)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_thin_polytope_is_safe_as_a_norm(condition, slanted):
    for axes, thin, long in slanted(condition):
        safe = g.lipschitz_certificate([2, 0], 1, g.Polytope([*axes, *-axes]))
        for v in (thin, long):
            gauge = abs(inverse(exact(axes)) @ exact(v)).sum()
            assert_bracketed(safe.radius(g.Polytope([v, -v])), 1 / gauge**2, 2e-13 * condition)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_nearly_parallel_vectors_span_their_exact_subspace(condition, rng):
    for first, second, gradient in rng.normal(size=(20, 3, 4)):
        spanning = np.stack([first, first + second / condition])
        basis, pulled = exact(spanning), exact(spanning) @ exact(gradient)
        radius = polar(g.Polytope(gradient)).radius(2, subspace=spanning)
        assert_bracketed(radius, 1 / (pulled @ inverse(basis @ basis.T) @ pulled), 4e-13 * condition)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_members_whose_gradients_nearly_cancel_give_a_safe_ensemble(condition, rng):
    weights = [0.375, 0.625]
    for first, second, third in rng.normal(size=(10, 3, 4)):
        opposite = -0.6 * first + second / condition
        for spread in ([0 * third], [0 * third, third / condition]):
            points = [first + spread, opposite + spread]
            safe = g.ensemble_certificate([polar(g.Polytope(each)) for each in points], weights)
            mean = (exact(points[0])[:, None] * 3 + exact(points[1]) * 5).reshape(-1, 4) / 8
            loss = 2e-14 * condition
            assert_bracketed(safe.radius(2), 1 / (mean**2).sum(1).max(), loss)
            assert_bracketed(safe.radius(1), 1 / abs(mean).max() ** 2, loss)
            assert_bracketed(safe.radius(math.inf), 1 / abs(mean).sum(1).max() ** 2, loss)
            v = mean[0].astype(float)
            assert_bracketed(safe.reach(v), 1 / (mean @ exact(v)).max() ** 2, loss)


def test_an_input_next_to_the_edge_of_its_region_stays_inside(rng):
    for size in rng.uniform(0.1, 1, 20):
        shift = np.array([size * (1 - 1e-10), 0])
        for p in (2, math.inf):
            safe = polar(g.Polytope([0, 0]), region=g.Ball(p, size, 2) + shift)
            room = Fraction(size) - Fraction(shift[0])
            assert_bracketed(safe.radius(2), room**2, 1e-4)
            assert_bracketed(safe.reach([-1, 0]), room**2, 1e-4)


def test_a_saturated_pixel_blocks_only_the_directions_that_push_it_further():
    safe = polar(g.Polytope(np.zeros(3)), region=g.Ball(math.inf, 0.5, 3) + (0.5 - np.array([0, 1, 0.25])))
    assert safe.reach([[0, 0, 1], [1, -2, 0], [-1, 0, 0]]) == pytest.approx([0.75, 0.5, 0])
    assert safe.radius(2, subspace=[False, False, True]) == pytest.approx(0.25)


def test_coordinates_in_different_units_cost_no_margin():
    units = np.array([2.0**-40, 2.0**40])
    shape = g.Ellipsoid(np.outer(units, units) * [[2, 1], [1, 2]])
    assert_bracketed(polar(g.Polytope(1 / units)).radius(shape), Fraction(1, 6), 1e-14)


def test_what_float64_cannot_bound_is_refused():
    nearly = [[1, 1 - 2**-51], [1 - 2**-51, 1]]
    with pytest.raises(InputError, match="nearly singular"):
        g.Ellipsoid(nearly)
    with pytest.raises(InputError, match="too nearly so"):
        g.uniform_smoothing_set(nearly)


def test_a_large_variance_does_not_hide_a_covariance_in_one_triangle():
    with pytest.raises(InputError, match="both triangles"):
        g.gaussian_smoothing_set(covariance=[[1e8, 0, 0], [0, 1, 0.9], [0, 0, 1]])
