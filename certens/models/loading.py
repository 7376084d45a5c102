"""From a path or a factory to a classifier that takes images in [0, 1]."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from certens.errors import InputError
from certens.models import weights
from certens.models.checkpoints import read_checkpoint
from certens.models.classifier import Classifier, Normalization
from certens.models.detection import detect_normalization
from certens.models.factories import call_factory, split_source
from certens.models.families import ANCHOR, NEEDS_FACTORY, Recognized, recognize

_Choice = tuple[Normalization, str]  # a normalisation, and the reason for it


def load_model(
    source: str | os.PathLike[str], *, normalize: str | Normalization = "auto", images: Tensor | None = None
) -> Classifier:
    """A classifier of images in [0, 1], on the CPU and in evaluation mode. Its `notes` say what was chosen.

    `source` is a checkpoint of a CIFAR or torchvision ResNet, whose tensors decide the architecture, or a
    factory `package.module:function`, to which `@FILE` adds weights. No code in a file is ever run.

    With `normalize="auto"` the normalisation is the one that the file records. Failing that, it is read from
    a ResNet's first batch norm, and a factory's model gets none. `images`, a clean float batch in [0, 1],
    is checked against the network and adds evidence. Torch's global random state is left as it was.
    """
    asked = None if normalize == "auto" else (Normalization.named(normalize), "as asked")
    if images is not None:
        _check_images(images)
    factory, path = split_source(source)
    checkpoint = {} if path is None else read_checkpoint(path)
    try:
        state = weights.find_state(checkpoint)
        if path is not None and not state:
            raise InputError("It holds no weights. Save them with torch.save(model.state_dict(), path).")
        choice = asked or _recorded_normalization(checkpoint)
        model = _resnet(state, choice, images) if factory is None else _built(factory, state, choice, images)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__
    sigma = checkpoint.get("sigma")
    if isinstance(sigma, int | float) and math.isfinite(sigma) and sigma >= 0:
        model.sigma = float(sigma)
    return model


def _resnet(state: weights.State, choice: _Choice | None, images: Tensor | None) -> Classifier:
    unwrapped = weights.under_prefix(state, ANCHOR)
    if unwrapped is None:
        raise InputError(
            f"Not a CIFAR or torchvision ResNet: it starts with {next(iter(state))}.\n{NEEDS_FACTORY}"
        )
    found = recognize(unwrapped.state)
    remarks = [] if images is None else _suitability(found, images)
    choice = choice or _stored(unwrapped)
    if choice is None and found.channels != 3:
        choice = Normalization.named("none"), "no constants are usual for images that are not RGB"
    normalization, reason = choice or detect_normalization(
        found.network, found.normalization, found.image_size, images
    )
    if len(normalization.mean) not in (1, found.channels):
        raise InputError(
            f"The normalisation {normalization.name} is for {len(normalization.mean)} channels, "
            f"but the network takes {found.channels}."
        )
    notes = [f"{found.description}.", f"Normalisation {normalization.name}: {reason}.", *remarks]
    return Classifier(found.network, normalization, architecture=found.architecture, notes=notes).eval()


def _built(factory: str, state: weights.State, choice: _Choice | None, images: Tensor | None) -> Classifier:
    built = call_factory(factory)
    network, own, sigma = built, None, None
    if isinstance(built, Classifier):
        network, own, sigma = built.network, (built.normalization, "the factory's own"), built.sigma
    if state:
        # No other tensor's name can end in the longest.
        anchor = max(weights.names(network), key=len, default="")
        unwrapped = weights.under_prefix(state, anchor) or weights.Weights(state, None)
        weights.fill(network, unwrapped.state, assign=False)
        choice = choice or _stored(unwrapped)
    default = (
        Normalization.named("none"),
        "a factory's model gets images in [0, 1] unless --normalize is given",
    )
    normalization, reason = choice or own or default
    notes = [
        f"{type(network).__name__}, built by {factory}.",
        f"Normalisation {normalization.name}: {reason}.",
    ]
    model = Classifier(network, normalization, architecture=factory, sigma=sigma, notes=notes).cpu().eval()
    if images is not None:
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                model(images[:2].to("cpu", torch.float32, copy=True))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(f"It cannot take inputs of shape {tuple(images.shape[1:])}: {error}") from error
    return model


def _recorded_normalization(checkpoint: dict[str, Any]) -> _Choice | None:
    record = checkpoint.get("normalization")
    if not isinstance(record, dict) or record.keys() != {"name", "mean", "std"}:
        return None
    try:
        return Normalization(**record), "recorded in the checkpoint"
    except (TypeError, ValueError):
        raise InputError("The normalisation that it records is damaged. Name one with --normalize.") from None


def _stored(unwrapped: weights.Weights) -> _Choice | None:
    return (unwrapped.normalization, "saved with the weights") if unwrapped.normalization else None


def _check_images(images: Tensor) -> None:
    if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim > 1 and images.numel()):
        raise InputError("`images` must be a float tensor with a batch of images. See certens.data.to_float.")
    if not images.isfinite().all():
        raise InputError("The images have values that are not finite. Mend or drop those images.")
    low, high = map(float, images.detach().aminmax())
    if low < Classifier.input_range[0] - 1e-3 or high > Classifier.input_range[1] + 1e-3:
        raise InputError(
            f"The images run from {low:.3g} to {high:.3g}, so σ would be in the wrong units. "
            "Give them in [0, 1] or as uint8, and not normalised."
        )


def _suitability(found: Recognized, images: Tensor) -> list[str]:
    """Refuse images that the network cannot take, and remark on a size far from its family's."""
    if images.ndim != 4 or images.shape[1] != found.channels:
        raise InputError(
            f"It takes images of shape ({found.channels}, height, width), not {tuple(images.shape[1:])}. "
            "Use the data that it was trained for, with channels first."
        )
    height, width = images.shape[2:]
    if (min(height, width) > 128) if found.image_size <= 32 else (max(height, width) < 64):
        usual = found.image_size
        return [f"It is usually trained on {usual}×{usual} images, and these are {height}×{width}."]
    return []
