"""Whether ensembling helped: the regimes and agreement cases of Petrov et al. 2023."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from certens.errors import InputError
from certens.maths import binomial
from certens.maths.arrays import Floats, Integers, Labels, as_floats
from certens.maths.voters import simplex_weights

REGIMES = ("improvement", "inconclusive", "reduction")
AGREEMENTS = ("same_top_two", "same_top", "neither")
TIE = 1e-12  # six unanimous members sum to 0.9999999999999999


@dataclass(frozen=True)
class Diagnosis:
    """One ensemble against its members. Every field has one entry for each input."""

    regime: Labels
    confirmed: NDArray[np.bool_]
    agreement: Labels
    gap: Floats
    best_member_gap: Floats
    worst_member_gap: Floats


@dataclass(frozen=True)
class Gaps:
    """Estimates, and bounds that hold together."""

    value: Floats
    low: Floats
    high: Floats


# From an ensemble's (inputs,) gaps and its members' (inputs, members): the regimes, and which are confirmed.
Judge = Callable[[Gaps, Gaps], tuple[Labels, NDArray[np.bool_]]]


@dataclass(frozen=True)
class MemberVotes:
    """What a result knows of its members. The arrays are (inputs, members, classes)."""

    shares: Floats  # estimates of the smoothed probabilities
    counts: Integers
    weights: tuple[float, ...]
    labels: Integers | None
    sigma: float
    alpha: float
    has_one_noise: bool
    require_round_gaussian: Callable[[str], None]


def votes_of(source: Any) -> MemberVotes | None:
    """None unless `source` is a result, from `certify` or `load_run`."""
    if isinstance(source, str | PathLike):
        raise InputError(f"Open the run first, with certens.load_run({str(source)!r}).")
    return source.member_votes() if hasattr(source, "member_votes") else None


def member_scores(probabilities: Any, *, any_noise: bool = False) -> Floats:
    """Checked scores of shape (inputs, members, classes). A result gives its members' shares of the votes.

    One whose members have different noises is refused, unless what the caller finds holds for `any_noise`.
    """
    votes = votes_of(probabilities)
    if votes and not (votes.has_one_noise or any_noise):
        raise InputError(
            "This compares the members' gaps, but they have different noises, so a larger gap need not "
            "certify more.\nRead result.regime, which compares their certificates as sets."
        )
    scores = votes.shares if votes else as_floats(probabilities)
    if scores.ndim != 3 or scores.shape[1] < 1 or scores.shape[2] < 2:
        raise InputError(
            f"Probabilities need the shape (inputs, members, classes), with two classes or more, "
            f"but have {scores.shape}."
        )
    if not np.isfinite(scores).all():
        raise InputError("The probabilities hold NaN or infinity.")
    return scores


def top_two(scores: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The largest and the second largest entry along the last axis."""
    rest = np.array(scores)
    best = rest.argmax(-1)[..., None]
    first = np.take_along_axis(rest, best, -1)[..., 0]
    np.put_along_axis(rest, best, rest.min(-1, keepdims=True), -1)
    return first, rest.max(-1)


def gaps(scores: Floats) -> Floats:
    """The top score less the second, along the last axis."""
    first, second = top_two(scores)
    return first - second


def compare(
    ensemble: Floats, members: Floats, names: tuple[str, str, str] = REGIMES, tie: float = TIE
) -> Labels:
    """Name each of (inputs,) values as above, among or below its (inputs, members) rivals."""
    above, below = ensemble > members.max(-1) + tie, ensemble < members.min(-1) - tie
    return np.array(names)[1 - above.astype(int) + below]


def regimes(probabilities: Any, weights: ArrayLike | None = None) -> Labels:
    """The regime of the weighted mean of (inputs, members, classes) probabilities, for each input.

    `improvement`: its gap is above every member's. `reduction`: below. `inconclusive`: neither.
    The weights are equal unless they are given, or `probabilities` is a result, which has its own.
    """
    scores = member_scores(probabilities)
    if weights is None and (votes := votes_of(probabilities)):
        weights = votes.weights
    shares = simplex_weights(weights, scores.shape[1])
    parts = np.array_split(scores, min(scores.size >> 17, len(scores)) + 1)  # each is sorted within the cache
    return np.concatenate([compare(gaps(shares @ part), gaps(part)) for part in parts])


