"""What a network's batch norms remember of its training inputs.

The layers before the first are linear, so after training with noise σ each channel's running variance is

    contrast · (its variance on clean images) + σ² · (its variance on unit noise).

Both variances can be measured. `contrast` is near 1 if the model is being given inputs on the scale that it
was trained on. Channels differ in how they weigh the two terms, which tells a wrong scale from strong noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certens.models.classifier import Classifier

_CONTRASTS = torch.linspace(-1.5, 1.5, 31, dtype=torch.float64, device="cpu").exp()
_NOISES = 1.2 * torch.linspace(0, 1, 111, dtype=torch.float64, device="cpu") ** 2  # papers train with up to 1
_CONTRAST_COST = 0.25  # augmentation, and the choice of images, move the contrast by a half or so
_PROBE_NOISE = 0.25
_MIN_CHANNELS = 4
_MAX_IMAGES = 64
_MAX_VALUES = 2**21
_FAR_LESS = 0.6  # training noise under this share of σ is worth a warning

GOOD_FIT = 0.6  # the `misfit` beyond which the statistics are not explained


@dataclass(frozen=True)
class Fit:
    """How well some images, and the best choice of training noise, explain the running statistics."""

    misfit: float  # of the variances: about the root mean square of their log ratios
    offset: float  # of the means: the root mean square of their differences, in deviations
    noise: float  # the training noise that fits best
    most_noise: float  # the largest that fits nearly as well


def fit_statistics(model: nn.Module, images: Tensor) -> Fit | None:
    """Compare the model's first batch norm with what it gets from `images`. None if it remembers nothing."""
    images, noise = _few_with_noise(images, _MAX_IMAGES)
    on_clean = _first_batch_norm(model, images)
    on_noisy = _first_batch_norm(model, images + _PROBE_NOISE * noise)
    if on_clean is None or on_noisy is None:
        return None
    layer, clean = on_clean
    _, noisy = on_noisy
    running = _running_var_mean(layer)
    if running is None:
        return None

    columns = (*running, *torch.var_mean(clean, (0, 2, 3)))
    table = torch.stack([*columns, (noisy - clean).var((0, 2, 3))]).cpu().double()
    alive = (table[0] > layer.eps) & (table[4] > 1e-4 * table[4].max())  # weight decay kills some filters
    if alive.sum() < _MIN_CHANNELS:
        return None
    running_var, running_mean, clean_var, clean_mean, noise_var = table[:, alive]

    expected = _CONTRASTS[:, None, None] * clean_var + (_NOISES[:, None] / _PROBE_NOISE) ** 2 * noise_var
    cost = (running_var / expected).log().square().mean(2) + _CONTRAST_COST * _CONTRASTS[:, None].log() ** 2
    misfits = cost.amin(0).sqrt()  # one for each training noise
    return Fit(
        misfit=float(misfits.min()),
        offset=float(((running_mean - clean_mean) ** 2 / running_var).mean().sqrt()),
        noise=float(_NOISES[misfits.argmin()]),
        most_noise=float(torch.where(misfits <= misfits.min() + 0.1, _NOISES, 0).max()),
    )


