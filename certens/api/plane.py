"""A picture of a plane through a real input: what the smoothed classifier answers, and what is certified."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from certens.api.result import Result
from certens.certification.inputs import Models, as_batch, as_members, has_channels_last
from certens.certification.smoothing import Smoothing, check_predictable
from certens.data import to_float
from certens.errors import InputError
from certens.geometry import SafeRegion, estimated_region
from certens.geometry.checks import finite, number
from certens.maths.arrays import Floats, Integers
from certens.reports.sets import orthonormal_plane, plot_answers
from certens.settings import Sampling, check_integer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURE_ALPHA = 0.2  # the answers only colour a picture


def plot_plane(
    result: Result,
    models: Models,
    x: Any,
    row: int = 0,
    *,
    directions: Sequence[Any] | None = None,
    extent: float | None = None,
    points: int = 17,
    n: int = 50,
) -> "Figure":
    """The plane through `x`, the input in this `row` of the result, with its certified ℓ2 ball.

    The plane is coloured by the predictions of `models`, smoothed as in the result, at `points`² places
    within ±`extent`, from `n` samples each. It is spanned by two `directions`, shaped like `x`; else by the
    estimated gradient and a random direction. If the result has gradients, the safe region is drawn too.
    """
    result.solved.method.require_round_gaussian("plot_plane")
    check_integer("row", row, 0, len(result.prediction) - 1)
    check_integer("points", points, 2)
    members, shape = as_members(models), tuple(np.shape(x))
    region = _region(result, row)
    if directions is None:
        if result.gradient is None:
            raise InputError("Give two directions, or certify at order 1 with keep_gradients=True.")
        directions = [result.gradient[row], np.random.default_rng(0).standard_normal(shape)]
        titles = "along the estimated gradient", "along a random direction"
    else:
        titles = "along the first direction", "across it, towards the second"
    for each in (*directions, *(() if region is None or result.gradient is None else result.gradient[:1])):
        if tuple(np.shape(each)) != shape:
            raise InputError(
                f"x has the shape {shape}, but a direction or gradient has {tuple(np.shape(each))}."
            )
    plane = orthonormal_plane([finite(each, "a direction").ravel() for each in directions])

    radius = float(result.radii_of("l2")[row])
    half = 4 * result.sigma if extent is None else number(extent, "the extent", positive=True)
    steps = np.linspace(-half, half, points)
    answers = _answers(result, members, x, plane, steps, n)
    return plot_answers(answers, steps, radius, region, plane, titles)


def _region(result: Result, row: int) -> SafeRegion | None:
    has_one = result.gradient is not None and result.probability_lower[row] > 0.5
    return estimated_region(result, row) if has_one else None


def _answers(result: Result, members: list[Any], x: Any, plane: Floats, steps: Floats, n: int) -> Integers:
    """(second direction, first direction). The places may leave [0, 1], as a perturbation may."""
    voters, shape = result.solved.method.voters, tuple(np.shape(x))
    if len(members) != len(voters.members):
        raise InputError(
            f"The result is of {len(voters.members)} members, not {len(members)}. Give the same."
        )
    batch = as_batch(x[None], members, warn=False)
    centre, axes = to_float(batch[0]).cpu(), torch.from_numpy(plane.reshape(2, *shape))
    if has_channels_last((1, *shape), members):
        axes = axes.movedim(-1, 1)

    def read(indices: Sequence[int]) -> Iterator[Tensor]:
        for index in indices:
            up, right = divmod(index, len(steps))
            yield centre + (steps[right] * axes[0] + steps[up] * axes[1]).to(centre.dtype)

    settings = Sampling(
        sigma=result.sigma,
        noise="gaussian",
        n=n,
        alpha=_PICTURE_ALPHA,
        seed=result.seed + 1,
        weights=voters.weights,
        consensus=voters.consensus,
        classifiers=[voters.main],
    )
    check_predictable(settings)
    return Smoothing(members, batch, settings).answers(read, len(steps) ** 2).reshape(len(steps), -1)
