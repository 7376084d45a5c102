"""The looks at which sampling may stop, without weakening a certificate.

A schedule fixes, before sampling, the counts at which bounds may be taken and the share of α that each
spends (Horváth et al. 2022). By the union bound all of these bounds hold together with probability 1 − α,
so those at the look where a classifier stops hold whatever made it stop. Only `Schedule` carries that
guarantee: `plan` and `deciding` settle how many samples it costs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from certens.errors import InputError
from certens.maths import binomial, normal
from certens.maths.arrays import Floats

_MOST_LOOKS = 24
_FIRST_LOOK = 32
_LEAST_GROWTH = 1.25
_LAST_SHARE = 0.5
# A target counts as certified only with this much to spare, so that rounding a radius down cannot undo it.
SPARE = 1e-5
# Where one miss is worth more radius than this, the last look must allow as many misses as a fixed sample.
_COARSE = 0.01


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


def plan(n: int, alphas: float | Sequence[float], targets: Sequence[float]) -> Schedule:
    """A schedule of at most 24 looks that suits these targets, which are as `Noise.probit_needed` gives them.

    Every target that `n` samples could certify with the whole of any of `alphas` stays within reach. The
    looks suit the smallest, whose classifier is the last to stop.
    """
    every_alpha = np.atleast_1d(alphas).tolist()
    alpha = min(every_alpha)
    first = max(_FIRST_LOOK, binomial.fewest_trials(alpha))
    if n < first * _LEAST_GROWTH:
        return Schedule.fixed(n)
    kept_shares = [_share_to_keep(n, each, target) for each in every_alpha for target in targets]
    last_share = max([_LAST_SHARE, *kept_shares])
    if last_share >= 1:
        return Schedule.fixed(n)

    count = min(_MOST_LOOKS - 1, math.floor(math.log(n / first, _LEAST_GROWTH)))
    grid = np.geomspace(first, n, count + 1)[:-1].round()
    # A look saves samples in proportion to its size, on a band of inputs as narrow as 1 / √size.
    shares = (1 - last_share) * np.sqrt(grid) / np.sqrt(grid).sum()
    looks = grid.copy()
    for target in sorted(target for target in targets if target < _radius(0, n, alpha)):
        # Inputs that never miss are common, so the nearest look moves to where they first certify the target.
        needed = np.ceil(np.log(alpha * shares) / special.log_ndtr(target + 2 * SPARE))
        nearest = np.abs(np.log(needed / grid)).argmin()
        if first <= needed[nearest] < n:
            looks[nearest] = needed[nearest]
    looks, kept = np.unique(looks, return_index=True)
    return Schedule((*map(int, looks), n), (*shares[kept], 1 - math.fsum(shares[kept])))


def _radius(misses: ArrayLike, samples: ArrayLike, alpha: ArrayLike) -> Floats:
    """The zeroth-order radius; not positive where the classifier abstains."""
    return -normal.quantile(binomial.upper_bound(misses, samples, alpha))


def _share_to_keep(n: int, alpha: float, target: float) -> float:
    """A last share that allows the target as many misses as all of α does; 0 if one hardly matters."""
    misses = np.arange(min(n, 200))  # beyond that, one miss is worth less than _COARSE
    radii = _radius(misses, n, alpha)
    allowed = np.count_nonzero(radii > target) - 1
    if not 0 <= allowed < len(misses) - 1 or radii[allowed] - radii[allowed + 1] < _COARSE:
        return 0.0
    least = float(special.betaincc(allowed + 1, n - allowed, normal.cdf(-target))) / alpha
    return least + 0.05 * (1 - least)  # at `least` itself, the radius would round down to under the target
