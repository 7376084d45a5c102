import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.stopping import gain_of_the_default, method_of, simulate
from certens.errors import InputError
from certens.maths import binomial, deciding
from certens.maths.stopping import Schedule, plan
from certens.maths.tally import Summary
from certens.settings import Settings

ALPHA = 0.001


def radius(misses, samples, alpha):
    return -special.ndtri(binomial.upper_bound(misses, samples, alpha))


def finished(misses, samples, schedule, alpha, targets, tolerance):
    """For Cohen et al.'s method with two classes. The first two broadcast."""
    misses, samples = np.broadcast_arrays(misses, samples)
    method = replace(method_of(Settings(order=0))[0], schedule=schedule, alpha=alpha)
    goals = deciding.Goals({0: targets} if len(targets) else {}, {0: tolerance} if tolerance else {})
    counts, live = np.stack([samples - misses, misses], -1).reshape(-1, 1, 2), np.ones((misses.size, 1), bool)
    summary = Summary(np.arange(misses.size), live - 1, live / 1, counts)
    done = deciding.finished(summary, method, goals, live).reshape(misses.shape)
    return done | (samples == schedule.looks[-1])


def outcomes(q, schedule, alpha, targets, tolerance):
    """The exact law of a run, by a dynamic program over the counts of misses.

    Returns the probability, misses and samples of each way to stop. States under 1e-16 are left out.
    """
    stops, fewest, mass = [], 0, np.ones(1)
    for before, look in itertools.pairwise((0, *schedule.looks)):
        step, spread = look - before, 9 * math.sqrt((look - before) * q * (1 - q)) + 20
        added = np.arange(max(0, int(step * q - spread)), min(step, int(step * q + spread)) + 1)
        mass = np.convolve(mass, stats.binom.pmf(added, step, q))
        likely = np.flatnonzero(mass > 1e-16)
        if not likely.size:
            break
        mass, fewest = mass[likely[0] : likely[-1] + 1], fewest + added[0] + likely[0]
        misses = fewest + np.arange(len(mass))
        done = finished(misses, look, schedule, alpha, targets, tolerance)
        stops.append((mass[done], misses[done], np.full(done.sum(), look)))
        mass = np.where(done, 0, mass)
    mass, misses, samples = map(np.concatenate, zip(*stops, strict=True))
    assert mass.sum() == pytest.approx(1, abs=1e-11)
    return mass, misses, samples


def error(q, schedule, alpha, targets, tolerance):
    """The probability that the bound at the stop is under the true miss probability."""
    mass, misses, samples = outcomes(q, schedule, alpha, targets, tolerance)
    return mass[binomial.upper_bound(misses, samples, alpha * schedule.share(samples)) < q].sum()


def grid(targets, points):
    """Miss probabilities over the whole range, and just past each target, where errors are likeliest."""
    return special.ndtr(-np.array([*np.linspace(-0.5, 4, points), *(t - 1e-6 for t in targets)]))


@pytest.mark.parametrize(
    ("n", "alpha", "targets", "tolerance", "points"),
    [
        (100_000, ALPHA, [1, 2, 3], None, 24),
        (100_000, ALPHA, [2], None, 24),
        (2_000, ALPHA, [], 0.2, 24),
        (2_000, 0.05, [0, 1.5], 0.3, 24),
        (100, 0.2, [0, 0.5, 9], None, 60),
    ],
)
def test_the_bound_at_the_stop_fails_with_probability_at_most_alpha(n, alpha, targets, tolerance, points):
    schedule = plan(n, alpha, targets)
    worst = max(error(q, schedule, alpha, targets, tolerance) for q in grid(targets, points))
    assert 0 < worst <= alpha


def test_spending_all_of_alpha_at_every_look_fails_far_more_often():
    schedule = plan(2_000, ALPHA, [1])
    greedy = type("Greedy", (Schedule,), {"share": lambda self, samples: np.ones(np.shape(samples))})
    assert (
        error(special.ndtr(-1) + 1e-9, greedy(schedule.looks, schedule.shares), ALPHA, [1], None) > 3 * ALPHA
    )


