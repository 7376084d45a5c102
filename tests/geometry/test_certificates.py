import itertools
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from pytest import approx

from certens import geometry as g
from certens.errors import InputError

DUALS = {1: math.inf, 2: 2, 3: 1.5, math.inf: 1}


def polar(gradients, gap=1.0):
    return g.certificate([gap, 0], difference_sets={(1, 0): gradients})


def inside(smaller, larger, directions):
    return np.all(smaller.reach(directions) <= larger.reach(directions) * (1 + 1e-9))


def relu_network(rng, dimension, classes, hidden=4):
    """A piecewise-linear classifier, and its Jacobian for every pattern of active units."""
    first, bias = rng.normal(size=(hidden, dimension)), rng.normal(size=hidden)
    second, skip = rng.normal(size=(classes, hidden)), rng.normal(size=(classes, dimension))
    jacobians = [second * pattern @ first + skip for pattern in itertools.product([0, 1], repeat=hidden)]
    return lambda x: np.maximum(x @ first.T + bias, 0) @ second.T + x @ skip.T, np.stack(jacobians, 1)


def three_modes(scores, gradients):
    sets = [g.Polytope(each) for each in gradients]
    return [
        g.certificate(scores, difference_sets=lambda i, j: g.Polytope(gradients[i] - gradients[j])),
        g.certificate(scores, class_sets=sets),
        g.certificate(scores, uniform_set=g.hull(sets)),
    ]


@pytest.mark.parametrize("p", DUALS)
def test_a_linear_classifier_gets_its_exact_margin(p):
    torch.manual_seed(0)
    head = torch.nn.Linear(40, 30)
    scores = head(torch.randn(40))
    weight, top = head.weight.detach().double().numpy(), int(scores.argmax())
    leads = np.delete((scores.double()[top] - scores.double()).detach().numpy(), top)
    margin = (leads / np.linalg.norm(np.delete(weight - weight[top], top, 0), DUALS[p], axis=1)).min()
    radius = g.certificate(scores, class_sets=[g.Polytope(row) for row in head.weight]).radius(p)
    assert isinstance(radius, float) and radius.exact
    assert margin * (1 - 1e-11) < radius < margin


@pytest.mark.parametrize("p", DUALS)
def test_several_gradients_a_class_give_the_radius_of_the_worst_pair(p, rng):
    scores, gradients = np.array([3, 1, 0.5, 0.9]), rng.normal(size=(4, 7, 30)) + 5
    pairs = np.linalg.norm(gradients[1:, :, None] - gradients[0], DUALS[p], axis=-1).max((1, 2))
    radius = g.certificate(scores, class_sets=map(g.Polytope, gradients)).radius(p)
    assert radius.exact and radius == approx(((3 - scores[1:]) / pairs).min(), rel=1e-11)


def test_radii_are_below_the_truth_in_exact_arithmetic(rng):
    for scale in (1e-170, 1, 1e170):
        for _ in range(20):
            gradients = (rng.normal(size=(2, 3, 14)) + 1e7) * scale
            safe = g.certificate([scale, 0], class_sets=map(g.Polytope, gradients))
            exact = np.vectorize(Fraction)(gradients)
            pairs = exact[1][:, None] - exact[0]
            assert Fraction(safe.radius(2)) ** 2 * (pairs**2).sum(-1).max() <= Fraction(scale) ** 2
            assert Fraction(safe.radius(math.inf)) * abs(pairs).sum(-1).max() <= Fraction(scale)
            assert Fraction(safe.radius(1)) * abs(pairs).max() <= Fraction(scale)


def test_any_ball_in_any_certificate_is_safe_and_is_the_largest_when_it_says_so(rng, random_set):
    angles = np.linspace(0, 2 * np.pi, 8001)
    circle, exact = np.column_stack([np.cos(angles), np.sin(angles)]), 0
    for trial in range(150):
        safe = g.certificate(rng.normal(size=3), class_sets=[random_set(2) for _ in range(3)])
        axes = [np.ones(2), rng.uniform(0.5, 2, 2), rng.normal(size=(2, 2))][trial % 3]
        p = rng.choice(list(DUALS))
        units = circle / np.linalg.norm(circle, p, axis=1, keepdims=True)
        truth = safe.reach(units * axes if axes.ndim == 1 else units @ axes.T).min()
        radius = safe.radius(g.Ball(p, axes=axes))
        assert radius <= truth * (1 + 1e-11) and truth <= radius.at_most * (1 + 1e-4)
        exact += radius.exact
    assert 75 < exact < 150


def test_bounds_for_the_cube_in_many_dimensions_are_safe(rng, random_set):
    corners = np.array(list(itertools.product([1.0, -1.0], repeat=13)))
    for _ in range(30):
        safe = polar(random_set(13))
        radius, truth = safe.radius(math.inf), safe.reach(corners).min()
        assert radius <= truth * (1 + 1e-11) and truth <= radius.at_most


