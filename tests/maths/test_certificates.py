"""The whole path from a model to its radii, on classifiers with exact answers."""

import numpy as np
import pytest
import torch
from scipy import stats

import certens
from certens.maths.checking.spending import allowed
from certens.maths.method import Method
from certens.maths.noises import Gaussian
from certens.maths.spending import divide
from certens.maths.stopping import Schedule
from certens.maths.tally import Summary
from certens.maths.threats import resolve
from certens.maths.voters import Voters

SIGMA = 0.25


def linear(weights):
    """Class 1 where `weights · x > 0`."""
    layer = torch.nn.Linear(weights.size, 2, bias=False)
    layer.weight.data = torch.tensor(np.stack([0 * weights.ravel(), weights.ravel()]), dtype=torch.float32)
    return torch.nn.Sequential(torch.nn.Flatten(), layer)


def at_margins(weights, margins):
    """Inputs at these signed ℓ2 distances from the boundary, in units of σ."""
    unit = weights / np.linalg.norm(weights)
    return torch.tensor(SIGMA * np.multiply.outer(margins, unit), dtype=torch.float32)


def five_classes(**settings):
    inputs = torch.tensor(
        [[0.1, 0, 0, 0, 0], [0, 0.3, 0, 0, 0], [0, 0, 0.6, 0.3, 0], [0, 0, 0, 0, 3], [0] * 5]
    )
    result = certens.certify(torch.nn.Identity(), inputs, SIGMA, n=5000, n0=1000, seed=0, **settings)
    return result, np.sort(result.counts.numpy())[:, ::-1]


def test_order_0_is_cohens_formula():
    result, counts = five_classes(order=0)
    lower = stats.beta.ppf(0.001, counts[:, 0], 5000 - counts[:, 0] + 1)
    expected = SIGMA * np.maximum(stats.norm.ppf(lower), 0)
    assert result.prediction.tolist() == [-1, 1, 2, 4, -1]
    for found in (
        result.radius_zeroth,
        result.radius["l2"],
        result.radius["l1"],
        result.radius["linf"] * 5**0.5,
    ):
        assert found.numpy() == pytest.approx(expected, rel=1e-9)
        assert (found.numpy() <= expected).all()


@pytest.mark.parametrize(
    ("settings", "share", "rivals_share"),
    [
        ({"order": 0, "two_sided": True}, 3 / 4, 1 / 4),
        ({}, 1 / 2, 1 / 4),
        ({"order": 0, "two_sided": True, "shares": "fixed"}, 1 / 2, 1 / 2),
        ({"shares": "fixed"}, 3 / 8, 3 / 8),
    ],
)
def test_the_two_sided_radius_is_cohens_theorem_with_its_share_of_alpha(settings, share, rivals_share):
    result, counts = five_classes(**settings)
    top = stats.beta.ppf(0.001 * share, counts[:, 0], 5000 - counts[:, 0] + 1)
    rival = stats.beta.isf(0.001 * rivals_share, counts[:, 1] + 1, 5000 - counts[:, 1])
    expected = SIGMA * np.maximum(stats.norm.ppf(top) - stats.norm.ppf(rival), 0) / 2
    assert result.prediction.tolist() == [0, 1, 2, 4, -1]
    assert result.radius["l2"].numpy()[[0, 1, 4]] == pytest.approx(expected[[0, 1, 4]], rel=1e-9)
    assert (result.radius["l2"].numpy() >= expected * (1 - 1e-9)).all()