def later_misfit(model: nn.Module, images: Tensor, sigma: float) -> float:
    """How far all batch norms but the first are from their running statistics, on `images` under noise.

    It is the root mean square of the variances' log ratios and of the means' differences, in deviations, and
    0 if they remember nothing. The model must be on the CPU and in evaluation mode.
    """
    squares = []

    def compare(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(layer, nn.BatchNorm2d)
        running = _running_var_mean(layer)
        if running is None:
            return
        running_var, running_mean = running
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        remembered = running_var + layer.eps
        errors = ((variance + layer.eps) / remembered).log() ** 2 + (mean - running_mean) ** 2 / remembered
        squares.append(errors[remembered > 1e-4 * remembered.max()].mean())

    images, noise = _few_with_noise(images, _MAX_IMAGES // 4)
    _watch_batch_norms(model, images + sigma * noise, compare)
    if len(squares) < 2:
        return 0.0
    return float(torch.stack(squares[1:]).mean().sqrt().nan_to_num(nan=1e9, posinf=1e9))


def noise_warning(model: nn.Module, images: Tensor, sigma: float) -> str | None:
    """A message if the model was evidently trained with far less noise than `sigma`, and otherwise None.

    The evidence is the σ that its checkpoint records, or else its first batch norm on `images`, a clean
    float batch as the model takes it. The model and the global random state are left as they were.
    """
    if isinstance(model, Classifier) and model.denoiser is not None:
        return None
    recorded = model.sigma if isinstance(model, Classifier) else None
    if recorded is not None:
        most, evidence = recorded, f"It was trained with noise of σ = {recorded:g}"
    elif images.ndim == 4 and images.numel() and (fit := fit_statistics(model, images)):
        if fit.misfit > 2 * GOOD_FIT or fit.most_noise == _NOISES[-1]:
            return None
        amount = f"noise of about σ = {fit.noise:.2f}" if fit.noise > 0.08 else "little or no noise"
        most, evidence = fit.most_noise, f"Its first batch norm shows that it was trained with {amount}"
    else:
        return None
    if most >= _FAR_LESS * sigma:
        return None
    return (
        f"{evidence}, far less than σ = {sigma:g}. The certificates will be valid, but expect wrong "
        "predictions and abstentions: lower σ, add a denoiser, or use a model trained at this one."
    )


def natural_images(size: int) -> Tensor:
    """Seeded Gaussian fields (64, 3, size, size) with the colour and spatial covariance of photographs.

    Photographs of 32 pixels decorrelate over about 10 of them, and larger ones over about 35. They stray
    outside [0, 1] now and then, which does not matter to a linear layer.
    """
    # Brightness, red against blue, and green against both: orthogonal, and scaled to their deviations.
    colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])
    colours *= (torch.tensor([0.43, 0.13, 0.057]) / colours.norm(dim=1))[:, None]
    lengths = torch.tensor([1.0, 1.8, 1.3]) * (10 if size <= 32 else 35)

    steps = torch.fft.fftfreq(size) * size
    correlation = (-torch.hypot(steps[:, None], steps) / lengths[:, None, None]).exp()
    white = torch.randn(_MAX_IMAGES, 3, size, size, generator=torch.Generator().manual_seed(1))
    # Only the phases are random, so that a few images have the variance of many.
    spectrum = torch.fft.rfft2(white).sgn() * torch.fft.rfft2(correlation).real.clamp(min=0).sqrt()
    fields = torch.fft.irfft2(spectrum, (size, size), norm="ortho")
    images = torch.einsum("nkhw,kc->nchw", fields, colours)
    return images - images.mean((0, 2, 3), keepdim=True) + torch.tensor([0.49, 0.47, 0.43]).view(3, 1, 1)


def _few_with_noise(images: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """An even sample of the images, fewer if they are large, and seeded unit noise of its shape."""
    most = max(min(most, _MAX_VALUES * most // _MAX_IMAGES // images[0].numel()), 2)
    images = images[:: math.ceil(len(images) / most)].detach().float().cpu()
    return images, torch.randn(images.shape, generator=torch.Generator().manual_seed(0), device="cpu")


class _Reached(Exception):
    """Ends a forward pass before the batch norm can update, and carries the layer and its input out."""


def _first_batch_norm(model: nn.Module, images: Tensor) -> tuple[nn.BatchNorm2d, Tensor] | None:
    def stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _Reached(layer, inputs[0].float())

    try:
        _watch_batch_norms(model, images, stop)
    except _Reached as reached:
        return reached.args[0], reached.args[1]
    return None


def _watch_batch_norms(model: nn.Module, images: Tensor, watch: Callable[..., None]) -> None:
    """Run the model, if it has batch norms, and call `watch(layer, inputs)` before each."""
    layers = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    if not layers:
        return
    weight = next(model.parameters(), images)
    hooks = [layer.register_forward_pre_hook(watch) for layer in layers]
    try:
        with torch.no_grad():
            model(images.to(weight, copy=True))
    finally:
        for hook in hooks:
            hook.remove()


def _running_var_mean(layer: nn.BatchNorm2d) -> tuple[Tensor, Tensor] | None:
    """None for a layer that keeps no statistics, or has never been trained."""
    if layer.running_var is None or layer.running_mean is None or (layer.running_var == 1).all():
        return None
    return layer.running_var, layer.running_mean
