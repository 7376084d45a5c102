"""Testing guesses about a checkpoint against its batch norms' running statistics, which needs no labels.

The first batch norm shows the scale and the centre of the training inputs, and the noise on them. The later
ones settle a close call, and show the parts of a layout that have no weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from certens.errors import InputError
from certens.models.classifier import Classifier
from certens.models.normalization import Normalization
from certens.models.statistics import GOOD_FIT, Fit, fit_statistics, later_misfit

T = TypeVar("T")
Choice = tuple[Normalization, str]  # a normalisation, and the reason for it

_CLEARLY = 1.25  # the ratio of two misfits that tells them apart
_SPLIT_SIGMAS = (0.5, 1.0, 2.0)
_NEGLIGIBLE = 0.1  # a misfit that a few images' sampling error explains


@dataclass(frozen=True)
class _Reading:
    """The first batch norm's fit under each normalisation, on one set of images."""

    images: Tensor
    fits: dict[Normalization, Fit]

    @property
    def misfit(self) -> float:
        return min(math.hypot(fit.misfit, fit.offset) for fit in self.fits.values())

    def plausible(self) -> list[Normalization]:
        """Variances rule out a scale. Means then tell between normalisations of one scale."""
        best = min(fit.misfit for fit in self.fits.values())
        if best >= GOOD_FIT:
            return []
        limit = max(2 * best, best + _NEGLIGIBLE)
        near = {each: fit for each, fit in self.fits.items() if fit.misfit <= limit}

        def is_beaten(each: Normalization) -> bool:
            same_scale = [other for other in near if set(other.std) == set(each.std)]
            return any(2 * near[other].offset < near[each].offset for other in same_scale)

        return [each for each in near if not is_beaten(each)]


def choose_normalization(
    layouts: Sequence[nn.Module],
    candidates: Sequence[Normalization],
    references: Sequence[Tensor],
    usual: str,
) -> Choice:
    """The candidate that the statistics clearly favour. The user is asked if they suit several.

    `references` are sets of clean images. If no statistics speak for any candidate, the choice is the first,
    and `usual` says why.
    """
    readings = _read(layouts[0], candidates, references)
    if not readings:
        return candidates[0], f"{usual}; it has no statistics to check that against"
    if readings[0].misfit > 2 * _NEGLIGIBLE:
        faded = _read(layouts[0], candidates, [_faded(readings[0].images, sigma) for sigma in _SPLIT_SIGMAS])
        if faded and 2 * faded[0].misfit < readings[0].misfit:
            readings = faded
    tied: list[Normalization] = []
    for reading in readings:
        remaining = reading.plausible()
        if len(remaining) > 1:
            remaining = _contenders({each: _misfit(layouts, each, reading) for each in remaining})
        # Images that fit worse may break a tie, and may not overrule it.
        if len(remaining) == 1 and (not tied or remaining[0] in tied):
            others = ", ".join(each.name for each in candidates if each != remaining[0])
            return remaining[0], f"its batch norms favour it over {others}"
        tied = tied or remaining
    if tied:
        raise InputError(
            f"Its statistics suit the normalisations {' and '.join(each.name for each in tied)} "
            "equally well. Say which it was trained with, by --normalize."
        )
    return candidates[0], (
        f"{usual}, but its first batch norm does not confirm it. "
        "If predictions are poor, name the right one with --normalize"
    )


def choose_layout(
    layouts: Mapping[str, nn.Module], normalization: Normalization, references: Sequence[Tensor]
) -> str | None:
    """The name of the network whose batch norms clearly fit best, if one does. They share their weights."""
    for reading in _read(next(iter(layouts.values())), [normalization], references):
        sigma = reading.fits[normalization].noise
        misfits = {
            name: later_misfit(Classifier(network, normalization), reading.images, sigma)
            for name, network in layouts.items()
        }
        found = _contenders(misfits)
        if len(found) == 1:
            return found[0]
    return None


def _read(
    network: nn.Module, candidates: Sequence[Normalization], references: Sequence[Tensor]
) -> list[_Reading]:
    """A reading for each set of images, with the one that explains most first."""
    readings = []
    for images in references:
        fits = {}
        for each in candidates:
            if fit := fit_statistics(Classifier(network, each), images):
                fits[each] = fit
        if len(fits) == len(candidates):
            readings.append(_Reading(images, fits))
    return sorted(readings, key=lambda reading: reading.misfit)


def _faded(images: Tensor, sigma: float) -> Tensor:
    """The mean of images under split noise, which draws them towards grey and so passes for centre-only."""
    return 0.5 + (images - 0.5) / (4 * math.sqrt(3) * sigma)


def _misfit(layouts: Sequence[nn.Module], normalization: Normalization, reading: _Reading) -> float:
    first = reading.fits[normalization]
    later = min(
        later_misfit(Classifier(each, normalization), reading.images, first.noise) for each in layouts
    )
    return math.hypot(first.misfit, first.offset, later)


def _contenders(misfits: Mapping[T, float]) -> list[T]:
    """Those that are not clearly worse than the best."""
    limit = math.hypot(_CLEARLY * min(misfits.values()), _NEGLIGIBLE)
    return [each for each, misfit in misfits.items() if misfit <= limit]
