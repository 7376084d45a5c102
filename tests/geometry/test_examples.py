"""The worked examples of Petrov et al. 2023, value by value."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from certens import geometry as g

ROOT3 = math.sqrt(3)
SECTORS = np.array([[0, 1], [ROOT3 / 2, -0.5], [-ROOT3 / 2, -0.5]])
SECTOR_SCORES = SECTORS @ [2, 0]
CIRCLE = np.array([[math.cos(t), math.sin(t)] for t in np.linspace(0, 2 * math.pi, 97)])


def interval(safe):
    return -safe.reach([-1]), safe.reach([1])


def test_example_2_class_differences_open_the_interval_to_the_left():
    scores = [0.1 * 2 + 0.7, 0.3 * 2 + 0.1]
    first, second = g.Polytope([[0.1], [1.1]]), g.Polytope([[0.3], [1.3]])
    assert sorted((second - first).corners().ravel()) == approx([-0.8, 0.2, 0.2, 1.2])
    class_wise = g.certificate(scores, class_sets=[first, second])
    assert class_wise.prediction == 0
    assert [limit.gap for limit in class_wise.limits] == approx([0.2])
    assert interval(class_wise) == approx((-0.25, 1 / 6))
    difference = g.certificate(scores, difference_sets={(1, 0): g.Polytope([0.2])})
    assert interval(difference) == approx((-math.inf, 1))


def test_appendix_c2_only_the_class_wise_certificate_is_the_whole_half_line():
    scores, sets = [-2, 2], g.linear_sets([[1], [-1]])
    class_wise = g.certificate(scores, class_sets=sets)
    assert (class_wise.prediction, class_wise.limits[0].gap) == (1, 4)
    assert interval(class_wise) == approx((-math.inf, 2))
    assert class_wise.contains([[-1e30], [2], [2.000001]]).tolist() == [True, True, False]
    assert interval(g.certificate(scores, uniform_set=g.hull(sets))) == approx((-2, 2))
    for p in (1, 2, 3, math.inf):
        assert g.lipschitz_constant(g.hull(sets), p) == approx(1)
        assert interval(g.lipschitz_certificate(scores, 1, p, dimension=1)) == approx((-2, 2))


@pytest.mark.parametrize(
    ("p", "constants", "uniform", "class_wise"),
    [
        (1, [1, ROOT3 / 2, ROOT3 / 2], ROOT3 / 2, 2 * ROOT3 / (2 + ROOT3)),
        (2, [1, 1, 1], ROOT3 / 2, ROOT3 / 2),
        (math.inf, [1, (ROOT3 + 1) / 2, (ROOT3 + 1) / 2], ROOT3 / (1 + ROOT3), 2 * ROOT3 / (3 + ROOT3)),
    ],
)
def test_appendix_c3_lipschitz_constants_and_radii(p, constants, uniform, class_wise):
    assert [g.lipschitz_constant(each, p) for each in g.linear_sets(SECTORS)] == approx(constants)
    assert g.lipschitz_certificate(SECTOR_SCORES, max(constants), p, dimension=2).radius(p) == approx(uniform)
    assert g.lipschitz_certificate(SECTOR_SCORES, constants, p, dimension=2).radius(p) == approx(class_wise)


def test_appendix_c3_the_uniform_certificate_is_a_regular_hexagon():
    safe = g.certificate(SECTOR_SCORES, uniform_set=g.hull(g.linear_sets(SECTORS)))
    assert safe.reach(CIRCLE[::16]) == approx(1)  # the middles of its sides
    assert safe.reach(CIRCLE[8::16]) == approx(2 / ROOT3)  # its corners
    assert safe.radius(2) == approx(1)


def test_appendix_c3_the_class_wise_certificate_is_the_whole_sector():
    safe = g.certificate(SECTOR_SCORES, class_sets=g.linear_sets(SECTORS))
    assert (safe.prediction, [limit.gap for limit in safe.limits]) == (1, approx([ROOT3, 2 * ROOT3]))
    normals = np.concatenate([limit.gradients.corners() / limit.gap for limit in safe.limits])
    assert normals == approx(np.array([[-0.5, ROOT3 / 2], [-0.5, 0]]))
    deltas = np.random.default_rng(0).normal(0, 5, (2000, 2))
    assert (safe.contains(deltas) == ((SECTOR_SCORES + deltas @ SECTORS.T).argmax(1) == 1)).all()


@pytest.mark.parametrize("share", [0, 0.25, 0.5, 0.75, 1])
def test_appendix_c4_the_ensemble_ellipse_lies_between_its_members(share):
    norm, dual = g.Ellipsoid([1, 1 / 2]), g.Ellipsoid([1, 2])  # ‖x‖² = x₁² + 2x₂², and its dual
    members = [
        g.certificate([1, 0], uniform_set=dual * 0.5),
        g.certificate([0.75, 0], uniform_set=dual * 0.2),
    ]
    assert [member.radius(norm) for member in members] == approx([1, 15 / 8])
    expected = (share + 0.75 * (1 - share)) / (2 * (0.5 * share + 0.2 * (1 - share)))
    ensemble = g.ensemble_certificate(members, [share, 1 - share])
    assert ensemble.radius(norm) == approx(expected) and ensemble.radius(norm).exact
    assert ensemble.reach(CIRCLE) == approx(expected / np.sqrt(CIRCLE**2 @ [1, 2]))
    assert g.regime_by_sets(members, [share, 1 - share]) == "inconclusive"


def test_figure_4_has_about_43_percent_of_ensembles_in_reduction(tmp_path):
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "figure4.py")
    found = script["study"](20_000, 0)
    assert np.mean(found["regime"] == "reduction") == approx(0.432, abs=0.03)  # 2 standard errors of 1,000
    assert not np.any((found["regime"] == "reduction") & found["same_top"])
    assert np.all(found["optimal"] <= g.gap_ceiling(found["best"], 4))
    assert len(script["draw"](found).axes) == 3
