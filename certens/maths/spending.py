"""Dividing α between the bounds of one classifier at one input.

The division follows from the settings, the pilot and the look, and never from the samples that it bounds.
"""

from dataclasses import dataclass

import numpy as np

from certens.errors import InputError
from certens.maths import binomial
from certens.maths.arrays import Floats, Integers
from certens.maths.method import Method

_MEMBERS_IF_UNANIMOUS = 0.04  # of a Gaussian mixture's α


@dataclass(frozen=True)
class Spending:
    """(inputs, classifiers) arrays: the look's sample count, and the chance that each bound may fail."""

    samples: Integers
    miss: Floats
    rival: Floats  # 0 where there is no such bound, as below
    moment: Floats  # for each bound on the gradient or the second moment
    member: Floats  # for each member of the mixture


def divide(method: Method, pilot_rate: Floats, samples: Integers, classes: int) -> Spending:
    whole, members = method.alpha * method.schedule.share(samples), np.zeros(samples.shape)
    unanimous = pilot_rate == 1
    if (k := method.mixture) is not None:
        members[:, k] = 1 if len(method.noises) > 1 else np.where(unanimous[:, k], _MEMBERS_IF_UNANIMOUS, 0.5)
    own = whole * (1 - members)
    rival, moments = _shares(method, unanimous, classes)
    # ‖m‖₂ from above, from below if that is used, and the balls' own.
    count = 1 + bool(method.directed) + len(method.directed) + len(method.curved)
    each_member = whole * members / len(method.voters.members)
    return Spending(samples, own * (1 - rival - moments), own * rival, own * moments / count, each_member)


def unanimous_share(method: Method) -> float:
    """The share of the miss probability's bound after a unanimous pilot."""
    rival, moments = _shares(method, np.array(True), classes=3)
    return float(1 - rival - moments)


def unanimous_shares(method: Method) -> list[float]:
    """That share, and the smaller one that the mixture's radius rests on, if its members get any."""
    usual = unanimous_share(method)
    if method.mixture is None:
        return [usual]
    if len(method.noises) > 1:
        return [usual, 1 / len(method.voters.members)]
    return [usual, usual * (1 - _MEMBERS_IF_UNANIMOUS)]


def check_can_certify(method: Method) -> None:
    alpha = method.alpha * unanimous_share(method) * method.schedule.shares[-1]
    needed = max(binomial.fewest_trials(alpha), 2 if method.order else 1)
    if method.n < needed and not method.is_exact:
        raise InputError(
            f"n={method.n} can never certify anything at alpha={method.alpha}, even if every vote agrees. "
            f"The smallest n that can is {needed}."
        )


def _shares(method: Method, unanimous: np.ndarray, classes: int) -> tuple[Floats, Floats]:
    """Of the rival's bound, and of all those on moments. The miss probability gets the rest.

    A bound widens only with the logarithm of its share, so a small share still buys most of its gain.
    """
    nothing = np.zeros(unanimous.shape)
    if method.shares == "fixed":
        moments = nothing + (0.25 if method.order else 0)
        return (1 - moments) / 2 if method.two_sided else nothing, moments
    moments = np.where(unanimous, 0.05, 0.25) if method.order else nothing
    has_rival = method.two_sided and classes > 2  # with two classes, the rival's votes are the misses
    return np.where(unanimous, 0.01, 0.25) if has_rival else nothing, moments
