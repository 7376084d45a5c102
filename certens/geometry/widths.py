"""The largest s·δ over gradients s in a set and perturbations δ in a ball: the set's Lipschitz constant.

That maximises a convex function, which is NP-hard in general. So a result is an interval, whose upper
end is always safe, and whose ends meet where there is a closed form or few enough corners.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from certens.geometry.balls import Ball, conjugate, norms
from certens.geometry.sets import EPSILON, LISTABLE, ConvexSet, Hull, Polytope, Sum, dot_error, pairwise_sums
from certens.maths.arrays import Floats

_PAIR_WORK = 2**27  # pairs of corners times the cost of one, in additions
_HULL_CASES = 256


class Width(NamedTuple):
    """low ≤ the true value ≤ high. `additive`: the same δ serves this and any other term of a sum."""

    low: float
    high: float
    additive: bool = False


class Ruler:
    """Measures sets against one ball, and remembers the terms that it has seen."""

    def __init__(self, ball: Ball | Polytope) -> None:
        self.ball = ball
        self._terms: dict[Hashable, Width] = {}

    def measure(self, gradients: ConvexSet, *, fine: bool) -> Width:
        """The width of the exact sets, with margins for cancellation and for their slack."""
        low, high, _ = self._fine(gradients) if fine else self._rough(gradients)
        error = self.cancellation(gradients)
        return Width(max(low - error, 0) / (1 + gradients.slack) / (1 + self.ball.slack), high + error)

    def cancellation(self, gradients: ConvexSet) -> float:
        """Bounds the error of s·δ where terms of a sum cancel, or coordinates do across a slanted ball."""
        ball, whole = self.ball, gradients.as_sum()
        upright = isinstance(ball, Ball) and ball.axes.ndim == 1
        share = 0.0 if upright else 2 * dot_error(ball.dimension)
        if len(whole.terms) + whole.offset.any() > 1:
            share += dot_error(len(whole.terms))
        if not (share or np.any(gradients.drift)):
            return 0.0
        sizes = gradients.magnitudes()
        errors = share * sizes + gradients.drift
        if isinstance(ball, Polytope):
            return float((np.abs(ball.points) @ errors).max())
        pulled = errors * ball.axes if upright else errors @ np.abs(ball.axes)
        tilted = 0.0 if ball.tilt is None else norms(ball.tilt * sizes, 2)
        return ball.radius * float(norms(pulled, conjugate(ball.p)) + tilted)

    def _rough(self, gradients: ConvexSet) -> Width:
        """A closed form or the triangle inequality, in time linear in the size of the set."""
        ball = self.ball
        if isinstance(ball, Polytope):
            return _exactly(max(gradients.heights(ball.points).max(), 0))
        if ball.p == 1 and ball.axes.ndim == 1:
            return _exactly(np.abs(ball.pull(gradients.extents().max(0))).max())
        whole = gradients.as_sum()
        offset = [_exactly(ball.heights(whole.offset[None])[0])] if whole.offset.any() else []
        return _add(offset + [self._term(size, term, ball) for size, term in whole.terms])

    def _fine(self, gradients: ConvexSet) -> Width:
        """The narrowest interval that a bounded amount of work gives."""
        ball, rough = self.ball, self._rough(gradients)
        if rough.low == rough.high or isinstance(ball, Polytope):
            return rough
        corners = ball.corners()
        if corners is None and ball.p == 1:
            corners = ball.radius * np.concatenate([ball.axes.T, -ball.axes.T])
        if corners is None:
            width = self._by_cases(gradients.as_sum(), ball)
        else:
            width = _exactly(gradients.heights(corners).max())
        low = width.low if width.low == width.high else max(width.low, self.climb(gradients)[0])
        # Terms that nearly cancel leave a rounding error in proportion to their own size.
        return Width(low, min(width.high + 4 * EPSILON * rough.high, rough.high))

    def climb(self, gradients: ConvexSet) -> tuple[float, Floats]:
        """A large value that is attained, and its δ, by maximising over s and δ in turn."""
        peaks = np.random.default_rng(0).standard_normal((8, gradients.dimension))
        heights = np.full(len(peaks), -np.inf)
        for _ in range(50):
            perturbations = self.ball.peaks(peaks)
            peaks, before = gradients.peaks(perturbations), heights
            heights = (peaks * perturbations).sum(1)
            if (heights <= before + 1e-13 * np.abs(heights)).all():
                break
        return max(float(heights.max()), 0.0), perturbations[heights.argmax()]

    def _term(self, size: float, term: ConvexSet, ball: Ball) -> Width:
        if term.key not in self._terms:
            if isinstance(term, Ball):
                self._terms[term.key] = _operator_norm(term, ball)
            elif isinstance(term, Polytope):
                self._terms[term.key] = _exactly(ball.heights(term.points).max())
            elif isinstance(term, Hull):
                self._terms[term.key] = _largest([self._rough(part) for part in term.parts])
            else:  # a caller's own kind of set: the box around it
                box = Ball(math.inf, axes=term.extents().max(0))
                self._terms[term.key] = Width(0.0, _operator_norm(box, ball).high)
        low, high, additive = self._terms[term.key]
        return Width(abs(size) * low, abs(size) * high, additive)

    def _by_cases(self, whole: Sum, ball: Ball) -> Width:
        hulls = [(index, term) for index, (_, term) in enumerate(whole.terms) if isinstance(term, Hull)]
        if hulls and math.prod(len(term.parts) for _, term in hulls) <= _HULL_CASES:
            index, union = hulls[0]
            rest = Sum(whole.offset, whole.terms[:index] + whole.terms[index + 1 :])
            return _largest(
                [self._by_cases(rest + whole.terms[index][0] * part, ball) for part in union.parts]
            )
        lists, others = [], []
        for size, term in whole.terms:
            width = self._term(size, term, ball)
            if width.additive or (corners := term.corners()) is None:
                others.append(width)
            else:
                lists.append(ball.pull(size * corners))
        offset = ball.pull(whole.offset)
        return _add([_largest_sum(offset, lists, conjugate(ball.p)), *others])


def _exactly(value: float | np.floating) -> Width:
    return Width(float(value), float(value))


def _largest(widths: list[Width]) -> Width:
    return Width(max(width.low for width in widths), max(width.high for width in widths))


def _add(widths: list[Width]) -> Width:
    high = sum(width.high for width in widths)
    rest = [width for width in widths if width.high and not width.additive]
    return Width(high if len(rest) <= 1 and all(w.low == w.high for w in rest) else 0.0, high)


def _largest_sum(offset: Floats, lists: list[Floats], p: float) -> Width:
    """The largest ‖offset + one row of each list‖ₚ. Lists past the work limit add their own radius."""
    sides, spread = [np.zeros((1, len(offset)))] * 2, 0.0
    # ℓ2 is a matrix product, ℓ1 and ℓ∞ are additions, and the other norms take powers.
    cost = 4 + len(offset) / 32 if p == 2 else (8 + len(offset)) * (1 if p in (1, math.inf) else 8)
    for points in sorted(lists, key=len, reverse=True):
        centre = points.mean(0)
        offset, points = offset + centre, points - centre
        sides.sort(key=len)
        grown, pairs = len(sides[0]) * points.size, len(sides[0]) * len(points) * len(sides[1])
        if grown <= max(LISTABLE, points.size) and pairs * cost <= _PAIR_WORK:
            sides[0] = pairwise_sums(sides[0], points)
        else:
            spread += float(norms(points, p).max())
    few, many = sorted([sides[0] + offset, sides[1]], key=len)
    largest = _longest_pair(few, many, p)
    return Width(0.0 if spread else largest, largest + spread)


def _longest_pair(few: Floats, many: Floats, p: float) -> float:
    """The largest ‖a + b‖ₚ over rows. Long rows go first, and the triangle inequality rules out the rest."""
    scale = float(max(np.abs(few).max(), np.abs(many).max())) or 1.0
    few, many = few / scale, many / scale
    own, lengths = norms(few, p), norms(many, p)
    order, longest = np.argsort(-own), 0.0
    for block in np.array_split(order, math.ceil(len(few) / 32) if p == 2 else len(few)):
        useful = lengths + own[block[0]] > longest
        many, lengths = many[useful], lengths[useful]
        if not len(many):
            break
        if p == 2:  # one side has mean 0, so no term of the expanded square is much larger than its maximum
            squares = (2 * few[block] @ many.T + lengths**2).max(1) + own[block] ** 2
            longest = max(longest, math.sqrt(max(squares.max(), 0)))
        else:
            longest = max(longest, float(norms(many + few[block], p).max()))
    return scale * longest


def _operator_norm(gradients: Ball, ball: Ball) -> Width:
    """The largest uᵀGv over ‖u‖ₚ ≤ 1 and ‖v‖_q ≤ 1, where G is the product of the two balls' axes."""
    p, q = gradients.p, ball.p
    if gradients.axes.ndim == ball.axes.ndim == 1:
        diagonal, left = np.abs(gradients.radius * ball.pull(gradients.axes)), 1 - 1 / p - 1 / q
        value = float(norms(diagonal, 1 / left if left > EPSILON else math.inf))  # Hölder, three ways
        is_dual = abs(left) <= EPSILON and _level(diagonal[ball.axes != 0])
        return Width(value, value, q == math.inf or is_dual)
    if gradients.axes.ndim == 2:
        product = gradients.radius * ball.pull(gradients.axes.T)
    else:
        product = ball.radius * gradients.pull(ball.axes.T).T
    if p == 1:
        return _exactly(norms(product, conjugate(q)).max())
    if q == 1:
        return _exactly(norms(product.T, conjugate(p)).max())
    singular = np.asarray(np.linalg.svd(product, compute_uv=False), np.float64)
    if p == q == 2:
        return Width(singular[0], singular[0], len(singular) == product.shape[1] and _level(singular))
    rows, columns = product.shape
    bounds = [
        singular[0] * rows ** max(0.5 - 1 / p, 0) * columns ** max(0.5 - 1 / q, 0),
        norms(norms(product, conjugate(q)), conjugate(p)),
        norms(norms(product.T, conjugate(p)), conjugate(q)),
    ]
    return Width(0.0, float(min(bounds)))


def _level(values: Floats) -> bool:
    return not len(values) or bool(values.min() >= values.max() * (1 - 1e-12))
