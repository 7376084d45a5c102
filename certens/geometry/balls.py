"""Norm balls, isotropic or not, and their duals (Petrov et al. 2023, Appendix C.1)."""

import copy
import itertools
import math
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.geometry.checks import finite, number
from certens.geometry.sets import (
    EPSILON,
    LISTABLE,
    ConvexSet,
    Polytope,
    Sum,
    common_dimension,
    digest,
    dot_error,
)
from certens.maths.arrays import Floats

_CUBE_AXES = 12  # the corners of a cube are listed up to this many axes
_FACET_DIMENSIONS = 8  # the facets of a hull grow as points^(dimension / 2)
_LARGEST_ERROR = 0.5  # a factorisation that may be further off than this share is refused


class Ball(ConvexSet):
    """{axes·u : ‖u‖ₚ ≤ radius}, for 1 ≤ p ≤ ∞. Add a vector to move it off the origin.

    Give the `dimension` for a plain ℓp ball, or `axes`: a diagonal (dimension,) or a matrix (dimension, k).
    """

    symmetric = True
    tilt: Floats | None = None  # of a subspace: its basis may be off by diag(tilt)·E, with ‖E‖₂ ≤ 1

    def __init__(self, p: Any, radius: Any = 1.0, dimension: int | None = None, *, axes: Any = None) -> None:
        if not (isinstance(p, Real) and float(p) >= 1):
            raise InputError(f"An ℓp norm needs a number p from 1 to math.inf, not {p!r}.")
        if axes is None and not (isinstance(dimension, Integral) and dimension >= 1):
            raise InputError(f"Give the dimension of the input, a whole number above 0, not {dimension!r}.")
        self.p, self.radius = float(p), number(radius, "the radius")
        self.axes = np.ones(dimension or 0) if axes is None else finite(axes, "the axes")
        if self.axes.ndim not in (1, 2) or not self.axes.size or dimension not in (None, len(self.axes)):
            raise InputError(
                f"The axes need shape (dimension,) or (dimension, k), but have {self.axes.shape}."
            )
        self.dimension = len(self.axes)

    def pull(self, directions: Floats) -> Floats:
        """radius·axesᵀ·direction for each row: its dual ℓp norm is the support."""
        return self.radius * (directions * self.axes if self.axes.ndim == 1 else directions @ self.axes)

    def push(self, units: Floats) -> Floats:
        """radius·axes·u for each row: the map from the plain unit ball onto this one."""
        return self.radius * (units * self.axes if self.axes.ndim == 1 else units @ self.axes.T)

    def heights(self, directions: Floats) -> Floats:
        return norms(self.pull(directions), conjugate(self.p))

    def peaks(self, directions: Floats) -> Floats:
        pulled = self.pull(directions)
        size = np.abs(pulled)
        if self.p == 1:
            return self.push(np.sign(pulled) * (np.arange(size.shape[1]) == size.argmax(1)[:, None]))
        # The case of equality in Hölder's inequality.
        units = np.sign(pulled) * (size / _or_one(size.max(1))[:, None]) ** (conjugate(self.p) - 1)
        return self.push(units / _or_one(norms(units, self.p))[:, None])

    def extents(self) -> Floats:
        return np.stack([self.radius * self._row_norms] * 2)

    def corners(self) -> Floats | None:
        return None if self._corners is None else self.radius * self._corners

    @cached_property
    def key(self) -> Hashable:
        return self.p, self.radius, self.slack, digest(self.axes)

    def as_sum(self) -> Sum:
        return Sum(np.zeros(self.dimension), [(self.radius, self._unit)])

    def with_radius(self, radius: float) -> "Ball":
        """A ball of the same shape."""
        ball = copy.copy(self)
        ball.radius = radius
        vars(ball).pop("key", None)
        return ball

    @cached_property
    def _unit(self) -> "Ball":
        return self.with_radius(1.0)

    @cached_property
    def _row_norms(self) -> Floats:
        return norms(self.axes.reshape(self.dimension, -1), conjugate(self.p))

    @cached_property
    def _corners(self) -> Floats | None:
        used = np.flatnonzero(np.atleast_2d(self.axes).any(0))
        cross, cube = self.p == 1 or len(used) == 1, self.p == math.inf and len(used) <= _CUBE_AXES
        if not (cross or cube) or (2 * len(used) if cross else 2 ** len(used)) * self.dimension > LISTABLE:
            return None
        if self.axes.ndim == 1:
            columns = self.axes * (used[:, None] == np.arange(self.dimension))
        else:
            columns = self.axes.T[used]
        if cross and len(used):
            return np.concatenate([columns, -columns])
        return np.array(list(itertools.product([1.0, -1.0], repeat=len(used)))) @ columns


