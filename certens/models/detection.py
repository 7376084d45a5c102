"""Whether a network was trained on scaled, only centred or raw images, decided without labels."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from certens.errors import InputError
from certens.models.classifier import NORMALIZATIONS, Classifier, Normalization
from certens.models.statistics import GOOD_FIT, Fit, fit_statistics, natural_images

_CLOSE_FIT = 0.25
_CROP = 64  # pixels: a first layer sees no further, and whole ImageNet images would only cost time


@dataclass(frozen=True)
class _Evidence:
    """The best normalisation on one set of images, and the best of the other scale."""

    best: Normalization
    fit: Fit
    rival: Normalization
    rival_fit: Fit

    @property
    def decisive(self) -> bool:
        misfit = self.fit.misfit
        return misfit < GOOD_FIT and self.rival_fit.misfit > max(2 * misfit, misfit + 0.1)


def detect_normalization(
    network: nn.Module, usual: Normalization, image_size: int, images: Tensor | None
) -> tuple[Normalization, str]:
    """`usual`, its centre-only form or none, and the reason, from the first batch norm of an RGB network.

    Synthetic images always serve as a reference, and the user's `images` wherever they explain more.
    """
    references = [natural_images(min(image_size, _CROP))]
    if images is not None:
        top, left = (max(side - _CROP, 0) // 2 for side in images.shape[2:])
        references.append(images[:, :, top : top + _CROP, left : left + _CROP])
    evidence = [found for each in references if (found := _weigh(network, usual, each))]
    if not evidence:
        return usual, "usual in its family; its first batch norm has no statistics to check that against"
    evidence.sort(key=lambda each: (not each.decisive, math.hypot(each.fit.misfit, each.fit.offset)))
    found = evidence[0]

    if found.decisive and found.best == usual:
        return usual, "usual in its family, and its first batch norm agrees"
    if found.decisive:
        return found.best, f"its first batch norm shows that it was not trained with {usual.name}'s scaling"
    if found.rival_fit.misfit < _CLOSE_FIT:
        raise InputError(
            f"Its statistics suit the normalisations {found.best.name} and {found.rival.name} equally well. "
            "Say which it was trained with, by --normalize."
        )
    return usual, (
        "usual in its family, but its first batch norm does not confirm it. "
        "If predictions are poor, name the right one with --normalize"
    )


def _weigh(network: nn.Module, usual: Normalization, images: Tensor) -> _Evidence | None:
    fits = {}
    for candidate in (usual, usual.center_only(), NORMALIZATIONS["none"]):
        if (fit := fit_statistics(Classifier(network, candidate), images)) is None:
            return None
        fits[candidate] = fit
    # Variances tell the scale. Means tell centred from raw, where a close call goes to the commoner.
    _, centered, raw = fits
    unscaled = raw if 2 * fits[raw].offset < fits[centered].offset else centered
    best, rival = sorted((usual, unscaled), key=lambda each: fits[each].misfit)
    return _Evidence(best, fits[best], rival, fits[rival])
