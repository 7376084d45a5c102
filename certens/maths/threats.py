"""Threats: a norm, alone, on a subspace or along a ray, and which of their balls contain which."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.maths.arrays import Floats, Integers, as_floats

NORMS = ("l2", "l1", "linf")
_INVERSE_EXPONENT = {"l1": 1.0, "l2": 0.5, "linf": 0.0}
_COLOURS = ("red", "green", "blue")
_PATCH = re.compile(r"patch(\d+)(?:x(\d+))?(?:@(\d+),(\d+))?")
_LARGEST_BASIS = 2**28  # numbers; 2 GiB


@dataclass(frozen=True, eq=False)
class Threat:
    """A norm on a subspace or a ray that is given as an array. Its radius is reported as `"{norm}:{name}"`.

    `mask` marks the coordinates that may change, and broadcasts to one input's shape. `basis` holds vectors
    that span the subspace, one a row, flat or shaped like an input. `direction` is one vector, flat or
    broadcast to an input's shape: the input may move that way, and not the opposite way. The last two go with
    `l2` only, and their lengths do not matter.
    """

    norm: str
    mask: Any = None
    basis: Any = None
    name: str | None = None
    direction: Any = None

    @property
    def full_name(self) -> str:
        kind = "mask" if self.mask is not None else "basis" if self.basis is not None else "ray"
        return f"{self.norm}:{self.name or kind}"


@dataclass(frozen=True, eq=False)
class Subspace:
    """Either flat coordinates or orthonormal rows; with neither, the whole space.

    A `ray` is the half of a line to which its one row points. `weights` are the sizes of the coordinates of
    an ℓ∞ ball's corners, where they differ, with a mean square of 1.
    """

    coordinates: Integers | None = None
    basis: Floats | None = None
    ray: bool = False
    weights: Floats | None = None

    def project(self, vectors: Floats) -> Floats:
        if self.basis is not None:
            return vectors @ self.basis.T
        return vectors if self.coordinates is None else vectors[..., self.coordinates]

    def lies_in(self, other: "Subspace") -> bool:
        """True only if it certainly does."""
        if other is self or other is WHOLE:
            return True
        if self.coordinates is None or other.coordinates is None:
            return False
        return self._marks & other._marks == self._marks

    @cached_property
    def _marks(self) -> int:
        """A bit for each coordinate, as every pair of threats is compared."""
        assert self.coordinates is not None
        marked = np.bincount(self.coordinates) > 0
        return int.from_bytes(np.packbits(marked, bitorder="little").tobytes(), "little")


WHOLE = Subspace()


@dataclass(frozen=True)
class ThreatBall:
    """All that the solvers need to know of a threat."""

    name: str
    norm: str
    dimension: int
    inside: tuple[int, ...]  # the balls whose subspace contains this one's
    wanted: bool = True  # if not, it spends no α and has only the radius that the others imply
    ray: bool = False  # one way along a line. No other ball lies inside it

    @property
    def scale(self) -> float:
        """The radius of this ball when its extreme points lie at ℓ2 distance 1."""
        return self.dimension**-0.5 if self.norm == "linf" else 1.0

    @property
    def uses_curvature(self) -> bool:
        """Whether second order can help."""
        is_round_subspace = self.norm == "l2" and self.name != "l2" and not self.ray
        return self.wanted and (self.norm == "l1" or is_round_subspace)


def resolve(threats: Sequence[str | Threat], shape: tuple[int, ...]) -> dict[ThreatBall, Subspace]:
    """The three full norms, in the order of `NORMS`, and then the threats on subspaces."""
    wanted: dict[str, tuple[str, Subspace]] = {}
    given = [threats] if isinstance(threats, str | Threat) else threats
    for threat in dict.fromkeys(each if isinstance(each, Threat) else str(each) for each in given):
        name, norm, subspace = _resolve_one(threat, shape)
        if name in wanted:
            raise InputError(f"Two threats are called {name}. Give each Threat a name of its own.")
        wanted[name] = norm, subspace
    if not wanted:
        raise InputError("There is no threat to certify against. Name one, such as l2.")
    every = {norm: (norm, WHOLE) for norm in NORMS} | wanted
    if len(set(map(column_name, every))) < len(every):
        raise InputError("Two threats' names differ only in punctuation. Rename one.")

    balls = {}
    for name, (norm, subspace) in every.items():
        inside = tuple(j for j, (_, other) in enumerate(every.values()) if subspace.lies_in(other))
        dimension = len(subspace.project(np.zeros(math.prod(shape))))
        balls[ThreatBall(name, norm, dimension, inside, name in wanted, subspace.ray)] = subspace
    return balls


def containment(balls: Sequence[ThreatBall]) -> Floats:
    """Entry (i, j): the radius of a ball i that fits inside the unit ball j; 0 if none is known to."""
    factors = np.zeros((len(balls), len(balls)))
    for i, ball in enumerate(balls):
        for j in ball.inside:
            spread = max(_INVERSE_EXPONENT[balls[j].norm] - _INVERSE_EXPONENT[ball.norm], 0)
            # A vector of a subspace with any basis can be spread over every coordinate.
            aligned = ball.norm != "l2" or j >= len(NORMS)
            factors[i, j] = (ball.dimension if aligned else balls[j].dimension) ** -spread
    return factors


def with_those_implied(radius: Floats, balls: Sequence[ThreatBall]) -> Floats:
    """Each ball's radius on the last axis, or a larger one if that fits inside another's."""
    factors = containment(balls)
    inside = [list(ball.inside) for ball in balls]
    return np.stack([(radius[..., own] * factors[i, own]).max(-1) for i, own in enumerate(inside)], -1)


def column_name(threat: str) -> str:
    """`l2:red` as `l2_red`."""
    return re.sub(r"\W", "_", threat, flags=re.ASCII)


def _resolve_one(threat: str | Threat, shape: tuple[int, ...]) -> tuple[str, str, Subspace]:
    if not isinstance(threat, Threat):
        norm, colon, place = str(threat).partition(":")
        if norm in (*NORMS, "l0") and not colon:
            return norm, norm, WHOLE
        threat = Threat(norm, mask=_named_mask(str(threat), place, shape), name=place)
    if threat.norm not in (*NORMS, "l0"):
        raise InputError(f"Unknown norm {threat.norm!r} in a threat. The norms are l1, l2 and linf.")
    if sum(array is not None for array in (threat.mask, threat.basis, threat.direction)) != 1:
        raise InputError(
            "A Threat takes either a mask or a basis or a direction. "
            "For the whole space, write 'l2' or the like."
        )
    if threat.mask is not None:
        return threat.full_name, threat.norm, _from_mask(threat.mask, shape)
    if threat.direction is not None:
        if threat.norm != "l2":
            raise InputError(
                f"A ray is measured in l2, not {threat.norm}. Write Threat('l2', direction=...)."
            )
        return threat.full_name, "l2", _from_direction(threat.direction, shape)
    if threat.norm != "l2":
        raise InputError(f"A basis goes with l2 only, as {threat.norm} depends on the axes. Use a mask.")
    return threat.full_name, "l2", _from_basis(threat.basis, shape)


def _named_mask(threat: str, place: str, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, dtype=bool)
    if place in _COLOURS:
        if len(shape) < 2 or shape[0] != 3:
            raise InputError(
                f"The threat {threat} needs three channels first, but an input's shape is {shape}."
            )
        mask[_COLOURS.index(place)] = True
    elif channel := re.fullmatch(r"channel(\d+)", place):
        if not shape or int(channel[1]) >= shape[0]:
            raise InputError(f"The threat {threat} names a channel (from 0) that the shape {shape} lacks.")
        mask[int(channel[1])] = True
    elif patch := _PATCH.fullmatch(place):
        height, width = int(patch[1]), int(patch[2] or patch[1])
        rows, columns = (0, 0, *shape)[-2:]
        top, left = (
            (int(patch[3]), int(patch[4])) if patch[3] else ((rows - height) // 2, (columns - width) // 2)
        )
        if min(top, left) < 0 or top + height > rows or left + width > columns:
            raise InputError(f"The patch of the threat {threat} does not fit in an input of shape {shape}.")
        mask[..., top : top + height, left : left + width] = True
    else:
        raise InputError(
            f"Unknown threat {threat!r}. Write l1, l2 or linf, alone or followed by a subspace, "
            "as in l2:red, l1:channel0, l2:patch8 or linf:patch8x4@0,16."
        )
    return mask


def _from_mask(mask: Any, shape: tuple[int, ...]) -> Subspace:
    marks = as_floats(mask)
    if not np.isin(marks, (0, 1)).all():
        raise InputError("A mask holds only True and False, or 1 and 0. For other vectors, give a basis.")
    try:
        coordinates = np.flatnonzero(np.broadcast_to(marks, shape))
    except ValueError:
        raise InputError(f"A mask of shape {marks.shape} does not fit an input of shape {shape}.") from None
    if not len(coordinates):
        raise InputError("A threat's mask is empty. Mark at least one coordinate.")
    return Subspace(coordinates=coordinates)


def _from_direction(direction: Any, shape: tuple[int, ...]) -> Subspace:
    vector = as_floats(direction)
    if vector.shape != (math.prod(shape),):
        try:
            vector = np.broadcast_to(vector, shape).ravel()
        except ValueError:
            raise InputError(
                f"A direction of shape {vector.shape} does not fit an input of shape {shape}. "
                "Give one vector, for all the inputs."
            ) from None
    if not np.isfinite(vector).all() or not vector.any():
        raise InputError("A direction must be finite, and not zero.")
    vector = vector / np.abs(vector).max()  # squares could underflow
    return Subspace(basis=vector[None] / np.linalg.norm(vector), ray=True)


def _from_basis(basis: Any, shape: tuple[int, ...]) -> Subspace:
    if math.prod(np.shape(basis)) > _LARGEST_BASIS:
        raise InputError(
            f"A basis may hold {_LARGEST_BASIS:,} numbers at most. Use fewer vectors, or a mask."
        )
    vectors, size = as_floats(basis), math.prod(shape)
    if vectors.shape[1:] not in (shape, (size,)):
        raise InputError(
            f"A basis needs one vector a row, of shape {shape} or flat, but has {vectors.shape}."
        )
    vectors = vectors.reshape(-1, size)
    lengths = np.abs(vectors).max(1)  # squares could underflow, and so drop a vector
    if not np.isfinite(lengths).all() or not lengths.any():
        raise InputError("A basis must be finite, and hold a vector that is not zero.")
    _, singular, rows = np.linalg.svd(vectors[lengths > 0] / lengths[lengths > 0, None], full_matrices=False)
    return Subspace(basis=rows[singular > 1e-13 * singular[0]])
