"""The radii of a mixture from its members' own bounds (Petrov et al. 2023). Their noises may differ."""

import numpy as np

from certens.maths.arrays import Floats
from certens.maths.method import Method

_FARTHEST = 40  # a distance at which every noise keeps nothing
_MARGIN = 1e-12


def radii(miss_probabilities: Floats, method: Method) -> Floats:
    """(inputs, balls), from (inputs, members) upper bounds on how often each misses the mixture's class.

    The safe set need not be convex, so each member is taken at its own worst point of the ball.
    """
    members = len(method.voters.weights)
    noises = method.noises * (members // len(method.noises))
    units = np.broadcast_to(method.noise_units, (members, len(method.balls)))
    safe = np.zeros((len(miss_probabilities), len(method.balls)))
    unsafe = safe + _FARTHEST * units.max(0)
    for _ in range(48):
        middle = (safe + unsafe) / 2
        kept = sum(
            weight * noise.kept(miss_probabilities[:, [j]], middle / units[j])
            for j, (weight, noise) in enumerate(zip(method.voters.weights, noises, strict=True))
        )
        holds = kept > 0.5 + _MARGIN
        safe, unsafe = np.where(holds, middle, safe), np.where(holds, unsafe, middle)
    return safe
