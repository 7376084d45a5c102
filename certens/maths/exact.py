"""The certificates of `split-exact` (Levine and Feizi 2021), which count every pass and so cannot be false.

Moving one coordinate by one level changes exactly one pass. The radii cover 8-bit inputs only, and there
they include their ends.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from certens.errors import InputError
from certens.maths.arrays import Floats, Integers
from certens.maths.method import Method
from certens.maths.noises import LEVELS
from certens.maths.proofs import Certificates
from certens.maths.tally import Summary, Tally
from certens.maths.threats import ThreatBall
from certens.maths.voters import Voters

_LARGEST_WEIGHT = 1000


def whole_weights(weights: Sequence[float]) -> Integers:
    """The smallest whole numbers in these proportions."""
    fractions = [Fraction(weight).limit_denominator(_LARGEST_WEIGHT) for weight in weights]
    common = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = np.array([int(fraction * common) for fraction in fractions])
    if whole.sum() != common or common > _LARGEST_WEIGHT or np.abs(whole / common - weights).max() > 1e-7:
        raise InputError(
            "Under split-exact the mixture counts each member's votes a whole number of times, which the "
            f"weights {list(weights)} do not allow.\nRound them to three decimals, or leave out the mixture."
        )
    return whole


def completed(tally: Tally, voters: Voters) -> Tally:
    """With no pilot and no draws: the mixture has all its members' votes, and the lowest top class wins."""
    counts = tally.counts.copy()
    if tally.member_counts is not None:
        counts[voters.names.index("mixture")] = whole_weights(voters.weights) @ tally.member_counts
    rate = counts.max(-1) / counts.sum(-1)
    return replace(tally, counts=counts, top=counts.argmax(-1), pilot_rate=rate, member_counts=None)


def solve(summary: Summary, method: Method) -> Certificates:
    assert summary.caps is not None
    levels = _safe_levels(summary, method.n)
    radius = np.stack(
        [
            _radius(levels, ball, scale, summary.caps[:, i])
            for i, (ball, scale) in enumerate(zip(method.balls, method.scales[0], strict=True))
        ],
        -1,
    )
    return Certificates(summary.top, levels / LEVELS, radius, np.full((*radius.shape, 6), np.nan), {})


def _safe_levels(summary: Summary, passes: int) -> Integers:
    """(inputs, classifiers): how many passes may change. A lower class wins a tie."""
    classes, top = np.arange(summary.counts.shape[-1]), summary.top[..., None]
    lead = np.take_along_axis(summary.counts, top, -1) - summary.counts - _wins_a_tie(classes, top)
    least = np.where(classes == top, np.iinfo(np.int64).max, lead).min(-1)
    return least // (2 * summary.samples // passes)  # a mixture has several votes in a pass


def _wins_a_tie(classes: Integers, top: Integers) -> Integers:
    return (classes < top).astype(np.int64)


def _radius(levels: Integers, ball: ThreatBall, scale: float, caps: Floats) -> Floats:
    if ball.norm == "l0":
        needed = (caps * LEVELS).round().cumsum(-1)
        return np.minimum((needed[:, None] <= levels[..., None]).sum(-1), ball.dimension).astype(np.float64)
    if ball.norm == "linf":
        return levels // ball.dimension / LEVELS
    if ball.norm == "l2":  # whole steps have ‖δ‖₁ ≤ ‖δ‖₂²
        return np.maximum(np.sqrt(levels), levels * scale) / LEVELS * (1 - 1e-15)
    return levels / LEVELS
