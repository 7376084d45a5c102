import numpy as np
import pytest
from scipy import stats

from certens import first_order_radius
from certens.maths.gaussian.second_order import Problems, march_l1, march_l2

# q, a/M, g/M, η/q, and the largest single distance to ±0.001
DISTANCES = [
    (0.35, 0.1, 0.65, 0.1, 1.162),
    (0.1, 0.1, 0.65, 0.2, 2.103),
    (0.01, 0.1, 0.65, 1.0, 2.909),
    (0.1, 0.3, 0.3, 0.5, 1.898),
]


def unscaled(q, a, g, eta):
    cap = stats.norm.pdf(stats.norm.ppf(q))
    return q, a * cap, g * cap, eta * q


def problem(q, a, g, eta, start=None):
    start = stats.norm.isf(q) if start is None else start
    bounds = {"miss_probability": q, "along": a, "norm": g, "curvature": eta, "start": start}
    bounds["any_direction"] = stats.norm.pdf(stats.norm.ppf(q))
    return Problems(**{name: np.array([value], dtype=float) for name, value in bounds.items()})


def random_cases(count):
    rng = np.random.default_rng(1)
    columns = 10 ** rng.uniform(-2.5, -0.45, count), *rng.uniform(0, [[0.4], [0.7], [1.0]], (3, count))
    return [unscaled(*row) for row in zip(*columns, strict=True)]


@pytest.mark.parametrize("row", DISTANCES)
def test_the_dual_crosses_one_half_at_the_worked_distances(row):
    known, distance = unscaled(*row[:4]), row[4]
    assert march_l2(problem(*known, start=distance - 0.0015))[0] is not None
    assert march_l2(problem(*known, start=distance + 0.001))[0] is None


@pytest.mark.parametrize("row", DISTANCES)
def test_a_march_ends_just_short_of_the_worked_distances(row):
    (march,) = march_l2(problem(*unscaled(*row[:4])))
    assert 0.99 * row[4] < march.distance <= row[4] + 0.001


@pytest.mark.parametrize("known", random_cases(10))
def test_a_march_agrees_with_a_primal_linear_program(known, worst_miss):
    q, a, g, eta = known
    (march,) = march_l2(problem(*known))
    assert 0.49 < worst_miss(q, a, g, march.distance, eta) <= 0.5
    assert march.distance > 0.995 * first_order_radius(q, a, g)


@pytest.mark.parametrize("known", random_cases(4))
def test_an_l1_radius_is_safe_in_directions_of_every_spread(known, worst_miss):
    q, a, g, eta = known
    (march,) = march_l1(problem(*known), np.array([stats.norm.isf(q)]))
    worst = [
        worst_miss(q, a * spread, g, march.distance / spread, eta * spread**2)
        for spread in (1, 1.05, 1.2, 1.5)
    ]
    assert 0.48 < max(worst) <= 0.5


def test_bounds_that_contradict_each_other_certify_nothing():
    assert march_l2(problem(0.1, 0.01, 0.0, -0.2)) == [None]
