"""The weights with the largest gap at each input, as matrix games solved by a batched simplex method.

For a fixed top class, the best weights maximise its least lead over the rivals: a zero-sum game in which
we mix members and an opponent mixes rivals. Any mix of rivals bounds the game's value from above.
"""

from typing import Any

import numpy as np
import torch

from certens.maths.normal import Floats, Integers
from certens.maths.regimes import gaps, member_scores

_BLOCK = 2**19  # numbers in one block of work, which should stay in the cache
_LEADERS = 4  # each member's top classes that stand in for all rivals in the first round
_ZERO, _PIVOT = 1e-13, 1e-10


def best_weights(probabilities: Any) -> torch.Tensor:
    """The weights with the largest ensemble gap: (inputs, members, classes) -> (inputs, members), float64.

    Exact up to rounding, over every top class. Where no mix beats the best member, all weight goes to it.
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

    The linear program is max Σy subject to payoffs·y ≤ 1 and y ≥ 0; the mix is its dual, normalised.
    """
    games, rows, columns = payoffs.shape
    tableau = np.zeros((games, rows + 1, columns + rows + 1))
    tableau[:, :rows, :columns], tableau[:, :rows, columns:-1] = payoffs, np.eye(rows)
    tableau[:, :rows, -1], tableau[:, rows, :columns] = 1, -1
    basis = np.tile(np.arange(columns, columns + rows), (games, 1))
    duals, unsolved = np.empty((games, rows)), np.arange(games)
    for step in range(100 * (rows + columns)):
        going = tableau[:, rows, :-1].min(1) < -_ZERO
        if not going.all():
            duals[unsolved[~going]] = np.maximum(tableau[~going, rows, columns:-1], 0)
            tableau, basis, unsolved = tableau[going], basis[going], unsolved[going]
        if not len(unsolved):
            return duals / duals.sum(1, keepdims=True), 1 / duals.sum(1)
        careful = step > 10 * rows + 20  # Bland's rule is slower, and cannot cycle
        each, costs = np.arange(len(unsolved)), tableau[:, rows, :-1]
        entering = (costs < -_ZERO).argmax(1) if careful else costs.argmin(1)
        column = tableau[each, :, entering]
        rates, room = column[:, :rows], np.maximum(tableau[:, :rows, -1], 0)
        ratios = np.divide(room, rates, out=np.full(room.shape, np.inf), where=rates > _PIVOT)
        tied = ratios <= ratios.min(1, keepdims=True) + _ZERO
        leaving = np.where(tied, -basis if careful else rates, -np.inf).argmax(1)
        pivot_row = tableau[each, leaving] / rates[each, leaving, None]
        tableau -= column[:, :, None] * pivot_row[:, None]
        tableau[each, leaving], basis[each, leaving] = pivot_row, entering
    raise ArithmeticError("The simplex method did not converge.")


def _blocks(count: int, size: int) -> list[slice]:
    step = max(_BLOCK // size, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
