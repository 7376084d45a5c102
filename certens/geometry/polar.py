"""Polar sets (Petrov et al. 2023, Definition 3), and the largest ball inside several of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from certens.errors import InputError
from certens.geometry.balls import Ball, dual, unit_ball
from certens.geometry.sets import ConvexSet, Polytope, Sum, dot_error
from certens.geometry.widths import Ruler
from certens.maths.arrays import Floats

ROUNDING = 1e-12  # far above float64's error in a sum where nothing cancels, and far below what is printed


class Radius(float):
    """A safe radius, as a float. The true radius lies between it and `at_most`."""

    at_most: float

    def __new__(cls, safe: float, at_most: float = math.inf) -> "Radius":
        radius = super().__new__(cls, safe)
        radius.at_most = max(float(at_most), float(safe))
        return radius

    @property
    def exact(self) -> bool:
        """True: this is the largest radius, to nine digits. False: it may be only a safe bound."""
        return self.at_most <= self * (1 + 1e-9)


@dataclass(frozen=True, eq=False)
class Polar:
    """{δ : ρ(δ − centre) ≤ gap}, with ρ the support function of `gradients`. It holds the origin.

    Only the region of a local certificate has a centre.
    """

    gradients: ConvexSet
    gap: float
    centre: Floats | None = None

    def holds(self, points: Floats) -> NDArray[np.bool_]:
        """Whether each of (n, dimension) points is inside."""
        return self.gradients.heights(points if self.centre is None else points - self.centre) <= self.gap

    def reach(self, directions: Floats) -> Floats:
        """The largest t with t·direction inside, for each of (n, dimension) directions."""
        heights = self.gradients.heights(directions)
        if self.centre is None:
            return _divide(self.gap, heights)
        # ρ(tv − c) ≥ tρ(v) − ρ(c) bounds t from above.
        outside = _divide(self.gap + self.gradients.heights(self.centre[None]), heights)
        low, high = np.zeros_like(outside), np.where(heights > 0, outside, 0)
        for _ in range(60):
            middle = (low + high) / 2
            inside = self.holds(middle[:, None] * directions)
            low, high = np.where(inside, middle, low), np.where(inside, high, middle)
        return np.where(heights > 0, low, np.inf)

    def safe_reach(self, directions: Floats) -> Floats:
        """`reach`, less what rounding may have added to it where the products cancel."""
        if self.centre is not None:
            shrunk = self._shrunk(self.centre)
            if (room := shrunk._room_in_box(self.centre)) is None:
                return shrunk.reach(directions)
            return _divide(np.where(directions > 0, room[0], room[1]), np.abs(directions)).min(1)
        gradients = self.gradients
        share = dot_error(gradients.dimension + len(gradients.as_sum().terms))
        errors = share * gradients.magnitudes() + gradients.drift
        return _divide(self.gap, gradients.heights(directions) + np.abs(directions) @ errors)

    def radius(self, ruler: Ruler, *, fine: bool) -> Radius:
        """The largest multiple of the ruler's ball inside."""
        if self.centre is not None:
            safe = self._shrunk(self.centre)._radius_off_centre(ruler, self.centre)
            grown = replace(self, gap=(self.gap + self._doubt(self.centre)) * (1 + self.gradients.slack))
            return Radius(safe, grown._radius_off_centre(ruler, self.centre).at_most * (1 + ruler.ball.slack))
        width = ruler.measure(self.gradients, fine=fine)
        return Radius(*(self.gap / float(end) if end > 0 else math.inf for end in (width.high, width.low)))

    def _doubt(self, centre: Floats) -> float:
        """Bounds the error of the room that is left to an input near the edge of a region."""
        facets = self.gradients
        if isinstance(facets, Ball) and facets.axes.ndim == 1:  # the terms of its norm are all positive
            return 2 * dot_error(1 if facets.p == 1 else len(centre)) * self.gap
        return dot_error(len(centre)) * (self.gap + float(np.abs(centre) @ facets.magnitudes()))

    def _shrunk(self, centre: Floats) -> "Polar":
        return replace(self, gap=self.gap - self._doubt(centre))

    def _room_in_box(self, centre: Floats) -> Floats | None:
        """How far each coordinate may rise and fall, shape (2, dimension); None unless this is a box."""
        facets = self.gradients
        if not (isinstance(facets, Ball) and facets.p == 1 and facets.axes.ndim == 1):
            return None
        return np.maximum(self.gap / facets.extents() + np.stack([centre, -centre]), 0)

    def _radius_off_centre(self, ruler: Ruler, centre: Floats) -> Radius:
        facets, ball = self.gradients, ruler.ball
        if (sides := self._room_in_box(centre)) is not None:
            exact = _divide(sides, ball.extents()).min()
        elif (normals := facets.corners()) is not None:
            rates = ball.heights(normals) + ruler.cancellation(facets)
            exact = _divide(np.maximum(self.gap + normals @ centre, 0), rates).min()
        else:
            room = max(self.gap - facets.heights(-centre[None])[0], 0)
            safe = Polar(facets, room).radius(ruler, fine=True)
            return Radius(safe, self.reach(ball.peaks(facets.peaks(-centre[None])))[0])
        return Radius(exact, exact)


def largest_ball(limits: Sequence[Polar], ball: Ball | Polytope) -> Radius:
    """The largest multiple of `ball` inside all the limits, rounded down."""
    ruler, safe, at_most = Ruler(ball), math.inf, math.inf
    rough = [limit.radius(ruler, fine=False) for limit in limits]
    for index in np.argsort(rough):
        if rough[index] >= safe:  # neither this limit nor a later one can bind
            break
        radius = rough[index] if rough[index].exact else limits[index].radius(ruler, fine=True)
        safe, at_most = min(safe, radius), min(at_most, radius.at_most)
    return Radius(safe * (1 - ROUNDING), at_most * (1 + ROUNDING))


def region_limit(region: ConvexSet) -> Polar:
    """A ball or a polytope of perturbations, on or off the origin, written as a polar set."""
    whole = region.as_sum()
    if len(whole.terms) == 1 and isinstance(whole.terms[0][1], Ball):
        centre, shape = whole.offset, unit_ball(Sum(0 * whole.offset, whole.terms), None)
    elif (corners := region.corners()) is not None:
        centre, shape = corners.mean(0), Polytope(corners - corners.mean(0))
    else:
        raise InputError("A region is one ball, which may be shifted, or a Polytope. Give one of these.")
    limit = Polar(dual(shape), 1.0, centre if centre.any() else None)
    if limit.gradients.heights(-centre[None])[0] > 1 + ROUNDING + limit.gradients.slack:
        raise InputError("The region does not hold the input. Give it as perturbations: subtract the input.")
    return limit


def _divide(room: Floats | float, rates: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.divide(room, rates, out=np.full(rates.shape, np.inf), where=rates > 0)
