import itertools
import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import special

from certens import geometry as g
from certens.errors import InputError


@pytest.mark.parametrize(("p", "q"), [(1, math.inf), (1.5, 3), (2, 2), (5, 1.25), (math.inf, 1)])
def test_the_support_of_a_ball_is_the_dual_norm(p, q, sphere):
    directions, ball = sphere(4), g.Ball(p, 0.7, 4)
    assert np.allclose(ball.support(directions), 0.7 * np.linalg.norm(directions, q, axis=1))
    assert np.allclose(np.linalg.norm(ball.extreme(directions), p, axis=1), 0.7)


def test_anisotropic_balls_follow_their_definitions(sphere):
    matrix, directions = np.array([[1.25, 0.25], [0.25, 1.25]]), sphere(2)
    assert np.allclose(
        g.Ellipsoid(matrix).support(directions) ** 2, (directions @ matrix * directions).sum(1)
    )
    skew = np.array([[2.0, 1.0], [0.0, 1.0]])
    assert np.allclose(g.CrossPolytope(skew).support(directions), np.abs(directions @ skew).max(1))


def test_set_arithmetic_matches_arithmetic_on_the_points(rng, sphere):
    a, b, shift, directions = rng.normal(size=(5, 3)), rng.normal(size=(4, 3)), rng.normal(size=3), sphere(3)
    lazy = np.float64(2) * g.Polytope(a) - g.Polytope(b) * 0.5 - g.Polytope(a) + shift
    points = np.array([2 * x - 0.5 * y - z + shift for x, y, z in itertools.product(a, b, a)])
    assert np.allclose(lazy.support(directions), (directions @ points.T).max(1))


def test_every_kind_of_set_agrees_with_itself(random_set, sphere):
    directions = sphere(3, 100)
    for _ in range(100):
        each = random_set(3)
        heights, points = each.support(directions), each.extreme(directions)
        assert np.allclose((directions @ points.T).max(1), heights)
        assert np.allclose((directions * points).sum(1), heights)
        assert np.allclose(each.extents(), [each.support(np.eye(3)), each.support(-np.eye(3))])
        if each.corners() is not None:
            assert np.allclose((directions @ each.corners().T).max(1), heights)


def test_a_sum_with_10_to_the_60_corners_still_answers(rng):
    points, direction = rng.normal(size=(60, 10, 50)), rng.normal(size=50)
    total = sum(g.Polytope(each) for each in points)
    assert total.support(direction) == approx((points @ direction).max(1).sum())
    safe = g.certificate([1, 0], difference_sets={(1, 0): total})
    radius = safe.radius(2)
    assert not radius.exact and safe.radius(1).exact
    assert 0 < radius < radius.at_most <= safe.reach(direction / np.linalg.norm(direction))


def test_a_set_keeps_its_own_copy_of_tensors_that_need_gradients():
    weight = torch.eye(2, dtype=torch.float64, requires_grad=True)
    whole, rows = g.Polytope(weight), g.Polytope(list(weight))
    weight.data.zero_()
    assert whole.support([3, 4]) == rows.support(torch.tensor([3.0, 4.0])) == 4


def test_a_half_space_reaches_the_boundary_of_the_gaussian_set(rng):
    root = rng.normal(size=(3, 3))
    covariance, normal = root @ root.T, rng.normal(size=3)
    spread, step = math.sqrt(normal @ covariance @ normal), 1e-6
    gradient = (special.ndtr(step * normal / spread) - 0.5) / step  # of P(normal·(x + noise) > 0) at 0
    touch = g.gaussian_smoothing_set(covariance=covariance).extreme(covariance @ normal)
    assert touch == approx(gradient, rel=1e-5)


def test_gaussian_smoothing_certifies_a_little_less_than_cohens_exact_radius():
    for top in (0.5001, 0.6, 0.99):
        radius = g.certificate([top, 1 - top], uniform_set=g.gaussian_smoothing_set(0.25, 3072)).radius(2)
        assert radius == approx((2 * top - 1) * 0.25 * math.sqrt(math.pi / 2))
        assert radius <= 0.25 * special.ndtri(top)
    per_axis = g.certificate([0.9, 0.1], uniform_set=g.gaussian_smoothing_set([0.5, 2.0]))
    assert per_axis.reach(np.eye(2)) == approx(0.8 * math.sqrt(math.pi / 2) * np.array([0.5, 2]))


def test_uniform_smoothing_certifies_a_half_space_up_to_its_boundary(sphere):
    skew, margin = np.array([[2.0, 1.0], [0.0, 0.5]]), 0.3
    top = 0.5 + margin / 2  # the classifier is (Λ⁻¹δ)₀ < margin
    safe = g.certificate([top, 1 - top], uniform_set=g.uniform_smoothing_set(skew))
    directions = sphere(2)
    assert np.allclose(safe.reach(directions), margin / np.abs(np.linalg.solve(skew, directions.T)).sum(0))
    assert g.certificate([0.8, 0.2], uniform_set=g.uniform_smoothing_set(0.5, 9)).radius(1) == approx(0.3)


def test_a_linear_head_on_lipschitz_features_has_the_margin_over_both_constants():
    head = torch.nn.Linear(2, 3)
    head.weight.data = torch.tensor([[3.0, 4.0], [0.0, 0.0], [3.0, 5.0]])
    safe = g.certificate([2.0, 0.0, 1.0], difference_sets=g.head_differences(head, 4, dimension=7))
    assert (safe.dimension, safe.radius(2)) == (7, approx(2 / (5 * 4)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: g.Polytope([]), "empty"),
        (lambda: g.Polytope(np.empty((0, 3))), "empty"),
        (lambda: g.Polytope([[1, 2], [3]]), "differ in shape"),
        (lambda: g.Polytope([1, math.nan]), "NaN"),
        (lambda: g.Polytope(np.ones((3, 4, 4))), "Flatten"),
        (lambda: g.hull([]), "No sets"),
        (lambda: g.Polytope([1, 2]) + g.Ball(2, 1, 3), "different dimensions"),
        (lambda: g.Ball(2, 1, 3).support([1, 2]), "dimension 3"),
        (lambda: g.Ball(0.5, 1, 3), "from 1"),
        (lambda: g.Ball(2, -1, 3), "at least 0"),
        (lambda: g.Ball(2, 1), "dimension"),
        (lambda: g.Ellipsoid([[1, 2], [2, 1]]), "positive definite"),
        (lambda: g.Ellipsoid([[0.1, 0.3], [0.3, 0.9]]), "positive definite"),
        (lambda: g.Ellipsoid([[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: g.Ellipsoid([1, 0]), "positive definite"),
        (lambda: g.gaussian_smoothing_set(0, 3), "above 0"),
        (lambda: g.gaussian_smoothing_set(np.eye(2)), "covariance="),
        (lambda: g.uniform_smoothing_set([[1, 1], [1, 1]]), "flat"),
    ],
)
def test_a_bad_set_is_refused_with_its_cause(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
