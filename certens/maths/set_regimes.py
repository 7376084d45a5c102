"""The regime by sets of a mixture whose members have different noises (Petrov et al. 2023, Section 4)."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from certens.maths.arrays import Floats, Labels
from certens.maths.noises import Noise
from certens.maths.regimes import REGIMES, Gaps
from certens.maths.shapes import Bracket, Shapes

SET_REGIMES = (*REGIMES, "incomparable", "undecided")
_TIE = 1e-9  # sets that are closer count as equal


@dataclass(frozen=True)
class Thresholds:
    """The mixture's gaps at which its certificate passes the members', in rising order, for each input.

    Each grows with every member's gap.
    """

    leaves_intersection: Floats
    holds_intersection: Floats
    leaves_union: Floats
    holds_union: Floats


@lru_cache(4)
def shapes_of(noises: tuple[Noise, ...], weights: tuple[float, ...], dimension: int) -> Shapes:
    return Shapes(noises, weights, dimension)


def by_sets(shapes: Shapes, own: Gaps, members: Gaps) -> tuple[Labels, NDArray[np.bool_]]:
    """The regime of the estimates, and whether all gaps within the bounds have it."""
    low, high = _thresholds(shapes, members.value)
    regime = _regimes((own.value, own.value), low, high, _TIE)
    low, _ = _thresholds(shapes, members.low)
    _, high = _thresholds(shapes, members.high)
    implied = _regimes((own.low - _TIE, own.high + _TIE), low, high, 0)
    return regime, (implied == regime) & (regime != "undecided")


def _thresholds(shapes: Shapes, gaps: Floats) -> list[Thresholds]:
    """From below and from above. A member's gap of 1 is the only limit where the others follow from it."""
    ends = zip(
        shapes.least_outside(1 / shapes.ratios),
        shapes.most_inside(gaps),
        shapes.least_outside(gaps),
        shapes.most_inside(shapes.ratios.T),
        strict=True,
    )
    return [
        Thresholds((gaps * least).min(-1), inside, outside, (gaps * most).max(-1))
        for least, inside, outside, most in ends
    ]


def _regimes(gap: Bracket, low: Thresholds, high: Thresholds, tie: float) -> Labels:
    least, most = gap
    beyond_union = least > high.leaves_union + tie
    short_of_intersection = most < low.holds_intersection - tie
    proofs = [
        beyond_union & (least >= high.holds_union - tie),
        (least >= high.holds_intersection - tie) & (most <= low.leaves_union + tie),
        short_of_intersection & (most <= low.leaves_intersection + tie),
        (beyond_union & (most < low.holds_union - tie))
        | (short_of_intersection & (least > high.leaves_intersection + tie)),
    ]
    return np.select(proofs, SET_REGIMES[:-1], SET_REGIMES[-1])
