"""What votes prove under each noise, in the units of the input. The formulas are written a second time."""

import math

import numpy as np
from scipy.special import ndtr, ndtri

from certens.maths.arrays import Floats
from certens.maths.method import Method
from certens.maths.noises import Noise
from certens.maths.tally import Summary


def own_radius(noise: Noise, miss: Floats, rival: Floats, caps: Floats | None) -> Floats:
    """In the noise's own norm. The last axis of `caps` is that of the coordinates."""
    if noise.name == "gaussian":
        return noise.sigma * np.maximum(np.maximum(-ndtri(miss), -(ndtri(miss) + ndtri(rival)) / 2), 0)
    half_gap, width = np.maximum(1 - miss - rival, 0) / 2, math.sqrt(12) * noise.sigma
    if noise.name == "uniform":
        return width * half_gap
    assert noise.name == "split" and caps is not None
    radius, unchanged = np.zeros(1), np.ones(1)
    for cap in np.moveaxis(np.sort(caps.clip(0, 1))[..., ::-1], -1, 0):
        step = np.clip(width * (1 - (1 - half_gap) / unchanged), 0, cap)
        radius, unchanged = radius + step, unchanged * (1 - step / width)
    return radius


def mixture_holds(members: Floats, method: Method, radius: Floats) -> np.ndarray:
    """Whether the mixture keeps over half of its votes within each of its (inputs, balls) radii."""
    kept = np.zeros(radius.shape)
    for j, weight in enumerate(method.voters.weights):
        own = j if len(method.noises) > 1 else 0
        distance, miss = radius / method.noise_units[own], members[:, [j]]
        if method.noises[own].name == "gaussian":
            kept += weight * ndtr(-ndtri(miss) - distance)
        else:
            assert method.noises[own].name in ("uniform", "split")
            kept += weight * np.maximum(1 - miss - distance / math.sqrt(12), 0)
    return (kept > 0.5) & (radius >= 0)


def exact_radii(summary: Summary, method: Method) -> Floats:
    """(inputs, classifiers, balls) under split-exact; negative where the stored class does not win."""
    assert summary.caps is not None
    counts, top = summary.counts, summary.top[..., None]
    own, votes_a_pass = np.take_along_axis(counts, top, -1), counts.sum(-1, keepdims=True) // method.n
    # A rival wins once it draws level if it is the lower class, and else once it is ahead.
    classes = np.arange(counts.shape[-1])
    to_win = np.ceil((own - counts + (classes > top)) / (2 * votes_a_pass))
    steps = np.where(classes == top, np.inf, to_win).min(-1) - 1
    columns = []
    for i, ball in enumerate(method.balls):
        if ball.norm == "l0":
            moves = np.sort(np.rint(255 * summary.caps[:, None, i]))[..., ::-1]
            columns.append(((moves.cumsum(-1) <= steps[..., None]) & (moves > 0)).sum(-1))
        elif ball.norm == "l2":
            columns.append(np.maximum(np.sqrt(steps.clip(0)), steps * method.scales[0][i]) / 255)
        else:
            columns.append(np.floor(steps / (ball.dimension if ball.norm == "linf" else 1)) / 255)
    return np.where(steps[..., None] >= 0, np.stack(columns, -1), -1)
