"""From summaries to radii, for every input, classifier and threat at once."""

import numpy as np
from numpy.typing import NDArray

from certens.maths import binomial, exact, mixture
from certens.maths.arrays import Floats
from certens.maths.bounds import Bounds, bounds
from certens.maths.gaussian import distances
from certens.maths.method import Method
from certens.maths.proofs import ABSTAIN, Certificates, Marches
from certens.maths.tally import Summary
from certens.maths.threats import with_those_implied

_ROUND_DOWN = 1 - 1e-15


def solve(summary: Summary, method: Method) -> Certificates:
    """All the radii of one classifier at one input hold together with probability 1 − α."""
    if method.is_exact:
        return exact.solve(summary, method)
    radius, witnesses, marches = radii(bounds(summary, method), summary.caps, method, method.order)

    whole = method.alpha * method.schedule.share(summary.samples)
    q = binomial.upper_bound(summary.misses, summary.samples, whole)
    zeroth = (_from_votes(q, q, summary.caps, method) * method.units)[..., method.own_ball] * _ROUND_DOWN
    if len(method.noises) > 1 and (k := method.mixture) is not None:
        zeroth[:, k] = radius[:, k, method.own_ball]  # its pooled votes prove nothing
    prediction = np.where(radius[..., method.own_ball] > 0, summary.top, ABSTAIN)
    return Certificates(prediction, zeroth, radius, witnesses, marches)


def radii(
    known: Bounds,
    caps: Floats | None,
    method: Method,
    order: int,
    where: NDArray[np.bool_] | None = None,
    matters: distances.Matters | None = None,
) -> tuple[Floats, Floats, Marches]:
    """(inputs, classifiers, balls) radii, their witnesses and their marches.

    The orders from 1 to `order` are solved only at the places that `where` marks, and as finely as `matters`.
    """
    distance = _from_votes(known.miss_probability, known.rival, caps, method)
    where = np.ones(distance.shape, bool) if where is None else where
    witnesses, marches = np.full((*distance.shape, 6), np.nan), {}
    if order >= 1:
        witnesses = distances.witnesses(known, method, where)
        distance = np.fmax(witnesses[..., 0], distance)
    if order == 2:
        marches = distances.marches(known, method, where, distance, matters)
        for place, march in marches.items():
            distance[place] = march.distance
    own = distance * method.units
    if known.members is not None:
        own[:, method.mixture] = np.maximum(own[:, method.mixture], mixture.radii(known.members, method))
    return with_those_implied(own, method.balls) * _ROUND_DOWN, witnesses, marches


def _from_votes(q: Floats, rival: Floats, caps: Floats | None, method: Method) -> Floats:
    """(inputs, classifiers, balls) distances of order 0."""
    distance = np.zeros((*q.shape, len(method.balls)))
    for noise, own in method.groups:
        distance[:, own] = noise.distance(
            q[:, own, None], rival[:, own, None], None if caps is None else caps[:, None]
        )
    return distance
