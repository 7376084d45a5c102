"""The radii that a stored summary and its witnesses prove."""

import numpy as np

from certens.maths import binomial
from certens.maths.arrays import Floats
from certens.maths.checking import bounds, noises, witness
from certens.maths.method import Method
from certens.maths.proofs import Certificates
from certens.maths.tally import Summary
from certens.maths.threats import with_those_implied


def proven_radii(summary: Summary, method: Method, claimed: Certificates) -> Floats:
    """(inputs, classifiers, balls). A mixture's radii are their own witnesses."""
    if method.is_exact:
        return noises.exact_radii(summary, method)
    known = bounds.supported(summary, method)
    distance = _from_votes(known.miss_probability, known.rival, summary, method)
    if method.order:
        distance = witness.proven_distances(known, method, distance, claimed.witnesses, claimed.marches)
    own = distance * method.units
    if known.members is not None:
        k, radius = method.mixture, claimed.radius[:, method.mixture]
        own[:, k] = np.maximum(
            own[:, k], np.where(noises.mixture_holds(known.members, method, radius), radius, 0)
        )
    return with_those_implied(own, method.balls)


def zeroth_radii(summary: Summary, method: Method, claimed: Certificates) -> Floats:
    """(inputs, classifiers): what `Certificates.zeroth` must be."""
    if method.is_exact:
        return noises.exact_radii(summary, method)[..., method.own_ball]
    samples = summary.samples
    q = binomial.upper_bound(summary.misses, samples, method.alpha * method.schedule.share(samples))
    zeroth = (_from_votes(q, q, summary, method) * method.units)[..., method.own_ball]
    if len(method.noises) > 1 and (k := method.mixture) is not None:
        zeroth[:, k] = claimed.radius[:, k, method.own_ball]
    return zeroth


def _from_votes(miss: Floats, rival: Floats, summary: Summary, method: Method) -> Floats:
    distance = np.zeros((*miss.shape, len(method.balls)))
    for noise, classifiers in method.groups:
        for k in classifiers:
            distance[:, k] = noises.own_radius(noise, miss[:, [k]], rival[:, [k]], summary.caps) / noise.sigma
    return distance
