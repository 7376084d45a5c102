import itertools

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import optimize, sparse, stats

from certens import geometry as g
from certens.errors import InputError

SETTINGS = {"sigma": 0.5, "alpha": 0.001}


def gap(scores):
    return np.diff(np.sort(scores)[..., -2:])[..., 0]


def best_gap_by_linprog(scores):
    """One linear program for each top class, solved side by side: max t with every lead ≥ t."""
    members, classes = scores.shape
    behind = [(np.delete(scores, top, 1) - scores[:, [top]]).T for top in range(classes)]
    result = optimize.linprog(
        ([0] * members + [-1]) * classes,
        sparse.block_diag([np.column_stack([each, np.ones(classes - 1)]) for each in behind]),
        np.zeros(classes * (classes - 1)),
        sparse.block_diag([np.array([[1] * members + [0]])] * classes),
        np.ones(classes),
        bounds=([(0, None)] * members + [(None, None)]) * classes,
    )
    return result.x[members :: members + 1].max()


def radii_by_scipy(counts, labels, weights):
    hits, trials = weights @ counts[np.arange(len(counts)), :, labels].T, counts[:, 0].sum(1)
    low = stats.beta.ppf(0.001, np.maximum(hits, 1), trials - hits + 1)
    return 0.5 * stats.norm.ppf(np.maximum(low, 0.5))


def merit(radii, radius):
    return radii.mean(-1) if radius is None else ((radii > 0) & (radii >= radius)).mean(-1)


@pytest.mark.parametrize(
    ("inputs", "members", "classes"),
    [(5, 1, 3), (20, 2, 2), (40, 3, 4), (30, 5, 10), (10, 12, 5), (5, 3, 40)],
)
def test_best_weights_reach_the_gap_of_a_linear_program(inputs, members, classes, rng):
    smooth = rng.dirichlet(np.ones(classes), (inputs, members))
    with_ties, twins = rng.multinomial(7, smooth) / 7, smooth[:, np.arange(members) // 2]
    scores = np.concatenate([smooth, with_ties, twins, 100 * np.log(smooth)])
    weights = g.best_weights(scores).numpy()
    assert weights.min() >= 0 and np.allclose(weights.sum(1), 1)
    expected = [best_gap_by_linprog(each) for each in scores]
    assert gap(np.einsum("im,imc->ic", weights, scores)) == approx(expected, abs=1e-9)


@pytest.mark.parametrize("distance", [1e-7, 1e-9, 1e-11])
def test_near_copies_of_the_members_move_the_best_gap_by_no_more_than_their_distance(distance, rng):
    scores = rng.dirichlet(np.ones(10), (1000, 3))
    doubled = np.concatenate([scores, scores + rng.uniform(-distance, distance, scores.shape)], 1)
    before, after = (gap(np.einsum("im,imc->ic", g.best_weights(s).numpy(), s)) for s in (scores, doubled))
    assert np.all((before - 1e-10 <= after) & (after <= before + 2 * distance + 1e-10))


def test_rational_arithmetic_alone_reaches_the_gap_of_a_linear_program(rng, monkeypatch):
    monkeypatch.setattr("certens.geometry.games._PROOF", -1)  # no floating-point proof is good enough
    scores = rng.multinomial(9, np.full(5, 0.2), (30, 4)) / 9
    reached = gap(np.einsum("im,imc->ic", g.best_weights(scores).numpy(), scores))
    assert reached == approx([best_gap_by_linprog(each) for each in scores], abs=1e-12)


def test_the_best_top_class_may_be_no_members_choice_among_1000_classes():
    scores = torch.zeros(1, 6, 1000)
    scores[0, range(6), range(6)], scores[0, :, 999] = 0.55, 0.45
    weights = g.best_weights(scores.requires_grad_())
    assert weights.dtype == torch.float64 and weights.numpy() == approx(np.full((1, 6), 1 / 6))


def test_rivals_outside_every_members_leaders_still_count():
    scores = np.zeros((1, 6, 100))
    scores[0, :, 0], scores[0, :, 1] = 10, np.linspace(3.9, 3.4, 6)
    for member in range(6):
        scores[0, member, 2 + 4 * member : 6 + 4 * member] = 5
    assert gap(g.best_weights(scores).numpy() @ scores[0]) == approx(best_gap_by_linprog(scores[0, :, :27]))


def test_best_weights_of_nothing_and_of_level_scores_are_well_formed():
    assert g.best_weights(np.empty((0, 3, 4))).shape == (0, 3)
    assert g.best_weights(np.full((1, 3, 4), 0.25)).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("radius", [None, 0, 0.3])
@pytest.mark.parametrize(("members", "steps"), [(2, 400), (3, 40)])
def test_chosen_weights_are_as_good_as_any_on_a_grid(members, steps, radius, rng):
    shares = rng.dirichlet([2.5, 0.5, 0.5], (80, members))
    counts, labels = rng.multinomial(rng.choice([300, 5000], (80, 1)), shares), np.zeros(80, dtype=int)
    grid = np.array([w for w in itertools.product(range(steps + 1), repeat=members - 1) if sum(w) <= steps])
    grid = np.column_stack([grid, steps - grid.sum(1)]) / steps
    weights = g.choose_weights(torch.from_numpy(counts), labels, radius=radius, **SETTINGS)
    radii = radii_by_scipy(counts, labels, weights)
    assert weights.min() >= 0 and weights.sum() == approx(1)
    assert g.mixture_radii(counts, labels, weights, **SETTINGS) == approx(radii, abs=1e-9)
    assert merit(radii, radius) >= merit(radii_by_scipy(counts, labels, grid), radius).max() - 1e-6


def test_chosen_weights_find_the_narrow_mix_that_certifies_two_specialists_inputs():
    counts = np.zeros((2, 3, 1000), dtype=int)
    counts[:, :, 7] = [[100_000, 30_000, 0], [0, 73_000, 0]]
    counts[:, :, 0] = 100_000 - counts[:, :, 7]
    weights = g.choose_weights(counts, [7, 7], radius=0, **SETTINGS)
    assert (radii_by_scipy(counts, [7, 7], weights) > 0).all()


@pytest.mark.parametrize("radius", [None, 0.2, 50])
def test_chosen_weights_are_never_worse_than_uniform_or_one_member(radius, rng):
    counts, labels = rng.multinomial(1000, rng.dirichlet([1, 0.2, 0.2], (200, 7))), rng.integers(2, size=200)
    weights = g.choose_weights(counts, labels, radius=radius, **SETTINGS)
    values = merit(radii_by_scipy(counts, labels, np.array([weights, np.full(7, 1 / 7), *np.eye(7)])), radius)
    assert values[0] == values.max()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": np.full((2, 2, 3), 0.5)}, "integer counts"),
        ({"counts": np.zeros((2, 2, 3), dtype=int)}, "a sample or more"),
        ({"labels": [0]}, "one label for each"),
        ({"labels": [0, 3]}, "from 0 to 2"),
        ({"alpha": 1}, "between 0 and 1"),
        ({"sigma": 0}, "above 0"),
        ({"radius": -1}, "at least 0"),
    ],
)
def test_bad_counts_and_settings_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        g.choose_weights(**{"counts": np.ones((2, 2, 3), dtype=int), "labels": [0, 1], **SETTINGS, **change})
