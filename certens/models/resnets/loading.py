"""From a ResNet's tensors to a classifier, with each guess about it checked and said."""

from torch import Tensor

from certens.errors import InputError
from certens.models import weights
from certens.models.classifier import Classifier
from certens.models.evidence import Choice, choose_layout, choose_normalization
from certens.models.normalization import NONE, NORMALIZATIONS, OF_DATA_SETS, Normalization
from certens.models.resnets.families import ANCHORS, NEEDS_FACTORY, Recognized, recognize
from certens.models.statistics import natural_images

_CROP = 64  # pixels: a first layer sees no further, and whole ImageNet images would only cost time


def load_resnet(
    state: weights.State,
    *,
    given: Choice | None,
    listed: Normalization | None,
    layout: str | None,
    saved_layout: object,
    images: Tensor | None,
) -> Classifier:
    """The normalisation is the `given` one, a layer's, the `listed` one, or what the statistics show."""
    unwrapped = next(filter(None, (weights.under_prefix(state, anchor) for anchor in ANCHORS)), None)
    if unwrapped is None:
        raise InputError(
            f"Not a ResNet of a known family: it starts with {next(iter(state), 'nothing')}.\n{NEEDS_FACTORY}"
        )
    found = recognize(unwrapped.state)
    remarks = [] if images is None else _suitability(found, images)
    if given:
        normalization, reason = given
    elif stored := unwrapped.normalization or listed:
        normalization, reason = stored, "saved with the weights"
    else:
        normalization, reason = _normalization(found, images)
    if len(normalization.mean) not in (1, found.channels):
        raise InputError(
            f"The normalisation {normalization.name} is for {len(normalization.mean)} channels, "
            f"but the network takes {found.channels}."
        )
    notes = [f"{found.description}.", f"Normalisation {normalization.name}: {reason}."]
    if len(found.layouts) == 1:
        if layout is not None and layout not in found.layouts:
            notes.append(f"The layout {layout} does not apply to its family.")
        (layout,) = found.layouts
    else:
        layout, reason = _layout(found, layout, saved_layout, normalization, images)
        notes.append(f"Layout {layout}: {reason}.")
    notes += [*remarks, *(f"Its {name} is not used, as in the family's own code." for name in found.unused)]
    architecture = f"{found.architecture}_{layout}" if layout else found.architecture
    return Classifier(found.layouts[layout], normalization, architecture=architecture, notes=notes)


def _normalization(found: Recognized, images: Tensor | None) -> Choice:
    """The candidates differ by a factor of two or more. Statistics cannot tell closer constants apart."""
    half = NORMALIZATIONS["half"]
    if found.channels == 3:
        scaled = found.normalization if found.normalization in OF_DATA_SETS else NORMALIZATIONS["cifar10"]
        candidates = list(dict.fromkeys([found.normalization, scaled, scaled.center_only(), half, NONE]))
        usual = "usual in its family"
    else:
        candidates = [NONE, half, NORMALIZATIONS["mnist"]] if found.channels == 1 else [NONE, half]
        usual = "no constants are usual for images that are not RGB"
    layouts = list(found.layouts.values())
    normalization, reason = choose_normalization(layouts, candidates, _references(found, images), usual)
    if normalization in OF_DATA_SETS:
        reason += ". Constants near these would look the same"
    return normalization, reason


def _layout(
    found: Recognized, asked: str | None, saved: object, normalization: Normalization, images: Tensor | None
) -> tuple[str, str]:
    options = " or ".join(f"--layout {name}" for name in found.layouts)
    if asked is not None:
        if asked not in found.layouts:
            raise InputError(f"It has no layout {asked!r}. Use {options}.")
        return asked, "as asked"
    if isinstance(saved, str) and saved in found.layouts:
        return saved, "recorded in the checkpoint"
    if shown := choose_layout(found.layouts, normalization, _references(found, images)):
        return shown, "its batch norms show it"
    if found.usual_layout is None:
        raise InputError(
            "Its names do not show whether a max-pool follows its stem, and nor do its statistics.\n"
            f"Say which, by {options}."
        )
    return found.usual_layout, "usual in its family, and not confirmed. If predictions are poor, see --layout"


def _references(found: Recognized, images: Tensor | None) -> list[Tensor]:
    """Clean images like those of its training: synthetic photographs, and the user's."""
    references = [natural_images(min(found.image_size, _CROP))] if found.channels == 3 else []
    if images is not None:
        top, left = (max(side - _CROP, 0) // 2 for side in images.shape[2:])
        references.append(images[:, :, top : top + _CROP, left : left + _CROP])
    return references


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
