"""The shapes of members' Lipschitz certificates under different noises (Petrov et al. 2023, Theorem 1).

A shift δ moves the gap of member j by at most a norm Nⱼ(δ), so its certificate is the set Nⱼ(δ) ≤ gapⱼ. That
of the mixture is Σ wⱼNⱼ(δ) ≤ gap (Theorem 3). Comparing the sets needs only the values that the norms take
together, which form a cone with a coordinate for each member, whatever the dimension of the inputs.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from certens.maths.arrays import Floats, Integers
from certens.maths.noises import Noise

Bracket = tuple[Floats, Floats]  # lower and upper bounds, one for each input

_SAME = 1e-10
_TINY = 1e-100  # in the place of 0, wherever it would be divided by
_MOST_CORNERS = 2000
_MOST_RAYS = 12  # of a cone in over four dimensions, whose faces multiply
_NUMBERS_AT_ONCE = 2**20
_ASCENTS = 100
_BLENDS = np.linspace(0, 1, 9)[1:-1]


class Shapes:
    """The bounds are exact for one or two shapes, and close in on the truth for more Gaussian ones."""

    def __init__(self, noises: Sequence[Noise], weights: Sequence[float], dimension: int) -> None:
        slopes = np.stack([_slopes(noise, dimension) for noise in noises])
        is_l1 = np.array([noise.norm == "l1" for noise in noises])
        self.weights = np.array(weights)
        self.ratios = _largest_ratios(slopes, is_l1)  # (j, k): the most that Nⱼ / Nₖ can be
        shape = (self.ratios * self.ratios.T < 1 + _SAME).argmax(1)  # the first member that has it
        self._firsts, places = np.unique(shape, return_inverse=True)
        self._merged = np.bincount(places, self.weights * self.ratios[np.arange(len(shape)), shape])
        self._corners, self._witnesses = None, None
        if len(self._firsts) > 2 and not is_l1.any():
            self._corners = _corner_maps(slopes[self._firsts].T ** 2)
        if len(self._firsts) > 2 and self._corners is None:
            self._witnesses = _witnesses(slopes[self._firsts], is_l1[self._firsts])

    def most_inside(self, gaps: Floats) -> Bracket:
        """The largest Σ wⱼNⱼ(δ) of a δ that is in every member's certificate. `gaps` is (inputs, members)."""
        norms = (self.ratios * gaps[:, None]).min(-1)
        high = norms @ self.weights
        if len(self._firsts) <= 2:
            return high, high
        parts = [self._ascend(limit) for limit in self._squared_parts(norms)]
        low, proved = np.concatenate(parts, 1)
        return low, high if self._corners is None else np.minimum(high, proved)

    def least_outside(self, gaps: Floats) -> Bracket:
        """The least Σ wⱼNⱼ(δ) of a δ that is inside none of them. Concave in the squares, so at a corner."""
        norms = (gaps[:, None] / self.ratios.T).max(-1)
        low = norms @ self.weights
        if len(self._firsts) <= 2:
            return low, low
        parts = []
        for limit in self._squared_parts(norms):
            points = self._points(limit)
            points = points * (limit[:, None] / points).max(-1, keepdims=True)
            parts.append((np.sqrt(points) @ self._merged).min(-1))
        high = np.concatenate(parts)
        return low if self._corners is None else high, high

    def _squared_parts(self, norms: Floats) -> list[Floats]:
        each = self._points(np.ones((1, len(self._firsts)))).size * len(self._firsts)
        squares = norms[:, self._firsts] ** 2 + _TINY
        return np.array_split(squares, min(len(norms) * each // _NUMBERS_AT_ONCE + 1, len(norms)))

    def _points(self, limit: Floats) -> Floats:
        """(inputs, points, shapes): the squared norms of some shifts, each up to a factor."""
        if self._corners is None:
            assert self._witnesses is not None
            return np.broadcast_to(self._witnesses**2, (len(limit), *self._witnesses.shape))
        rays, solvers = self._corners
        amounts = np.maximum(np.einsum("crs,is->cir", solvers, limit), _TINY**2)
        return (amounts @ rays).swapaxes(0, 1)

    def _ascend(self, limit: Floats) -> Floats:
        """Frank and Wolfe's steps between the corners. A concave function stays under each tangent."""
        points, rows = self._points(limit), np.arange(len(limit))
        points = points * (limit[:, None] / points).min(-1, keepdims=True)
        values = np.sqrt(points) @ self._merged
        here, low, high = points[rows, values.argmax(-1)], values.max(-1), np.full(len(limit), np.inf)
        for step in range(0 if self._corners is None else _ASCENTS):
            tangent = (points @ (self._merged / np.sqrt(here))[..., None])[..., 0]
            value = np.sqrt(here) @ self._merged
            low, high = np.maximum(low, value), np.minimum(high, (value + tangent.max(-1)) / 2)
            here = here + (points[rows, tangent.argmax(-1)] - here) * 2 / (step + 3)
        return np.stack([low, high])


def _slopes(noise: Noise, dimension: int) -> Floats:
    """How fast a gap can move along each coordinate: twice as fast as a probability does at one half."""
    step = np.array(1e-6)
    slope = 2 * (0.5 - noise.kept(np.array(0.5), step)) / step
    return slope / np.broadcast_to(noise.constants or noise.sigma, dimension)


def _largest_ratios(slopes: Floats, is_l1: np.ndarray) -> Floats:
    """Along an axis, except for ℓ1 over ℓ2, where the bound of Cauchy and Schwarz is reached."""
    ratios = np.empty((len(slopes), len(slopes)))
    for j, k in np.ndindex(ratios.shape):
        along = slopes[j] / slopes[k]
        ratios[j, k] = np.linalg.norm(along) if is_l1[j] and not is_l1[k] else along.max()
    return ratios


def _witnesses(slopes: Floats, is_l1: np.ndarray) -> Floats:
    """(shifts, shapes): the norms of the shifts that reach the largest ratios, and of blends of two."""
    ends = {}
    for j, k in np.ndindex(len(slopes), len(slopes)):
        if is_l1[j] and not is_l1[k]:
            shift = slopes[j] / slopes[k] ** 2
        else:
            shift = np.zeros(slopes.shape[1])
            shift[(slopes[j] / slopes[k]).argmax()] = 1
        ends[shift.tobytes()] = shift / np.linalg.norm(shift)
    shifts = np.array(list(ends.values()))
    blends = [np.eye(len(shifts))]
    for first, second in combinations(blends[0], 2):
        blends.append(np.outer(_BLENDS, first) + np.outer(1 - _BLENDS, second))
    mixed = np.concatenate(blends)
    norms = []
    for own, adds_up in zip(slopes, is_l1, strict=True):
        scaled = shifts * own
        squares = (mixed @ (scaled @ scaled.T) * mixed).sum(1)
        norms.append(mixed @ scaled.sum(1) if adds_up else np.sqrt(squares))
    return np.stack(norms, 1)


def _corner_maps(rays: Floats) -> tuple[Floats, Floats] | None:
    """Squared Gaussian norms are sums of the coordinates' `rays`, so their cone has flat faces.

    Where it is cut by limits on the norms, a corner is a sum of some rays that meets as many limits. These
    are the rays of each possible corner, and the matrix from the limits to their amounts. None if too many.
    """
    rays = np.unique(rays / rays.sum(1, keepdims=True), axis=0)
    shapes, simplices = rays.shape[1], _simplices(rays)
    if simplices is None or math.comb(2 * shapes, shapes) > 10 * _MOST_CORNERS:
        return None
    faces = {face for own in simplices for size in range(len(own)) for face in combinations(own, size + 1)}
    if sum(math.comb(shapes, len(face)) for face in faces) > _MOST_CORNERS:
        return None
    spans, solvers = [], []
    for face in sorted(faces):
        span = rays[list(face)]
        for met in combinations(range(shapes), len(face)):
            spans.append(np.pad(span, ((0, shapes - len(face)), (0, 0))))
            solvers.append(np.zeros((shapes, shapes)))
            solvers[-1][: len(face), met] = np.linalg.pinv(span[:, met].T)
    return np.array(spans), np.array(solvers)


def _simplices(points: Floats) -> Integers | None:
    """Rows of indices into `points`, whose hulls together are that of all."""
    from scipy.spatial import ConvexHull, QhullError  # slow to import, and seldom needed

    places, extents, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    places = places[:, extents > _SAME * math.sqrt(len(points))]
    if places.shape[1] == 1:
        return np.array([[places.argmin(), places.argmax()]])
    if not places.size or (places.shape[1] > 3 and len(points) > _MOST_RAYS):
        return None
    try:
        facets = ConvexHull(places).simplices
    except QhullError:
        return None
    apex = facets[0, 0]
    return np.sort([[apex, *facet] for facet in facets if apex not in facet])