@pytest.mark.parametrize("other_alpha", [1e-6, ALPHA, 0.3])
def test_the_bounds_of_all_looks_hold_together_at_another_alpha(other_alpha):
    """So it is safe to solve a run again, or to read a classifier's bound where another one stopped."""
    schedule = plan(500, ALPHA, [0.5, 1])
    counts = [np.arange(look + 1) for look in schedule.looks]
    bounds = [binomial.upper_bound(k, k[-1], other_alpha * schedule.share(k[-1])) for k in counts]
    for q in np.linspace(0.01, 0.6, 20):
        mass = np.ones(1)
        for step, bound in zip(np.diff(schedule.looks, prepend=0), bounds, strict=True):
            mass = np.convolve(mass, stats.binom.pmf(np.arange(step + 1), step, q)) * (bound >= q)
        assert 1 - mass.sum() <= other_alpha


@pytest.mark.parametrize("true_radius", [1.03, 2.06, 3.25])
def test_a_target_well_within_reach_is_rarely_given_up(true_radius):
    targets = [1, 2, 3]
    schedule = plan(100_000, ALPHA, targets)
    mass, misses, samples = outcomes(special.ndtr(-true_radius), schedule, ALPHA, targets, None)
    assert mass[radius(misses, samples, ALPHA * schedule.share(samples)) >= int(true_radius)].sum() > 0.95


@pytest.mark.parametrize("q", [0.6, 0.45, 0.2, 0.05, 0.01])
def test_going_on_would_rarely_have_added_the_tolerance(q):
    n, tolerance = 10_000, 0.15
    schedule = plan(n, ALPHA, [])
    mass, misses, samples = outcomes(q, schedule, ALPHA, [], tolerance)
    now = radius(misses, samples, ALPHA * schedule.share(samples)).clip(min=0)
    # The most misses at n that would have gained the tolerance.
    most = stats.binom.ppf(ALPHA * schedule.shares[-1], n, special.ndtr(-now - tolerance)) - 1
    assert mass @ stats.binom.cdf(most - misses, n - samples, q) < 0.02
    assert mass @ samples < 0.7 * n


@pytest.mark.parametrize(("sigma", "gain"), [("0.25", 0.015), ("0.50", 0.05), ("1.00", 0.15)])
def test_the_default_beats_cohen_et_al_on_real_votes(shared, sigma, gain):
    with np.load(shared / "cifar10-votes.npz") as file:
        assert gain_of_the_default(file[f"sigma_{sigma}"], file["labels"], np.random.default_rng(0)) > gain


@pytest.mark.parametrize("order", [0, None])
@pytest.mark.parametrize(("targets", "fewer"), [((1, 2, 3), 12), ((2,), 45)])
def test_real_votes_need_far_fewer_samples_for_nearly_the_same_accuracy(shared, targets, fewer, order):
    with np.load(shared / "cifar10-votes.npz") as file:
        votes, labels = file["sigma_0.25"], file["labels"]
    samples, early, fixed = simulate(
        votes, labels, Settings(radii=targets, order=order), np.random.default_rng(0)
    )
    assert 100_000 / samples.mean() >= fewer
    assert all((fixed >= target).mean() - (early >= target).mean() <= 0.007 for target in targets)


