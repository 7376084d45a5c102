"""The safe region that a probability and a gradient give (Mohapatra et al. 2020, Theorem 3 and Figure 3)."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.geometry.checks import finite, number, unbatched, vectors
from certens.maths.arrays import Floats
from certens.maths.gaussian import first_order
from certens.maths.gaussian.dual import MAX_DISTANCE
from certens.maths.noises import Gaussian
from certens.maths.normal import largest_gradient

_ROUNDING = 1e-6  # relative: room for a gradient that was computed in float32
_LONGEST = 0.9999  # of the largest gradient. Closer to it, rounding would decide how far the region goes
_LEAST_ACROSS = 0.06  # of the largest gradient


@dataclass(frozen=True, eq=False)
class SafeRegion:
    """The perturbations under which a class of a Gaussian-smoothed classifier keeps half of the votes.

    It is convex, round about its `axis`, and longest towards it. If it `is_estimate`, its shape is certified
    about the true gradient, but its axis is only a guess at that: no single perturbation is certified.
    """

    miss_probability: float  # from above
    norm: tuple[float, float]  # bounds on σ times the gradient's length
    sigma: float
    axis: Floats = field(repr=False)  # the unit vector along the gradient; zero if there is none
    is_estimate: bool = False

    @property
    def dimension(self) -> int:
        return len(self.axis)

    def reach(self, direction: Any) -> Any:
        """The largest t with t·direction inside, rounded down. The search ends at 10σ. Batched."""
        given = vectors(direction, self.dimension, "the direction")
        directions = given.reshape(-1, self.dimension)
        lengths = np.linalg.norm(directions, axis=1)
        if not lengths.all():
            raise InputError("A direction is zero. Give a vector that points somewhere.")
        cosines, places = np.unique(directions @ self.axis / lengths, return_inverse=True)
        low, high = self.norm
        along = -cosines * np.where(cosines > 0, low, high)
        # Close to the axis the solver gives up the gradient across, so a looser bound can prove more.
        across = _LEAST_ACROSS * float(largest_gradient(self.miss_probability))
        looser = -math.sqrt(max(low**2 - across**2, 0))
        along = np.append(along, looser)
        q, g = np.full_like(along, self.miss_probability), np.full_like(along, low)
        found = first_order.solve(q, along, g, ray=True).distance
        distance = np.where(along < looser, np.maximum(found, found[-1]), found)[places]
        return unbatched(self.sigma * np.minimum(distance, MAX_DISTANCE) / lengths, given)


def safe_region(probability: Any, gradient: Any, sigma: Any) -> SafeRegion:
    """From the exact probability of a class under noise of deviation `sigma`, and its exact gradient.

    It grows towards a halfspace as the gradient nears its largest, which is a linear classifier's.
    """
    top, deviation = number(probability, "the probability"), number(sigma, "sigma", positive=True)
    if not 0.5 < top < 1:
        raise InputError(f"A safe region needs a probability over one half and under 1, not {top:g}.")
    slope = deviation * finite(gradient, "the gradient").ravel()
    length, most = float(np.linalg.norm(slope)), float(largest_gradient(1 - top))
    if length > most * (1 + _ROUNDING):
        raise InputError(
            f"At this probability no classifier has a gradient longer than {most / deviation:.4g}, and this "
            "one is. For a sampled gradient, use estimated_region(result, row)."
        )
    return SafeRegion(1 - top, (min(length, _LONGEST * most), length), deviation, _unit(slope))


def estimated_region(result: Any, row: int = 0) -> SafeRegion:
    """The region at one input of a result, or of one of its classifiers, about the estimated gradient."""
    noises = getattr(result, "noises", ())
    if len(noises) > 1 or any(not isinstance(noise, Gaussian) or noise.constants for noise in noises):
        raise InputError(
            "A safe region needs Gaussian noise, with one sigma for all coordinates and members."
        )
    if getattr(result, "gradient", None) is None:
        raise InputError(
            "Give a result that has its gradients: certify at order 1, with keep_gradients=True."
        )
    if not 0 <= row < len(result.gradient):
        raise InputError(f"The result has rows 0 to {len(result.gradient) - 1}, and no row {row}.")
    miss_probability = 1 - float(result.probability_lower[row])
    if miss_probability >= 0.5:
        raise InputError(f"Row {row} has no safe region of first order: its top class may be under one half.")
    low, high = (result.sigma * float(end) for end in result.gradient_norm["l2"][row])
    axis = _unit(finite(result.gradient[row], "the gradient").ravel())
    return SafeRegion(miss_probability, (min(low, high), high), result.sigma, axis, is_estimate=True)


def _unit(vector: Floats) -> Floats:
    return vector / (np.linalg.norm(vector) or 1)
