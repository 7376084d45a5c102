"""From summaries to radii, for every input, classifier and threat at once."""

import numpy as np

from certens.maths.bounds import Bounds, Method, bounds, miss_bound
from certens.maths.gaussian import first_order, second_order
from certens.maths.normal import Floats, zeroth_order
from certens.maths.proofs import Certificates, March
from certens.maths.tally import Summary
from certens.maths.threats import containment

ABSTAIN = -1
_ROUND_DOWN = 1 - 1e-15
_NEAREST_MARCH = 0.01  # a march from closer in would start with steps too short to count


def solve(summary: Summary, method: Method) -> Certificates:
    """All the radii of one classifier at one input hold together with probability 1 − α."""
    known = bounds(summary, method)
    base = np.maximum(zeroth_order(known.miss_probability), known.two_sided)
    witnesses = _first_order(known, method)
    distance = np.fmax(witnesses[..., 0], base[..., None])
    marches = _second_order(known, method, distance)
    for place, march in marches.items():
        distance[place] = march.distance

    own = method.sigma * distance * [ball.scale for ball in method.balls]
    radius = (own[..., None, :] * containment(method.balls)).max(-1) * _ROUND_DOWN
    zeroth = method.sigma * zeroth_order(miss_bound(summary, method.schedule, method.alpha)) * _ROUND_DOWN
    return Certificates(np.where(base > 0, summary.top, ABSTAIN), zeroth, radius, witnesses, marches)


def _first_order(known: Bounds, method: Method) -> Floats:
    witnesses = np.full((*known.along.shape, 6), np.nan)
    rays = [i for i in method.directed if method.balls[i].ray]
    if method.order:
        _add_witnesses(witnesses, known, [0, *(i for i in method.directed if i not in rays)], ray=False)
    if rays:
        _add_witnesses(witnesses, known, rays, ray=True)
    return witnesses


def _add_witnesses(witnesses: Floats, known: Bounds, balls: list[int], *, ray: bool) -> None:
    chosen = np.zeros(known.along.shape, dtype=bool)
    chosen[..., balls] = (known.miss_probability < 0.5)[..., None]
    i, k, ball = np.nonzero(chosen)
    q = known.miss_probability[i, k]
    found = first_order.solve(q, known.along[i, k, ball], known.norm[i, k], ray=ray)
    rows = np.column_stack([found.distance, found.slab.lower, found.slab.upper, found.multipliers[:, :3]])
    rows[~np.isnan(rows[:, 3]), 1:3] = np.nan
    rows[found.distance <= zeroth_order(q)] = np.nan
    witnesses[chosen] = rows


def _second_order(known: Bounds, method: Method, distance: Floats) -> dict[tuple[int, int, int], March]:
    """The marches that get beyond `distance`."""
    marches = {}
    i, k = np.nonzero((known.miss_probability < 0.5) & (distance[..., 0] >= _NEAREST_MARCH))
    for ball in method.curved if len(i) else []:
        is_l1, to_beat = method.balls[ball].norm == "l1", distance[i, k, ball]
        problems = second_order.Problems(
            miss_probability=known.miss_probability[i, k],
            along=known.along[i, k, ball],
            any_direction=known.along[i, k, 0],
            norm=known.norm[i, k],
            curvature=known.curvature[i, k, ball],
            start=distance[i, k, 0] if is_l1 else to_beat,
        )
        found = second_order.march_l1(problems, to_beat) if is_l1 else second_order.march_l2(problems)
        for row, march in enumerate(found):
            if march and march.distance > to_beat[row]:
                marches[int(i[row]), int(k[row]), ball] = march
    return marches
