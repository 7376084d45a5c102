"""S-Lipschitz certificates, and the classical ones (Petrov et al. 2023, Theorems 1 and 2, Proposition 1)."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.geometry.balls import Ball, dual, norms, unit_ball
from certens.geometry.checks import both_orders, finite, number, unbatched, vectors
from certens.geometry.polar import ROUNDING, Polar, Radius, largest_ball, region_limit
from certens.geometry.sets import ConvexSet, Polytope, common_dimension
from certens.geometry.widths import Ruler
from certens.maths.arrays import Floats

# (i, j) -> a set that holds every gradient of score i less score j
Differences = Callable[[int, int], ConvexSet]

_RANGE_TOLERANCE = 1e-6  # room for probabilities that were averaged in float32


@dataclass(frozen=True, eq=False)
class HeadDifferences:
    """The `Differences` of a linear head, whose features have their gradients in the ℓ2 ball `features`."""

    weight: Floats
    features: Ball

    def __call__(self, i: int, j: int) -> ConvexSet:
        return norms(self.weight[i] - self.weight[j], 2) * self.features


@dataclass(frozen=True, eq=False)
class Certificate:
    """A closed convex set of perturbations under which no class overtakes `prediction`.

    On its boundary a class may draw level. If the top scores are `tied`, it holds only the origin.
    """

    prediction: int
    tied: bool
    dimension: int
    scores: Floats = field(repr=False)
    differences: Differences = field(repr=False)
    rivals: tuple[Polar, ...] = field(repr=False)
    regions: tuple[Polar, ...] = field(repr=False)

    @property
    def limits(self) -> tuple[Polar, ...]:
        """The polar sets whose intersection this is."""
        return self.rivals + self.regions

    def contains(self, delta: Any) -> Any:
        """Whether a perturbation is certified: a bool, or an array (...) for (..., dimension)."""
        given = vectors(delta, self.dimension, "the perturbation")
        points = given.reshape(-1, self.dimension)
        inside = np.ones(len(points), dtype=bool)
        for limit in self.limits:
            inside &= limit.holds(points)
        return unbatched(inside | ~points.any(1), given)

    def reach(self, direction: Any) -> Any:
        """The largest t with t·direction certified, rounded down; inf if it surely has no end. Batched."""
        given = vectors(direction, self.dimension, "the direction")
        directions = given.reshape(-1, self.dimension)
        if not directions.any(1).all():
            raise InputError("A direction is zero. Give a vector that points somewhere.")
        reach = np.full(len(directions), np.inf)
        for limit in self.limits:
            reach = np.minimum(reach, limit.safe_reach(directions))
        return unbatched(reach * (1 - ROUNDING), given)

    def radius(self, norm: Any = 2, *, subspace: Any = None) -> Radius:
        """The radius of the largest ball inside, rounded down. Its `.exact` is False for a safe bound.

        The margin for rounding grows with the condition numbers of the sets and of `norm`.
        `norm` is a number p from 1 to inf, or a unit ball, such as an `Ellipsoid`. With a number,
        `subspace` may be a boolean mask of coordinates or, for ℓ2, spanning vectors (k, dimension).
        """
        return largest_ball(self.limits, unit_ball(norm, self.dimension, subspace))


def certificate(
    scores: Any,
    *,
    uniform_set: ConvexSet | None = None,
    class_sets: Iterable[ConvexSet] | None = None,
    difference_sets: Mapping[tuple[int, int], ConvexSet] | Differences | None = None,
    region: ConvexSet | None = None,
) -> Certificate:
    """Certify the top class of `scores`, shape (classes,), from sets that hold *every* gradient.

    Give one of: a `uniform_set` for the gradients of all scores; `class_sets`, one for each score; or
    `difference_sets`, a mapping or function from (i, j) to the set for score i less score j. If the
    sets hold only near the input, give those perturbations as `region`: the result is cut to it.

    A set made from a smoothing set is refused for scores outside its range, such as logits.
    """
    values = _scores(scores)
    if sum(given is not None for given in (uniform_set, class_sets, difference_sets)) != 1:
        raise InputError("Give exactly one of uniform_set, class_sets and difference_sets.")
    if uniform_set is not None:
        common_dimension([uniform_set])
        _check_range(values, uniform_set.score_range)
        spread = uniform_set - uniform_set
        return _certify(values, lambda i, j: spread, region)
    if class_sets is not None:
        sets = list(class_sets) if isinstance(class_sets, Iterable) else [class_sets]
        if len(sets) != len(values):
            raise InputError(f"There are {len(values)} scores and {len(sets)} class sets. Give one for each.")
        common_dimension(sets)
        for value, gradients in zip(values[:, None], sets, strict=True):
            _check_range(value, gradients.score_range)
        return _certify(values, lambda i, j: sets[i] - sets[j], region)
    if isinstance(difference_sets, Mapping):
        difference_sets = _look_up(dict(difference_sets), len(values))
    if not callable(difference_sets):
        raise InputError(
            "Give difference_sets as a dict from pairs (i, j) to sets, or as a function of i, j."
        )
    if isinstance(difference_sets, HeadDifferences) and len(difference_sets.weight) != len(values):
        raise InputError(
            f"There are {len(values)} scores, but the weight has shape {difference_sets.weight.shape}. "
            "Give every class's score, and the weight as (classes, features)."
        )
    return _certify(values, _in_range(values, difference_sets), region)


def lipschitz_certificate(
    scores: Any,
    constants: Any,
    norm: Any = 2,
    *,
    dimension: int | None = None,
    region: ConvexSet | None = None,
) -> Certificate:
    """The classical certificate, a ball of `norm`: a number p with a `dimension`, or a unit ball.

    The Lipschitz `constants` are one number (uniform), (classes,) (class-wise), or (classes, classes),
    whose entry [i, j] is the constant of score i less score j (class-difference). A pair takes
    the larger of its two entries, so one triangle will do. A pair with two zeros counts as missing.
    """
    values, given = _scores(scores), finite(constants, "the constants")
    if given.shape not in ((), values.shape, values.shape * 2) or given.min() < 0:
        raise InputError(
            f"Give Lipschitz constants of at least 0: one number, {len(values)} of them, or a square "
            f"matrix of that size. These have shape {given.shape}."
        )
    ball = unit_ball(norm, dimension)
    gradients = dual(ball)
    if isinstance(ball, Polytope) and gradients.heights(-ball.points).max() > 1 + 1e-9 + gradients.slack:
        raise InputError("The unit ball of a norm is symmetric. Add the negative of each point.")
    if given.ndim == 0:
        spread = 2 * given * gradients
        return _certify(values, lambda i, j: spread, region)
    if given.ndim == 1:
        return _certify(values, lambda i, j: (given[i] + given[j]) * gradients, region)
    pairs = both_orders(given)

    def difference(i: int, j: int) -> ConvexSet:
        if not pairs[i, j]:
            raise InputError(
                f"There is no constant for classes {i} and {j}: both entries are 0. Give one above 0, "
                "however small, even if their scores differ by the same amount everywhere."
            )
        return pairs[i, j] * gradients

    return _certify(values, difference, region)


def lipschitz_constant(gradients: ConvexSet, norm: Any = 2) -> float:
    """The largest dual norm in a set, rounded up; an upper bound where there is no closed form."""
    ruler = Ruler(unit_ball(norm, common_dimension([gradients])))
    return float(ruler.measure(gradients, fine=True).high) * (1 + ROUNDING)


def worst_classifier(uniform_set: ConvexSet, gap: Any, delta: Any) -> tuple[Floats, Floats]:
    """Proposition 9: `weight` (2, dimension) and `bias` (2,) of the scores weight·δ + bias.

    Its gradients lie in the set, class 0 leads by `gap` at δ = 0, and class 1 leads at `delta`
    whenever that is outside the uniform certificate.
    """
    direction = vectors(delta, common_dimension([uniform_set]), "the perturbation")
    if direction.ndim > 1:
        raise InputError(f"Give one flat perturbation, not shape {direction.shape}.")
    return uniform_set.peaks(np.stack([-direction, direction])), np.array([number(gap, "the gap"), 0.0])


def from_gaps(
    scores: Floats, gaps: Floats, differences: Differences, regions: Iterable[Polar]
) -> Certificate:
    """Theorem 2, where `gaps` bounds the top score's lead over each class from below."""
    top = int(scores.argmax())
    order = [int(rival) for rival in np.argsort(gaps) if rival != top]
    sets = [differences(rival, top) for rival in order]
    regions = tuple(regions)
    dimension = common_dimension(sets + [region.gradients for region in regions])
    limits: dict[int, Polar] = {}
    for rival, gradients in zip(order, sets, strict=True):
        limits.setdefault(id(gradients), Polar(gradients, float(gaps[rival])))  # the closest rival binds
    tied = bool(gaps[order[0]] <= 0)
    rivals = (Polar(Ball(math.inf, 1.0, dimension), 0.0),) if tied else tuple(limits.values())
    return Certificate(top, tied, dimension, scores, differences, rivals, regions)


