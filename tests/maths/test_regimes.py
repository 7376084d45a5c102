import numpy as np
import pytest
from scipy import stats

from certens import InputError, regimes
from certens.maths.regimes import agreement, diagnose


def gap(scores):
    first, second, *_ = sorted(scores, reverse=True)
    return first - second


def label(ensemble, members):
    gaps = [gap(member) for member in members]
    return (
        "improvement"
        if gap(ensemble) > max(gaps)
        else "reduction"
        if gap(ensemble) < min(gaps)
        else "inconclusive"
    )


def test_regimes_and_agreement_follow_their_definitions():
    scores, weights = np.random.default_rng(0).dirichlet([3, 1, 1, 1], (500, 3)), [0.5, 0.3, 0.2]
    expected = [label(weights @ members, members) for members in scores]
    assert regimes(scores, weights).tolist() == expected
    ranks = np.argsort(-scores)
    same = (ranks == ranks[:, :1]).all(1)
    cases = np.where(same[:, 0], np.where(same[:, 1], "same_top_two", "same_top"), "neither")
    assert agreement(scores).tolist() == cases.tolist()
    assert len(set(expected)) == len(set(cases)) == 3


def test_unanimous_members_are_tied_with_their_ensemble_and_agree():
    scores = np.tile([1.0, 0, 0], (1, 6, 1))
    assert (regimes(scores).item(), agreement(scores).item()) == ("inconclusive", "same_top_two")


@pytest.mark.parametrize(
    ("members", "regime"),
    [
        ([[0.6, 0.4, 0], [0.6, 0, 0.4]], "improvement"),
        ([[0.9, 0.1, 0], [0.6, 0.4, 0]], "inconclusive"),
        ([[0.8, 0.2, 0], [0.2, 0.8, 0]], "reduction"),
    ],
)
def test_a_label_is_confirmed_by_many_samples_and_not_by_few(members, regime):
    counts = (np.multiply.outer([20, 10_000], members)).round().astype(np.int64)
    found = diagnose(counts, {"mixture": counts.sum(1) // 2}, [0.5, 0.5], np.full(2, 0.001))["mixture"]
    assert found.regime.tolist() == [regime, regime]
    assert found.confirmed.tolist() == [False, True]


def test_confirmation_begins_where_the_bonferroni_intervals_part():
    n, hits = 1000, np.arange(700, 900)
    members = np.tile([[700, 300], [600, 400]], (len(hits), 1, 1))
    found = diagnose(
        members, {"logits": np.column_stack([hits, n - hits])}, [0.5, 0.5], np.full(len(hits), 0.01)
    )
    share = 0.01 / (3 * 2 * 2)  # classifiers, classes and sides
    apart = stats.beta.ppf(share, hits, n - hits + 1) > stats.beta.isf(share, 701, 300)
    assert found["logits"].confirmed.tolist() == apart.tolist()
    assert 0 < apart.sum() < len(hits)


def test_wrong_labels_are_common_at_a_tie_and_seldom_confirmed():
    rng, truth = np.random.default_rng(0), [0.6, 0.3, 0.1]
    members, ensemble = rng.multinomial(500, truth, (2000, 2)), rng.multinomial(500, truth, 2000)
    found = diagnose(members, {"logits": ensemble}, [0.5, 0.5], np.full(2000, 0.2))["logits"]
    wrong = found.regime != "inconclusive"
    assert (wrong & found.confirmed).mean() < 0.2 < wrong.mean()


@pytest.mark.parametrize(
    "arguments", [(np.ones((2, 3)),), (np.full((1, 2, 2), np.nan),), (np.ones((1, 2, 2)), [0.7, 0.7])]
)
def test_bad_scores_and_weights_are_refused(arguments):
    with pytest.raises(InputError):
        regimes(*arguments)
