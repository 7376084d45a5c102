"""The seam between sampling and solving: one input's counts and sums, and the few numbers kept of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from certens.maths.normal import Floats, Integers
from certens.maths.threats import WHOLE, Ball, Subspace

ESTIMATORS = ("adaptive", "subgaussian")
STATISTICS = ("X·Y", "‖X‖₂", "‖Z‖∞", "‖Z‖₁")  # a ray along v has −Z·v, with its sign, in the third place


@dataclass(frozen=True)
class Tally:
    """What sampling found at one input, for each classifier. `w` is the noise, in units of σ.

    The first half of the estimation sample is its first `n // 2` draws.
    """

    index: int
    top: Integers  # (classifiers,): the class chosen on the pilot sample
    pilot_rate: Floats  # (classifiers,): its share of the pilot sample
    counts: Integers  # (classifiers, classes)
    sums: Floats | None = None  # (2 halves, classifiers + 1, d): Σ w·[miss], and last Σ w
    moments: Floats | None = None  # (classifiers, features, features): Σ wwᵀ·[miss], upper triangle


@dataclass(frozen=True)
class Summary:
    """Tallies without their vectors: enough to solve them at any α, with either estimator."""

    index: Integers  # (inputs,)
    top: Integers  # (inputs, classifiers)
    pilot_rate: Floats  # (inputs, classifiers)
    counts: Integers  # (inputs, classifiers, classes)
    gradient: Floats | None = None  # (inputs, classifiers, ESTIMATORS, balls, STATISTICS)
    curvature: Floats | None = None  # (inputs, classifiers, balls, 2): see `_curvature`

    @property
    def samples(self) -> Integers:
        """(inputs,) the size of each estimation sample."""
        return self.counts[:, 0].sum(-1)

    @property
    def misses(self) -> Integers:
        """(inputs, classifiers)"""
        return self.counts.sum(-1) - np.take_along_axis(self.counts, self.top[..., None], -1)[..., 0]

    def __getitem__(self, rows: Integers) -> "Summary":
        return Summary(**{name: None if value is None else value[rows] for name, value in vars(self).items()})  # type: ignore[arg-type]

    @staticmethod
    def join(parts: Sequence["Summary"]) -> "Summary":
        columns = ([getattr(part, field.name) for part in parts] for field in fields(Summary))
        return Summary(*(None if column[0] is None else np.concatenate(column) for column in columns))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Features:
    """The projections of the noise whose second moments are kept: these coordinates, then these rows."""

    coordinates: Integers
    basis: Floats
    of_ball: dict[Ball, Integers]

    def __len__(self) -> int:
        return len(self.coordinates) + len(self.basis)

    @staticmethod
    def needed_by(balls: Mapping[Ball, Subspace], size: int) -> "Features":
        used = {ball: space for ball, space in balls.items() if ball.uses_curvature}
        aligned = {
            ball: np.arange(size) if space.coordinates is None else space.coordinates
            for ball, space in used.items()
            if space.basis is None
        }
        coordinates = np.unique(np.concatenate([np.empty(0, np.int64), *aligned.values()]))
        of_ball = {ball: np.searchsorted(coordinates, own) for ball, own in aligned.items()}
        basis = np.empty((0, size))
        for ball, space in used.items():
            if space.basis is not None:
                of_ball[ball] = len(coordinates) + len(basis) + np.arange(len(space.basis))
                basis = np.concatenate([basis, space.basis])
        return Features(coordinates, basis, of_ball)


def centre(pilot_rate: Floats, estimator: str) -> Floats:
    """The constant `c` of `z = w (f − c)`. Any constant leaves the mean of `z` at `m`."""
    return np.clip(pilot_rate, 0.5, 1) if estimator == "adaptive" else np.full_like(pilot_rate, 0.5)


def means(tally: Tally, estimator: str) -> tuple[Floats, Floats, Floats]:
    """X, Y and Z: the mean of `z` over each half and over all samples, as (classifiers, d)."""
    assert tally.sums is not None
    n = tally.counts[0].sum()
    first, second = (1 - centre(tally.pilot_rate, estimator))[:, None] * tally.sums[:, -1:] - tally.sums[
        :, :-1
    ]
    return first / (n // 2), second / (n - n // 2), (first + second) / n


def summarise(tally: Tally, balls: Mapping[Ball, Subspace], features: Features | None = None) -> Summary:
    """A summary of this one input."""
    gradient = curvature = None
    if tally.sums is not None:
        per_estimator = []
        for estimator in ESTIMATORS:
            halves = means(tally, estimator)
            found = {space: _statistics(space, halves) for space in {WHOLE, *balls.values()}}
            per_estimator.append(np.stack([found[space] for space in balls.values()], 1))
        gradient = np.stack(per_estimator, 1)[None]
    if features is not None:
        curvature = np.stack([_curvature(tally, ball, features) for ball in balls], 1)[None]
    pilot = tally.top[None], tally.pilot_rate[None]
    return Summary(np.array([tally.index]), *pilot, tally.counts[None], gradient, curvature)


def extrapolate(summary: Summary, n: int) -> Summary:
    """What a sample of `n` might look like if it had the same shares. No bound from it is valid."""
    growth = n / summary.samples
    edges = (summary.counts.cumsum(-1) * growth[:, None, None]).round().astype(np.int64)
    gradient = summary.gradient
    if gradient is not None:  # X·Y is unbiased, and what ‖X‖² has above it is noise that shrinks as 1/n
        gradient, signal = gradient.copy(), np.maximum(gradient[..., 0], 0)
        noise = np.maximum(gradient[..., 1] ** 2 - signal, 0)
        gradient[..., 1] = np.sqrt(signal + noise / growth[:, None, None, None])
    return replace(summary, counts=np.diff(edges, prepend=0), gradient=gradient)


def _statistics(space: Subspace, halves: tuple[Floats, Floats, Floats]) -> Floats:
    x, y, z = map(space.project, halves)
    sizes = np.abs(z)
    peak = -z[..., 0] if space.ray else sizes.max(-1)
    return np.stack([(x * y).sum(-1), np.sqrt((x * x).sum(-1)), peak, sizes.sum(-1)], -1)


def _curvature(tally: Tally, ball: Ball, features: Features) -> Floats:
    """(classifiers, 2) statistics of Ĥ, the mean of `[miss]·(wwᵀ − I)` in the ball's subspace.

    For ℓ1, the largest entry on the diagonal and the largest magnitude off it. For ℓ2, the largest
    eigenvalue and 0.
    """
    found = np.zeros((len(tally.top), 2))
    if ball not in features.of_ball:
        return found
    assert tally.moments is not None
    own = features.of_ball[ball]
    for k, moments in enumerate(tally.moments):
        block = moments if len(own) == len(moments) else moments[np.ix_(own, own)]
        if ball.norm == "l1":
            found[k] = (
                block.diagonal().max(),
                max(np.abs(row[i + 1 :]).max(initial=0) for i, row in enumerate(block)),
            )
        else:
            found[k, 0] = np.linalg.eigvalsh(block, UPLO="U")[-1]
        found[k, 0] -= tally.counts[k].sum() - tally.counts[k, tally.top[k]]
    return found / tally.counts[0].sum()
