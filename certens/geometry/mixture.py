"""One set of weights for the `mixture` ensemble, from the class counts of held-out inputs.

A mixture's expected misses are the weighted mean of its members'. It certifies the label only if they
are under one half, so the other classes' counts do not matter.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from certens.errors import InputError
from certens.geometry.checks import number
from certens.maths import binomial
from certens.maths.arrays import Floats
from certens.maths.normal import quantile
from certens.maths.regimes import MemberVotes, votes_of
from certens.maths.voters import simplex_weights

Objective = Callable[[Floats], Floats]  # (candidates, members) weights -> (candidates,) values
LineSearch = Callable[[Floats, Floats], Floats]  # two weights -> the best weights between them

_SAMPLES, _STARTS, _NODES = 1024, 6, 512


def mixture_radii(
    counts: Any,
    labels: Any = None,
    weights: Any = None,
    *,
    sigma: float | None = None,
    alpha: float | None = None,
) -> Floats:
    """The zeroth-order ℓ2 radius of each input at the mixture's expected counts; 0 if wrong or abstaining.

    This forecasts a run with these weights and as many samples. It is not a certificate.
    `counts` may be a result, which brings its own labels, weights, `sigma` and `alpha`.
    """
    if votes := votes_of(counts):
        weights = votes.weights if weights is None else weights
    counts, labels, sigma, alpha = _completed(votes, counts, labels, sigma, alpha)
    misses, trials = _misses(counts, labels)
    share = simplex_weights(weights, misses.shape[1])
    return sigma * np.maximum(_radii(misses @ share, trials, alpha), 0)


def choose_weights(
    counts: Any,
    labels: Any = None,
    *,
    sigma: float | None = None,
    alpha: float | None = None,
    radius: float | None = None,
) -> Floats:
    """Weights (members,) that maximise certified accuracy at an ℓ2 `radius`, or the average radius if None.

    `counts` is (inputs, members, classes) and `labels` is (inputs,); the objective is that of
    `mixture_radii`. It is not concave, so this is a deterministic search from several starts, which on
    these inputs is never worse than uniform weights or any one member. Certify other inputs with it.
    `counts` may be a result, which brings its own labels, `sigma` and `alpha`.
    """
    counts, labels, sigma, alpha = _completed(votes_of(counts), counts, labels, sigma, alpha)
    misses, trials = _misses(counts, labels)
    members = misses.shape[1]
    target = 0.0 if radius is None else number(radius, "the radius")
    # Inputs that no member certifies stay so under any weights.
    hopeful = _certified(sigma * _radii(misses.min(1), trials, alpha), target)
    finalists = [np.full(members, 1 / members), *np.eye(members)]
    worth_searching = members > 1 and hopeful.any()
    if worth_searching and radius is None:
        finalists += _search(*_average_radius(misses[hopeful], trials[hopeful], alpha), members, lines=8)
    elif worth_searching:
        excess = misses[hopeful] - _most_misses(trials[hopeful], alpha, target / sigma)[:, None]
        finalists += _search(*_accuracy(excess[excess.max(1) > 0]), members, lines=100)

    def merit(weights: Floats) -> tuple[int, float]:
        radii = sigma * np.maximum(_radii(misses @ weights, trials, alpha), 0)
        return 0 if radius is None else int(_certified(radii, target).sum()), float(radii.mean())

    return max(finalists, key=merit)


def _completed(
    votes: MemberVotes | None, counts: Any, labels: Any, sigma: float | None, alpha: float | None
) -> tuple[Any, Any, float, float]:
    """The arguments, with a result's own in the place of those that were left out."""
    if votes:
        votes.require_round_gaussian("Forecasting the mixture's radii")
        counts = votes.counts
        labels = votes.labels if labels is None else labels
        sigma = votes.sigma if sigma is None else sigma
        alpha = votes.alpha if alpha is None else alpha
    if labels is None or sigma is None or alpha is None:
        raise InputError("Give counts with labels, sigma and alpha, or a result that has labels.")
    return counts, labels, number(sigma, "sigma", positive=True), _alpha(alpha)


def _radii(misses: Floats, trials: Floats, alpha: float) -> Floats:
    """−Φ⁻¹(q_U) in units of σ for shares of misses; at most 0 where that abstains."""
    return -quantile(np.minimum(binomial.upper_bound(misses * trials, trials, alpha), 0.9))


def _certified(radii: Floats, target: float) -> Any:
    return (radii > 0) & (radii >= target)


