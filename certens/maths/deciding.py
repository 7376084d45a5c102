"""Whether a classifier may stop at a look. A wrong decision loses radius, and never soundness."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from certens.maths.arrays import Floats, Integers, Marks
from certens.maths.bounds import Bounds, bounds
from certens.maths.certificates import radii
from certens.maths.forecast import hoped_for
from certens.maths.gaussian.distances import Matters
from certens.maths.method import Method
from certens.maths.stopping import SPARE
from certens.maths.tally import Summary

# The chance, at one look, of underrating the radius at n. For a target it rises to this at the last look, or
# at _LARGE_SAMPLE if that is later: a small sample leaves more inputs in doubt, and less to save on them.
_TARGET_RISK = 0.3
_LARGE_SAMPLE = 100_000
_TOLERANCE_RISK = 0.005
_STEPS_IN_A_TOLERANCE = 8
_SECOND_ORDER_GAIN = 1.5  # at most this factor is hoped for, before the second moments are looked at


@dataclass(frozen=True)
class Goals:
    """By the ball's place, in the units of the input."""

    targets: Mapping[int, Sequence[float]]
    tolerances: Mapping[int, float]


def finished(summary: Summary, method: Method, goals: Goals, live: Marks) -> Marks:
    """Which of the `live` (inputs, classifiers) have every target certified or out of reach, and would gain
    less than each tolerance from the remaining samples.

    If the method has second moments and the summary lacks them, these are the ones that may be finished.
    Each order is solved only where the lower ones leave a doubt.
    """
    order = 2 if summary.curvature is not None and method.curved else min(method.order, 1)
    gain = np.ones(len(method.balls))
    if order < 2:
        gain[method.curved] = _SECOND_ORDER_GAIN
    radii_of = partial(_Radii, summary=summary, method=method, matters=partial(_matters, method, goals))
    now, done = radii_of(bounds(summary, method)), live.copy()

    if goals.targets:
        # Going on is cheap at first and dear later, so the risk of giving up wrongly grows with the count.
        risk = _TARGET_RISK * (summary.samples / max(method.n, _LARGE_SAMPLE)) ** 0.75
        reach = radii_of(hoped_for(summary, method, risk))
        balls = np.array([ball for ball, own in goals.targets.items() for _ in own])
        targets = np.array([target for own in goals.targets.values() for target in own])
        needed = (targets + SPARE * method.units[:, balls]) / gain[balls]

        def uncertified() -> Marks:
            return done[..., None] & (now.values[..., balls] <= needed)

        for step in range(1, order + 1):
            now.improve(step, balls, uncertified())
        for step in range(order + 1):
            reach.improve(step, balls, uncertified())
            done &= ~(uncertified() & (reach.values[..., balls] > targets)).any(-1)

    if goals.tolerances and done.any():
        reach = radii_of(hoped_for(summary, method, np.full(live.shape, _TOLERANCE_RISK)))
        balls, tolerances = np.array(list(goals.tolerances)), np.array(list(goals.tolerances.values()))
        for each in (now, reach):
            each.improve(order, balls, np.repeat(done[..., None], len(balls), -1))
        done &= ((reach.values - now.values)[..., balls] < tolerances).all(-1)
    return done


def _matters(
    method: Method, goals: Goals, ball: int, classifiers: Integers, low: Floats, high: Floats
) -> Marks:
    """A range of distances that holds a target, or is wide beside the tolerance."""
    unit = method.units[classifiers, ball]
    found = (high - low) * unit > goals.tolerances.get(ball, np.inf) / _STEPS_IN_A_TOLERANCE
    for target in goals.targets.get(ball, ()):
        found |= (low <= target / unit + SPARE) & (target / unit < high)
    return found


class _Radii:
    """Those that some bounds give: at order 0, and at a higher order where that has been asked for."""

    def __init__(self, known: Bounds, summary: Summary, method: Method, matters: Matters) -> None:
        self._given, self._matters = (known, summary.caps, method), matters
        self.values: Floats = radii(*self._given, order=0)[0]

    def improve(self, order: int, balls: NDArray[np.int64], marks: Marks) -> None:
        """The last axis of `marks` goes with `balls`, which may repeat."""
        if order == 0 or not marks.any():
            return
        where = np.zeros(self.values.shape, bool)
        for column, ball in enumerate(balls):
            where[..., ball] |= marks[..., column]
        if order == 2:  # a march starts from the ℓ2 distance
            where[..., 0] |= where.any(-1)
        self.values = np.maximum(self.values, radii(*self._given, order, where, self._matters)[0])
