"""The regime by sets of members under different noises, against the geometry of the sets themselves."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch

import certens
from certens import geometry
from certens.errors import InputError
from certens.maths.noises import Gaussian, Split, Uniform
from certens.maths.regimes import Gaps, gaps
from certens.maths.set_regimes import by_sets
from certens.maths.shapes import Shapes


def uneven(*deviations):
    return Gaussian(max(deviations), deviations)


FAMILIES = {
    "round": [Gaussian(0.25), Gaussian(0.3), Gaussian(0.35)],
    "two ellipsoids": [uneven(0.25, 0.3, 0.25), uneven(0.3, 0.25, 0.27)],
    "ball and diamonds": [Gaussian(0.25), Uniform(0.3), Split(0.28)],
    "ellipsoid and diamond": [Uniform(0.3), uneven(0.25, 0.3, 0.22)],
    "three ellipsoids": [uneven(0.3, 0.25, 0.25), uneven(0.25, 0.32, 0.25), uneven(0.25, 0.25, 0.28)],
    "four in a plane": [uneven(0.3, 0.25, 0.25), Gaussian(0.25), uneven(0.2, 0.3, 0.3), Gaussian(0.3)],
    "three shapes": [uneven(0.3, 0.25, 0.25), Gaussian(0.25), Uniform(0.3)],
}


def gradients(noise, dimension=3):
    if isinstance(noise, Gaussian):
        return geometry.gaussian_smoothing_set(np.broadcast_to(noise.constants or noise.sigma, dimension))
    return geometry.uniform_smoothing_set(math.sqrt(3) * noise.sigma, dimension)


def scores_of(count, members, seed=0):
    """Members that often share their top class and differ in the runner-up, and sometimes disagree."""
    generator = np.random.default_rng(seed)
    scores = generator.dirichlet([0.3] * 3, (count, members)) * generator.uniform(
        0.35, 0.45, (count, members, 1)
    )
    scores = np.concatenate([1 - scores.sum(-1, keepdims=True), scores], -1)
    scores[::3] = generator.dirichlet([2] * 4, (len(scores[::3]), members))
    return scores


def exactly(values):
    return Gaps(values, values, values)


def regimes(noises, weights, scores, dimension=3):
    return by_sets(
        Shapes(noises, weights, dimension), exactly(gaps(weights @ scores)), exactly(gaps(scores))
    )[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_regime_is_that_of_the_certificates_as_sets(family):
    noises = FAMILIES[family]
    weights = np.arange(2, 2 + len(noises)) / np.arange(2, 2 + len(noises)).sum()
    scores = scores_of(600, len(noises))
    found, sets = regimes(noises, weights, scores), [gradients(noise) for noise in noises]
    assert len(set(found) - {"undecided"}) >= 3
    assert (found == "undecided").mean() <= (0.1 if family == "three shapes" else 0.002)
    proved = Counter()
    for label in set(found) - {"undecided"}:
        for own in scores[found == label][:4]:
            members = [geometry.certificate(p, uniform_set=s) for p, s in zip(own, sets, strict=True)]
            proved[label, geometry.regime_by_sets(members, weights)] += 1
    assert all(truth in (label, "undecided") for label, truth in proved)
    assert sum(count for (label, truth), count in proved.items() if label == truth) >= 10


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bounds_hold_the_extremes_over_a_fine_grid_of_directions(family):
    noises = FAMILIES[family]
    weights = np.full(len(noises), 1 / len(noises))
    grid = np.array([(i, j, 300 - i - j) for i in range(301) for j in range(301 - i)], float)
    norms = np.stack([2 * gradients(noise).support(grid) for noise in noises], 1)
    member_gaps = np.random.default_rng(0).uniform(0.7, 1, (20, len(noises)))
    reaches = member_gaps[:, None] / norms
    inside, outside = (norms @ weights * reaches.min(-1)).max(1), (norms @ weights * reaches.max(-1)).min(1)
    shapes = Shapes(noises, weights, 3)
    for (low, high), truth in (
        (shapes.most_inside(member_gaps), inside),
        (shapes.least_outside(member_gaps), outside),
    ):
        assert (low <= truth + 2e-3).all() and (truth - 2e-3 <= high).all()
        assert family == "three shapes" or (high - low).max() < 1e-3
    assert (shapes.most_inside(member_gaps)[1] >= inside - 1e-9).all()
    assert (shapes.least_outside(member_gaps)[0] <= outside + 1e-9).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_confirmed_regime_is_that_of_every_corner_of_the_intervals(family):
    noises = FAMILIES[family]
    weights = np.full(len(noises), 1 / len(noises))
    shapes, scores = Shapes(noises, weights, 3), scores_of(100, len(noises))
    own, members = (Gaps(g, (g - 0.01).clip(0), g + 0.01) for g in (gaps(weights @ scores), gaps(scores)))
    found, confirmed = by_sets(shapes, own, members)
    assert 0.1 < confirmed.mean() < 0.95
    for corner in itertools.product([False, True], repeat=len(noises)):
        for gap in (own.low, own.high):
            moved, _ = by_sets(shapes, exactly(gap), exactly(np.where(corner, members.high, members.low)))
            assert (moved == found)[confirmed].all()


@pytest.mark.parametrize("family", ["round", "three ellipsoids", "three shapes"])
def test_a_tie_certifies_only_the_input(family):
    tied = [[0.5, 0.5, 0, 0], [0.5, 0, 0.5, 0], [0.5, 0, 0, 0.5]]
    cancelling = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]
    found = regimes(FAMILIES[family], np.full(3, 1 / 3), np.array([tied, cancelling, tied[:1] * 3]))
    assert found.tolist() == ["improvement", "reduction", "inconclusive"]


def test_deviations_by_channel_give_a_large_image_the_regimes_of_one_pixel():
    pixel, weights, scores = FAMILIES["three ellipsoids"], np.full(3, 1 / 3), scores_of(300, 3)
    image = [uneven(*np.repeat(noise.constants, 224 * 224).tolist()) for noise in pixel]
    assert (regimes(image, weights, scores, 3 * 224 * 224) == regimes(pixel, weights, scores)).all()


class Votes(torch.nn.Module):
    """Class 0 with probability Φ(margin/σ), and else the `rival`."""

    def __init__(self, margin, rival):
        super().__init__()
        self.margin, self.rival = margin, rival

    def forward(self, x):
        return torch.nn.functional.one_hot((x[:, 0] > self.margin) * self.rival, 3).float()


def test_a_result_has_the_regime_by_sets_where_the_gaps_would_say_another():
    # Both have the gap 0.68, and the mixture 0.76. But the second certifies four times as far.
    result = certens.certify(
        [Votes(0.1, 1), Votes(0.4, 2)], torch.zeros(1, 2), sigma=[0.1, 0.4], n=20_000, seed=0
    )
    found = result.diagnosis["mixture"]
    assert found.gap[0] > found.best_member_gap[0] + 0.05
    assert (found.regime[0], found.confirmed[0]) == ("inconclusive", True)

    shapes = [torch.tensor([0.1, 0.1]), torch.tensor([0.1, 0.4])]
    result = certens.certify(
        [Votes(0.1, 1), Votes(0.1, 2)], torch.zeros(1, 2), sigma=shapes, n=20_000, seed=0
    )
    assert (result.regime["mixture"][0], result.diagnosis["mixture"].confirmed[0]) == ("incomparable", True)
    assert geometry.agreement(result).tolist() == ["same_top"]
    for by_gaps in (geometry.regimes, geometry.best_weights, geometry.gap_gain_bound):
        with pytest.raises(InputError, match="different noises"):
            by_gaps(result)


@pytest.mark.parametrize(
    "noise", [{"noise": "uniform", "sigma": 0.2}, {"sigma": torch.tensor([0.1, 0.2])}, {"sigma": [0.1, 0.2]}]
)
def test_what_needs_one_gaussian_sigma_refuses_any_other_noise(noise):
    given = torch.zeros(1, 2), torch.zeros(1, dtype=torch.long)
    gradient = {} if "noise" in noise else {"keep_gradients": True}
    result = certens.certify([Votes(0.3, 1), Votes(0.3, 2)], given, n=200, **noise, **gradient)
    for function in (geometry.choose_weights, geometry.mixture_radii, geometry.estimated_region):
        with pytest.raises(InputError, match="needs Gaussian noise, with one sigma"):
            function(result)
