import numpy as np
import pytest
from pytest import approx

from certens import geometry as g
from certens.errors import InputError

ANGLES = np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def regime_on_a_grid(members, weights, directions=CIRCLE):
    """The regime from its definition, comparing how far each set reaches in many directions."""
    own = np.minimum(g.ensemble_certificate(members, weights).reach(directions), 1e9)
    each = np.minimum([member.reach(directions) for member in members], 1e9)
    union, intersection = own / each.max(0), own / each.min(0)
    sticks_out, misses = union.max() > 1 + 1e-8, intersection.min() < 1 - 1e-8
    if not sticks_out and not misses:
        return "inconclusive"
    if union.min() > 1 - 1e-8:
        return "improvement"
    return "reduction" if intersection.max() < 1 + 1e-8 else "incomparable"


def test_an_ensemble_of_linear_members_has_the_certificate_of_the_mean_classifier(rng, sphere):
    heads, scores, weights = rng.normal(size=(3, 5, 4)), rng.normal(size=(3, 5)), [0.2, 0.5, 0.3]
    members = [
        g.certificate(s, class_sets=g.linear_sets(head)) for s, head in zip(scores, heads, strict=True)
    ]
    mean = g.certificate(weights @ scores, class_sets=g.linear_sets(np.tensordot(weights, heads, 1)))
    directions = sphere(4)
    assert np.allclose(g.ensemble_certificate(members, weights).reach(directions), mean.reach(directions))


@pytest.mark.parametrize("kind", ["ball", "polytope", "mixed"])
def test_with_one_shared_set_the_regime_by_sets_is_the_regime_by_gaps(kind, rng):
    ball, polytope = g.gaussian_smoothing_set(0.5, 300), g.Polytope(rng.normal(size=(9, 300)))
    shared = {"ball": ball, "polytope": polytope, "mixed": ball + polytope}[kind]
    scores = rng.dirichlet([4, 2, 2], (60, 2))
    by_sets = [g.regime_by_sets([g.certificate(s, uniform_set=shared) for s in each]) for each in scores]
    assert by_sets == list(g.regimes(scores)) and len(set(by_sets)) == 3


def test_regimes_of_any_sets_in_the_plane_match_a_fine_grid(rng, random_set):
    seen = set()
    for trial in range(60):
        scores, base = rng.dirichlet([4, 2, 2], 2), [random_set(2, 1) for _ in range(3)]
        if trial % 4 == 1:  # different runners-up, which favours improvement
            scores = np.array([[0.6, 0.4, 0], [0.6, 0, 0.4]])
            base = [g.Ball(2, 1, 2) + 0.1 * each for each in base]
        sets = [[each + rng.choice([0.02, 1]) * random_set(2, 0) for each in base] for _ in scores]
        region = g.Ball(2, 0.3, 2) + rng.uniform(-0.1, 0.1, 2) if trial % 20 == 0 else None
        members = [g.certificate(s, class_sets=c, region=region) for s, c in zip(scores, sets, strict=True)]
        regime = g.regime_by_sets(members)
        assert regime == regime_on_a_grid(members, None)
        seen.add(regime)
    assert len(seen) == 4


def test_regimes_of_polyhedra_survive_a_turn_into_many_dimensions(rng):
    seen, turn = set(), np.linalg.qr(rng.normal(size=(40, 2)))[0].T
    triangle = np.array([[0, 1], [0.9, -0.5], [-0.9, -0.5]])
    for trial in range(40):
        scores, weights = rng.dirichlet([4, 2, 2], 2), rng.dirichlet([3, 3])
        heads = triangle + [0.3, 0][trial % 2] * rng.normal(size=(2, 3, 2))
        heads = heads * rng.uniform(0.5, 2, (2, 1, 1))
        flat, turned = (
            [g.certificate(s, class_sets=g.linear_sets(h)) for s, h in zip(scores, each, strict=True)]
            for each in (heads, heads @ turn)
        )
        regime = g.regime_by_sets(turned, weights)
        assert regime == g.regime_by_sets(flat, weights) == regime_on_a_grid(flat, weights)
        seen.add(regime)
    assert seen >= {"inconclusive", "incomparable"}