def test_ellipsoids_in_ellipsoids_follow_the_generalised_eigenvalue(rng):
    first, second = (root @ root.T for root in rng.normal(size=(2, 20, 20)))
    radius = polar(g.Ellipsoid(first)).radius(g.Ellipsoid(second))
    assert radius.exact and radius == approx(np.linalg.eigvals(first @ second).real.max() ** -0.5)


def test_a_subspace_sees_only_the_projected_gradient(rng):
    gradient, mask, spanning = rng.normal(size=12), np.arange(12) % 3 == 0, rng.normal(size=(3, 12))
    safe = polar(g.Polytope(gradient))
    for p, q in DUALS.items():
        assert safe.radius(p, subspace=torch.tensor(mask)) == approx(1 / np.linalg.norm(gradient[mask], q))
    projected = np.linalg.pinv(spanning) @ spanning @ gradient
    assert safe.radius(2, subspace=[*spanning, 2 * spanning[0]]) == approx(1 / np.linalg.norm(projected))
    assert polar(g.Polytope([1, 0])).radius(2, subspace=[False, True]) == math.inf


@pytest.mark.parametrize("p", [*DUALS, "ellipse", "cross", "gauge"])
def test_every_arrow_of_figure_3_shrinks_the_certificate(p, rng, sphere):
    skew, directions, points = [[1.25, 0.25], [0.25, 1.25]], sphere(2, 200), rng.normal(size=(4, 2))
    shapes = {
        "ellipse": g.Ellipsoid(skew),
        "cross": g.CrossPolytope(skew),
        "gauge": g.Polytope([*points, *-points]),
    }
    norm = shapes.get(p, p)
    for _ in range(8):
        network, gradients = relu_network(rng, 2, 3)
        scores = network(rng.normal(size=2))
        pairs = [[g.lipschitz_constant(g.Polytope(a - b), norm) for b in gradients] for a in gradients]
        each = [g.lipschitz_constant(g.Polytope(a), norm) for a in gradients]
        top = three_modes(scores, gradients)
        bottom = [g.lipschitz_certificate(scores, c, norm, dimension=2) for c in (pairs, each, max(each))]
        arrows = [*itertools.pairwise(top), *itertools.pairwise(bottom), *zip(top, bottom, strict=True)]
        assert len(arrows) == 7
        for larger, smaller in arrows:
            assert inside(smaller, larger, directions)
            assert smaller.radius(norm) <= larger.radius(norm) * (1 + 1e-9)
        assert bottom[2].radius(norm) == approx(np.diff(np.sort(scores))[-1] / (2 * max(each)))


def test_proposition_2_larger_sets_and_smaller_gaps_certify_less(random_set, sphere):
    directions = sphere(3, 100)
    for _ in range(30):
        first, second = random_set(3), random_set(3)
        third, fourth = g.hull([first, random_set(3)]), g.hull([second, random_set(3)])
        assert np.all((first - first).support(directions) <= (third - third).support(directions) + 1e-12)
        assert inside(polar(third), polar(first), directions)
        assert inside(polar(first, 0.5), polar(first, 0.7), directions)
        assert inside(polar(third - fourth), polar(first - second), directions)


def test_proposition_9_just_outside_the_certificate_some_classifier_changes_its_class(
    rng, random_set, sphere
):
    directions = sphere(3, 100)
    for _ in range(40):
        gradients, direction = random_set(3) + g.Ball(2, 0.01, 3), rng.normal(size=3)
        safe = g.certificate([0.4, 0], uniform_set=gradients)
        delta = safe.reach(direction) * direction
        assert safe.contains(delta) and not safe.contains(delta * (1 + 1e-9))
        weight, bias = g.worst_classifier(gradients, 0.4, delta * (1 + 1e-9))
        assert np.all((directions @ weight.T).max(1) <= gradients.support(directions) + 1e-12)
        assert bias[0] - bias[1] == 0.4
        assert (weight @ delta * (1 + 1e-9) + bias).argmax() == 1


