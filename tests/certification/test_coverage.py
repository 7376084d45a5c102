"""False certificates stay under a large α, and no longer do when a bound is broken."""

import numpy as np
import pytest
import torch

import certens
from benchmarks.coverage import (
    CURVED,
    DIMENSION,
    SHAPES,
    SIGMA,
    THREATS,
    Voter,
    false_certificates,
    too_many,
    trial,
    true_radius,
)
from certens.certification.job import Job
from certens.maths import binomial, summarising
from certens.maths.bounds import bounds
from certens.maths.gaussian import curvature, estimators
from certens.settings import Settings

ALPHA = 0.2
ESTIMATORS = ("adaptive", "subgaussian")


def shares(name, copies, threats=tuple(THREATS), n=1000, **settings):
    return trial(name, copies, threats, n=n, alpha=ALPHA, seed=0, **settings)


def covered(found):
    return not too_many(false_certificates(found), len(next(iter(found.values()))), ALPHA)


def scale(monkeypatch, module, name, factor):
    honest = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **keywords: factor * honest(*args, **keywords))


def overspend(monkeypatch, factor):
    honest = binomial.upper_bound
    monkeypatch.setattr(binomial, "upper_bound", lambda k, n, alpha: honest(k, n, factor * alpha))


def break_gradient_bounds(monkeypatch, estimator):
    """Take each end of an interval for the other."""
    if estimator == "adaptive":
        scale(monkeypatch, estimators, "deviation", -1)
        return
    honest = estimators.subgaussian

    def mirrored(statistics, *rest):
        found, (_, _, peak, total) = honest(statistics, *rest), np.moveaxis(statistics, -1, 0)
        low = [np.maximum(2 * total - found.l1_upper, 0), np.maximum(2 * peak - found.linf_upper, 0)]
        return estimators.NormBounds(found.l2_upper, found.l2_lower, *low)

    monkeypatch.setattr(estimators, "subgaussian", mirrored)


def test_the_true_radii_match_closed_forms():
    diagonal = {"l2": 1, "l1": 2, "linf": 0.5, "l2:mask": 2**0.5, "l1:mask": 2, "linf:mask": 1}
    for threat, distance in diagonal.items():
        assert true_radius(SHAPES["halfspace, diagonal"], threat) == pytest.approx(SIGMA * distance, rel=1e-4)
    assert true_radius(SHAPES["outside of a band"], "l1") == pytest.approx(SIGMA * 0.291, abs=3e-4)
    assert true_radius(SHAPES["top class under half"], "l2") == pytest.approx(SIGMA * 0.35)


@pytest.mark.parametrize("name", SHAPES)
def test_each_closed_form_describes_its_classifier(name):
    shape, place = SHAPES[name], np.array([0.3, 0.4])
    noise = torch.randn(100_000, DIMENSION, generator=torch.Generator().manual_seed(0))
    noisy = SIGMA * (noise + torch.from_numpy(place @ shape.plane).float())
    votes = torch.stack([Voter(vote, shape.plane)(noisy) for vote in shape.votes]).mean((0, 1))
    assert float(votes[0] - votes[1:].max()) == pytest.approx(shape.lead(*place), abs=0.012)


@pytest.mark.parametrize(("name", "factor"), [("halfspace, axis", 3), ("mixture", 6)])  # its votes get half
def test_order_0_is_covered_until_it_overspends(name, factor, monkeypatch):
    assert covered(shares(name, 1000, ["l2"], order=0))
    overspend(monkeypatch, factor)
    assert not covered(shares(name, 1000, ["l2"], order=0))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("name", list(SHAPES)[:-1])
def test_all_first_order_radii_are_covered_together(name, estimator):
    found = shares(name, 300, estimator=estimator)
    assert covered(found)
    assert np.median(found["l2"]) > 0.35


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("threat", [threat for threat in THREATS if threat != "l2:away"])  # which has no end
def test_each_threat_is_covered_until_its_gradient_bound_is_broken(threat, estimator, monkeypatch):
    def found():
        return shares("halfspace, diagonal", 150, [threat], estimator=estimator)

    assert covered(found())
    break_gradient_bounds(monkeypatch, estimator)
    assert not covered(found())


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("name", ["slab, axis", "box", "outside of a ball", "mixture"])
def test_a_broken_gradient_bound_shows_on_every_kind_of_classifier(name, estimator, monkeypatch):
    break_gradient_bounds(monkeypatch, estimator)
    assert not covered(shares(name, 100, estimator=estimator))


