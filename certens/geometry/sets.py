"""Bounded convex sets of gradients, known by their support function (Petrov et al. 2023, Definition 2)."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.geometry.checks import finite, unbatched, vectors
from certens.maths.arrays import Floats

LISTABLE = 2**22  # the most numbers in a list of corners that we make ourselves
EPSILON = float(np.finfo(np.float64).eps)


class ConvexSet(ABC):
    """A non-empty bounded convex set. `-S`, `t * S`, `S + T`, `S - T` and `S + vector` are lazy."""

    dimension: int
    symmetric = False
    # A smoothing set holds only the gradients of scores in [0, 1], and t times it those of scores in [0, t].
    # This is that t, which follows the set through arithmetic. It is 0 if no smoothing set went in.
    score_range = 0.0
    # A set that came from a factorisation is widened to hold the exact one, and is inside 1 + slack times it.
    slack = 0.0
    drift: Floats | float = 0.0  # how far rounding may have moved the set's shifts, in each coordinate
    __array_ufunc__ = None  # makes `numpy_number * S` call __rmul__

    def support(self, direction: Any) -> Any:
        """ρ(direction), the largest s·direction in the set: a float, or (...) for (..., dimension)."""
        given = vectors(direction, self.dimension, "the direction")
        return unbatched(self.heights(given.reshape(-1, self.dimension)), given)

    def extreme(self, direction: Any) -> Floats:
        """A point of the set that attains `support`, in the shape of `direction`."""
        given = vectors(direction, self.dimension, "the direction")
        return self.peaks(given.reshape(-1, self.dimension)).reshape(given.shape)

    @abstractmethod
    def heights(self, directions: Floats) -> Floats:
        """`support` of (n, dimension) directions, unchecked."""

    @abstractmethod
    def peaks(self, directions: Floats) -> Floats:
        """`extreme` of (n, dimension) directions, unchecked."""

    @abstractmethod
    def extents(self) -> Floats:
        """ρ(eₖ) and ρ(−eₖ) for every coordinate, shape (2, dimension)."""

    @abstractmethod
    def corners(self) -> Floats | None:
        """Points whose hull is the set; None if it is curved or they are too many."""

    def magnitudes(self) -> Floats:
        """For each coordinate, the size of the numbers that `heights` adds up, before any cancel."""
        return self.extents().max(0)

    @property
    def key(self) -> Hashable:
        """Equal keys mean equal sets."""
        return id(self)

    def as_sum(self) -> "Sum":
        """The same set, as an offset and scaled terms."""
        return Sum(np.zeros(self.dimension), [(1.0, self)])

    def __add__(self, other: Any) -> "Sum":
        return minkowski_sum([self, _as_set(other)])

    def __sub__(self, other: Any) -> "Sum":
        return self + -_as_set(other)

    def __rsub__(self, other: Any) -> "Sum":
        return -self + other

    def __mul__(self, factor: Any) -> "Sum":
        scale, whole = finite(factor, "the factor"), self.as_sum()
        if scale.ndim:
            raise InputError(f"A set is scaled by one number, not by an array of shape {scale.shape}.")
        terms = [(float(scale) * size, term) for size, term in whole.terms]
        scaled, stretch = Sum(scale * whole.offset, terms), abs(float(scale))
        scaled.score_range = stretch * self.score_range
        scaled.drift = stretch * self.drift
        if stretch != 1 and scaled.offset.any():
            scaled.drift += EPSILON * np.abs(scaled.offset)
        return scaled

    def __neg__(self) -> "Sum":
        return self * -1.0

    def __radd__(self, other: Any) -> "Sum":
        starts_builtin_sum = isinstance(other, int) and other == 0
        return minkowski_sum([self]) if starts_builtin_sum else self + other

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dimension={self.dimension})"


class Polytope(ConvexSet):
    """The hull of `points`, shape (points, dimension). A flat vector is a single point."""

    def __init__(self, points: Any) -> None:
        self.points = np.atleast_2d(finite(points, "the points"))
        if not self.points.size:
            raise InputError("The set is empty. Give at least one point, with at least one coordinate.")
        if self.points.ndim > 2:
            raise InputError(
                f"Flatten the points to (points, dimension); they have shape {self.points.shape}."
            )
        self.dimension = self.points.shape[1]

    def heights(self, directions: Floats) -> Floats:
        return (directions @ self.points.T).max(1)

    def peaks(self, directions: Floats) -> Floats:
        return self.points[(directions @ self.points.T).argmax(1)]

    def extents(self) -> Floats:
        return np.stack([self.points.max(0), -self.points.min(0)])

    def corners(self) -> Floats:
        return self.points

    @cached_property
    def key(self) -> Hashable:
        return digest(self.points)

    def as_sum(self) -> "Sum":
        return Sum(self.points[0], []) if len(self.points) == 1 else super().as_sum()


class Sum(ConvexSet):
    """offset ⊕ size₁·term₁ ⊕ size₂·term₂ ⊕ …, as the operators make it. A size may be negative."""

    def __init__(self, offset: Floats, terms: Iterable[tuple[float, ConvexSet]]) -> None:
        # aS ⊕ bS = (a + b)S for a convex S, if a and b share their sign (Aux. Lemma 10).
        merged: dict[Hashable, tuple[float, ConvexSet]] = {}
        for size, term in terms:
            size = abs(size) if term.symmetric else size
            kind = (term.key, size > 0)
            if size:
                merged[kind] = (merged.get(kind, (0.0,))[0] + size, term)
        self.offset, self.terms, self.dimension = offset, tuple(merged.values()), len(offset)
        self.slack = max((term.slack for _, term in self.terms), default=0.0)

    def heights(self, directions: Floats) -> Floats:
        return sum((term.heights(size * directions) for size, term in self.terms), directions @ self.offset)

    def peaks(self, directions: Floats) -> Floats:
        start = np.broadcast_to(self.offset, directions.shape).copy()
        return sum((size * term.peaks(size * directions) for size, term in self.terms), start)

    def extents(self) -> Floats:
        start = np.stack([self.offset, -self.offset])
        return sum((abs(size) * term.extents()[:: 1 if size > 0 else -1] for size, term in self.terms), start)

    def magnitudes(self) -> Floats:
        return sum((abs(size) * term.magnitudes() for size, term in self.terms), np.abs(self.offset))

    def corners(self) -> Floats | None:
        points = self.offset[None]
        for size, term in self.terms:
            added = term.corners()
            if added is None or len(points) * added.size > LISTABLE:
                return None
            points = pairwise_sums(points, size * added)
        return points

    def as_sum(self) -> "Sum":
        return self


class Hull(ConvexSet):
    """The hull of a union, as `hull` makes it."""

    def __init__(self, parts: Sequence[ConvexSet]) -> None:
        self.parts, self.dimension = tuple(parts), common_dimension(parts)
        self.slack = max(part.slack for part in parts)

    def heights(self, directions: Floats) -> Floats:
        return np.max([part.heights(directions) for part in self.parts], 0)

    def peaks(self, directions: Floats) -> Floats:
        highest = np.argmax([part.heights(directions) for part in self.parts], 0)
        points = np.empty_like(directions)
        for index in np.unique(highest):
            points[highest == index] = self.parts[index].peaks(directions[highest == index])
        return points

    def extents(self) -> Floats:
        return np.max([part.extents() for part in self.parts], 0)

    def magnitudes(self) -> Floats:
        return np.max([part.magnitudes() for part in self.parts], 0)

    def corners(self) -> Floats | None:
        lists = []
        for part in self.parts:
            if (points := part.corners()) is None:
                return None
            lists.append(points)
        return np.concatenate(lists)


def minkowski_sum(sets: Sequence[ConvexSet]) -> Sum:
    """S₁ ⊕ S₂ ⊕ …, in time and memory that grow with the number of terms, not of corners."""
    common_dimension(sets)
    sums = [each.as_sum() for each in sets]
    offset, drift = sums[0].offset, sets[0].drift
    for each, whole in zip(sets[1:], sums[1:], strict=True):
        offset = offset + whole.offset
        drift = drift + each.drift + EPSILON * np.abs(offset)
    total = Sum(offset, [term for each in sums for term in each.terms])
    total.score_range, total.drift = sum(each.score_range for each in sets), drift
    return total


def hull(sets: Iterable[ConvexSet]) -> ConvexSet:
    """The smallest convex set around all of `sets`: from class-wise sets, the uniform one."""
    sets = list(sets)
    common_dimension(sets)
    points, others = [], []
    balls: dict[Hashable, tuple[float, ConvexSet]] = {}
    for each in sets:
        whole = each.as_sum()
        if isinstance(each, Polytope) or not whole.terms:
            points.append(each.points if isinstance(each, Polytope) else whole.offset[None])
        elif len(whole.terms) == 1 and whole.terms[0][1].symmetric and not whole.offset.any():
            size, term = whole.terms[0]
            balls[term.key] = (max(size, balls.get(term.key, (0.0,))[0]), term)
        else:
            others.append(each)
    others += [size * term for size, term in balls.values()]
    others += [Polytope(np.concatenate(points))] if points else []
    union = Hull(others) if len(others) > 1 else copy.copy(others[0])
    union.score_range = max(each.score_range for each in sets)
    union.drift = reduce(np.maximum, (each.drift for each in sets))
    return union


def common_dimension(sets: Sequence[Any]) -> int:
    """The dimension of one or more sets, which must agree."""
    if not len(sets):
        raise InputError("No sets were given. Give at least one.")
    for each in sets:
        if not isinstance(each, ConvexSet):
            raise InputError(f"Expected a set, not {type(each).__name__}. Wrap gradients in Polytope(...).")
    dimensions = sorted({each.dimension for each in sets})
    if len(dimensions) > 1:
        raise InputError(f"The sets have different dimensions, {dimensions}. Give them all in one space.")
    return dimensions[0]


def dot_error(length: int) -> float:
    """Bounds the rounding error of x·y as a share of |x|·|y|, with room for a few scalings on the way.

    It is γₙ of Higham, Accuracy and Stability of Numerical Algorithms, Section 3.1.
    """
    return (length / 2 + 2) * EPSILON


def pairwise_sums(first: Floats, second: Floats) -> Floats:
    """Every row of `first` plus every row of `second`."""
    return (first[:, None] + second).reshape(-1, first.shape[1])


def digest(array: Floats) -> Hashable:
    """A short stand-in for the contents of an array."""
    return array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _as_set(value: Any) -> ConvexSet:
    if isinstance(value, ConvexSet):
        return value
    shift = finite(value, "the shift")
    if shift.ndim > 1:
        raise InputError(f"A set is shifted by a flat vector, not by shape {shift.shape}. Flatten it.")
    return Polytope(shift)
