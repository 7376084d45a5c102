"""The distances of orders 1 and 2, for many inputs, classifiers and threats at once."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from certens.maths.arrays import Floats, Integers, Marks
from certens.maths.bounds import Bounds
from certens.maths.gaussian import first_order, second_order
from certens.maths.method import Method
from certens.maths.normal import zeroth_order
from certens.maths.proofs import Marches

_NEAREST_MARCH = 0.01  # a march from closer in would start with steps too short to count

# Of a ball and some classifiers: whether it matters where their distances lie, between a low and a high.
Matters = Callable[[int, Integers, Floats, Floats], Marks]


def witnesses(known: Bounds, method: Method, where: NDArray[np.bool_]) -> Floats:
    """Those of first order, as in `Certificates`, at the chosen (inputs, classifiers, balls)."""
    found = np.full((*where.shape, 6), np.nan)
    solvable = where & (known.miss_probability < 0.5)[..., None]
    solvable &= np.isin(range(len(method.balls)), [0, *method.directed])
    for ray in (False, True):
        chosen = solvable & [ball.ray == ray for ball in method.balls]
        if chosen.any():
            i, k, _ = np.nonzero(chosen)
            found[chosen] = _rows(known.miss_probability[i, k], known.along[chosen], known.norm[i, k], ray)
    return found


def marches(
    known: Bounds, method: Method, where: NDArray[np.bool_], distance: Floats, matters: Matters | None
) -> Marches:
    """Those that get beyond `distance`, which is that of first order."""
    found = {}
    can_start = (known.miss_probability < 0.5) & (distance[..., 0] >= _NEAREST_MARCH)
    for ball in method.curved:
        i, k = np.nonzero(can_start & where[..., ball])
        if not len(i):
            continue
        is_l1, to_beat = method.balls[ball].norm == "l1", distance[i, k, ball]
        problems = second_order.Problems(
            miss_probability=known.miss_probability[i, k],
            along=known.along[i, k, ball],
            any_direction=known.along[i, k, 0],
            norm=known.norm[i, k],
            curvature=known.curvature[i, k, ball],
            start=distance[i, k, 0] if is_l1 else to_beat,
        )
        if is_l1:
            own = second_order.march_l1(problems, to_beat, partial(matters, ball, k) if matters else np.less)
        else:
            own = second_order.march_l2(problems)
        for row, march in enumerate(own):
            if march and march.distance > to_beat[row]:
                found[int(i[row]), int(k[row]), ball] = march
    return found


def _rows(q: Floats, along: Floats, norm: Floats, ray: bool) -> Floats:
    found = first_order.solve(q, along, norm, ray=ray)
    rows = np.column_stack([found.distance, found.slab.lower, found.slab.upper, found.multipliers[:, :3]])
    rows[~np.isnan(rows[:, 3]), 1:3] = np.nan
    rows[found.distance <= zeroth_order(q)] = np.nan
    return rows
