"""The weights with the largest gap at each input, as matrix games solved by a batched simplex method.

For a fixed top class, the best weights maximise its least lead over the rivals: a zero-sum game in which
we mix members and an opponent mixes rivals. Any mix of rivals bounds the game's value from above.
"""

import itertools
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certens.maths.arrays import Floats, Integers
from certens.maths.regimes import gaps, member_scores

_BLOCK = 2**19  # numbers in one block of work, which should stay in the cache
_LEADERS = 4  # each member's top classes that stand in for all rivals in the first round
_ZERO, _PIVOT, _TIE = 1e-13, 1e-11, 1e-11
_PROOF = 1e-10  # how far apart the two players' guarantees may be, as a share of the largest lead


def best_weights(probabilities: Any) -> torch.Tensor:
    """The weights with the largest ensemble gap: (inputs, members, classes) -> (inputs, members), float64.

    Exact over every top class: duality proves each gap to 1e-10 of the scores' range. Where no mix beats
    the best member, all weight goes to it.
    This is a diagnosis: weights that change with the input certify nothing.
    """
    scores = member_scores(probabilities)
    weights = np.empty(scores.shape[:2])
    for block in _blocks(len(scores), scores.shape[1] * scores.shape[2]):
        weights[block] = _best(scores[block])
    return torch.from_numpy(weights)


def _best(scores: Floats) -> Floats:
    inputs, members, classes = scores.shape
    member_gaps = gaps(scores)
    weights, gap = np.eye(members)[member_gaps.argmax(1)], member_gaps.max(1)
    margin = _ZERO * np.ptp(scores, axis=(1, 2))

    # The even mix of the members' top classes is a valid opponent for every other class.
    tops = scores.argmax(2)
    bounds = (scores - np.take_along_axis(scores, tops[:, None], 2).mean(2, keepdims=True)).max(1)
    np.put_along_axis(bounds, tops, np.inf, 1)
    rows, top = np.nonzero(bounds > (gap + margin)[:, None])

    pools = [np.broadcast_to(np.arange(classes), (inputs, classes))]
    if classes > 2 * _LEADERS * members:
        pools.insert(0, np.argpartition(scores, -_LEADERS, 2)[..., -_LEADERS:].reshape(inputs, -1))
    for pool in pools:
        if not len(rows):
            break
        mixes, values = _play(scores, rows, top, pool)
        order = np.lexsort((-values, rows))
        leading = order[np.unique(rows[order], return_index=True)[1]]  # each input's most promising class
        at = rows[leading]
        reached = gaps((mixes[leading, None] @ scores[at])[:, 0])
        better = reached > (gap + margin)[at]
        weights[at[better]], gap[at[better]] = mixes[leading[better]], reached[better]
        still_open = values > (gap + margin)[rows]
        rows, top = rows[still_open], top[still_open]
    return weights


def _play(scores: Floats, rows: Integers, top: Integers, pool: Integers) -> tuple[Floats, Floats]:
    """The best mix and its least lead, for class top[k] against the rivals in the pool of input rows[k]."""
    members = scores.shape[1]
    rivals = np.take_along_axis(scores, pool[:, None], 2)
    mixes, values = np.empty((len(rows), members)), np.empty(len(rows))
    for block in _blocks(len(rows), (members + 1) * (pool.shape[1] + members)):
        at, own = rows[block], top[block]
        leads = scores[at, :, own][..., None] - rivals[at]
        scale = np.abs(leads).max((1, 2), keepdims=True, initial=np.finfo(float).tiny)
        # Payoffs from 1 to 3, and a 4 where a class meets itself, which the opponent never picks.
        payoffs = np.where((pool[at] == own[:, None])[:, None], 4.0, leads / scale + 2)
        mixes[block], value = _solve(payoffs)
        values[block] = (value - 2) * scale[:, 0, 0]
    return mixes, values