def test_a_linear_program_finds_the_thin_corner_that_random_directions_miss():
    def member(scores, steep):
        sets = {(1, 0): g.CrossPolytope(np.ones(30)), (2, 0): g.Polytope(np.full(30, steep))}
        return g.certificate(scores, difference_sets=sets)

    # Cubes of half width 1 and 0.99, of which the second rival cuts the last corner, or nearly does.
    assert g.regime_by_sets([member([1, 0, 0], 1 / 29.5), member([1, 0.01, 0], 0)]) == "incomparable"
    assert g.regime_by_sets([member([1, 0, 0], 1 / 30.5), member([1, 0.01, 0], 0)]) == "inconclusive"


def test_an_inclusion_with_no_proof_is_called_undecided(rng):
    def member(scores):
        sets = [g.Polytope(0.01 * rng.normal(size=(3, 20))) + g.Ball(3, 1, 20) for _ in scores]
        return g.certificate(scores, class_sets=sets)

    assert g.regime_by_sets([member([0.6, 0.4, 0]), member([0.6, 0, 0.4])]) == "undecided"


def test_theorem_4_uniform_members_with_the_same_top_two_are_inconclusive(rng, random_set):
    for _ in range(20):
        scores, weights = np.sort(rng.dirichlet(np.ones(4), 3)), rng.dirichlet(np.ones(3))
        members = [g.certificate(each, uniform_set=random_set(2)) for each in scores]
        assert g.always_inconclusive(scores[None]).all()
        assert g.regime_by_sets(members, weights) == "inconclusive"
        assert regime_on_a_grid(members, weights, CIRCLE[::20]) == "inconclusive"


def test_proposition_6_members_with_the_same_top_class_keep_their_intersection(rng, random_set, sphere):
    directions = sphere(3, 200)
    for _ in range(20):
        scores = rng.random((3, 4)) + np.eye(4)[0]
        members = [g.certificate(each, class_sets=[random_set(3) for _ in each]) for each in scores]
        own = g.ensemble_certificate(members, rng.dirichlet(np.ones(3))).reach(directions)
        assert np.all(own >= np.min([member.reach(directions) for member in members], 0) * (1 - 1e-9))


def test_proposition_4_destroys_the_certificate_whatever_the_sets(rng, random_set):
    scores = rng.dirichlet(np.ones(5), (40, 3))
    scores = scores[~g.rules_out_reduction(scores)]
    for each, weights in zip(scores, g.zero_gap_weights(scores), strict=True):
        members = [g.certificate(row, uniform_set=random_set(2)) for row in each]
        assert g.ensemble_certificate(members, weights).radius(2) == 0
        assert g.regime_by_sets(members, weights) == "reduction"


def test_only_members_with_weight_cut_the_ensemble_to_their_region():
    gradients = g.Ball(2, 0.1, 2)
    members = [g.certificate([1, 0], uniform_set=gradients, region=g.Ball(2, size, 2)) for size in (1, 2)]
    assert g.ensemble_certificate(members).radius(2) == approx(1)
    assert g.ensemble_certificate(members, [0, 1]).radius(2) == approx(2)


def test_members_and_weights_that_do_not_fit_are_refused():
    member = g.certificate([1, 0], uniform_set=g.Ball(2, 1, 2))
    for others, weights, message in [
        ([member], [0.7, 0.7], "add up to 1"),
        ([member], [1.5, -0.5], "non-negative"),
        ([member], [1], "one weight for each"),
        ([g.certificate([1, 0, 0], uniform_set=g.Ball(2, 1, 2))], None, "numbers of classes"),
        ([g.certificate([1, 0], uniform_set=g.Ball(2, 1, 3))], None, "different dimensions"),
        ([[1, 0]], None, "certificate"),
    ]:
        with pytest.raises(InputError, match=message):
            g.regime_by_sets([member, *others], weights)