def _search(objective: Objective, best_between: LineSearch, members: int, lines: int) -> list[Floats]:
    """Improve the best of many random weights along chords of the simplex, until that stops paying."""
    generator, corners = np.random.default_rng(0), np.eye(members)
    spread = [generator.dirichlet(np.full(members, evenness), _SAMPLES // 2) for evenness in (0.3, 1.0)]
    samples = np.concatenate([corners, *spread])
    values = np.concatenate([objective(block) for block in np.array_split(samples, 64)])
    results = []
    for weights in [corners.mean(0), *samples[np.argsort(-values, kind="stable")[: _STARTS - 1]]]:
        value = objective(weights[None])[0]
        for _ in range(20):
            before = value
            others = generator.dirichlet(np.full(members, 0.3), lines)
            pairs = generator.integers(members, size=(lines, 2))
            # Towards a member or a random point, or from one member to another.
            for move in [*corners, *others, *(corners[pairs[:, 0]] - corners[pairs[:, 1]])]:
                direction = move - move.sum() * weights
                if direction.min() < -1e-9 and direction.max() > 1e-9:
                    found = best_between(_edge(weights, -direction), _edge(weights, direction))
                    if (reached := objective(found[None])[0]) >= value:  # equal: cross a plateau
                        weights, value = found, reached
            if value <= before * (1 + 1e-6):
                break
        results.append(weights / weights.sum())
    return results


def _edge(weights: Floats, direction: Floats) -> Floats:
    """Where the ray from `weights` leaves the simplex."""
    falling = direction < -1e-12
    end = np.maximum(weights + (weights[falling] / -direction[falling]).min() * direction, 0)
    return end / end.sum()


def _accuracy(excess: Floats) -> tuple[Objective, LineSearch]:
    """The number of inputs with excess·weights ≤ 0, and its exact maximum along a segment."""

    def best_between(start: Floats, end: Floats) -> Floats:
        first, last = excess @ start, excess @ end
        crosses = (first <= 0) != (last <= 0)
        times = first[crosses] / (first[crosses] - last[crosses])
        order = np.argsort(times)
        edges = np.concatenate([[0], times[order], [1]])
        gains = np.concatenate([[0], np.where(last[crosses][order] <= 0, 1, -1).cumsum()])
        lengths = np.diff(edges)
        best = np.where(lengths > 0, gains + lengths / 2, -np.inf).argmax()  # the widest of the best
        return start + (edges[best] + lengths[best] / 2) * (end - start)

    return lambda weights: (weights @ excess.T <= 0).sum(1).astype(float), best_between


def _average_radius(misses: Floats, trials: Floats, alpha: float) -> tuple[Objective, LineSearch]:
    """The sum of the radii, read from tables, and its maximum along a segment, on finer and finer grids."""
    _, first, group = np.unique(np.round(16 * np.log(trials)), return_index=True, return_inverse=True)
    # The radius is steepest at few misses, so the nodes are even in the fourth root of their share.
    table = _radii(np.minimum(np.arange(_NODES + 2) / _NODES, 1) ** 4, trials[first, None], alpha).ravel()
    slopes, row = np.diff(table), group * (_NODES + 2)

    def objective(weights: Floats) -> Floats:
        place = _NODES * np.sqrt(np.sqrt(np.maximum(weights @ misses.T, 0)))
        node = place.astype(int)
        return np.maximum(table[row + node] + (place - node) * slopes[row + node], 0).sum(1)

    def best_between(start: Floats, end: Floats) -> Floats:
        for _ in range(3):
            grid = np.linspace(start, end, 9)
            best = int(objective(grid).argmax())
            start, end = grid[max(best - 1, 0)], grid[min(best + 1, 8)]
        return grid[best]

    return objective, best_between


def _most_misses(trials: Floats, alpha: float, target: float) -> Floats:
    """The largest share of misses that certifies the target, for each number of trials."""
    sizes, group = np.unique(trials, return_inverse=True)
    low, high = np.zeros(len(sizes)), np.full(len(sizes), 0.5)
    for _ in range(45):
        middle = (low + high) / 2
        enough = _certified(_radii(middle, sizes, alpha), target)
        low, high = np.where(enough, middle, low), np.where(enough, high, middle)
    return low[group]


def _misses(counts: Any, labels: Any) -> tuple[Floats, Floats]:
    """Each member's share of misses (inputs, members), and the samples of each input (inputs,)."""
    counts, labels = (np.asarray(x.detach().cpu() if torch.is_tensor(x) else x) for x in (counts, labels))
    if counts.ndim != 3 or not counts.size or counts.shape[2] < 2 or labels.shape != counts.shape[:1]:
        raise InputError(
            f"Give counts of shape (inputs, members, classes) and one label for each of one or more inputs, "
            f"not {counts.shape} and {labels.shape}."
        )
    if counts.dtype.kind not in "iu" or counts.min() < 0 or (totals := counts.sum(2)).min() == 0:
        raise InputError(
            "Give integer counts of at least 0, with a sample or more for each member and input."
        )
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= counts.shape[2]:
        raise InputError(f"Give integer labels from 0 to {counts.shape[2] - 1}.")
    return (totals - counts[np.arange(len(counts)), :, labels]) / totals, totals.min(1).astype(float)


def _alpha(alpha: float) -> float:
    if not 0 < number(alpha, "alpha") < 1:
        raise InputError(f"Give an alpha between 0 and 1, not {alpha}.")
    return float(alpha)
