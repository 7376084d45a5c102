"""The five losses. F is the softmax on one noisy copy of an image, and F̄ its mean over the copies."""

import math
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn import functional

from certens.errors import InputError
from certens.losses.attack import adversary
from certens.losses.copies import Copier, log_mean, log_probabilities
from certens.maths.noises import Gaussian
from certens.settings import check_integer

USUAL_LENGTH = 2  # of SmoothAdv's attack and of SmoothMix's step, in units of σ
_NO_LABEL = -(2**63)  # torch would skip the label −100 in one term of a loss, and the others would not
_LEAST_PROBABILITY = 1e-6  # in MACER's Φ⁻¹, which leaves room for a margin of 9.5


def gaussian(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    sigma: float | Tensor,
    *,
    copies: int = 1,
    noise: str = "gaussian",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Cross-entropy on noisy copies (Cohen et al. 2019), under any noise."""
    _check(model, images, labels)
    noisy = Copier.of(images, sigma, noise, copies, generator).noisy(images)
    return _cross_entropy(log_probabilities(model, noisy), labels)


def consistency(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    sigma: float | Tensor,
    *,
    weight: float = 10.0,
    entropy: float = 0.5,
    copies: int = 2,
    noise: str = "gaussian",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Cross-entropy + `weight`·KL(F̄ ‖ F) + `entropy`·H(F̄) (Jeong and Shin 2020), under any noise."""
    _check(model, images, labels, weight=weight, entropy=entropy)
    copier = Copier.of(images, sigma, noise, copies, generator)
    if copies < 2:
        raise InputError("The consistency loss compares an image's copies. Give 2 or more copies.")
    each = log_probabilities(model, copier.noisy(images))
    mean = log_mean(each)
    penalty = (mean.exp() * (weight * (mean - each.mean(0)) - entropy * mean)).sum(-1)
    return _cross_entropy(each, labels) + penalty.mean()


def smoothadv(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    sigma: float | Tensor,
    *,
    epsilon: float | None = None,
    steps: int = 2,
    copies: int = 2,
    clamp: bool = True,
    noise: str = "gaussian",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Cross-entropy on noisy copies of an adversary (Salman et al. 2019), under Gaussian or uniform noise.

    The adversary raises −log F̄_y within the ℓ2 distance `epsilon`, or else 2σ, by `steps` steps of length
    2ε/`steps` under the same noise. `clamp` keeps it in [0, 1]. Let `epsilon` rise over the first epochs.
    """
    _check(model, images, labels, epsilon=0 if epsilon is None else epsilon)
    check_integer("steps", steps, 1)
    copier = Copier.of(images, sigma, noise, copies, generator)
    offsets = copier.offsets(images)
    reach = USUAL_LENGTH * copier.least_sigma if epsilon is None else epsilon
    worst = adversary(
        model, images, labels, offsets, steps=steps, step_size=2 * reach / steps, epsilon=reach, clamp=clamp
    )
    return _cross_entropy(log_probabilities(model, worst + offsets), labels)


def macer(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    sigma: float | Tensor,
    *,
    weight: float = 12.0,
    margin: float = 8.0,
    inverse_temperature: float = 16.0,
    copies: int = 16,
    noise: str = "gaussian",
    generator: torch.Generator | None = None,
) -> Tensor:
    """−log F̄_y, plus a hinge on the radius of each image that is right (Zhai et al. 2020). Gaussian only.

    The hinge is (`weight`·σ/2)·max(0, `margin` − Φ⁻¹(p_A) + Φ⁻¹(p_B)), where p_A and p_B are the two largest
    values of the mean softmax at `inverse_temperature`.
    """
    _check(model, images, labels, weight=weight, margin=margin, inverse_temperature=inverse_temperature)
    copier = Copier.of(images, sigma, noise, copies, generator)
    if not isinstance(copier.noise, Gaussian):
        raise InputError(
            f"MACER raises the radius of Gaussian noise, which is not that of {noise} noise. "
            "Use the loss consistency, or the noise gaussian."
        )
    each = log_probabilities(model, copier.noisy(images))
    sharp = (inverse_temperature * each).softmax(-1).mean(0)
    is_label = torch.arange(sharp.shape[1], device=sharp.device) == labels[:, None]
    others = sharp.masked_fill(is_label, 0)
    # Φ⁻¹(p_A) is −Φ⁻¹(1 − p_A), and the others' sum keeps the digits that p_A loses near 1.
    tails = torch.stack([others.sum(1), others.amax(1)]).clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    hinge = (margin + torch.special.ndtri(tails).sum(0)).relu() * (sharp.argmax(1) == labels)
    return _cross_entropy(log_mean(each)[None], labels) + weight * copier.least_sigma / 2 * hinge.mean()


def smoothmix(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    sigma: float | Tensor,
    *,
    weight: float = 5.0,
    step_size: float | None = None,
    steps: int = 4,
    copies: int = 2,
    clamp: bool = True,
    noise: str = "gaussian",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Cross-entropy, plus `weight` times that on the way to an adversary (Jeong et al. 2021).

    The adversary takes `steps` steps of length `step_size`, or else 2σ, and `clamp` keeps it in [0, 1]. At a
    random share t < ½ of the way to it, the target is (1 − t)·F̄(image) + t/classes. The noise is Gaussian or
    uniform, and the same throughout.
    """
    _check(model, images, labels, weight=weight, step_size=0 if step_size is None else step_size)
    check_integer("steps", steps, 1)
    copier = Copier.of(images, sigma, noise, copies, generator)
    offsets = copier.offsets(images)
    length = USUAL_LENGTH * copier.least_sigma if step_size is None else step_size
    far = adversary(model, images, labels, offsets, steps=steps, step_size=length, epsilon=None, clamp=clamp)
    share = images.new_empty(len(images), 1).uniform_(0, 0.5, generator=generator)
    mixed = images + share.view(-1, *[1] * (images.ndim - 1)) * (far - images)
    # One call for both, since DDP wants one forward pass for each backward pass.
    at_images, at_mixes = log_probabilities(model, torch.cat([images + offsets, mixed + offsets])).chunk(2)
    target = (1 - share) * at_images.detach().exp().mean(0) + share / at_images.shape[-1]
    return _cross_entropy(at_images, labels) - weight * (target * at_mixes).sum(-1).mean()


def _cross_entropy(each: Tensor, labels: Tensor) -> Tensor:
    try:
        return functional.nll_loss(
            each.flatten(0, 1), labels.long().repeat(len(each)), ignore_index=_NO_LABEL
        )
    except IndexError:
        raise InputError(
            f"A label is none of the model's classes, 0 to {each.shape[-1] - 1}. "
            "Give the model a score for each class, and number the labels from 0."
        ) from None


def _check(model: nn.Module, images: Tensor, labels: Tensor, **amounts: float) -> None:
    """Reads only types and shapes, so it never waits for the device."""
    if not isinstance(model, nn.Module):
        raise InputError(f"A loss takes the model itself, an nn.Module, and not a {type(model).__name__}.")
    if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim > 1):
        raise InputError(
            f"The images must be a batch of floats, not {_described(images)}. Divide bytes by 255 first."
        )
    if not images.numel():
        raise InputError(f"The batch is empty: its shape is {tuple(images.shape)}.")
    is_whole = isinstance(labels, Tensor) and not labels.is_floating_point()
    if not is_whole or labels.shape != images.shape[:1]:
        raise InputError(f"Give a tensor of {len(images)} integer labels, not {_described(labels)}.")
    if labels.device != images.device:
        raise InputError(f"The labels are on {labels.device}. Move them to the images, on {images.device}.")
    for name, value in amounts.items():
        if not isinstance(value, Real) or not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number, and 0 or more, not {value!r}.")


def _described(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
