"""From a summary to all the bounds that hold together for one classifier at one input."""

from dataclasses import dataclass

import numpy as np

from certens.maths import binomial
from certens.maths.arrays import Floats, Integers
from certens.maths.gaussian import curvature, estimators
from certens.maths.method import Method
from certens.maths.normal import largest_gradient
from certens.maths.spending import Spending, divide
from certens.maths.tally import ESTIMATORS, Summary, centre


@dataclass(frozen=True)
class Evidence:
    """What the bounds read of a summary. The arrays start with (inputs, classifiers)."""

    misses: Floats | Integers
    rivals: Floats | Integers  # the votes of the strongest
    member_misses: Floats | Integers | None  # (inputs, members)
    pilot_rate: Floats
    gradient: Floats | None  # (..., balls, STATISTICS) of the method's estimator
    curvature: Floats | None  # (..., balls, 2)

    @staticmethod
    def of(summary: Summary, method: Method) -> "Evidence":
        gradient = None
        if method.order and summary.gradient is not None:
            gradient = summary.gradient[:, :, ESTIMATORS.index(method.estimator)]
        votes = summary.misses, summary.rivals, summary.member_misses
        return Evidence(*votes, summary.pilot_rate, gradient, summary.curvature)


@dataclass(frozen=True)
class Bounds:
    """Arrays of (inputs, classifiers), some with a last axis of balls. They hold together with 1 − α."""

    miss_probability: Floats  # q, from above
    rival: Floats  # the strongest rival's probability, from above
    members: Floats | None  # (inputs, members): how often each misses the mixture's class, from above
    along: Floats  # a ≥ −m·v for each ball's extreme directions v. Only a ray's can be negative
    norm: Floats  # g ≤ ‖m‖₂
    curvature: Floats  # η for each ball; infinite unless paid for


def bounds(summary: Summary, method: Method) -> Bounds:
    spent = divide(method, summary.pilot_rate, summary.samples, summary.counts.shape[-1])
    return bounds_from(Evidence.of(summary, method), spent, method)


def bounds_from(seen: Evidence, spent: Spending, method: Method) -> Bounds:
    q = _upper_bound(seen.misses, spent.samples, spent.miss)
    # The largest rival count is at least that of the true runner-up, so no union over classes is needed.
    rival = np.minimum(q, _upper_bound(seen.rivals, spent.samples, spent.rival))
    members = None
    if (k := method.mixture) is not None:
        assert seen.member_misses is not None
        members = binomial.upper_bound(seen.member_misses, spent.samples[:, [k]], spent.member[:, [k]])

    # From one half upwards nothing rests on the gradient, and only what is true of every q is said of it.
    along = np.repeat(largest_gradient(np.minimum(q, 0.5))[..., None], len(method.balls), -1)
    norm, eta = np.zeros_like(q), np.full_like(along, np.inf)
    delta = np.maximum(spent.moment, 1e-300)
    if seen.gradient is not None:
        found = _gradient_bounds(seen, method, q, spent.samples, delta)
        along = np.minimum(along, found.l2_upper[..., :1])
        for i in method.directed:
            ball = method.balls[i]
            dual_norm = {"l1": found.linf_upper, "l2": found.l2_upper, "linf": found.l1_upper}[ball.norm]
            if ball.ray:  # its peak is −Z·v, so this is that plus one deviation
                dual_norm = found.linf_upper
            along[..., i] = np.minimum(along[..., i], dual_norm[..., i] * ball.scale)
            norm = found.l2_lower[..., 0]
    if method.curved and seen.curvature is not None:
        on, off = (curvature.deviation(q, spent.samples, delta, diagonal=kind) for kind in (True, False))
        for i in method.curved:
            eta[..., i] = seen.curvature[..., i, 0] + on
            if method.balls[i].norm == "l1":
                # Whichever entry of the true H is largest, it is fixed, and its own deviation covers it.
                # The march scales η up, which a negative one would not survive.
                others = seen.curvature[..., i, 1] + off if method.balls[i].dimension > 1 else 0
                eta[..., i] = np.maximum(eta[..., i], others)
    return Bounds(q, rival, members, along, norm, eta)


def _upper_bound(count: Floats | Integers, samples: Integers, alpha: Floats) -> Floats:
    """1 where no α is spent."""
    bound, paid = np.ones(alpha.shape), alpha > 0
    bound[paid] = binomial.upper_bound(count[paid], samples[paid], alpha[paid])
    return bound


def _gradient_bounds(
    seen: Evidence, method: Method, q: Floats, samples: Integers, delta: Floats
) -> estimators.NormBounds:
    assert seen.gradient is not None
    dimension = np.array([ball.dimension for ball in method.balls], dtype=np.float64)
    given = seen.gradient, dimension, samples[..., None], delta[..., None]
    if method.estimator == "subgaussian":
        return estimators.subgaussian(*given)
    return estimators.adaptive(*given, q[..., None], centre(seen.pilot_rate, method.estimator)[..., None])
