"""When to stop sampling an input, without weakening its certificate. Distances are in units of σ.

A schedule fixes, before sampling, the counts at which a bound may be taken and the share of α that each
spends (Horváth et al. 2022). By the union bound all of these bounds hold together with probability 1 − α,
so the one at the look where an input stops holds whatever made it stop. Only `Schedule` carries that
guarantee: `plan` and `finished` decide how many samples it costs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from certens.errors import InputError
from certens.maths import binomial, normal
from certens.maths.normal import Floats

_MOST_LOOKS = 24
_FIRST_LOOK = 32
_LEAST_GROWTH = 1.25
_LAST_SHARE = 0.5
# A target counts as certified only with this much to spare, so that rounding a radius down cannot undo it.
_SPARE = 1e-5
# Where one miss is worth more radius than this, the last look must allow as many misses as a fixed sample.
_COARSE = 0.01
# The chance, at one look, of underrating the radius at n. For a target it rises to this at the last look, or
# at _LARGE_SAMPLE if that is later: a small sample leaves more inputs in doubt, and less to save on them.
_TARGET_RISK = 0.3
_LARGE_SAMPLE = 100_000
_TOLERANCE_RISK = 0.005


@dataclass(frozen=True)
class Schedule:
    """Increasing cumulative sample counts that end at n, and the share of α that each look spends.

    The shares add up to at most 1, so for every α the bounds `binomial.upper_bound(misses, look, α · share)`
    hold at all looks together with probability 1 − α.
    """

    looks: tuple[int, ...]
    shares: tuple[float, ...]

    def __post_init__(self) -> None:
        looks, shares = tuple(self.looks), tuple(self.shares)
        if not looks or len(looks) != len(shares):
            raise InputError("A schedule needs at least one look, and one share of alpha for each look.")
        if not all(isinstance(look, Integral) for look in looks) or any(
            a >= b for a, b in pairwise((0, *looks))
        ):
            raise InputError(f"A schedule's looks must be increasing positive integers, not {looks}.")
        if not all(0 < share <= 1 for share in shares) or math.fsum(shares) > 1:
            raise InputError(f"A schedule's shares must be positive and add up to at most 1, not {shares}.")
        object.__setattr__(self, "looks", tuple(map(int, looks)))
        object.__setattr__(self, "shares", tuple(map(float, shares)))

    @classmethod
    def fixed(cls, n: int) -> "Schedule":
        """One look at `n` with the whole of α: the bound of Cohen et al. 2019."""
        return cls((n,), (1.0,))

    def share(self, samples: ArrayLike) -> Floats:
        """The share of α at each of the given looks, in their shape."""
        samples, looks = np.asarray(samples), np.array(self.looks)
        index = np.minimum(np.searchsorted(looks, samples), len(looks) - 1)
        strays = samples[looks[index] != samples]
        if strays.size:
            raise InputError(
                f"No bound is valid after {strays[0]} samples: the schedule looks only at {self.looks}."
            )
        return np.array(self.shares)[index]


def plan(n: int, alpha: float, targets: Sequence[float], tolerance: float | None) -> Schedule:
    """A schedule of at most 24 looks that suits these targets; with no target or tolerance, the fixed one.

    Every target that `n` samples could certify with the whole of `alpha` stays within reach.
    """
    _check(n, alpha, targets, tolerance)
    first = max(_FIRST_LOOK, binomial.fewest_trials(alpha))
    if n < first * _LEAST_GROWTH or (len(targets) == 0 and tolerance is None):
        return Schedule.fixed(n)
    last_share = max([_LAST_SHARE, *(_share_to_keep(n, alpha, target) for target in targets)])
    if last_share >= 1:
        return Schedule.fixed(n)

    count = min(_MOST_LOOKS - 1, math.floor(math.log(n / first, _LEAST_GROWTH)))
    grid = np.geomspace(first, n, count + 1)[:-1].round()
    # A look saves samples in proportion to its size, on a band of inputs as narrow as 1 / √size.
    shares = (1 - last_share) * np.sqrt(grid) / np.sqrt(grid).sum()
    looks = grid.copy()
    for target in sorted(target for target in targets if target < _radius(0, n, alpha)):
        # Inputs that never miss are common, so the nearest look moves to where they first certify the target.
        needed = np.ceil(np.log(alpha * shares) / special.log_ndtr(target + 2 * _SPARE))
        nearest = np.abs(np.log(needed / grid)).argmin()
        if first <= needed[nearest] < n:
            looks[nearest] = needed[nearest]
    looks, kept = np.unique(looks, return_index=True)
    return Schedule((*map(int, looks), n), (*shares[kept], 1 - math.fsum(shares[kept])))


def finished(
    misses: ArrayLike,
    samples: ArrayLike,
    schedule: Schedule,
    alpha: float,
    targets: Sequence[float],
    tolerance: float | None,
) -> NDArray[np.bool_]:
    """Whether sampling may stop, for counts of misses at looks of the schedule (the two broadcast).

    True at the last look. Before it, true where every target is certified or out of reach and, given a
    tolerance, the remaining samples would add less radius than that. "Out of reach" and "would add" are
    forecasts: a wrong one loses radius, and never makes a certificate false.
    """
    misses, samples = np.broadcast_arrays(misses, samples)
    n = schedule.looks[-1]
    radius = _radius(misses, samples, alpha * schedule.share(samples))
    done = np.full(misses.shape, len(targets) > 0 or tolerance is not None)
    last_alpha = alpha * schedule.shares[-1]
    if len(targets) > 0:
        # Going on is cheap at first and dear later, so the risk of giving up wrongly grows with the count.
        risk = _TARGET_RISK * (samples / max(n, _LARGE_SAMPLE)) ** 0.75
        reach = _reach(misses, samples, n, last_alpha, risk)
        for target in targets:
            done &= (radius > target + _SPARE) | (reach <= target)
    if tolerance is not None:
        reach = _reach(misses, samples, n, last_alpha, _TOLERANCE_RISK)
        done &= np.maximum(reach, 0) - np.maximum(radius, 0) < tolerance
    return done | (samples == n)


def _radius(misses: ArrayLike, samples: ArrayLike, alpha: ArrayLike) -> Floats:
    """The zeroth-order radius; not positive where the classifier abstains."""
    return -normal.quantile(binomial.upper_bound(misses, samples, alpha))


def _reach(misses: NDArray, samples: NDArray, n: int, alpha: float, risk: ArrayLike) -> Floats:
    """A radius that the look at `n` exceeds with a probability of about `risk` at most."""
    # The miss rates now and at n differ with variance q(1 − q)(1/samples − 1/n), as if the count were larger.
    scale = n / np.where(samples < n, n - samples, n)
    lowest_rate = binomial.lower_bound(misses * scale, samples * scale, risk)
    return _radius(np.maximum(np.floor(n * lowest_rate), misses), n, alpha)


def _share_to_keep(n: int, alpha: float, target: float) -> float:
    """A last share that allows the target as many misses as all of α does; 0 if one hardly matters."""
    misses = np.arange(min(n, 200))  # beyond that, one miss is worth less than _COARSE
    radii = _radius(misses, n, alpha)
    allowed = np.count_nonzero(radii > target) - 1
    if not 0 <= allowed < len(misses) - 1 or radii[allowed] - radii[allowed + 1] < _COARSE:
        return 0.0
    least = float(special.betaincc(allowed + 1, n - allowed, normal.cdf(-target))) / alpha
    return least + 0.05 * (1 - least)  # at `least` itself, the radius would round down to under the target


def _check(n: int, alpha: float, targets: Sequence[float], tolerance: float | None) -> None:
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"n must be a positive integer, not {n}.")
    if not 0 < alpha < 1:
        raise InputError(f"alpha must lie between 0 and 1, not {alpha}.")
    if not all(0 <= target < math.inf for target in targets):
        raise InputError("The radii to certify must be finite, and 0 or more.")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError("The tolerance must be positive and finite. Leave it out to use every sample.")
