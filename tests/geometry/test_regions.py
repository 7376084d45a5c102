"""The safe region of first order, planes through inputs, and results in the place of probabilities."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import certens
from certens import InputError, geometry
from certens.reports.sets import plot_certificates

ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def linear(weight):
    layer = nn.Linear(len(weight[0]), len(weight), bias=False).requires_grad_(False)
    layer.weight.copy_(torch.tensor(weight))
    return layer


def outline(axes, number):
    return axes.patches[number].get_xy()


def test_a_linear_classifiers_region_touches_its_boundary_and_never_crosses_it():
    normal, sigma, margin = CIRCLE[10], 0.5, 0.4
    score = margin / sigma
    region = geometry.safe_region(stats.norm.cdf(score), stats.norm.pdf(score) / sigma * normal, sigma)
    depth = -(region.reach(CIRCLE)[:, None] * CIRCLE) @ normal
    assert depth.max() <= margin
    assert (depth[CIRCLE @ normal < -0.5] > 0.9 * margin).all()
    assert region.reach(normal) == pytest.approx(2 * region.reach(2 * normal))
    assert region.reach(normal) > 4 * sigma


def test_a_slabs_region_ends_where_the_slab_does_on_both_sides():
    def hit(s):
        return stats.norm.cdf(1 - s) - stats.norm.cdf(-2.5 - s)

    region = geometry.safe_region(hit(0), [stats.norm.pdf(-2.5) - stats.norm.pdf(1), 0], 1)
    for sign in (1, -1):
        truth = optimize.brentq(lambda r, sign=sign: hit(sign * r) - 0.5, 0, 9)
        assert truth - 1e-5 < region.reach([sign, 0]) <= truth


@pytest.mark.parametrize("share", [0, 0.3, 0.95])
def test_the_region_is_convex_and_holds_the_ball_of_order_0(share):
    reach = geometry.safe_region(0.8, [share * stats.norm.pdf(stats.norm.ppf(0.8)), 0], 1).reach(CIRCLE)
    assert (reach > stats.norm.ppf(0.8)).all()
    chord = 2 * np.cos(ANGLES[1]) / (1 / np.roll(reach, 1) + 1 / np.roll(reach, -1))
    assert (reach > 0.997 * chord).all()


@pytest.mark.parametrize(("arguments", "message"), [((0.4, [0], 1), "one half"), ((0.9, [1], 1), "longer")])
def test_impossible_values_have_no_region(arguments, message):
    with pytest.raises(InputError, match=message):
        geometry.safe_region(*arguments)


def test_in_figure_3_a_longer_gradient_goes_further_uphill_and_stops_nearer_the_boundary():
    (axes,) = runpy.run_path(Path(__file__).parents[2] / "scripts/figure3.py")["figure"]().axes
    halfspace, *regions, ball = (outline(axes, k) @ [0.6, 0.8] for k in range(5))
    assert [halfspace.min(), ball.min(), ball.max()] == pytest.approx([-1, -1, 1], abs=1e-5)
    assert regions[0].max() > regions[1].max() > regions[2].max() > 1
    assert -1 > regions[0].min() > regions[1].min() > regions[2].min()
    assert regions[0].min() > -1.01


def test_a_plane_cuts_a_certificate_and_projects_a_set():
    axes = np.array([1.0, 2, 3, 4])
    plane = [[0, 0, 5, 0], [0, -1, 1, 0]]  # the third axis, and the second reversed
    safe = geometry.certificate([1, 0], difference_sets={(1, 0): geometry.Polytope([0, -2, 1, 7])})
    left, right = plot_certificates({"c": safe}, {"s": geometry.Ball(2, 1, axes=axes)}, plane=plane).axes
    np.testing.assert_allclose(np.linalg.norm(outline(left, 0) / [3, 2], axis=1), 1)
    assert (outline(right, 0) @ [1, 2]).max() == pytest.approx(1)
    with pytest.raises(InputError, match="parallel"):
        plot_certificates({"c": safe}, plane=[axes, 2 * axes])


def test_the_plane_through_an_input_shows_the_boundary_where_it_is():
    model, x = linear([[0.6, 0, -0.8], [0, 0, 0]]), torch.tensor([[9.0, 0, 0], [0.5, 0, 0]])
    result = certens.certify(model, x, 0.25, seed=0)
    (axes,) = certens.plot_plane(result, model, x[1], 1, extent=1, points=5, n=100).axes
    # The columns are −1, −0.5, 0, 0.5 and 1 along the gradient, and the boundary is at −0.3.
    assert axes.collections[0].get_array().tolist() == [[1, 1, 0, 0, 0]] * 5
    np.testing.assert_allclose(np.linalg.norm(outline(axes, 0), axis=1), result.radius["l2"][1])
    assert -0.303 < outline(axes, 1)[:, 0].min() < -0.28 and outline(axes, 1)[:, 0].max() > 0.5

    plain = certens.certify(model, x, 0.25, n=100, order=0)
    (axes,) = certens.plot_plane(
        plain, model, x[1], 1, directions=[[0, 1, 0], [0, 0, 1]], points=3, n=100
    ).axes
    assert axes.collections[0].get_array().tolist() == [[0] * 3, [0] * 3, [1] * 3]
    with pytest.raises(InputError, match="two directions"):
        certens.plot_plane(plain, model, x[1], 1)
    region = geometry.estimated_region(result, 1)
    (axes,) = plot_certificates({"safe": region}, plane=[result.gradient[1], [0, 1, 0]]).axes
    assert axes.get_legend().get_texts()[0].get_text() == "safe (estimate)"


@pytest.mark.parametrize("settings", [{}, {"radii": [0.2]}])
def test_the_functions_of_probabilities_take_a_result_or_a_run(settings, tmp_path):
    generator = torch.Generator().manual_seed(0)
    x, shared = torch.randn(30, 4, generator=generator), torch.randn(3, 4, generator=generator)
    members = [linear((shared + 0.4 * torch.randn(3, 4, generator=generator)).tolist()) for _ in range(2)]
    labels, weights = (x @ shared.T).argmax(1), [0.8, 0.2]
    result = certens.certify(
        members, (x, labels), 0.5, n=1000, seed=0, weights=weights, out=tmp_path, **settings
    )
    counts = torch.stack([member.counts for member in result.members], 1)
    shares = counts.double() / counts.sum(-1, keepdim=True)
    for given in (result, certens.load_run(tmp_path)):
        assert geometry.regimes(given).tolist() == result.regime["mixture"].tolist()
        for name in (
            "agreement",
            "best_weights",
            "gap_gain_bound",
            "zero_gap_weights",
            "always_inconclusive",
        ):
            np.testing.assert_array_equal(getattr(geometry, name)(given), getattr(geometry, name)(shares))
    whole, known = (1000 * shares).round().long(), {"sigma": 0.5, "alpha": 0.001}
    expected = geometry.mixture_radii(whole, labels, weights, **known)
    np.testing.assert_allclose(geometry.mixture_radii(result), expected, atol=0.02 if settings else 0)
    if not settings:
        assert (
            geometry.choose_weights(result).tolist()
            == geometry.choose_weights(counts, labels, **known).tolist()
        )
    with pytest.raises(InputError, match="load_run"):
        geometry.regimes(tmp_path)