def test_a_ray_that_climbs_is_covered_until_its_bound_is_broken(monkeypatch):
    def found():
        return shares("slab, axis", 100, ["l2:away"], n=10_000)

    honest = found()
    assert covered(honest)
    nearest, away = (true_radius(SHAPES["slab, axis"], threat) for threat in ("l2", "l2:away"))
    assert np.median(honest["l2:away"]) * away > 1.3 * nearest
    scale(monkeypatch, estimators, "deviation", -1)
    assert not covered(found())


def test_rays_are_not_covered_when_they_lose_their_sign(monkeypatch):
    def found():
        return shares("halfspace, axis", 50, ["l2:towards", "l2:away"])

    assert covered(found())
    honest = summarising._statistics
    monkeypatch.setattr(
        summarising, "_statistics", lambda space, halves: honest(space, [-mean for mean in halves])
    )
    assert not covered(found())


def test_first_order_is_not_covered_when_the_miss_bound_overspends(monkeypatch):
    overspend(monkeypatch, 3.75)  # from half of α
    assert not covered(shares("halfspace, axis", 300))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_gradient_intervals_are_covered_until_they_have_no_width(estimator, monkeypatch):
    shape = SHAPES["box"]
    slopes = [(shape.lead(*step) - shape.lead(*-step)) / 4e-5 for step in 1e-5 * np.eye(2)]
    gradient, model = slopes @ shape.plane / SIGMA, Voter(shape.votes[0], shape.plane)

    def failures():
        settings = {"n": 1000, "alpha": ALPHA, "seed": 0, "estimator": estimator}
        intervals = certens.certify(model, torch.zeros(200, DIMENSION), SIGMA, **settings).gradient_norm
        outside = False
        for name, order in {"l1": 1, "l2": 2, "linf": np.inf}.items():
            (low, high), truth = intervals[name].numpy().T, np.linalg.norm(gradient, order)
            outside |= (truth < low) | (truth > high)
        return outside.sum()

    assert not too_many(failures(), 200, ALPHA)
    scale(monkeypatch, estimators, "deviation", 0)
    monkeypatch.setattr(estimators, "SUBGAUSSIAN_PARAMETER", 0)
    assert too_many(failures(), 200, ALPHA)


@pytest.mark.parametrize("order", [0, 1])
def test_the_two_sided_radius_is_covered_until_it_overspends(order, monkeypatch):
    def found():
        return shares("top class under half", 300, order=order, two_sided=True)

    honest = found()
    assert covered(honest)
    assert np.median(honest["l2"]) > 0.7
    overspend(monkeypatch, 6)
    assert not covered(found())


@pytest.mark.parametrize(
    "name", ["box", "slab, axis", "slab, diagonal", "outside of a band", "outside of a ball", "mixture"]
)
def test_all_second_order_radii_are_covered_together(name):
    assert covered(shares(name, 20, n=10_000, order=2))


@pytest.mark.parametrize(
    ("threat", "estimator"), [*((threat, "adaptive") for threat in CURVED), ("l1", "subgaussian")]
)
def test_order_2_is_covered_until_its_curvature_bound_is_broken(threat, estimator, monkeypatch):
    def found():
        return shares("slab, axis", 20, [threat], n=10_000, order=2, estimator=estimator)

    assert covered(found())
    scale(monkeypatch, curvature, "deviation", -8)
    assert not covered(found())


def test_order_2_on_one_coordinate_stays_true_and_never_scales_up_a_negative_curvature():
    model = Voter(lambda s, t: (s > 0.05) & (s < 1.6), np.array([[1.0], [0.0]]))
    threats, inputs = ["l1", certens.Threat("l2", basis=[[1.0]])], torch.zeros(3, 1)
    job = Job([model], inputs, Settings(sigma=SIGMA, n=500_000, n0=2000, seed=0, order=2, threats=threats))
    job.prepare(len(inputs))
    for outcome in job.outcomes(lambda indices: inputs, range(len(inputs))):
        radius, eta = outcome.certificates.radius / SIGMA, bounds(outcome.summary, job.method).curvature
        assert (radius <= 0.291).all()
        assert (radius[..., 3] > 0.26).all()  # first order gives about 0.24
        assert (eta[..., 3] < 0).all()
        assert (eta[..., 1] == 0).all()
