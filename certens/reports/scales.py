"""How the radii of one certification's threats relate to each other, for each classifier."""

from collections.abc import Mapping, Sequence

import numpy as np

from certens.maths.arrays import Floats
from certens.maths.method import Method
from certens.maths.noises import Noise
from certens.maths.threats import NORMS, with_those_implied


def scales(method: Method, classifier: int) -> Floats:
    """Each ball's radius at order 0, where that in the norm of the classifier's noise is 1.

    For a mixture of different noises they are the least of the members', and only a guide.
    """
    noises, units = _rows(method, classifier)
    own = [NORMS.index(noise.norm) for noise in noises]
    return (units / units[np.arange(len(units)), own][:, None]).min(0)


def from_zeroth(method: Method, classifier: int) -> Floats | None:
    """The factors from `radius_zeroth` to each ball's radius. None if that is no other certificate."""
    if method.is_exact or not (method.order or method.two_sided) or len(method.noises_of(classifier)) > 1:
        return None
    return method.units[classifier] / method.units[classifier, method.own_ball]


def decided(method: Method, classifier: int, targets: Mapping[str, Sequence[float]]) -> list[list[float]]:
    """For each ball, its targets and, at order 0, those of the balls whose radii are a fixed multiple."""
    found = [list(targets.get(ball.name, ())) for ball in method.balls]
    if method.order or method.is_exact:
        return found
    noises, units = _rows(method, classifier)
    units = with_those_implied(units, method.balls)
    # A subspace has caps of its own, so only the full norms keep step.
    count = len(NORMS) if any(noise.caps_needed for noise in noises) else len(method.balls)
    for i, j in np.ndindex(count, count):
        factors = units[:, i] / units[:, j]
        if i != j and np.allclose(factors, factors[0], rtol=1e-8, atol=0):
            found[i] += [float(factors[0] * target) for target in targets.get(method.balls[j].name, ())]
    return found


def _rows(method: Method, classifier: int) -> tuple[tuple[Noise, ...], Floats]:
    """The classifier's noises, and their (noises, balls) units."""
    noises = method.noises_of(classifier)
    return noises, method.noise_units if len(noises) > 1 else method.units[[classifier]]