class Ellipsoid(Ball):
    """{x : √(xᵀΣ⁻¹x) ≤ radius}. The covariance Σ is a positive definite matrix, or its diagonal.

    It is widened by a bound on the rounding error of Σ's root, which grows with Σ's condition number.
    """

    def __init__(self, covariance: Any, radius: Any = 1.0) -> None:
        root, error = _square_root(finite(covariance, "the covariance"))
        super().__init__(2, radius, axes=root * math.sqrt(1 + error))
        self.slack = math.sqrt((1 + error) / (1 - error)) - 1


class CrossPolytope(Ball):
    """{x : ‖Λ⁻¹x‖₁ ≤ radius}, the hull of ± the columns of Λ, which is a matrix or its diagonal."""

    def __init__(self, axes: Any, radius: Any = 1.0) -> None:
        super().__init__(1, radius, axes=axes)


def conjugate(p: float) -> float:
    """The q with 1/p + 1/q = 1."""
    return math.inf if p == 1 else 1.0 if p == math.inf else p / (p - 1)


def norms(rows: Floats, p: float) -> Floats:
    """‖row‖ₚ along the last axis, without overflow or underflow."""
    size = np.abs(rows)
    if p in (1, math.inf):
        return size.sum(-1) if p == 1 else size.max(-1)
    scale = _or_one(size.max(-1, keepdims=True))
    return scale[..., 0] * ((size / scale) ** p).sum(-1) ** (1 / p)


def unit_ball(norm: Any, dimension: int | None, subspace: Any = None) -> Ball | Polytope:
    """The ball that `norm` names: a number p, alone or on a subspace, or the ball itself.

    A subspace is a boolean mask of the coordinates or, for ℓ2, spanning vectors of shape (k, dimension).
    """
    if isinstance(norm, ConvexSet):
        if subspace is not None:
            raise InputError("A subspace goes with a number p. For another shape, give Ball(p, axes=...).")
        if dimension is not None:
            common_dimension([norm, Polytope(np.zeros(dimension))])
        if isinstance(norm, Ball | Polytope):
            return norm
        whole = norm.as_sum()
        if len(whole.terms) == 1 and not whole.offset.any() and isinstance(term := whole.terms[0][1], Ball):
            return term.with_radius(whole.terms[0][0])
        if (corners := norm.corners()) is None:
            raise InputError("Give a number p, a ball about the origin or a Polytope as the norm.")
        polytope = Polytope(corners)
        polytope.slack = norm.slack
        return polytope
    ball = Ball(norm, 1.0, dimension)
    if subspace is None:
        return ball
    given = finite(subspace, "the subspace")
    if not given.any():
        raise InputError("The subspace is empty. Select at least one coordinate or direction.")
    is_mask = "bool" in str(subspace.dtype if hasattr(subspace, "dtype") else np.asarray(subspace).dtype)
    if is_mask and given.size == ball.dimension:
        return Ball(norm, axes=given.ravel())
    if is_mask or ball.p != 2 or given.shape[1:] != (ball.dimension,):
        raise InputError(
            f"A subspace is a boolean mask of {ball.dimension} coordinates or, for ℓ2 only, vectors of "
            f"shape (k, {ball.dimension}). This one has shape {given.shape}."
        )
    return _span(given)


def dual(ball: Ball | Polytope) -> Ball | Polytope:
    """The polar set of radius 1, whose support function is the norm that has `ball` as its unit ball.

    It is widened to hold the exact one, by the slack of `ball` and the error of inverting it.
    """
    polar: Ball | Polytope
    if isinstance(ball, Polytope):
        normals, error = _facets(ball)
        polar = Polytope(normals * ((1 + ball.slack) / (1 - error)))
    else:
        inverse, error = _inverse(ball)
        polar = Ball(conjugate(ball.p), (1 + ball.slack) / (1 - error) / ball.radius, axes=inverse)
    polar.slack = (1 + ball.slack) * (1 + error) / (1 - error) - 1
    return polar


def _span(spanning: Floats) -> Ball:
    """The unit ℓ2 ball in the span of the rows. Rows that are dependent but for rounding count as such."""
    basis, singular, _ = np.linalg.svd(spanning.T / _or_one(norms(spanning, 2)), full_matrices=False)
    noise = max(spanning.shape) * EPSILON * singular[0]
    kept = singular > noise
    ball = Ball(2, axes=basis[:, kept])
    ball.tilt = 4 * noise / singular[kept].min() * spanning.any(0)  # Wedin's sin θ theorem
    return ball


