"""What weights can and cannot do (Petrov et al. 2023, Section 4), for (inputs, members, classes) scores.

Where `constants` appear, the members share one norm, and constants[m, i, j] is the Lipschitz constant
of member m's score i less its score j. One number, or one for each member, stands for all pairs.
A pair takes the larger of its two entries, so one triangle will do.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from certens.errors import InputError
from certens.geometry.checks import both_orders, finite
from certens.maths.arrays import Floats, Integers
from certens.maths.regimes import TIE, agreement, gaps, member_scores

Flags = NDArray[np.bool_]

_SUM_TOLERANCE = 1e-4  # room for a softmax over many classes in float32


def gap_ceiling(best_member_gap: Any, classes: int) -> Floats:
    """Proposition 3: the largest gap of any ensemble whose best member has this gap. It is attained."""
    best = finite(best_member_gap, "the gap")
    if classes < 2 or np.any((best < 0) | (best > 1 + _SUM_TOLERANCE)):
        raise InputError("Give gaps between 0 and 1, and two classes or more.")
    return best + np.maximum(1 - best, 0) / 2 * (1 - 1 / (classes - 1))


def gap_gain_bound(probabilities: Any) -> Floats:
    """Proposition 3: the most that any weights can add to the best member's gap, shape (inputs,)."""
    scores = _probabilities(probabilities)
    best = gaps(scores).max(1)
    return gap_ceiling(best, scores.shape[2]) - best


def radius_gain_bound(probabilities: Any, constants: Any) -> Floats:
    """Proposition 7: the most that any weights can add to the larger radius of two members, (inputs,).

    It is inf where they differ on the top class, for there the proposition says nothing. The paper
    states it with min(M¹, M²) and proves the tighter max(M¹, M²), which this uses.
    """
    scores = _probabilities(probabilities)
    top, slopes = _against_top(scores, constants)
    is_rival = np.arange(scores.shape[2]) != top[:, None, None]
    least, most = slopes.min(2, where=is_rival, initial=np.inf), slopes.max(2, where=is_rival, initial=0)
    steepest, spread = least.max(1), (most - least).max(1)
    bound = 1 / steepest - gaps(scores).min(1) / (steepest + spread)
    return np.where(rules_out_reduction(scores), np.maximum(bound, 0), np.inf)


def zero_gap_weights(probabilities: Any) -> Floats:
    """Proposition 4: weights that tie the ensemble's top two classes, shape (inputs, members).

    A row is NaN where there are none, because every member has the same top class and no tie.
    """
    scores = member_scores(probabilities, any_noise=True)
    rows, start = np.arange(len(scores)), gaps(scores).argmin(1)
    top = scores[rows, start].argmax(1)
    leads = scores[rows, :, top][..., None] - scores
    end = leads.min(2).argmin(1)
    # Walk from one member towards another, and stop where the first rival catches up.
    ahead, behind = leads[rows, start], np.maximum(-leads[rows, end], 0)
    rival = np.divide(ahead, behind, out=np.full(ahead.shape, np.inf), where=behind > 0).argmin(1)
    weights = np.zeros(scores.shape[:2])
    weights[rows, end] = ahead[rows, rival]
    weights[rows, start] = behind[rows, rival]
    tied = gaps(scores[rows, start]) == 0
    weights[tied] = np.eye(scores.shape[1])[start[tied]]
    found = tied | behind.any(1)
    return np.divide(
        weights, weights.sum(1)[:, None], out=np.full(weights.shape, np.nan), where=found[:, None]
    )


def rules_out_reduction(probabilities: Any) -> Flags:
    """Propositions 5 and 6: the members share their top class, so no weights give a reduction."""
    return agreement(probabilities) != "neither"


def always_inconclusive(probabilities: Any) -> Flags:
    """Theorem 4: the members share their top two classes, so all weights are inconclusive.

    That holds for gaps, and for the certificates of members in the uniform mode. The condition is
    sufficient only: False does not mean that some weights improve or reduce.
    """
    return agreement(probabilities) == "same_top_two"


def promises_improvement(probabilities: Any, constants: Any = 1.0) -> Flags:
    """Proposition 8: some weights give two members a larger radius than either has, shape (inputs,).

    They must share their top class, each radius must be set by that member's runner-up alone, and each
    member must hold off the other's runner-up for longer than the other does. The condition is
    sufficient only: False does not mean that no weights improve.
    """
    scores = member_scores(probabilities)
    top, slopes = _against_top(scores, constants)
    rows = np.arange(len(scores))
    leads = scores[rows, :, top][..., None] - scores
    leads[rows, :, top] = np.inf
    radii, runner_up = leads / slopes, leads.argmin(2)[..., None]
    own = np.take_along_axis(radii, runner_up, 2) * (1 + TIE)
    alone = (radii <= own).sum(2) == 1
    outlasted = np.take_along_axis(radii[:, ::-1], runner_up, 2) > own
    return ((leads.min(2) > 0) & alone & outlasted[..., 0]).all(1)


def _probabilities(probabilities: Any) -> Floats:
    scores = member_scores(probabilities)
    if np.any(scores < 0) or np.any(np.abs(scores.sum(2) - 1) > _SUM_TOLERANCE):
        raise InputError("This bound needs probabilities: at least 0, adding up to 1. Apply a softmax first.")
    return scores


def _against_top(scores: Floats, constants: Any) -> tuple[Integers, Floats]:
    """The top class, and each member's constant for each class against it: (inputs, members, classes)."""
    _, members, classes = scores.shape
    if members != 2:
        raise InputError(f"Propositions 7 and 8 are about two members, not {members}. Pick a pair.")
    given = finite(constants, "the constants")
    if given.shape not in ((), (2,), (2, classes, classes)):
        raise InputError(
            f"Give one constant, one for each member, or shape (2, {classes}, {classes}), not {given.shape}."
        )
    top = scores.sum(1).argmax(1)
    slopes = both_orders(given)[:, :, top].transpose(2, 0, 1) if given.ndim == 3 else given.reshape(-1, 1)
    slopes = np.where(np.arange(classes) == top[:, None, None], 1.0, np.broadcast_to(slopes, scores.shape))
    if np.any(slopes <= 0):
        raise InputError("Give a constant above 0 for every pair of different classes.")
    return top, slopes
