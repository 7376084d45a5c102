"""From an image file to pixels, with the reference preprocessing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certens.errors import InputError

# torchvision's list, so that indices are those of its ImageFolder.
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
# Pillow would also take PostScript by content, which is a program.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF")
_MAX_ASPECT = 32
_MAX_SMALL = 128


@dataclass(frozen=True)
class Preprocessing:
    """Scale the shorter side to `resize`, then take the central square of side `crop`."""

    resize: int
    crop: int

    def read(self, path: Path) -> NDArray[np.uint8]:
        """RGB pixels (3, crop, crop), equal to those of torchvision's `Resize` and `CenterCrop`."""
        with _opened(path) as file:
            image = _rgb(file)
        short = min(image.size)
        # Scaling up the whole of a thin strip would take gigabytes, and only its middle is kept.
        image = _center(image, min(image.width, _MAX_ASPECT * short), min(image.height, _MAX_ASPECT * short))
        size = (self.resize * image.width // short, self.resize * image.height // short)
        image = _center(image.resize(size, Image.Resampling.BILINEAR), self.crop, self.crop)
        return np.asarray(image).transpose(2, 0, 1)


IMAGENET = Preprocessing(resize=256, crop=224)


def choose_preprocessing(sample: Sequence[Path]) -> Preprocessing:
    """Small squares of one size, as in CIFAR, stay as they are. Anything else is treated as ImageNet is."""
    sizes: Counter[tuple[int, int]] = Counter()
    for path in sample:
        with _opened(path) as image:
            sizes[image.size] += 1
    (width, height), count = sizes.most_common(1)[0]
    small = width == height and 2 * count > len(sample) and max(map(max, sizes)) <= _MAX_SMALL
    return Preprocessing(width, width) if small else IMAGENET


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot read {path}: {cause}. Replace or remove the file.") from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)  # dropped, as the reference drops an alpha channel
    return image.convert("RGB")


def _center(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
