"""Whether one intersection of polar sets lies in a union of others: True, False, or None for undecided.

Sets that differ by less than `TOLERANCE`, in proportion to their size, count as equal.
"""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from certens.errors import InputError
from certens.geometry.balls import Ball, dual, norms, unit_ball
from certens.geometry.polar import Polar
from certens.geometry.sets import LISTABLE, digest
from certens.geometry.widths import Ruler
from certens.maths.arrays import Floats

Limits = Sequence[Polar]

TOLERANCE = 1e-8
_CONE_DIMENSIONS, _CONES, _CONE_BATCH = 4, 100_000, 4096
_BALL_PAIRS = 256
_PROGRAM_ENTRIES, _PROGRAM_OVERHEAD, _PROGRAM_WORK = 500_000, 10_000, 30_000_000


def covered(inner: Limits, outers: Sequence[Limits]) -> bool | None:
    """Whether every point inside all of `inner` is inside all the limits of at least one of `outers`.

    Every gap is above 0. Cheap arguments come first, and each search has a bounded amount of work.
    """
    tightest = _tightest(inner)
    inner = [limit for _, limit in tightest.values()]
    outers = [
        [
            limit
            for shape, (size, limit) in _tightest(outer).items()
            if shape not in tightest or tightest[shape][0] > size * (1 + TOLERANCE)
        ]
        for outer in outers
    ]
    outers, witnesses = _drop_around_balls(inner, outers)
    if not all(outers):
        return True
    dimension = inner[0].gradients.dimension
    probes = np.random.default_rng(0).standard_normal((min(256, LISTABLE // dimension + 1), dimension))
    normals = [limit.gradients.peaks(probes[:1]) for outer in outers for limit in outer[:32]]
    probes = np.concatenate([probes, *normals, *witnesses])
    probes = probes[probes.any(1)] / norms(probes[probes.any(1)], 2)[:, None]
    probes = np.concatenate([probes, -probes])
    inside, around = _gauge(inner, probes), np.array([_gauge(outer, probes) for outer in outers])
    # Where both gauges cross 0, a tolerance in proportion to them is no tolerance.
    slack = TOLERANCE * np.array([[min(_small(inside), _small(gauges))] for gauges in around])
    if (around * (1 - TOLERANCE) - slack > inside).all(0).any():
        return False
    if dimension == 1:
        return True
    verdict = _search_cones(inner, outers, slack) if dimension <= _CONE_DIMENSIONS else None
    return _search_facets(inner, outers) if verdict is None else verdict


def _tightest(limits: Limits) -> dict[Hashable, tuple[float, Polar]]:
    """For each shape among the limits, the smallest one and its size (Aux. Lemma 9)."""
    tightest: dict[Hashable, tuple[float, Polar]] = {}
    for limit in limits:
        whole = limit.gradients.as_sum()
        scale = float(sum(abs(size) for size, _ in whole.terms) + np.abs(whole.offset).max()) or 1.0
        shape = (
            frozenset((term.key, round(size / scale, 12)) for size, term in whole.terms),
            digest(np.round(whole.offset / scale, 12) + 0.0),  # + 0.0 turns −0.0 into 0.0
            None if limit.centre is None else digest(limit.centre),
        )
        if shape not in tightest or limit.gap / scale < tightest[shape][0]:
            tightest[shape] = (limit.gap / scale, limit)
    return tightest


def _drop_around_balls(inner: Limits, outers: Sequence[Limits]) -> tuple[Sequence[Limits], list[Floats]]:
    """Drop the outer limits that hold a ball around `inner`, and find directions against the others."""
    witnesses, pairs = [], 0
    for ball in inner:
        whole = ball.gradients.as_sum()
        if ball.centre is not None or whole.offset.any() or len(whole.terms) != 1:
            continue
        pairs += sum(map(len, outers))
        if not isinstance(whole.terms[0][1], Ball) or pairs > _BALL_PAIRS:
            continue
        try:
            ruler = Ruler(dual(unit_ball(whole, None)))
        except InputError:  # a flat ball of gradients, whose polar set has no end
            continue
        least = ball.gap * (1 - TOLERANCE)
        outers = [[limit for limit in outer if limit.radius(ruler, fine=True) < least] for outer in outers]
        witnesses += [ruler.climb(limit.gradients)[1][None] for outer in outers for limit in outer]
    return outers, witnesses


def _gauge(limits: Limits, directions: Floats) -> Floats:
    """1 / reach: a convex function, which is at most 1 exactly on the intersection."""
    return 1 / np.maximum(np.min([limit.reach(directions) for limit in limits], 0), 1e-150)


def _small(gauges: Floats) -> float:
    return float(np.quantile(gauges[gauges > 0], 0.02)) if gauges.any() else 0.0


def _tangents(limits: Limits, directions: Floats) -> Floats:
    """For each direction, an s with s·δ ≤ gauge(δ) for all δ, with equality in that direction."""
    tangents, best = np.zeros_like(directions), np.zeros(len(directions))
    for limit in limits:
        if limit.centre is None:
            peaks = limit.gradients.peaks(directions) / limit.gap
        else:
            peaks = limit.gradients.peaks(limit.reach(directions)[:, None] * directions - limit.centre)
            peaks = peaks / np.maximum(limit.gap + peaks @ limit.centre, 1e-150)[:, None]
        heights = (peaks * directions).sum(1)
        tangents, best = np.where((heights > best)[:, None], peaks, tangents), np.maximum(heights, best)
    return tangents


def _search_cones(inner: Limits, outers: Sequence[Limits], slack: Floats) -> bool | None:
    """Split space into cones until, on each, some outer gauge is under a tangent of the inner gauge.

    A convex function that is under a linear one on a cone's edges is under it on the whole cone.
    """
    dimension, seen = inner[0].gradients.dimension, 0
    waiting = np.array([np.diag(signs) for signs in itertools.product([1.0, -1.0], repeat=dimension)])
    while len(waiting):
        cones, waiting = waiting[:_CONE_BATCH], waiting[_CONE_BATCH:]
        if (seen := seen + len(cones)) > _CONES:
            return None
        edges = cones.reshape(-1, dimension)
        around = np.array([_gauge(outer, edges) for outer in outers]) * (1 - TOLERANCE) - slack
        if (around > _gauge(inner, edges)).all(0).any():
            return False
        below = np.einsum("ced,cd->ce", cones, _tangents(inner, cones.mean(1)))
        around = around.reshape(len(outers), *below.shape)
        proved = (around <= below).all(2) | (around <= 0).all(2)  # 0 is a tangent too
        waiting = np.concatenate([waiting, _halve(cones[~proved.any(0)])])
    return True


def _halve(cones: Floats) -> Floats:
    rows, (first, second) = np.arange(len(cones)), np.triu_indices(cones.shape[1], 1)
    widest = (cones[:, first] * cones[:, second]).sum(2).argmin(1)
    middle = cones[rows, first[widest]] + cones[rows, second[widest]]
    halves = np.stack([cones, cones])
    halves[0, rows, first[widest]] = halves[1, rows, second[widest]] = middle / norms(middle, 2)[:, None]
    return np.concatenate(halves)


def _half_spaces(limits: Limits) -> Floats | None:
    """Rows (unit normal, distance) with normal·δ ≤ distance; None unless the limits are small polyhedra."""
    rows, entries = [], 0
    for limit in limits:
        normals = limit.gradients.corners()
        if normals is None or (entries := entries + normals.size) > LISTABLE:
            return None
        normals = normals[normals.any(1)]
        room = limit.gap + normals @ (np.zeros(normals.shape[1]) if limit.centre is None else limit.centre)
        rows.append(np.column_stack([normals, np.maximum(room, 0)]) / norms(normals, 2)[:, None])
    return np.concatenate(rows)


def _search_facets(inner: Limits, outers: Sequence[Limits]) -> bool | None:
    """Look for a point of `inner` beyond one facet of each outer polyhedron, by linear programs."""
    from scipy import optimize

    lists = [rows for limits in (inner, *outers) if (rows := _half_spaces(limits)) is not None]
    if len(lists) <= len(outers):
        return None
    stacked = np.concatenate(lists)
    normals, distances = stacked[:, :-1], stacked[:, -1]
    if len(lists[0]) * min(normals.shape) > _PROGRAM_ENTRIES:
        return None
    if normals.shape[1] > len(normals):  # only the span of the normals matters
        normals = normals @ np.linalg.qr(normals.T).Q
    inside, *members = np.split(np.arange(len(normals)), np.cumsum([len(rows) for rows in lists[:-1]]))
    outer_distances = distances[len(inside) :]
    distances = distances / (np.median(outer_distances[outer_distances > 0]) if outer_distances.any() else 1)
    units = np.where(distances > 0, distances, 1.0)

    # The variables are δ and t, the share of its distance by which δ is beyond each chosen facet.
    within = np.column_stack([normals[inside], np.zeros(len(inside))])
    waiting, work = [[facet] for facet in members[0]], 0
    while waiting:
        chosen = waiting.pop()
        if (work := work + within.size + _PROGRAM_OVERHEAD) > _PROGRAM_WORK:
            return None
        result = optimize.linprog(
            np.append(np.zeros(normals.shape[1]), -1),
            np.concatenate([within, np.column_stack([-normals[chosen], units[chosen]])]),
            np.concatenate([distances[inside], -distances[chosen]]),
            bounds=[(None, None)] * normals.shape[1] + [(None, 1)],
            options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
        )
        if not result.success:
            return None
        if result.x[-1] > TOLERANCE:
            beyond = normals @ result.x[:-1] - distances > TOLERANCE / 2 * units
            holding = [facets for facets in members if not beyond[facets].any()]
            if not holding:
                return False
            waiting += [[*chosen, facet] for facet in min(holding, key=len)]
    return True
