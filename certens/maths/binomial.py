"""Exact bounds and tests for counts."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from certens.maths.arrays import Floats

# Above the usual error of the inverse beta function, and far below anything that is printed.
_ROUNDING = 1e-12


def upper_bound(count: ArrayLike, trials: ArrayLike, alpha: ArrayLike) -> Floats:
    """Clopper–Pearson: the true probability exceeds the result with probability at most `alpha`."""
    count, rest = np.asarray(count), np.subtract(trials, count)
    beta = count + 1, np.maximum(rest, 1)
    guess = np.minimum(special.betainccinv(*beta, alpha) * (1 + _ROUNDING), 1.0)
    return np.where(rest > 0, _confirmed(guess, special.betaincc, beta, alpha, trivial=1.0), 1.0)


def lower_bound(count: ArrayLike, trials: ArrayLike, alpha: ArrayLike) -> Floats:
    """Clopper–Pearson: the true probability is under the result with probability at most `alpha`."""
    count, rest = np.asarray(count), np.subtract(trials, count)
    beta = np.maximum(count, 1), rest + 1
    guess = special.betaincinv(*beta, alpha) * (1 - _ROUNDING)
    return np.where(count > 0, _confirmed(guess, special.betainc, beta, alpha, trivial=0.0), 0.0)


def tie_p_value(top: ArrayLike, runner_up: ArrayLike) -> Floats:
    """The two-sided binomial test that the two largest counts come from equally likely classes."""
    return np.minimum(2 * special.betainc(top, np.add(runner_up, 1), 0.5), 1.0)


def fewest_trials(alpha: float) -> int:
    """The smallest sample in which no misses at all bound the miss probability under ½."""
    return math.floor(-math.log2(alpha)) + 1


def _confirmed(
    guess: Floats, tail: Callable[..., Floats], beta: tuple[Floats, Floats], alpha: ArrayLike, trivial: float
) -> Floats:
    """The guess where it leaves just under `alpha` in the tail, and elsewhere the safe end of a bisection.

    SciPy's inverse can be far off, on either side, when a parameter of the beta distribution is exactly 1000.
    """
    bound, share = np.array(guess), np.divide(tail(*beta, guess), alpha)
    wrong = ~((share <= 1) & (share > 0.999))
    if wrong.any():
        a, b, level = (np.broadcast_to(value, bound.shape)[wrong] for value in (*beta, alpha))
        safe, unsafe = np.full(len(a), trivial), np.full(len(a), 1 - trivial)
        for _ in range(80):
            middle = (safe + unsafe) / 2
            holds = tail(a, b, middle) <= level * (1 - 1e-8)
            safe, unsafe = np.where(holds, middle, safe), np.where(holds, unsafe, middle)
        bound[wrong] = safe
    return bound
