"""A threat along a ray: one way only."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import certens
from certens import InputError, Threat
from certens.maths.checking import witness
from certens.maths.gaussian import dual, first_order
from certens.maths.threats import containment, resolve
from certens.models import Classifier, Normalization


def cap(q):
    return stats.norm.pdf(stats.norm.ppf(q))


def distance(q, a, g):
    """With `a ≥ −m·v` and `g` as shares of the largest gradient."""
    q, a, g = (np.atleast_1d(each).astype(float) for each in np.broadcast_arrays(q, a, g))
    return first_order.solve(q, a * cap(q), g * cap(q), ray=True).distance


def linear(weight, bias):
    """Class 0 where `weight·x + bias` is positive."""
    layer = nn.Linear(len(weight), 2).requires_grad_(False)
    layer.weight.copy_(torch.tensor([weight, [0.0] * len(weight)]))
    layer.bias.copy_(torch.tensor([bias, 0.0]))
    return layer


@pytest.mark.parametrize(
    ("q", "a", "g"),
    [
        (0.3, -0.2, 0.9),
        (0.1, -0.6, 0.8),
        (0.01, -0.3, 0.95),
        (0.45, -0.85, 0.95),
        (0.2, -0.9, 0.5),
        (0.003, -0.5, 0.0),
        (0.2, 0.4, 0.9),
        (0.3, 0.7, 0.98),
    ],
)
def test_the_distance_agrees_with_a_primal_linear_program(q, a, g, worst_miss):
    (r,) = distance(q, a, g)
    assert 0.495 < worst_miss(q, a * cap(q), g * cap(q), r, ray=True) <= 0.5


@pytest.mark.parametrize(("q", "a", "g"), [(0.3, 0.3, 0.95), (0.1, -0.2, 0.9), (0.4, 0.7, 0.98)])
def test_a_gradient_that_climbs_more_than_its_bound_says_is_safe(q, a, g, worst_miss):
    """These classifiers are outside the dual's own constraints."""
    (r,) = distance(q, a, g)
    for climb in np.linspace(-a, g, 6)[1:]:
        assert worst_miss(q, -climb * cap(q), g * cap(q), r, ray=True) <= 0.5


@pytest.mark.parametrize("q", [1e-7, 0.01, 0.4999])
@pytest.mark.parametrize("a", [-1e-12, -0.3, -0.999])
def test_the_slab_uphill_agrees_with_a_root_finder(q, a):
    def edges(tail):
        return stats.norm.ppf(q - tail), stats.norm.isf(tail)

    tail = optimize.brentq(
        lambda t: np.diff(stats.norm.pdf(edges(t)))[0] - a * cap(q), 0, q / 1.9, xtol=1e-300
    )
    lower, upper = edges(tail)
    expected = optimize.brentq(lambda r: stats.norm.cdf(lower - r) + stats.norm.cdf(r - upper) - 0.5, 0, 20)
    assert expected - 1e-6 < distance(q, a, 0) <= expected


@pytest.mark.parametrize("q", [1e-5, 0.02, 0.3, 0.49])
@pytest.mark.parametrize("g", [0.3, 0.9, 0.999])
def test_the_distance_grows_as_the_ray_turns_towards_the_gradient(q, g):
    found = distance(q, np.linspace(g, -g, 41), g)
    assert (np.diff(found) > -1e-3 * found[1:]).all()
    assert stats.norm.isf(q) < found[0] < found[-1] <= 10


def test_at_the_largest_gradient_the_distance_reaches_the_end_of_the_search():
    assert distance(0.2, -1 - 1e-9, 1) == pytest.approx(10)


def test_neither_check_counts_on_a_direction_that_may_not_exist():
    """With `a` over `g`, the gradient may be zero, and `μ₁a` would be far under the truth."""
    q, a, mu = np.array([0.2]), np.array([0.27]), np.array([[1.0, -5.0, 1.0, 0.0]])
    assert dual.proven_bound(dual.Constraints(q, a, np.zeros(1), ray=True), mu, np.ones(1)) == np.inf
    arguments = 0.2, 0.27, 0.0, 0.0, 1.0, *mu[0]
    assert witness.dual_bound(*arguments, ray=True) == witness.dual_bound(*arguments)


def test_no_distance_passes_the_boundary_of_a_halfspace_that_fits_its_bounds():
    grid = [1e-9, 1e-3, 0.3, 0.499], [1e-3, 0.2, 0.7, 0.99], [0, 0.9, 0.999, 1], [0, 0.01, 0.2]
    q, cosine, g, slack = (each.ravel() for each in np.meshgrid(*grid))
    assert (distance(q, cosine + slack, g) * cosine <= stats.norm.isf(q)).all()