@pytest.mark.parametrize("dimension", [1, 2, 6])
def test_no_certified_perturbation_changes_a_piecewise_linear_class(dimension, rng, sphere):
    directions = sphere(dimension, 200)
    for _ in range(10):
        networks, jacobians = zip(*(relu_network(rng, dimension, 4) for _ in range(3)), strict=True)
        x, weights = rng.normal(size=dimension), rng.dirichlet(np.ones(3))
        modes = [three_modes(f(x), jacobian) for f, jacobian in zip(networks, jacobians, strict=True)]
        cases = [(safe, [1, 0, 0]) for safe in modes[0]]
        for members in (*zip(*modes, strict=True), np.diagonal(modes)):  # Theorem 3, in mixed modes too
            cases.append((g.ensemble_certificate(members, weights), weights))
        for safe, shares in cases:
            edge = np.minimum(safe.reach(directions), 1e3)[:, None] * directions
            balls = [
                directions / np.linalg.norm(directions, p, axis=1)[:, None] * safe.radius(p) for p in DUALS
            ]
            deltas = np.concatenate([edge, edge * rng.random((len(edge), 1)), *balls])
            assert safe.contains(deltas).all()
            scores = sum(share * f(x + deltas) for share, f in zip(shares, networks, strict=True))
            assert (scores.argmax(1) == safe.prediction).all()


def test_a_local_certificate_is_cut_to_its_region(rng):
    x, sets, deltas = np.array([0.2, 0.9]), g.linear_sets([[1, 1], [0, 0]]), rng.uniform(-1, 1, (3000, 2))
    regions = [
        (g.Ball(2, 0.3, 2), np.linalg.norm(deltas, axis=1) <= 0.3, 0.3),
        (g.Ball(2, 1, 2) - x, np.linalg.norm(x + deltas, axis=1) <= 1, 1 - math.sqrt(0.85)),
        (g.Ball(math.inf, 0.5, 2) + (0.5 - x), (np.abs(x + deltas - 0.5) <= 0.5).all(1), 0.1),
        (
            g.Polytope([[0, 0], [2, 0], [0, 2]]) - x,
            (x + deltas >= 0).all(1) & ((x + deltas).sum(1) <= 2),
            0.2,
        ),
        (g.Ball(2, 5, 2), True, 0.5 / math.sqrt(2)),
    ]
    for region, in_region, radius in regions:
        safe = g.certificate([0.5, 0], class_sets=sets, region=region)
        expected = in_region & (deltas.sum(1) >= -0.5)
        assert (safe.contains(deltas) == expected).all()
        assert ((safe.reach(deltas) >= 1) == expected).all()
        assert safe.radius(2) == approx(radius) and safe.radius(2).exact


@pytest.mark.parametrize("gradients", [np.eye(3), np.zeros((3, 3))])
def test_tied_top_scores_certify_only_the_input(gradients):
    safe = g.certificate([1, 1, 0], class_sets=g.linear_sets(gradients))
    assert safe.tied and [safe.radius(p) for p in DUALS] == [0] * 4
    assert safe.reach([1, 0, 0]) == 0 and safe.radius(2).exact
    assert safe.contains([0, 0, 0]) is True and safe.contains([1e-9, 0, 0]) is False


def test_a_constant_classifier_is_certified_everywhere():
    radius = g.certificate([1, 0], class_sets=g.linear_sets(np.ones((2, 3)))).radius(2)
    assert radius == math.inf and pickle.loads(pickle.dumps(radius)).exact


BALL = g.Ball(2, 1, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: g.certificate([1, 0]), "exactly one"),
        (lambda: g.certificate([1], uniform_set=BALL), "two classes"),
        (lambda: g.certificate([1, math.inf], uniform_set=BALL), "NaN or infinity"),
        (lambda: g.certificate([1, 0, 0], class_sets=[BALL, BALL]), "3 scores and 2"),
        (lambda: g.certificate([1, 0], class_sets=[BALL, g.Ball(2, 1, 3)]), "different dimensions"),
        (lambda: g.certificate([1, 0], class_sets=np.eye(2)), "Polytope"),
        (lambda: g.certificate([1, 0, 0], difference_sets={(1, 0): BALL}), "classes 2 and 0"),
        (lambda: g.certificate([1, 0], uniform_set=BALL, region=BALL + np.ones(2)), "not hold the input"),
        (lambda: g.certificate([1, 0], uniform_set=BALL, region=g.Ball(2, 1, 3)), "different dimensions"),
        (lambda: g.lipschitz_certificate([1, 0], [1, 1, 1], BALL), "shape"),
        (lambda: g.lipschitz_certificate([1, 0], 1, g.Polytope([[1, 0], [-1, 1], [-1, -1]])), "symmetric"),
        (lambda: polar(BALL).contains([1, 2, 3]), "dimension 2"),
        (lambda: polar(BALL).reach([0, 0]), "zero"),
        (lambda: polar(BALL).radius("l2"), "from 1"),
        (lambda: polar(BALL).radius(g.Ellipsoid([1, 1, 1])), "different dimensions"),
        (lambda: polar(BALL).radius(1, subspace=[[1.0, 1.0]]), "for ℓ2 only"),
        (lambda: polar(BALL).radius(2, subspace=[1, 1]), "boolean mask"),
        (lambda: polar(BALL).radius(2, subspace=[False, False]), "empty"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
