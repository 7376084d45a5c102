"""The seam between sampling and solving: one input's counts and sums, and the few numbers kept of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from certens.maths.arrays import Floats, Integers
from certens.maths.threats import Subspace

T = TypeVar("T")

ESTIMATORS = ("adaptive", "subgaussian")
STATISTICS = ("X·Y", "‖X‖₂", "‖Z‖∞", "‖Z‖₁")  # a ray along v has −Z·v, with its sign, in the third place


@dataclass(frozen=True)
class Tally:
    """What sampling found at one input, for each classifier. `w` is the noise, in units of σ.

    At every look, the first half of a classifier's `n` samples has `n // 2` of them.
    """

    index: int
    top: Integers  # (classifiers,): the class chosen on the pilot sample
    pilot_rate: Floats  # (classifiers,): its share of the pilot sample
    counts: Integers  # (classifiers, classes)
    miss_sums: Floats | None = None  # (classifiers, 2 halves, d): Σ w·[miss]
    noise_sums: Floats | None = None  # the same: Σ w
    moments: Floats | None = None  # (classifiers, features, features): Σ wwᵀ·[miss], upper triangle
    member_counts: Integers | None = None  # (members, classes), on the mixture's samples
    clean: Floats | None = None  # (d,): the input, if a radius depends on it

    def plus(self, later: "Tally", live: NDArray[np.bool_], mixture_is_live: bool) -> "Tally":
        """With the next samples added for the `live` classifiers. At the first look all of them are."""
        sums = {
            name: _added(getattr(self, name), getattr(later, name), live)
            for name in ("counts", "miss_sums", "noise_sums", "moments")
        }
        members = _added(self.member_counts, later.member_counts, np.array([mixture_is_live]))
        return replace(self, **sums, member_counts=members)


@dataclass(frozen=True)
class Summary:
    """Tallies without their vectors: enough to solve them at any α, with either estimator."""

    index: Integers  # (inputs,)
    top: Integers  # (inputs, classifiers)
    pilot_rate: Floats  # (inputs, classifiers)
    counts: Integers  # (inputs, classifiers, classes)
    gradient: Floats | None = None  # (inputs, classifiers, ESTIMATORS, balls, STATISTICS)
    curvature: Floats | None = None  # (inputs, classifiers, balls, 2): see `summarising`
    member_misses: Integers | None = None  # (inputs, members): of the mixture's class, on its samples
    caps: Floats | None = None  # (inputs, balls, some): the largest in each ball's subspace

    @property
    def samples(self) -> Integers:
        """(inputs, classifiers): each stops at a look of its own."""
        return self.counts.sum(-1)

    @property
    def misses(self) -> Integers:
        return self.samples - np.take_along_axis(self.counts, self.top[..., None], -1)[..., 0]

    @property
    def rivals(self) -> Integers:
        """The most votes for any one class but the pilot's."""
        return np.where(np.arange(self.counts.shape[-1]) == self.top[..., None], 0, self.counts).max(-1)

    def __getitem__(self, rows: Integers) -> "Summary":
        return Summary(**{name: None if value is None else value[rows] for name, value in vars(self).items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Features:
    """The projections of the noise whose second moments are kept: these coordinates, then these rows."""

    coordinates: Integers
    basis: Floats
    of_space: dict[Subspace, Integers]

    def __len__(self) -> int:
        return len(self.coordinates) + len(self.basis)

    @staticmethod
    def spanning(spaces: Iterable[Subspace], size: int) -> "Features":
        spaces = list(dict.fromkeys(spaces))
        aligned = {
            space: np.arange(size) if space.coordinates is None else space.coordinates
            for space in spaces
            if space.basis is None
        }
        coordinates = np.unique(np.concatenate([np.empty(0, np.int64), *aligned.values()]))
        of_space = {space: np.searchsorted(coordinates, own) for space, own in aligned.items()}
        basis = np.empty((0, size))
        for space in spaces:
            if space.basis is not None:
                of_space[space] = len(coordinates) + len(basis) + np.arange(len(space.basis))
                basis = np.concatenate([basis, space.basis])
        return Features(coordinates, basis, of_space)


def joined(parts: Sequence[T]) -> T:
    """Dataclasses of arrays with a row for each input, such as summaries, as one."""
    columns = {name: [getattr(part, name) for part in parts] for name in vars(parts[0])}
    return type(parts[0])(
        **{name: None if own[0] is None else np.concatenate(own) for name, own in columns.items()}
    )


def centre(pilot_rate: Floats, estimator: str) -> Floats:
    """The constant `c` of `z = w (f − c)`. Any constant leaves the mean of `z` at `m`."""
    return np.clip(pilot_rate, 0.5, 1) if estimator == "adaptive" else np.full_like(pilot_rate, 0.5)


def means(tally: Tally, estimator: str) -> tuple[Floats, Floats, Floats]:
    """X, Y and Z: the mean of `z` over each half and over all samples, as (classifiers, d)."""
    assert tally.miss_sums is not None and tally.noise_sums is not None
    n = tally.counts.sum(-1, keepdims=True)
    sums = (1 - centre(tally.pilot_rate, estimator))[:, None, None] * tally.noise_sums - tally.miss_sums
    first, second = sums[:, 0], sums[:, 1]
    return first / (n // 2), second / (n - n // 2), (first + second) / n


def extrapolate(summary: Summary, n: int, mixture: int | None) -> Summary:
    """What a sample of `n` might look like if it had the same shares. No bound from it is valid."""
    growth = n / summary.samples
    edges = (summary.counts.cumsum(-1) * growth[..., None]).round().astype(np.int64)
    gradient, members = summary.gradient, summary.member_misses
    if gradient is not None:  # X·Y is unbiased, and what ‖X‖² has above it is noise that shrinks as 1/n
        gradient, signal = gradient.copy(), np.maximum(gradient[..., 0], 0)
        noise = np.maximum(gradient[..., 1] ** 2 - signal, 0)
        gradient[..., 1] = np.sqrt(signal + noise / growth[..., None, None])
    if members is not None and mixture is not None:
        members = (members * growth[:, [mixture]]).round().astype(np.int64)
    return replace(summary, counts=np.diff(edges, prepend=0), gradient=gradient, member_misses=members)


def _added(total: Any, more: Any, live: NDArray[np.bool_]) -> Any:
    if total is None:
        return more
    return total + (more if live.all() else more * live.reshape(-1, *[1] * (more.ndim - 1)))