def _solve(payoffs: Floats) -> tuple[Floats, Floats]:
    """The row player's best mix, and the value, of (games, rows, columns) positive payoffs.

    The two players' mixes prove each other. Nearly equal members can spoil that proof in floating
    point; those games are then solved afresh from their last basis or, failing that, in exact arithmetic.
    """
    mixes, replies, bases = _simplex(payoffs, exact=False)
    if (doubtful := _unproved(payoffs, mixes, replies)).any():
        mixes[doubtful], replies[doubtful] = _from_bases(payoffs[doubtful], bases[doubtful])
        if (doubtful := _unproved(payoffs, mixes, replies)).any():
            mixes[doubtful] = _simplex(payoffs[doubtful], exact=True)[0]
    return mixes, (mixes[:, None] @ payoffs).min((1, 2))


def _unproved(payoffs: Floats, mixes: Floats, replies: Floats) -> NDArray[np.bool_]:
    ensured, conceded = (mixes[:, None] @ payoffs).min((1, 2)), (payoffs @ replies[..., None]).max((1, 2))
    return ~(conceded - ensured <= _PROOF)


def _from_bases(payoffs: Floats, bases: Integers) -> tuple[Floats, Floats]:
    games, rows, columns = payoffs.shape
    with_slacks = np.concatenate([payoffs, np.broadcast_to(np.eye(rows), (games, rows, rows))], 2)
    inverse = np.linalg.pinv(np.take_along_axis(with_slacks, bases[:, None], 2))
    replies = np.zeros((games, columns + rows))
    np.put_along_axis(replies, bases, inverse.sum(2), 1)
    return _normalise((inverse * (bases < columns)[..., None]).sum(1)), _normalise(replies[:, :columns])


def _simplex(payoffs: Floats, *, exact: bool) -> tuple[Floats, Floats, Integers]:
    """Both players' mixes and the last basis, of max Σy with payoffs·y ≤ 1 and y ≥ 0, and of its dual."""
    games, rows, columns = payoffs.shape
    tableau: Any = np.zeros((games, rows + 1, columns + rows + 1))
    tableau[:, :rows, :columns], tableau[:, :rows, columns:-1] = payoffs, np.eye(rows)
    tableau[:, :rows, -1], tableau[:, rows, :columns] = 1, -1
    tableau = np.frompyfunc(Fraction, 1, 1)(tableau) if exact else tableau
    zero, pivot, tie = (0, 0, 0) if exact else (_ZERO, _PIVOT, _TIE)
    basis, unsolved = np.tile(np.arange(columns, columns + rows), (games, 1)), np.arange(games)
    mixes, replies, bases = np.empty((games, rows)), np.zeros((games, columns + rows)), basis.copy()
    for step in itertools.count():
        long = step > 10 * rows + 20  # rounding may be cycling; Bland's rule in exact arithmetic cannot
        done = (tableau[:, rows, :-1].min(1) >= -zero) | (long and not exact)
        if done.any():
            mixes[unsolved[done]], bases[unsolved[done]] = tableau[done, rows, columns:-1], basis[done]
            replies[unsolved[done, None], basis[done]] = tableau[done, :rows, -1]
            tableau, basis, unsolved = tableau[~done], basis[~done], unsolved[~done]
        if not len(unsolved):
            break
        each, costs = np.arange(len(unsolved)), tableau[:, rows, :-1]
        entering = (costs < 0).argmax(1) if long else costs.argmin(1)
        column = tableau[each, :, entering]
        rates, room = column[:, :rows], tableau[:, :rows, -1]
        usable = rates > pivot
        rates = np.where(usable, rates, 1)
        # Harris's ratio test: of the rows that nearly bind first, pivot on the largest entry.
        furthest = np.where(usable, (np.maximum(room, 0) + tie) / rates, np.inf).min(1, keepdims=True)
        leaving = np.where(usable & (room / rates <= furthest), -basis if long else rates, -np.inf).argmax(1)
        pivot_row = tableau[each, leaving] / rates[each, leaving, None]
        tableau -= column[:, :, None] * pivot_row[:, None]
        tableau[each, leaving], basis[each, leaving] = pivot_row, entering
    return _normalise(mixes), _normalise(replies[:, :columns]), bases


def _normalise(amounts: Floats) -> Floats:
    amounts = np.where(amounts.max(1, keepdims=True) > 0, np.maximum(amounts, 0), 1)
    return amounts / amounts.sum(1, keepdims=True)


def _blocks(count: int, size: int) -> list[slice]:
    step = max(_BLOCK // size, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