def _certify(scores: Floats, differences: Differences, region: ConvexSet | None) -> Certificate:
    regions = [] if region is None else [region]
    if regions:
        common_dimension(regions)
    return from_gaps(scores, scores.max() - scores, differences, map(region_limit, regions))


def _scores(scores: Any) -> Floats:
    values = finite(scores, "the scores")
    if values.ndim != 1 or len(values) < 2:
        raise InputError(f"Give the scores of one input, two classes or more, not shape {values.shape}.")
    return values


def _check_range(scores: Floats, score_range: float) -> None:
    most = max(score_range, 1.0)  # a smoothing set scaled down is that of wider noise
    room = most * _RANGE_TOLERANCE
    if score_range and not -room <= scores.min() <= scores.max() <= most + room:
        raise InputError(
            f"This set comes from smoothing, and holds only for scores in [0, {most:g}], but there is one of "
            f"{scores[np.abs(scores - most / 2).argmax()]:g}. Give the probabilities averaged over the "
            "noise, and not logits."
        )


def _in_range(scores: Floats, differences: Differences) -> Differences:
    """`differences`, checked at each pair, since an ensemble may ask for other pairs than its member did."""

    def difference(i: int, j: int) -> ConvexSet:
        gradients = differences(i, j)
        common_dimension([gradients])
        if 0 < gradients.score_range < 2 - _RANGE_TOLERANCE:
            raise InputError(
                "A smoothing set S holds the gradients of one score, and those of a difference are up to "
                "twice as long. Give it as uniform_set=S, or give S - S for each pair."
            )
        _check_range(scores[[i, j]], gradients.score_range / 2)
        return gradients

    return difference


def _look_up(sets: dict[tuple[int, int], ConvexSet], classes: int) -> Differences:
    common_dimension(list(sets.values()))
    for pair in sets:
        if not (isinstance(pair, tuple) and len(pair) == 2 and all(k in range(classes) for k in pair)):
            raise InputError(
                f"There are {classes} scores, but difference_sets has the key {pair!r}. Give every class's "
                "score, and pairs (i, j) of classes numbered from 0."
            )

    def difference(i: int, j: int) -> ConvexSet:
        if (i, j) not in sets and (j, i) not in sets:
            raise InputError(f"There is no set for classes {i} and {j}. Add ({i}, {j}) to difference_sets.")
        return sets[i, j] if (i, j) in sets else -sets[j, i]

    return difference
