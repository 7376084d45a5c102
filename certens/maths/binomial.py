"""Exact bounds and tests for counts."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from certens.maths.normal import Floats

# Far above the error of the inverse beta function, and far below anything that is printed.
_ROUNDING = 1e-12


def upper_bound(count: ArrayLike, trials: ArrayLike, alpha: ArrayLike) -> Floats:
    """Clopper–Pearson: the true probability exceeds the result with probability at most `alpha`."""
    count, rest = np.asarray(count), np.subtract(trials, count)
    bound = special.betainccinv(count + 1, np.maximum(rest, 1), alpha)
    return np.where(rest > 0, np.minimum(bound * (1 + _ROUNDING), 1.0), 1.0)


def lower_bound(count: ArrayLike, trials: ArrayLike, alpha: ArrayLike) -> Floats:
    """Clopper–Pearson: the true probability is under the result with probability at most `alpha`."""
    count, rest = np.asarray(count), np.subtract(trials, count)
    bound = special.betaincinv(np.maximum(count, 1), rest + 1, alpha)
    return np.where(count > 0, bound * (1 - _ROUNDING), 0.0)


def tie_p_value(top: ArrayLike, runner_up: ArrayLike) -> Floats:
    """The two-sided binomial test that the two largest counts come from equally likely classes."""
    return np.minimum(2 * special.betainc(top, np.add(runner_up, 1), 0.5), 1.0)


def fewest_trials(alpha: float) -> int:
    """The smallest sample in which no misses at all bound the miss probability under ½."""
    return math.floor(-math.log2(alpha)) + 1
