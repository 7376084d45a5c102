"""What each bound of a stored summary may spend, worked out from the manual's tables."""

import math

import numpy as np

from certens.maths.method import Method
from certens.maths.spending import Spending
from certens.maths.tally import Summary


def allowed(summary: Summary, method: Method) -> Spending:
    """Every classifier must have stopped at a look of the schedule."""
    samples = summary.counts.sum(-1)
    of_look = dict(zip(method.schedule.looks, method.schedule.shares, strict=True))
    budget = method.alpha * np.vectorize(of_look.get, otypes=[float])(samples)
    assert math.fsum(of_look.values()) <= 1

    members, moments = len(method.voters.weights), _moment_bounds(method)
    parts = np.empty((*samples.shape, 4))
    for k, name in enumerate(method.voters.names):
        calm, other = (_parts(method, name, each, summary.counts.shape[-1]) for each in (True, False))
        parts[:, k] = np.where(summary.pilot_rate[:, [k]] == 1, calm, other)
    assert (parts >= 0).all() and (parts.sum(-1) <= 1 + 1e-15).all()
    miss, rival, moment, member = np.moveaxis(parts, -1, 0) * budget
    return Spending(samples, miss, rival, moment / moments, member / members)


def _parts(method: Method, name: str, unanimous: bool, classes: int) -> list[float]:
    """For the miss probability, the rival, all moments and all members."""
    moments = rival = members = 0.0
    if method.shares == "fixed":
        if method.order:
            moments = 1 / 4
        if method.two_sided:
            rival = 3 / 8 if method.order else 1 / 2
    else:
        if method.order:
            moments = 1 / 20 if unanimous else 1 / 4
        if method.two_sided and classes > 2:
            rival = 1 / 100 if unanimous else 1 / 4
        if name == "mixture" and not method.noises[0].is_linear:
            members = 1 / 25 if unanimous else 1 / 2
    if name == "mixture" and len(method.noises) > 1:
        members = 1.0
    return [share * (1 - members) for share in (1 - moments - rival, rival, moments)] + [members]


def _moment_bounds(method: Method) -> int:
    others = [ball for ball in method.balls[1:] if ball.wanted]
    count = 2 + len(others) if others else 1
    if method.order == 2:
        count += sum(ball.norm == "l1" or (ball.norm == "l2" and not ball.ray) for ball in others)
    return count