def test_no_other_threat_inherits_a_ray():
    axis = np.eye(4)[0]
    rays = [Threat("l2", direction=axis, name="up"), Threat("l2", direction=-axis, name="down")]
    others = [Threat("l2", basis=axis[None]), Threat("l1", mask=axis), Threat("linf", mask=axis)]
    balls = list(resolve([*rays, *others], (4,)))
    np.testing.assert_array_equal(containment(balls)[:, 3:5], np.eye(len(balls))[:, 3:5])


@pytest.mark.parametrize("settings", [{}, {"estimator": "subgaussian"}, {"order": 2}, {"two_sided": True}])
def test_on_a_halfspace_a_ray_stops_at_the_boundary_one_way_and_goes_far_past_it_the_other(settings):
    normal, margin = np.array([0.6, -0.8, 0, 0]), 0.25
    threats = [
        "l2",
        Threat("l2", direction=-7 * normal, name="towards"),
        Threat("l2", direction=normal, name="away"),
        Threat("l2", direction=[-1, 0, 0, 0], name="slanted"),
        Threat("l2", basis=normal[None], name="line"),
    ]
    model = linear(normal.tolist(), margin)
    radius = certens.certify(model, torch.zeros(1, 4), 0.5, seed=0, threats=threats, **settings).radius
    for name in ("l2", "l2:towards", "l2:line"):
        assert 0.96 * margin < radius[name] <= margin
    assert 1.25 * margin < radius["l2:slanted"] <= margin / 0.6
    assert radius["l2:away"] > 4 * margin


@pytest.mark.parametrize("settings", [{"order": 0}, {"radii": [0.1]}])
def test_without_a_gradient_a_ray_has_the_radius_of_the_ball(settings):
    threats = ["l2", Threat("l2", direction=[1, 0])]
    found = certens.certify(
        linear([1.0, 0], 0.25), torch.zeros(1, 2), 0.5, n=2000, threats=threats, **settings
    )
    assert found.radius["l2:ray"] == found.radius["l2"] > 0


def test_a_top_class_under_one_half_gains_nothing_along_a_ray():
    model = nn.Linear(2, 5, bias=False).requires_grad_(False)
    angles = torch.arange(5) * 2 * torch.pi / 5
    model.weight.copy_(torch.stack([angles.cos(), angles.sin()], 1))
    threats = ["l2", Threat("l2", direction=[1, 0])]
    found = certens.certify(model, torch.tensor([[0.7, 0]]), 1.0, seed=0, threats=threats, two_sided=True)
    assert found.probability < 0.5
    assert found.radius["l2:ray"] == found.radius["l2"] > 0


@pytest.mark.parametrize("kind", ["whole", "flat", "channels"])
def test_a_direction_has_the_layout_of_the_inputs(kind):
    """Class 0 while the green of the pixel in row 0 and column 2 is over 0.4."""
    weight = torch.zeros(3, 4, 4)
    weight[1, 0, 2] = 1
    model = Classifier(nn.Sequential(nn.Flatten(), linear(weight.flatten().tolist(), -0.4)), "none")
    model.normalization = Normalization("unit", (0, 0, 0), (1, 1, 1))
    darker = -weight.permute(1, 2, 0)
    direction, truth = {
        "whole": (darker, 0.1),
        "flat": (darker.flatten(), 0.1),
        "channels": (darker[0, 2], 0.4),
    }[kind]
    threats = [Threat("l2", direction=direction, name="down"), Threat("l2", direction=-direction, name="up")]
    radius = certens.certify(model, torch.full((1, 4, 4, 3), 0.5), 0.1, seed=0, threats=threats).radius
    assert 0.09 < radius["l2:down"] <= truth
    assert radius["l2:up"] > 1.1 * radius["l2:down"]


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        (Threat("l1", direction=[1, 0]), "measured in l2"),
        (Threat("l2", direction=[0, 0]), "not zero"),
        (Threat("l2", direction=[np.nan, 1]), "finite"),
        (Threat("l2", direction=np.ones((5, 2))), "one vector, for all the inputs"),
        (Threat("l2", direction=[1, 0], mask=[1, 0]), "either"),
    ],
)
def test_a_bad_ray_is_refused(threat, message):
    with pytest.raises(InputError, match=message):
        resolve([threat], (2,))
