import itertools

import numpy as np
import pytest
import torch

from certens.certification.job import Job
from certens.maths.checking import radii
from certens.maths.proofs import Certificates, March
from certens.settings import Settings

L1 = 1  # the index of its ball
ODD = [np.nan, np.inf, -np.inf, -1.0, 0.0, 1e-320, 1e-30, 1e30, 1e99, 1e308, -1e308]


class Curved(torch.nn.Module):
    def forward(self, x):
        x = x.flatten(1)
        return torch.stack([1.5 + 0 * x[:, 0], x.sum(1) / 12**0.5 + 0.1 * x[:, 0] ** 2, x[:, 5] - 1], 1)


def proven_radii(summary, method, witnesses, marches):
    return radii.proven_radii(summary, method, Certificates(None, None, None, witnesses, marches))


def solved(shifts, **settings):
    inputs = torch.tensor(shifts)[:, None, None, None] * torch.ones(3, 2, 2) / 12**0.5
    threats = ["l2", "l1", "linf", "l2:red", "l1:red", "linf:red"]
    job = Job([Curved()], inputs, Settings(sigma=1.0, seed=0, threats=threats, **{"n": 20_000} | settings))
    job.prepare(len(inputs))
    (outcome,) = job.outcomes(lambda indices: inputs, range(len(inputs)))
    return outcome.summary, job.method, outcome.certificates


@pytest.fixture(scope="module")
def second():
    return solved([0.5], order=2)


@pytest.fixture(scope="module")
def first():
    return solved([0.5, -2.0])


def with_march(second, distance, steps):
    summary, method, found = second
    return proven_radii(summary, method, found.witnesses, {(0, 0, L1): March(distance, steps)})[0, 0, L1]


@pytest.mark.parametrize(
    "settings",
    [
        {"order": 0},
        {},
        {"estimator": "subgaussian"},
        {"two_sided": True},
        {"n": 50},
        {"order": 2, "two_sided": True},
    ],
    ids=str,
)
def test_every_solved_radius_is_proven_and_no_more(settings):
    count = 8 if settings.get("order") == 2 else 40
    summary, method, found = solved(np.linspace(-5, 2.5, count).tolist(), **{"n": 4000} | settings)
    proven = proven_radii(summary, method, found.witnesses, found.marches)
    assert (found.radius <= proven).all()
    assert found.radius == pytest.approx(proven, rel=1e-12, abs=1e-13)
    assert bool(found.marches) == (method.order == 2)


def test_a_witness_proves_no_distance_beyond_its_own(first):
    summary, method, found = first
    bare = proven_radii(summary, method, found.witnesses * np.nan, {})
    assert np.isfinite(found.witnesses[..., 1]).any() and np.isfinite(found.witnesses[..., 3]).any()
    assert (proven_radii(summary, method, found.witnesses * [1.001, 1, 1, 1, 1, 1], {}) == bare).all()
    assert found.radius[0, 0, L1] > 1.1 * bare[0, 0, L1]


def test_no_odd_entry_lets_a_first_order_witness_prove_more(first):
    summary, method, found = first
    for columns, value in itertools.product([[0], [1], [2], [1, 2], [3], [4], [5], [3, 5], [3, 4, 5]], ODD):
        forged = found.witnesses * [1.05, 1, 1, 1, 1, 1]
        forged[..., columns] = value
        assert (proven_radii(summary, method, forged, {}) <= found.radius * (1 + 1e-12)).all()


def test_a_march_with_a_gap_or_a_longer_claim_proves_nothing(second):
    march = second[2].marches[0, 0, L1]
    assert with_march(second, march.distance, march.steps) == march.distance
    without = with_march(second, 0.0, march.steps)
    assert without < march.distance
    for steps in (march.steps[1:], np.delete(march.steps, 1, 0), march.steps[::-1], march.steps[-1:]):
        assert with_march(second, march.distance, steps) == without
    assert with_march(second, march.distance * 1.02, march.steps) == without


def test_no_odd_entry_lets_a_march_prove_more(second):
    march = second[2].marches[0, 0, L1]
    for value in ODD:
        assert with_march(second, value, march.steps) < march.distance
        for columns in ([0], [1], [2], [3], [4], [1, 2, 3, 4]):
            forged = march.steps.copy()
            forged[:, columns] = value
            assert with_march(second, march.distance * 1.05, forged) < march.distance
    for malformed in (np.array([]), march.steps[0], march.steps[:, :4]):
        assert with_march(second, march.distance, malformed) < march.distance


def test_steps_that_prove_nothing_cannot_creep_outwards(second):
    summary, method, found = second
    start = proven_radii(summary, method, found.witnesses, {})[0, 0, 3]
    steps = np.zeros((2000, 5))
    steps[:, 0] = start + 9e-13 * np.arange(2000)
    assert (
        proven_radii(summary, method, found.witnesses, {(0, 0, 3): March(start + 1e-9, steps)})[0, 0, 3]
        == start
    )