def _inverse(ball: Ball) -> tuple[Floats, float]:
    """The axes X of the dual ball, and a bound on ‖AᵀX − I‖ in every ℓp norm, for the ball's axes A."""
    axes = ball.axes
    try:
        with np.errstate(divide="raise", over="raise"):
            if ball.radius and axes.ndim == 1:
                return 1 / axes, 0.0
            if ball.radius:
                inverse = np.asarray(np.linalg.inv(axes.T), np.float64)
                residual = np.abs(axes.T @ inverse - np.eye(len(axes)))
                # Twice: for the residual's own rounding, and for that of products with the inverse.
                residual += 2 * dot_error(len(axes)) * (np.abs(axes.T) @ np.abs(inverse))
                error = float(max(residual.sum(0).max(), residual.sum(1).max()))  # Riesz–Thorin
                if error < _LARGEST_ERROR:
                    return inverse, error
    except (ArithmeticError, np.linalg.LinAlgError):
        pass
    raise InputError(
        "The ball is flat, or too nearly so for float64. Give it a radius above 0, and axes that can be "
        "inverted."
    )


def _facets(polytope: Polytope) -> tuple[Floats, float]:
    """The corners of the polar set, and a bound on their relative error."""
    from scipy import spatial

    if polytope.dimension > _FACET_DIMENSIONS:
        raise InputError(
            f"A Polytope can be a norm or a region up to {_FACET_DIMENSIONS} dimensions. Use a Ball."
        )
    if polytope.dimension == 1:
        normals, distances = np.array([[1.0], [-1.0]]), polytope.extents()[:, 0]
    else:
        try:
            equations = spatial.ConvexHull(polytope.points).equations
        except spatial.QhullError as cause:
            raise InputError("The polytope is flat. Give points that span the whole space.") from cause
        normals, distances = equations[:, :-1], -equations[:, -1]
    if distances.min() <= 0:
        raise InputError("The polytope does not surround the origin. Give points on every side of it.")
    # Qhull places a facet to within a few roundings of the farthest point, however near the facet is.
    error = 8 * dot_error(polytope.dimension) * float(norms(polytope.points, 2).max() / distances.min())
    if error >= _LARGEST_ERROR:
        raise InputError("The polytope is too flat for float64. Give points further from the origin.")
    return normals / distances[:, None], error


def _square_root(covariance: Floats) -> tuple[Floats, float]:
    """L and e, such that vᵀΣv is within a share e of ‖Lᵀv‖² for every v."""
    if covariance.ndim not in (1, 2) or not covariance.size or len(set(covariance.shape)) > 1:
        raise InputError(f"A covariance is a square matrix or its diagonal, not of shape {covariance.shape}.")
    variances = covariance if covariance.ndim == 1 else covariance.diagonal()
    if variances.min() > 0:
        deviations = np.sqrt(variances)
        if np.count_nonzero(covariance) == len(variances):
            return deviations, 0.0
        room = 1e-6 * np.outer(deviations, deviations)  # float32's rounding
        if (np.abs(covariance - covariance.T) <= room).all():
            with suppress(np.linalg.LinAlgError):
                root = np.asarray(np.linalg.cholesky((covariance + covariance.T) / 2), np.float64)
                if (error := _cholesky_error(root)) < _LARGEST_ERROR:
                    return root, error
    raise InputError(
        "The covariance is not symmetric positive definite, or is too nearly singular for float64. "
        "Give both triangles, and every direction some variance."
    )


def _cholesky_error(root: Floats) -> float:
    """|Σ − LLᵀ| ≤ γ·|L|·|Lᵀ| (Higham, Theorem 10.3), so e = γ·‖M‖₂² with M = |L⁻¹|·|L|."""
    from scipy import linalg

    size, inverse = np.abs(root), np.abs(linalg.solve_triangular(root, np.eye(len(root)), lower=True))
    image = np.ones(len(root))
    with np.errstate(all="ignore"):  # an overflow gives no bound, and the caller refuses
        for _ in range(4):  # any positive x has ‖M‖₂² ≤ max(MᵀMx / x), and powers of MᵀM tighten that
            vector = image / image.max()
            image = inverse @ (size @ vector) @ inverse @ size
        return dot_error(len(root) + 2) * float((image / vector).max())


def _or_one(scale: Floats) -> Floats:
    return np.where(scale > 0, scale, 1.0)
