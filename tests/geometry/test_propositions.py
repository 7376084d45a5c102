import numpy as np
import pytest
from pytest import approx

from certens import geometry as g
from certens.errors import InputError

SHARES = np.column_stack([np.linspace(0, 1, 1001), np.linspace(1, 0, 1001)])


def gap(scores):
    return np.diff(np.sort(scores)[..., -2:])[..., 0]


def radii_on_a_grid(scores, constants):
    """The radius of two members that share class 0 as their top, at each of SHARES (Equation 24)."""
    constants = np.maximum(constants, constants.transpose(0, 2, 1))
    return ((SHARES @ (scores[..., :1] - scores[..., 1:])) / (SHARES @ constants[:, 1:, 0])).min(-1)


def agreeing(rng, inputs, classes):
    scores = rng.dirichlet([3] + [1] * (classes - 1), (inputs, 2))
    return scores[(scores.argmax(2) == 0).all(1)]


@pytest.mark.parametrize(("members", "classes"), [(2, 2), (2, 3), (4, 4), (5, 10)])
def test_proposition_3_bounds_the_gain_of_the_best_weights(members, classes, rng):
    scores = rng.dirichlet(np.full(classes, 0.4), (2000, members))
    best = gap(np.einsum("im,imc->ic", g.best_weights(scores).numpy(), scores))
    assert np.all(best - gap(scores).max(1) <= g.gap_gain_bound(scores) + 1e-12)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("best", [0, 0.3, 1])
def test_proposition_3_is_attained_by_members_with_a_runner_up_each(best, classes):
    scores = np.column_stack([np.eye(classes - 1) * (1 - best) / 2, np.full(classes - 1, (1 + best) / 2)])
    assert gap(scores) == approx(best)
    assert gap(scores.mean(0)) == approx(g.gap_ceiling(best, classes))
    assert gap(g.best_weights(scores[None]).numpy() @ scores) == approx(best + g.gap_gain_bound(scores[None]))


@pytest.mark.parametrize(("members", "classes"), [(1, 3), (2, 2), (2, 6), (5, 4)])
def test_proposition_4_finds_a_tie_exactly_where_one_exists(members, classes, rng):
    smooth = rng.dirichlet(np.ones(classes), (1000, members))
    scores = np.concatenate([smooth, rng.multinomial(6, smooth) / 6])
    weights = g.zero_gap_weights(scores)
    exists = (np.ptp(scores.argmax(2), axis=1) > 0) | (gap(scores) == 0).any(1)
    assert np.isnan(weights[~exists]).all()
    assert weights[exists].min() >= 0 and np.allclose(weights[exists].sum(1), 1)
    assert gap(np.einsum("im,imc->ic", weights[exists], scores[exists])).max() < 1e-15


def test_proposition_5_and_theorem_4_hold_for_all_weights(rng):
    scores = rng.dirichlet([3, 2, 1], (400, 2))
    on_grid, own = gap(SHARES @ scores), gap(scores)
    falls, rises = on_grid.min(1) < own.min(1) - 1e-12, on_grid.max(1) > own.max(1) + 1e-12
    safe, level = g.rules_out_reduction(scores), g.always_inconclusive(scores)
    assert (safe == ~falls).all() and 0 < level.sum() < safe.sum()
    assert not (level & (falls | rises)).any()


def test_proposition_7_bounds_the_gain_in_radius(rng):
    for spread in (0, 0.2, 5):
        scores, constants = (
            agreeing(rng, 600, 4),
            rng.uniform(1, 2, (2, 1, 1)) + spread * rng.random((2, 4, 4)),
        )
        radii = radii_on_a_grid(scores, constants)
        gain = radii.max(1) - radii[:, [0, -1]].max(1)
        assert gain.max() > 0 and np.all(gain <= g.radius_gain_bound(scores, constants) + 1e-12)


def test_proposition_7_takes_the_larger_constant_and_is_silent_on_disagreement():
    scores = [[[0.7, 0.3, 0], [0.8, 0, 0.2]], [[0.7, 0.3, 0], [0.3, 0.7, 0]]]
    assert g.radius_gain_bound(scores, [1, 2]) == approx([1 / 2 - 0.4 / 2, np.inf])


def test_proposition_8_keeps_its_promise(rng):
    for spread in (0, 0.3, 3):
        scores, constants = agreeing(rng, 600, 4), 1 + spread * rng.random((2, 4, 4))
        promised = scores[g.promises_improvement(scores, constants)]
        radii = radii_on_a_grid(promised, constants)
        assert len(promised) > 10 and np.all(radii.max(1) > radii[:, [0, -1]].max(1))


def test_with_one_constant_proposition_8_misses_no_improvement_among_agreeing_members(rng):
    scores = agreeing(rng, 600, 4)
    best = gap(np.einsum("im,imc->ic", g.best_weights(scores).numpy(), scores))
    assert (g.promises_improvement(scores) == (best > gap(scores).max(1) + 1e-12)).all()


def test_a_proposition_outside_its_assumptions_is_refused():
    with pytest.raises(InputError, match="softmax"):
        g.gap_gain_bound([[[3.0, 1.0]]])
    with pytest.raises(InputError, match="two members"):
        g.radius_gain_bound(np.full((1, 3, 2), 0.5), 1)
    with pytest.raises(InputError, match="above 0"):
        g.promises_improvement(np.full((1, 2, 2), 0.5), 0)
