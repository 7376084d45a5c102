"""Larger distances from the second moment of the misses, for ℓ1 balls and ℓ2 balls in a subspace.

The safe region is no longer convex, so every distance up to the radius must be covered. Φ⁻¹ of the true
miss probability is 1-Lipschitz, so a bound `D < ½` at distance ρ covers `[ρ, ρ − Φ⁻¹(D)]`: we march outwards.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from certens.maths.arrays import Floats, Integers, Marks
from certens.maths.gaussian import dual, newton
from certens.maths.gaussian.first_order import constraints
from certens.maths.gaussian.slab import worst_slab
from certens.maths.normal import largest_gradient, quantile
from certens.maths.proofs import March

_SHORTEST_STEP = 1e-3
_MOST_STEPS = 100
_PRECISION = 2e-3  # of the search over ℓ1 radii
# Of M(q). With no gradient across the perturbation the best μ₂ is 0, where Newton's method has no curvature
# to go by. The search assumes this much instead, and μ₂ is then scaled to the true figure.
_LEAST_ACROSS = 0.1


@dataclass(frozen=True)
class Problems:
    """Vectors of bounds, as in `bounds.Bounds`, for directions of the extreme points."""

    miss_probability: Floats
    along: Floats
    any_direction: Floats  # ‖m‖₂, from above
    norm: Floats
    curvature: Floats
    start: Floats  # every perturbation of the subspace with a smaller ℓ2 norm is known to be safe

    def at(self, rows: Integers, spread: Floats) -> dual.Constraints:
        """For the directions of ℓ2 norm 1 and ℓ1 norm at most `spread`."""
        along = np.minimum(self.along[rows] * spread, self.any_direction[rows])
        known = constraints(self.miss_probability[rows], along, self.norm[rows])
        return replace(known, curvature=self.curvature[rows] * spread**2)


def march_l2(problems: Problems) -> list[March | None]:
    """As far as the march gets, when the bounds hold for every direction of the subspace."""
    return _march(problems, np.arange(len(problems.start)), None)


def march_l1(
    problems: Problems, to_beat: Floats, matters: Callable[[Floats, Floats], Marks] = np.less
) -> list[March | None]:
    """The largest ℓ1 radius above `to_beat` that a bisection finds. Each candidate needs its own march.

    The bisection ends early where the range from low to high no longer `matters`.
    """
    best: list[March | None] = [None] * len(to_beat)
    low = to_beat.copy()
    high = np.array([march.distance if march else 0.0 for march in march_l2(problems)])  # along an axis
    share = 0.9  # the axes are nearly the hardest directions, so the answer lies close to `high`
    while len(rows := np.flatnonzero((high - low > _PRECISION) & matters(low, high))):
        candidates = low[rows] + share * (high - low)[rows]
        for row, radius, march in zip(rows, candidates, _march(problems, rows, candidates), strict=True):
            if march and march.distance >= radius:
                low[row], best[row] = radius, March(radius, march.steps)
            else:
                high[row] = radius
        share = 0.5
    return best


def _march(problems: Problems, rows: Integers, l1_radius: Floats | None) -> list[March | None]:
    rho, goal = (
        problems.start[rows],
        np.full(len(rows), dual.MAX_DISTANCE) if l1_radius is None else l1_radius,
    )
    steps: list[list[Floats]] = [[] for _ in rows]
    mu, solved_at = np.empty((len(rows), 4)), rho.copy()
    active = np.arange(len(rows))
    for count in range(_MOST_STEPS):
        spread = np.ones(len(active)) if l1_radius is None else l1_radius[active] / rho[active]
        known = problems.at(rows[active], spread)
        least = _LEAST_ACROSS * largest_gradient(known.miss_probability)
        along = np.minimum(known.along, (1 - _LEAST_ACROSS**2) * largest_gradient(known.miss_probability))
        assumed = replace(known, along=along, across=np.maximum(known.across, least))
        if count == 0:
            slab = worst_slab(known.miss_probability, assumed.along)
            mu = newton.start_from(replace(slab, distance=rho), assumed.across)
        mu[active], solved_at[active], _ = newton.minimise(
            assumed, mu[active], solved_at[active], rho[active]
        )

        used = mu[active]
        used[:, 2] *= np.maximum(known.across / assumed.across, 1e-6)
        bound = dual.proven_bound(known, used, rho[active])
        length = -quantile(np.clip(bound, 1e-6, 0.5)) * (1 - 1e-6)
        for i, value, multipliers in zip(active, bound, used, strict=True):
            if value <= 0:  # the bounds contradict each other
                steps[i].clear()
            elif value < 0.5:
                steps[i].append(np.array([rho[i], *multipliers]))
        rho[active] += length
        active = active[(bound > 0) & (length >= _SHORTEST_STEP) & (rho[active] < goal[active])]
        if not len(active):
            break
    reach = np.minimum(rho, goal)
    return [March(float(r), np.array(own)) if own else None for r, own in zip(reach, steps, strict=True)]
