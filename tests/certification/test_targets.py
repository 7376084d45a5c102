"""Stopping early at every order: coverage where a radius equals its target, and who stops when."""

import numpy as np
import pytest
import torch
from scipy import stats

import certens
from benchmarks.coverage import DIMENSION, SHAPES, SIGMA, THREATS, Voter, too_many, true_radius
from certens.errors import InputError
from certens.maths import deciding
from certens.maths.bounds import bounds
from certens.maths.gaussian import curvature, estimators
from certens.maths.stopping import Schedule
from tests.certification.test_coverage import ALPHA, covered, shares
from tests.certification.test_noises import Rule, beyond


def at_the_target(name, threat, copies, n, **settings):
    return shares(
        name, copies, [threat], n=n, radii={threat: [true_radius(SHAPES[name], threat)]}, **settings
    )


def leave_alpha_unshared(monkeypatch):
    monkeypatch.setattr(Schedule, "share", lambda self, samples: np.ones(np.shape(samples)))


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(("order", "copies"), [(0, 500), (1, 200), (2, 150)])
def test_stopping_is_covered_until_alpha_is_left_unshared(order, copies, two_sided, monkeypatch):
    def found():
        return at_the_target(
            "halfspace, axis", "l1" if order < 2 else "l2", copies, 3000, order=order, two_sided=two_sided
        )

    assert covered(found())
    leave_alpha_unshared(monkeypatch)
    assert not covered(found())


def test_the_rivals_bound_is_covered_until_alpha_is_left_unshared(monkeypatch):
    def found():
        return at_the_target("top class under half", "l2", 400, 3000, shares="fixed")

    assert covered(found())
    leave_alpha_unshared(monkeypatch)
    assert not covered(found())


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize("order", [1, 2])
def test_the_moments_are_covered_until_their_bounds_take_the_final_n(order, two_sided, monkeypatch):
    # The slab −1.8 < s < 1.2, which is the worst case for its own gradient and second moment.
    shape, threat, n, copies = SHAPES["slab, axis"], "l2:mask", 20_000, 40
    truth, slope = true_radius(shape, threat), stats.norm.pdf(1.2) - stats.norm.pdf(1.8)
    second_moment = 1.2 * stats.norm.pdf(1.2) + 1.8 * stats.norm.pdf(1.8)

    honest, false = deciding.finished, set()

    def look(summary, method, *rest):
        """An input could have stopped at any look, so the bounds of all must hold together."""
        known = bounds(summary, method)
        wrong = (known.norm[:, 0] > slope) | (known.along[:, 0, 3] < slope)
        false.update(summary.index[wrong | (known.curvature[:, 0, 3] < second_moment)])
        return honest(summary, method, *rest)

    def failures():
        settings = {"n": n, "alpha": ALPHA, "seed": 0, "order": order, "two_sided": two_sided}
        model, x = Voter(shape.votes[0], shape.plane), torch.zeros(copies, DIMENSION)
        result = certens.certify(
            model, x, SIGMA, threats=[THREATS[threat]], radii={threat: [truth]}, **settings
        )
        return len(false.union(np.flatnonzero(result.radius[threat] > truth)))

    monkeypatch.setattr(deciding, "finished", look)
    assert not too_many(failures(), copies, ALPHA)
    first, second = estimators.adaptive, curvature.deviation
    monkeypatch.setattr(
        estimators, "adaptive", lambda found, d, _, *rest: first(found, d, np.array(n), *rest)
    )
    monkeypatch.setattr(curvature, "deviation", lambda q, _, *rest, **kind: second(q, n, *rest, **kind))
    assert too_many(failures(), copies, ALPHA)


@pytest.mark.parametrize(
    ("threat", "order"), [("l1", 1), ("l2:mask", 1), ("linf:mask", 1), ("l2:away", 1), ("l1", 2)]
)
def test_targets_that_only_the_gradient_reaches_are_certified_and_others_given_up(threat, order):
    settings = {"copies": 3, "threats": [threat], "n": 50_000, "order": order}
    name = "slab, axis" if threat == "l2:away" else "slab, diagonal"
    truth = true_radius(SHAPES[name], threat)
    fixed, zeroth = (np.median(shares(name, **settings | own)[threat]) for own in ({}, {"order": 0}))
    target = (zeroth + 2 * fixed) / 3
    assert target > 1.02 * zeroth
    assert (shares(name, **settings, radii={threat: [truth * target]})[threat] > target).all()