@pytest.mark.parametrize(
    "settings",
    [{"order": 0}, {}, {"estimator": "subgaussian"}, {"two_sided": True}, {"order": 2}],
    ids=str,
)
def test_no_radius_of_a_linear_classifier_exceeds_the_true_one(settings):
    rng = np.random.default_rng(0)
    weights, mask, basis = rng.normal(size=(3, 4, 4)), rng.random((3, 4, 4)) < 0.2, rng.normal(size=(5, 48))
    dual = {"l1": np.inf, "l2": 2, "linf": 1}
    parts = {"": weights, ":red": weights[0], ":patch2": weights[:, 1:3, 1:3], ":mask": weights[mask]}
    slopes = {
        norm + name: np.linalg.norm(part.ravel(), dual[norm]) for name, part in parts.items() for norm in dual
    }
    threats = [certens.Threat(name[:-5], mask=mask) if "mask" in name else name for name in slopes]
    threats.append(certens.Threat("l2", basis=basis))
    slopes["l2:basis"] = np.linalg.norm(np.linalg.qr(basis.T)[0].T @ weights.ravel())

    margins = np.array([0.1, -0.5, 1.5, -2.5, 6])
    inputs = at_margins(weights, margins)
    result = certens.certify(
        linear(weights), inputs, SIGMA, n=50_000, n0=1000, seed=0, threats=threats, **settings
    )
    assert result.prediction.tolist() == (margins > 0).tolist()
    for name, slope in slopes.items():
        truth = SIGMA * np.abs(margins) * np.linalg.norm(weights) / slope
        assert (result.radius[name].numpy() <= truth).all(), name

    radius = {name: found.numpy() * (1 + 1e-12) for name, found in result.radius.items()}
    assert (radius["l2"][1:4] > 0.95 * SIGMA * np.abs(margins[1:4])).all()
    for larger, smaller in [("l1", "l2"), ("l2", "linf"), *((name, name.split(":")[0]) for name in slopes)]:
        assert (radius[larger] >= result.radius[smaller].numpy()).all()
    assert (radius["linf"] >= result.radius["l2"].numpy() / 48**0.5).all()
    if settings.get("order") != 0:
        assert radius["l1"][1] > 1.5 * radius["l2"][1]


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("estimator", ["adaptive", "subgaussian"])
def test_in_one_dimension_every_radius_is_just_under_the_margin(order, estimator):
    weights, margins = np.array([-2.0]), np.array([0.5, -1.0, 2.0])
    settings = {"n": 50_000, "seed": 0, "order": order, "estimator": estimator}
    result = certens.certify(linear(weights), at_margins(weights, margins), SIGMA, **settings)
    for radius in result.radius.values():
        share = radius.numpy() / (SIGMA * np.abs(margins))
        assert ((share > 0.9) & (share <= 1)).all()


@pytest.mark.parametrize("order", [1, 2])
def test_with_no_misses_the_radius_is_within_that_of_a_slab_that_is_rarely_left(order):
    weights = np.ones(6)
    result = certens.certify(linear(weights), at_margins(weights, [30.0]), SIGMA, n=1000, seed=0, order=order)
    q = 1 - 0.00075 ** (1 / 1000)
    for name in ("l2", "l1"):
        assert stats.norm.isf(q) * (1 - 1e-9) < result.radius[name] / SIGMA < stats.norm.isf(q / 2)


@pytest.mark.parametrize(
    ("threats", "order", "bounds"),
    [
        (["l2"], 1, 1),  # ‖m‖₂ from above
        (["l1"], 1, 3),  # and from below, and ‖m‖∞
        (["l2", "l1", "linf"], 1, 4),
        (["l2", "l1", "linf", "l2:red"], 2, 7),  # and ‖Pm‖₂, and two curvatures
    ],
)
@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize("shares", ["pilot", "fixed"])
def test_the_shares_add_up_to_that_of_the_look(threats, order, bounds, two_sided, shares):
    balls, voters = tuple(resolve(threats, (3, 2, 2))), Voters.of([0.5, 0.5], None, ["member0", "mixture"])
    schedule = Schedule((50, 100), (0.25, 0.75))
    method = Method((Gaussian(SIGMA),), voters, 0.01, order, "adaptive", two_sided, shares, schedule, balls)
    rates, samples = np.array([[1, 0.9], [0.9, 1]]), np.array([[50, 100], [100, 50]])
    spent = divide(method, rates, samples, classes=3)
    total = spent.miss + spent.rival + bounds * spent.moment + 2 * spent.member
    assert total == pytest.approx(np.array([[0.0025, 0.0075], [0.0075, 0.0025]]))
    checked = allowed(Summary(np.arange(2), 0 * samples, rates, samples[..., None] * [1, 0, 0]), method)
    for name, values in vars(spent).items():
        assert getattr(checked, name) == pytest.approx(values)
