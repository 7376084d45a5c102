"""From tallies to summaries: what each threat needs of an input's vectors."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from certens.maths.arrays import Floats, Integers
from certens.maths.method import Method
from certens.maths.noises import largest_caps
from certens.maths.tally import ESTIMATORS, STATISTICS, Features, Summary, Tally, means
from certens.maths.threats import Subspace, ThreatBall


class Summariser:
    def __init__(self, balls: Mapping[ThreatBall, Subspace], method: Method, shape: tuple[int, ...]) -> None:
        self._method, self._spaces = method, list(balls.values())
        self._groups = []  # classifiers, and each ball's subspace as their noise sees it
        for noise, classifiers in method.groups:
            seen = {space: noise.seen_from_the_draws(space) for space in set(self._spaces)}
            self._groups.append((classifiers, [seen[space] for space in self._spaces]))
        curved = [spaces[i] for _, spaces in self._groups for i in method.curved]
        self.features = Features.spanning(curved, math.prod(shape)) if curved else None

    def __call__(self, tallies: Sequence[Tally], *, curvature: bool = True) -> Summary:
        """The statistics of the second moments are slow to take, so they can be left out."""
        method = self._method
        return Summary(
            np.array([tally.index for tally in tallies]),
            np.stack([tally.top for tally in tallies]),
            np.stack([tally.pilot_rate for tally in tallies]),
            np.stack([tally.counts for tally in tallies]),
            np.stack(list(map(self._gradient, tallies))) if method.order else None,
            np.stack(list(map(self._curvature, tallies))) if method.curved and curvature else None,
            None if method.mixture is None else np.stack(list(map(self._member_misses, tallies))),
            np.stack(list(map(self._caps, tallies))) if method.caps_needed else None,
        )

    def _gradient(self, tally: Tally) -> Floats:
        found = np.zeros((len(tally.top), len(ESTIMATORS), len(self._spaces), len(STATISTICS)))
        for e, estimator in enumerate(ESTIMATORS):
            halves = means(tally, estimator)
            for classifiers, spaces in self._groups:
                own = [half[classifiers] for half in halves]
                by_space = {space: _statistics(space, own) for space in set(spaces)}
                found[classifiers, e] = np.stack([by_space[space] for space in spaces], 1)
        return found

    def _curvature(self, tally: Tally) -> Floats:
        """(classifiers, balls, 2) statistics of Ĥ, the mean of `[miss]·(wwᵀ − I)` in each subspace.

        For ℓ1, the largest entry on the diagonal and the largest magnitude off it. For ℓ2, the largest
        eigenvalue and 0.
        """
        assert tally.moments is not None and self.features is not None
        found, samples = np.zeros((len(tally.top), len(self._spaces), 2)), tally.counts.sum(-1)
        for classifiers, spaces in self._groups:
            for k in classifiers:
                for i in self._method.curved:
                    moments, own = tally.moments[k], self.features.of_space[spaces[i]]
                    block = moments if len(own) == len(moments) else moments[np.ix_(own, own)]
                    if self._method.balls[i].norm == "l1":
                        off = max(np.abs(row[j + 1 :]).max(initial=0) for j, row in enumerate(block))
                        found[k, i] = block.diagonal().max(), off
                    else:
                        found[k, i, 0] = np.linalg.eigvalsh(block, UPLO="U")[-1]
                    found[k, i, 0] -= samples[k] - tally.counts[k, tally.top[k]]
        return found / samples[:, None, None]

    def _member_misses(self, tally: Tally) -> Integers:
        assert tally.member_counts is not None
        return tally.member_counts.sum(-1) - tally.member_counts[:, tally.top[self._method.mixture]]

    def _caps(self, tally: Tally) -> Floats:
        """A subspace with a basis may touch every coordinate."""
        assert tally.clean is not None
        caps = {}
        for space in set(self._spaces):
            own = tally.clean if space.coordinates is None else tally.clean[space.coordinates]
            caps[space] = largest_caps(own, self._method.caps_needed)
        return np.stack([caps[space] for space in self._spaces])


def _statistics(space: Subspace, halves: Sequence[Floats]) -> Floats:
    x, y, z = map(space.project, halves)
    sizes = np.abs(z)
    peak = -z[..., 0] if space.ray else sizes.max(-1)
    total = sizes.sum(-1) if space.weights is None else sizes @ space.weights
    return np.stack([(x * y).sum(-1), np.sqrt((x * x).sum(-1)), peak, total], -1)