def agreement(probabilities: Any) -> Labels:
    """Whether the members share their top two classes in order, their top class, or neither.

    Tied classes may stand in either order: unanimous members have no runner-up to disagree on.
    """
    scores = member_scores(probabilities, any_noise=True)
    first, second = top_two(scores)
    return _agreement(scores, first - TIE, second - TIE)


def by_gaps(own: Gaps, members: Gaps) -> tuple[Labels, NDArray[np.bool_]]:
    """The `Judge` for members under one noise."""
    regime = compare(own.value, members.value)
    proofs = [
        own.low > members.high.max(-1),
        (own.high <= members.low.max(-1)) & (own.low >= members.high.min(-1)),
        own.high < members.low.min(-1),
    ]
    return regime, np.select([regime == label for label in REGIMES], proofs, default=False)


def diagnose(
    members: Integers,
    ensembles: Mapping[str, Integers],
    weights: ArrayLike,
    alpha: Floats,
    judge: Judge = by_gaps,
) -> dict[str, Diagnosis]:
    """Label each ensemble from class counts, and say whether confidence intervals confirm the label.

    `members` is (inputs, members, classes), and each ensemble (inputs, classes). The intervals of one input
    hold together with probability 1 − `alpha`. That is (inputs,), or has a column for each classifier's look.
    """
    samples, ranked, count = members.sum(-1), np.stack(top_two(members)), members.shape[1]
    classifiers = count + len(ensembles)
    share = np.broadcast_to(alpha.reshape(len(members), -1), (len(members), classifiers))
    share = share / classifiers / (2 * members.shape[-1])
    member_gaps, agreed = np.subtract(*ranked / samples), _agreement(members, *ranked)
    rivals = Gaps(member_gaps, *_gap_interval(ranked, samples, share[:, :count]))
    found = {}
    for k, (name, counts) in enumerate(ensembles.items(), count):
        own, trials = np.stack(top_two(counts)), counts.sum(-1)
        if name == "mixture":
            gap = gaps(np.asarray(weights) @ (members / samples[..., None]))
        else:
            gap = np.subtract(*own / trials)
        regime, confirmed = judge(Gaps(gap, *_gap_interval(own, trials, share[:, k])), rivals)
        found[name] = Diagnosis(regime, confirmed, agreed, gap, member_gaps.max(-1), member_gaps.min(-1))
    return found


def _agreement(scores: NDArray[Any], first: NDArray[Any], second: NDArray[Any]) -> Labels:
    same_top = (scores >= first[..., None]).all(1).any(-1)
    same_two = (scores >= second[..., None]).all(1).sum(-1) >= 2
    return np.array(AGREEMENTS)[np.where(same_top, np.where(same_two, 0, 1), 2)]


def _gap_interval(ranked: Integers, trials: Integers, alpha: Floats) -> tuple[Floats, Floats]:
    """From the top two counts. Bounds that hold for every class hold for the sorted ones, rank by rank."""
    ranked, trials, alpha = np.broadcast_arrays(ranked, trials, alpha)
    low, high = np.empty(ranked.shape), np.empty(ranked.shape)
    # The bounds are most of the cost of a large run's tables, and its inputs repeat the same counts.
    for look in np.unique(trials):
        for share in np.unique(alpha[trials == look]):
            own, known = (trials == look) & (alpha == share), _known_bounds(int(look), float(share))
            new = np.unique(ranked[own][known[ranked[own], 1] == 0])
            known[new, 0] = binomial.lower_bound(new, look, share)
            known[new, 1] = binomial.upper_bound(new, look, share)
            low[own], high[own] = known[ranked[own]].T
    return np.maximum(low[0] - high[1], 0), high[0] - low[1]


@lru_cache(32)
def _known_bounds(trials: int, alpha: float) -> Floats:
    """(counts, 2) lower and upper bounds, filled in as they are needed. No upper bound is 0."""
    return np.zeros((trials + 1, 2))
