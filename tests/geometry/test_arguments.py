"""Arguments that could be read as a larger certificate than they give."""

import math

import numpy as np
import pytest
from pytest import approx

from certens import geometry as g
from certens.errors import InputError

GAUSSIAN, UNIFORM = g.gaussian_smoothing_set(0.5, 3), g.uniform_smoothing_set(0.5, 3)
MADE_FROM = {
    "itself": lambda s: s,
    "negative": lambda s: -s,
    "half": lambda s: s * 0.5,
    "mean": lambda s: sum(s * 0.1 for _ in range(10)),
    "sum of one": lambda s: sum([s]),
    "minkowski": lambda s: g.minkowski_sum([0.3 * s, 0.7 * s]),
    "shifted": lambda s: [0.1, 0, 0] - s,
    "padded": lambda s: g.Ball(2, 0.01, 3) + s,
    "hull": lambda s: g.hull([GAUSSIAN, s]),
    "hull with its twin": lambda s: g.hull([g.Ball(2, 0.1, 3), s]),
}
MODES = {
    "uniform": lambda s: {"uniform_set": s},
    "class-wise": lambda s: {"class_sets": [s, s]},
    "dict": lambda s: {"difference_sets": {(0, 1): 2 * s - 2 * s}},
    "function": lambda s: {"difference_sets": lambda i, j: 2 * s - 2 * s},
}


@pytest.mark.parametrize("part", [np.triu, np.tril, np.asarray])
def test_one_triangle_of_constants_gives_a_linear_classifier_its_margin(part, rng):
    weight = rng.normal(size=(4, 3))
    constants = np.linalg.norm(weight[:, None] - weight, axis=2)
    for top in range(4):
        scores = rng.random(4) + np.eye(4)[top]
        margin = min((scores[top] - scores[k]) / constants[top, k] for k in range(4) if k != top)
        assert g.lipschitz_certificate(scores, part(constants), dimension=3).radius(2) == approx(margin)


def test_a_pair_takes_the_larger_of_two_constants():
    for constants in ([[0, 4], [1, 0]], [[0, 1], [4, 0]]):
        assert g.lipschitz_certificate([2, 0], constants, dimension=2).radius(2) == approx(0.5)


def test_a_missing_pair_is_refused_when_an_ensemble_comes_to_need_it():
    constants = [[0, 1, 1], [0, 0, 0], [0, 0, 0]]
    member = g.lipschitz_certificate([1, 0.9, 0], constants, dimension=2)
    with pytest.raises(InputError, match="no constant for classes 2 and 1"):
        g.ensemble_certificate([member, g.lipschitz_certificate([0, 1, 0], 1, dimension=2)])


@pytest.mark.parametrize("part", [np.triu, np.tril])
def test_the_propositions_read_one_triangle(part):
    scores, constants = [[[0.3, 0.7, 0], [0, 0.8, 0.2]]], part(np.ones((2, 3, 3)) * [[[1]], [[2]]])
    assert g.radius_gain_bound(scores, constants) == approx([1 / 2 - 0.4 / 2])
    assert g.promises_improvement(scores, part(np.ones((2, 3, 3)))).all()


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("make", MADE_FROM.values(), ids=MADE_FROM)
def test_sets_made_from_smoothing_take_probabilities_and_refuse_logits(make, mode):
    for smooth in (GAUSSIAN, UNIFORM):
        assert 0 < g.certificate([1, 0], **mode(make(smooth))).radius(2) < math.inf
        for logits in ([7, 0.5], [0.5, -0.2], np.log([0.6, 0.4])):
            with pytest.raises(InputError, match="not logits"):
                g.certificate(logits, **mode(make(smooth)))


def test_scores_and_their_smoothing_set_scale_together():
    expected = 0.6 * 0.5 * math.sqrt(math.pi / 2)
    assert g.certificate([80, 20], uniform_set=100 * GAUSSIAN).radius(2) == approx(expected)
    assert g.certificate([1.6, 0.4], uniform_set=GAUSSIAN + GAUSSIAN).radius(2) == approx(expected)
    pairs = {(1, 0): GAUSSIAN - GAUSSIAN}
    assert g.certificate([0.8, 0.2], difference_sets=pairs).radius(2) == approx(expected)
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        g.certificate([1.6, 0.4], difference_sets=pairs)


def test_only_the_score_with_a_smoothing_set_is_bounded():
    plain = g.Polytope([0, 0, 0])
    g.hull([plain, GAUSSIAN])
    assert g.certificate([1, -3], class_sets=[UNIFORM, plain]).radius(1) == approx(4)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({(1, 0): GAUSSIAN}, "twice as long"),
        ({(1, 0): 2 * GAUSSIAN, (2, 0): 2 * GAUSSIAN}, r"key \(2, 0\)"),
        (g.head_differences(np.eye(5, 2), 1, 3), r"shape \(5, 2\)"),
    ],
)
def test_difference_sets_of_other_scores_are_refused(sets, message):
    with pytest.raises(InputError, match=message):
        g.certificate([0.6, 0.4], difference_sets=sets)