def test_a_hopeless_target_is_given_up_early_and_a_tolerance_is_kept():
    model, x = Rule(lambda x: (x.sum(1) / 4).abs() > 1.2), torch.zeros(5, 16)
    fixed = certens.certify(model, x, 1.0, seed=0)
    hopeless = certens.certify(model, x, 1.0, seed=0, radii={"l1": [4.0]})
    close = certens.certify(model, x, 1.0, seed=0, tolerance={"l1": 0.3})
    assert (hopeless.samples < 10_000).all() and hopeless.gradient is not None
    assert (close.samples < 50_000).all()
    assert (close.radius["l1"] > fixed.radius["l1"] - 0.3).all()


def test_a_member_runs_only_while_a_classifier_needs_it():
    members, rows = [beyond(3.0), beyond(1.06)], [0, 0]
    for j, member in enumerate(members):
        member.register_forward_pre_hook(lambda _, x, j=j: rows.__setitem__(j, rows[j] + len(x[0])))
    settings = {
        "radii": [1.0],
        "seed": 0,
        "form": "plain",
        "batch_size": 256,
        "weights": [0.9, 0.1],
        "order": 1,
    }
    result = certens.certify(members, torch.zeros(4, 1), 1.0, **settings)
    easy, hard = (int(each.samples.sum()) for each in result.members)
    assert hard > 20 * easy and all((each.radius["l2"] > 1).all() for each in result.members)
    assert rows[1] > hard > 5 * rows[0]
    alone = certens.certify(members[0], torch.zeros(4, 1), 1.0, **settings | {"weights": None})
    assert alone.counts.equal(result.members[0].counts)
    assert alone.gradient.allclose(result.members[0].gradient, atol=1e-5)


def test_a_target_adds_its_threat_and_chooses_the_order():
    x, settings = torch.zeros(1, 3, 2, 2), {"n": 1000, "threats": ["l2"], "seed": 0}
    assert certens.certify(beyond(2), x, 1.0, radii=[0.5, "l2=1"], **settings).gradient is None
    result = certens.certify(beyond(2), x, 1.0, radii={"l2:green": 0.5}, **settings)
    assert list(result.radius) == ["l2", "l2:green"] and result.gradient is not None
    eyes = certens.Threat("l1", mask=torch.eye(2).bool(), name="eyes")
    result = certens.certify(beyond(2), x, 1.0, radii={eyes: [0.5]}, tolerance={eyes: 1}, **settings)
    assert list(result.radius) == ["l2", "l1:eyes"] and result.radius["l1:eyes"] > 0.5
    with pytest.raises(InputError, match="Unknown threat"):
        certens.certify(beyond(2), x, 1.0, radii={"l2:eyes": [0.5]}, **settings)


@pytest.mark.parametrize("n", [1000, 100_000])
def test_a_unanimous_input_loses_almost_nothing_and_order_0_nothing(n):
    model, x = Rule(lambda x: x[:, 0] > 99, classes=10), torch.zeros(1, 4)
    cohen = stats.norm.ppf(0.001 ** (1 / n))
    assert float(certens.certify(model, x, 1.0, n=n, order=0).radius["l2"]) == pytest.approx(cohen, rel=1e-9)
    assert cohen > certens.certify(model, x, 1.0, n=n).radius["l2"] > 0.9985 * cohen


@pytest.mark.parametrize(("sigma", "target"), [(1.0, 3.19), ([1.0, 1.0, 1.01], 3.15)])
def test_the_mixture_keeps_a_target_that_its_smaller_share_of_alpha_just_reaches(sigma, target):
    members, x = [Rule(lambda x: x[:, 0] > 99, classes=3)] * 3, torch.zeros(1, 2)
    for settings in ({"order": 0, "two_sided": True}, {"radii": [target]}):
        result = certens.certify(members, x, sigma, n=10_000, seed=0, **settings)
        assert result.classifiers["mixture"].radius["l2"] > target


def test_a_unanimous_mixture_stops_with_its_members():
    members = [Rule(lambda x: x[:, 0] > 99, classes=3)] * 2
    result = certens.certify(members, torch.zeros(1, 2), 1.0, n=10_000, seed=0, radii=[3.0])
    assert result.classifiers["mixture"].samples == result.members[0].samples < 10_000
