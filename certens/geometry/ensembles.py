"""The certificate of a weighted ensemble, and its regime by sets (Petrov et al. 2023, Section 4)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.geometry.certificates import Certificate, from_gaps
from certens.geometry.inclusion import covered
from certens.geometry.polar import ROUNDING
from certens.geometry.sets import ConvexSet, common_dimension, minkowski_sum
from certens.maths.regimes import REGIMES, agreement
from certens.maths.voters import simplex_weights


def ensemble_certificate(members: Iterable[Certificate], weights: Any = None) -> Certificate:
    """Theorem 3: the certificate of the weighted mean of the members' scores, uniform by default.

    The members may be in different modes. Local ones cut the result to each of their regions.
    """
    shares, active = zip(*_weighted(list(members), weights), strict=True)
    share, scores = np.array(shares), np.stack([member.scores for member in active])
    mean = share @ scores
    leads = scores[:, [mean.argmax()]] - scores
    # Leads of opposite signs cancel, and what rounding leaves of them is no gap.
    gaps = share @ leads - ROUNDING * (share @ np.abs(leads))
    last: list[Any] = [(), None]

    def differences(i: int, j: int) -> ConvexSet:
        parts = tuple(member.differences(i, j) for member in active)
        if parts != last[0]:  # uniform members give the same sets for every pair, and so one limit
            last[:] = parts, minkowski_sum([s * part for s, part in zip(shares, parts, strict=True)])
        return last[1]

    return from_gaps(mean, gaps, differences, [region for member in active for region in member.regions])


def regime_by_sets(members: Iterable[Certificate], weights: Any = None) -> str:
    """How the ensemble's certificate Q compares with the union and the intersection of its members'.

    `improvement`: Q holds the union, and more. `reduction`: Q is a proper part of the intersection.
    `inconclusive`: Q lies between them. `incomparable`: provably none of these. `undecided`: there is
    no proof within the work limit. Sets that agree to eight digits count as equal.
    """
    members = list(members)
    ensemble = ensemble_certificate(members, weights)
    active = [member for _, member in _weighted(members, weights)]
    same_top = all(not each.tied and each.prediction == ensemble.prediction for each in [*active, ensemble])
    one_rival = all(len(member.rivals) == 1 for member in active)
    same_two = agreement(np.array([[member.scores for member in active]]))[0] == "same_top_two"

    holds_intersection = same_top or _within(members, [ensemble])  # Proposition 6
    in_union = (same_top and same_two and one_rival) or _within([ensemble], members)  # Theorem 4
    if holds_intersection and in_union:
        return "inconclusive"
    holds_union = holds_intersection is not False and _all(_within([each], [ensemble]) for each in members)
    in_intersection = in_union is not False and _all(_within([ensemble], [each]) for each in members)
    holds_intersection, in_union = holds_union or holds_intersection, in_intersection or in_union
    verdicts = [
        _all([holds_union, _not(in_union)]),
        _all([holds_intersection, in_union]),
        _all([in_intersection, _not(holds_intersection)]),
    ]
    if True in verdicts:
        return REGIMES[verdicts.index(True)]
    return "undecided" if None in verdicts else "incomparable"


def _weighted(members: Sequence[Certificate], weights: Any) -> list[tuple[float, Certificate]]:
    if not members or not all(isinstance(member, Certificate) for member in members):
        raise InputError("Give the members as a list of one or more results of certificate(...).")
    classes = sorted({len(member.scores) for member in members})
    if len(classes) > 1:
        raise InputError(f"The members have different numbers of classes, {classes}. They must agree.")
    common_dimension([member.limits[0].gradients for member in members])
    shares = simplex_weights(weights, len(members))
    return [(float(share), member) for share, member in zip(shares, members, strict=True) if share]


def _within(intersection: Sequence[Certificate], union: Sequence[Certificate]) -> bool | None:
    if any(each.tied for each in intersection):  # every certificate holds the origin
        return True
    outers = [each.limits for each in union if not each.tied]
    return bool(outers) and covered([limit for each in intersection for limit in each.limits], outers)


def _all(verdicts: Iterable[bool | None]) -> bool | None:
    undecided = False
    for verdict in verdicts:
        if verdict is False:
            return False
        undecided |= verdict is None
    return None if undecided else True


def _not(verdict: bool | None) -> bool | None:
    return None if verdict is None else not verdict
