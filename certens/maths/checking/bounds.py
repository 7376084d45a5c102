"""The bounds that a stored summary supports: each inequality, at its look's count and its allowed share."""

import numpy as np

from certens.maths import binomial
from certens.maths.arrays import Floats, Integers
from certens.maths.bounds import Bounds
from certens.maths.checking import spending
from certens.maths.gaussian import curvature, estimators
from certens.maths.method import Method
from certens.maths.normal import largest_gradient
from certens.maths.spending import Spending
from certens.maths.tally import ESTIMATORS, Summary, centre


def supported(summary: Summary, method: Method) -> Bounds:
    allowed = spending.allowed(summary, method)
    q = _probability(summary.misses, allowed.samples, allowed.miss)
    rival = np.minimum(q, _probability(summary.rivals, allowed.samples, allowed.rival))
    members = None
    if (k := method.mixture) is not None:
        assert summary.member_misses is not None
        members = _probability(summary.member_misses, allowed.samples[:, [k]], allowed.member[:, [k]])
    along, norm = _gradient(summary, method, allowed, q)
    return Bounds(q, rival, members, along, norm, _curvature(summary, method, allowed, q))


def _probability(count: Integers, samples: Integers, alpha: Floats) -> Floats:
    """From above. With no share of α there is no bound."""
    return np.where(alpha > 0, binomial.upper_bound(count, samples, np.where(alpha > 0, alpha, 0.5)), 1)


def _gradient(summary: Summary, method: Method, allowed: Spending, q: Floats) -> tuple[Floats, Floats]:
    """`Bounds.along` and `Bounds.norm`."""
    along = np.stack([largest_gradient(np.minimum(q, 0.5))] * len(method.balls), -1)
    if not method.order or summary.gradient is None:
        return along, np.zeros_like(q)
    statistics = summary.gradient[:, :, ESTIMATORS.index(method.estimator)]
    delta = np.maximum(allowed.moment, 1e-300)

    def in_ball(i: int) -> estimators.NormBounds:
        given = statistics[:, :, i], np.array(float(method.balls[i].dimension)), allowed.samples, delta
        if method.estimator == "subgaussian":
            return estimators.subgaussian(*given)
        return estimators.adaptive(*given, q, centre(summary.pilot_rate, method.estimator))

    whole = in_ball(0)
    along = np.minimum(along, whole.l2_upper[..., None])
    for i in method.directed:
        ball, own = method.balls[i], in_ball(i)
        if ball.ray or ball.norm == "l1":
            dual_norm = own.linf_upper
        else:
            dual_norm = own.l2_upper if ball.norm == "l2" else own.l1_upper
        along[..., i] = np.minimum(along[..., i], dual_norm * ball.scale)
    return along, whole.l2_lower if method.directed else np.zeros_like(q)


def _curvature(summary: Summary, method: Method, allowed: Spending, q: Floats) -> Floats:
    eta = np.full((*q.shape, len(method.balls)), np.inf)
    if summary.curvature is None:
        return eta
    given = q, allowed.samples, np.maximum(allowed.moment, 1e-300)
    for i in method.curved:
        ball, (on_diagonal, off_diagonal) = method.balls[i], np.moveaxis(summary.curvature[:, :, i], -1, 0)
        eta[..., i] = on_diagonal + curvature.deviation(*given, diagonal=True)
        if ball.norm == "l1":
            others = off_diagonal + curvature.deviation(*given, diagonal=False) if ball.dimension > 1 else 0
            eta[..., i] = np.maximum(eta[..., i], others)
    return eta
