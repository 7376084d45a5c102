"""Spending α: from a summary to all the bounds that hold together for one classifier at one input."""

from dataclasses import dataclass

import numpy as np

from certens.errors import InputError
from certens.maths import binomial
from certens.maths.gaussian import curvature, estimators
from certens.maths.normal import Floats, largest_gradient, quantile
from certens.maths.stopping import Schedule
from certens.maths.tally import ESTIMATORS, Summary, centre
from certens.maths.threats import Ball


@dataclass(frozen=True)
class Method:
    """How tallies become certificates. All of it is fixed before sampling. The first ball is the full ℓ2."""

    sigma: float
    alpha: float
    order: int
    estimator: str
    two_sided: bool
    schedule: Schedule
    balls: tuple[Ball, ...]

    def __post_init__(self) -> None:
        needed = max(
            binomial.fewest_trials(self.miss_alpha * self.schedule.shares[-1]), 2 if self.order else 1
        )
        if self.n < needed:
            raise InputError(
                f"n={self.n} can never certify anything at alpha={self.alpha}, even if every vote agrees. "
                f"The smallest n that can is {needed}."
            )

    @property
    def n(self) -> int:
        return self.schedule.looks[-1]

    @property
    def miss_alpha(self) -> float:
        """The share of the miss probability's bound. With `two_sided`, the rival's has as much."""
        return self.alpha * (0.75 if self.order else 1.0) / (2 if self.two_sided else 1)

    @property
    def directed(self) -> list[int]:
        """The balls that get a bound of their own on the gradient along their directions."""
        return [i for i, ball in enumerate(self.balls) if i and ball.wanted and self.order]

    @property
    def curved(self) -> list[int]:
        """The balls that get a bound on the second moment."""
        return [i for i, ball in enumerate(self.balls) if ball.uses_curvature and self.order == 2]

    @property
    def delta(self) -> float:
        """The share of each other bound: ‖m‖₂ from above, from below if that is used, and the balls' own."""
        return self.alpha / 4 / (1 + bool(self.directed) + len(self.directed) + len(self.curved))


@dataclass(frozen=True)
class Bounds:
    """Arrays of (inputs, classifiers), some with a last axis of balls. They hold together with 1 − α."""

    miss_probability: Floats  # q, from above
    two_sided: Floats  # the distance from the top class and its rival; 0 unless paid for
    along: Floats  # a ≥ −m·v for each ball's extreme directions v. Only a ray's can be negative
    norm: Floats  # g ≤ ‖m‖₂
    curvature: Floats  # η for each ball; infinite unless paid for


def miss_bound(summary: Summary, schedule: Schedule, alpha: float) -> Floats:
    """The upper bound on the miss probability, by the rule under which sampling stopped."""
    samples = summary.samples[:, None]
    return binomial.upper_bound(summary.misses, samples, alpha * schedule.share(samples))


def bounds(summary: Summary, method: Method) -> Bounds:
    q = miss_bound(summary, method.schedule, method.miss_alpha)
    two_sided = _two_sided(summary, method, q) if method.two_sided else np.zeros_like(q)

    # From one half upwards nothing rests on the gradient, and only what is true of every q is said of it.
    along = np.repeat(largest_gradient(np.minimum(q, 0.5))[..., None], len(method.balls), -1)
    norm, eta = np.zeros_like(q), np.full_like(along, np.inf)
    if method.order:
        found = _gradient_bounds(summary, method, q)
        along = np.minimum(along, found.l2_upper[..., :1])
        for i in method.directed:
            ball = method.balls[i]
            dual_norm = {"l1": found.linf_upper, "l2": found.l2_upper, "linf": found.l1_upper}[ball.norm]
            if ball.ray:  # its peak is −Z·v, so this is that plus one deviation
                dual_norm = found.linf_upper
            along[..., i] = np.minimum(along[..., i], dual_norm[..., i] * ball.scale)
            norm = found.l2_lower[..., 0]
    if method.curved:
        assert summary.curvature is not None
        on, off = (curvature.deviation(q, method.n, method.delta, diagonal=kind) for kind in (True, False))
        for i in method.curved:
            eta[..., i] = summary.curvature[..., i, 0] + on
            if method.balls[i].norm == "l1":
                # Whichever entry of the true H is largest, it is fixed, and its own deviation covers it.
                # The march scales η up, which a negative one would not survive.
                others = summary.curvature[..., i, 1] + off if method.balls[i].dimension > 1 else 0
                eta[..., i] = np.maximum(eta[..., i], others)
    return Bounds(q, two_sided, along, norm, eta)


def _gradient_bounds(summary: Summary, method: Method, q: Floats) -> estimators.NormBounds:
    assert summary.gradient is not None
    statistics = summary.gradient[:, :, ESTIMATORS.index(method.estimator)]
    dimension = np.array([ball.dimension for ball in method.balls], dtype=np.float64)
    if method.estimator == "subgaussian":
        return estimators.subgaussian(statistics, dimension, method.n, method.delta)
    c = centre(summary.pilot_rate, method.estimator)
    return estimators.adaptive(statistics, dimension, method.n, method.delta, q[..., None], c[..., None])


def _two_sided(summary: Summary, method: Method, q: Floats) -> Floats:
    """Theorem 1 of Cohen et al. 2019. The largest rival count is at least the true runner-up's: no union."""
    rivals = np.where(np.arange(summary.counts.shape[-1]) == summary.top[..., None], 0, summary.counts)
    rival = binomial.upper_bound(rivals.max(-1), method.n, method.miss_alpha)
    return np.maximum((-quantile(q) - quantile(rival)) / 2 - 1e-14, 0)
