"""Whether inputs are in the units that σ and the radii are taken to have."""

from collections.abc import Sequence

from torch import Tensor, nn

from certens.engine.copies import unwrapped
from certens.errors import InputError
from certens.models import Classifier

# The mean distance of an input's values from the model's range. An adversarial example strays far less,
# and an image that was centred, normalised or left in 0–255 far more.
_STRAY = 0.01
_NORMALISED = (-2.5, 2.9)  # the usual constants put black and white within these
_SMALLEST_IMAGE = 8


def check_values(batch: Tensor, indices: Sequence[int], members: Sequence[nn.Module]) -> None:
    """Refuse float inputs that are not finite, or not in [0, 1] for a model of images."""
    flat = batch.flatten(1)
    if len(bad := (~flat.isfinite().all(1)).nonzero()):
        raise InputError(
            f"Input {indices[int(bad[0])]} has values that are not finite. Mend it or leave it out."
        )
    if any(map(_takes_images, members)):
        low, high = Classifier.input_range
        if len(bad := ((flat - flat.clamp(low, high)).abs().mean(1) > _STRAY).nonzero()):
            row = flat[int(bad[0])]
            raise InputError(
                f"Input {indices[int(bad[0])]} runs from {row.min():.3g} to {row.max():.3g}, so sigma would "
                "be in the wrong units. Give images in [0, 1] or as uint8, and not normalised."
            )


def units_warning(batch: Tensor, members: Sequence[nn.Module]) -> str | None:
    """A message if plain modules are given what are evidently normalised images, or floats in 0–255."""
    are_images = batch.ndim == 4 and batch.shape[1] in (1, 3) and min(batch.shape[2:]) >= _SMALLEST_IMAGE
    if not (are_images and batch.is_floating_point()) or any(map(_takes_images, members)):
        return None
    low, high = map(float, batch.detach().aminmax())
    if _NORMALISED[0] <= low < -0.25 and 0 < high <= _NORMALISED[1]:
        likeness, factor = "normalised images", f"about {max(high - low, 1):.2g}"
    elif low >= 0 and 100 < high <= 255:
        likeness, factor = "images in 0–255", "255"
    else:
        return None
    return (
        f"The inputs run from {low:.3g} to {high:.3g}, like {likeness}. σ and the radii are in those units, "
        f"and so {factor} times smaller in the pixels of [0, 1] that papers use.\n"
        "Give images in [0, 1], and normalise in the model: --normalize, or certens.models.Classifier."
    )


def _takes_images(member: nn.Module) -> bool:
    inner = unwrapped(member)
    return isinstance(inner, Classifier) and inner.takes_images