@pytest.mark.parametrize("n", [1, 10, 39, 40, 41, 77, 1_000, 100_000, 10**9])
@pytest.mark.parametrize("alpha", [1e-9, ALPHA, 0.4])
def test_any_plan_is_short_and_keeps_every_reachable_target(n, alpha):
    furthest = -special.ndtri(-math.expm1(math.log(alpha) / n))
    targets = [0, 1e6, *np.linspace(0, 6, 41), *(max(furthest - gap, 0) for gap in (1e-7, 1e-3, 0.02))]
    for chosen in [targets, *([target] for target in targets[-8:])]:
        schedule = plan(n, alpha, chosen)
        assert schedule.looks[-1] == n
        assert len(schedule.looks) <= 24
        reachable = [target for target in chosen if target < furthest]
        assert all(radius(0, n, alpha * schedule.shares[-1]) >= target for target in reachable)
        if reachable:
            done = finished(0, schedule.looks, schedule, alpha, chosen, None)
            stop = schedule.looks[done.argmax()]
            assert radius(0, stop, alpha * schedule.share(stop)) >= max(reachable)


@pytest.mark.parametrize("misses", [1, 2, 5])
def test_a_target_that_allows_few_misses_allows_as_many_as_with_a_fixed_sample(misses):
    target = float(radius(misses, 100_000, ALPHA)) - 0.001
    schedule = plan(100_000, ALPHA, [target])
    assert len(schedule.looks) > 10
    assert radius(misses, 100_000, ALPHA * schedule.shares[-1]) > target


@pytest.mark.parametrize("target", [1.5, 2, 3])
def test_an_input_that_never_misses_stops_on_the_first_sample_that_certifies_it(target):
    schedule = plan(100_000, ALPHA, [target])
    stop = schedule.looks[finished(0, schedule.looks, schedule, ALPHA, [target], None).argmax()]
    assert stop == pytest.approx(math.log(ALPHA * schedule.share(stop)) / special.log_ndtr(target), abs=2)


def test_a_target_beyond_reach_is_given_up_at_the_first_look():
    schedule = plan(100_000, ALPHA, [4])
    assert finished(np.arange(33), 32, schedule, ALPHA, [4], None).all()


def test_targets_and_a_tolerance_must_both_be_met():
    schedule = plan(10_000, ALPHA, [1])
    misses, look = np.arange(600).reshape(20, 30), schedule.looks[-8]
    by_target, by_tolerance, by_both = (
        finished(misses, look, schedule, ALPHA, *goal) for goal in [([1], None), ([], 0.2), ([1], 0.2)]
    )
    assert (by_target & ~by_tolerance).any()
    assert (by_tolerance & ~by_target).any()
    assert np.array_equal(by_both, by_target & by_tolerance)


def test_shares_are_looked_up_in_any_shape_and_only_at_looks():
    schedule = Schedule([10, 20, 40], [0.125, 0.25, 0.5])
    assert schedule == Schedule((10, 20, 40), (0.125, 0.25, 0.5))
    assert schedule.share([[40, 10], [20, 20]]).tolist() == [[0.5, 0.125], [0.25, 0.25]]
    assert schedule.share(20) == 0.25
    for samples in (0, 15, [10, 41]):
        with pytest.raises(InputError, match="looks only at"):
            schedule.share(samples)


@pytest.mark.parametrize(
    ("looks", "shares"),
    [
        ((), ()),
        ((10, 20), (1.0,)),
        ((10, 10), (0.5, 0.5)),
        ((0, 10), (0.5, 0.5)),
        ((10.5,), (1.0,)),
        ((10, 20), (0.5, 0.500001)),
        ((10, 20), (-0.5, 1.0)),
        ((10,), (math.nan,)),
    ],
)
def test_a_schedule_that_would_void_the_guarantee_is_refused(looks, shares):
    with pytest.raises(InputError, match="schedule"):
        Schedule(looks, shares)


@pytest.mark.parametrize(
    "mistake",
    [
        {"n": 0},
        {"alpha": 1},
        {"radii": [-1]},
        {"radii": {"l1": [math.nan]}},
        {"radii": ["l1"]},
        {"tolerance": 0},
    ],
    ids=str,
)
def test_meaningless_goals_are_refused(mistake):
    with pytest.raises(InputError):
        Settings(**{"n": 1_000, "alpha": ALPHA, "radii": [1]} | mistake)
