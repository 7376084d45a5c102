"""Noisy copies of a batch, and a model's scores on them. Both are stacked as (copies, images, ...)."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.maths.noises import Gaussian, Noise, Split, SplitExact, named
from certens.models import as_scores
from certens.settings import check_integer

_OVERSHOOT = 0.25  # that an augmentation's bicubic filter may leave


@dataclass(frozen=True)
class Copier:
    """With `deviations`, on the images' device, the noise is standard and they scale it."""

    noise: Noise
    count: int
    generator: torch.Generator | None
    deviations: Tensor | None = None

    @staticmethod
    def of(
        images: Tensor, sigma: float | Tensor, noise: str, count: int, generator: torch.Generator | None
    ) -> "Copier":
        check_integer("copies", count, 1)
        if generator is not None and generator.device.type != images.device.type:
            raise InputError(
                f"The generator is on {generator.device}, and the images on {images.device}. "
                "Give torch.Generator(images.device)."
            )
        if isinstance(sigma, np.ndarray):
            sigma = torch.tensor(sigma)
        if isinstance(sigma, Tensor):
            if not isinstance(named(noise, 1), Gaussian):
                raise InputError(f"Only Gaussian noise takes a tensor as sigma. Give {noise} noise a number.")
            return Copier(Gaussian(1.0), count, generator, _deviations(sigma, images))
        if not isinstance(sigma, Real) or not 0 < sigma < math.inf:
            raise InputError(f"sigma must be a positive, finite number or a tensor, not {sigma!r}.")
        # One coordinate is cut alike by the two, and independent cuts need no 8-bit images.
        return Copier(named(Split.name if noise == SplitExact.name else noise, sigma), count, generator)

    @property
    def least_sigma(self) -> float | Tensor:
        """That by which a Gaussian ℓ2 radius is measured."""
        return self.noise.sigma if self.deviations is None else self.deviations.min()

    def noisy(self, images: Tensor) -> Tensor:
        if self.deviations is not None:
            return images + self.offsets(images)
        if isinstance(self.noise, Split):
            _check_range(images)
        return self.noise.sample(images.expand(self.count, *images.shape), self.generator)

    def offsets(self, images: Tensor) -> Tensor:
        """The noise alone, which an attack adds to every point that it tries."""
        if not self.noise.is_additive:
            raise InputError(
                f"An attack follows the gradient in the image, and {self.noise} noise has none. "
                "Use the loss gaussian or consistency, or the noise uniform."
            )
        drawn = self.noise.sample(images.new_zeros(self.count, *images.shape), self.generator)
        return drawn if self.deviations is None else drawn * self.deviations


def log_probabilities(model: nn.Module, copies: Tensor) -> Tensor:
    """log F for each copy, from one call of the model, and in float32 at least."""
    scores = as_scores(model(copies.flatten(0, 1)))
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return wide.log_softmax(-1).unflatten(0, copies.shape[:2])


def log_mean(each: Tensor) -> Tensor:
    """log F̄ from log F."""
    return each.logsumexp(0) - math.log(len(each))


def _check_range(images: Tensor) -> None:
    """On a GPU this fails as a bad label does there: later, and without a wait."""
    fits = ((images - 0.5).abs() <= 0.5 + _OVERSHOOT).all()
    message = "Split noise cuts values in [0, 1], and these images leave it. Normalise inside the model."
    if not images.is_cpu:
        torch._assert_async(fits, message)
    elif not fits:
        raise InputError(message)


def _deviations(sigma: Tensor, images: Tensor) -> Tensor:
    shape = images.shape[1:]
    sides = zip(reversed(sigma.shape), reversed(shape), strict=False)
    if sigma.ndim > len(shape) or any(given not in (1, side) for given, side in sides):
        raise InputError(
            f"A sigma of shape {tuple(sigma.shape)} does not fit one image of shape {tuple(shape)}. "
            "It has no batch dimension, and one for each channel has the shape (channels, 1, 1)."
        )
    if sigma.is_cpu and not ((sigma > 0) & sigma.isfinite()).all():  # to read a GPU's would be to wait
        raise InputError("Every deviation in sigma must be positive and finite.")
    return sigma.detach().to(images.device, images.dtype, non_blocking=not images.is_cpu)
