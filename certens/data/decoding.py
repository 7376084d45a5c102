"""From an image file to pixels, with the reference's preprocessing or a model's own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certens.errors import InputError
from certens.models import Preprocessing

# torchvision's list, by which its ImageFolder counts.
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_IMAGE_SUFFIXES = (
    *EXTENSIONS,
    ".jfif",
    ".gif",
    ".avif",
    ".jp2",
    ".heic",
    ".heif",
    ".jxl",
    ".tga",
    ".exr",
    ".dcm",
)
# Pillow would also take PostScript by content, which is a program.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000")
_MAX_ASPECT = 32
_MAX_SMALL = 128

SIZE_SAMPLE = 32  # `choose_crop` needs the sizes of about this many images


@dataclass(frozen=True)
class Crop:
    """Scale the shorter side to `resize`, then take the central square of side `crop`."""

    resize: int
    crop: int

    @property
    def description(self) -> str:
        if self.resize == self.crop:
            return f"kept at {self.crop}×{self.crop}"
        return f"resized to {self.resize} and cropped to {self.crop}"

    def transform(self, image: Image.Image) -> NDArray[np.uint8]:
        """The pixels of torchvision's `Resize` and `CenterCrop`."""
        short = min(image.size)
        size = (self.resize * image.width // short, self.resize * image.height // short)
        image = _center(image.resize(size, Image.Resampling.BILINEAR), self.crop, self.crop)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


IMAGENET = Crop(resize=256, crop=224)


def choose_crop(sizes: Sequence[tuple[int, int]]) -> Crop:
    """Small squares of one size, as in CIFAR, stay as they are. Anything else is treated as ImageNet is."""
    (width, height), count = Counter(sizes).most_common(1)[0]
    small = width == height and 2 * count > len(sizes) and max(map(max, sizes)) <= _MAX_SMALL
    return Crop(width, width) if small else IMAGENET


def pixels(image: Image.Image, treatment: Crop | Preprocessing) -> NDArray[np.uint8]:
    """(channels, height, width), of an image that is RGB or grey."""
    short = min(image.size)
    # Scaling up the whole of a thin strip would take gigabytes, and only its middle is kept.
    image = _center(image, min(image.width, _MAX_ASPECT * short), min(image.height, _MAX_ASPECT * short))
    return np.asarray(treatment.transform(image))


def read(path: Path, treatment: Crop | Preprocessing) -> NDArray[np.uint8]:
    with _opened(path) as file:
        image = rgb(file)
    return pixels(image, treatment)


def size_of(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        return image.size


def is_image(path: str) -> bool:
    """By its name or else by its content. One that cannot be decoded counts, and is named when it is read."""
    if path.lower().endswith(_IMAGE_SUFFIXES):
        return True
    try:
        with _opened(Path(path)):
            return True
    except InputError:
        return False


def rgb(image: Image.Image) -> Image.Image:
    """Raises ValueError where the usual conversion would leave nothing of the picture."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose scale is unknown")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        levels = np.asarray(image)
        if levels.min() < 0 or 0 < levels.max() < 2**8 or levels.max() >= 2**16:
            raise ValueError(f"its levels run from {levels.min()} to {levels.max()}, and not over 16 bits")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    coverage = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image.info.pop("transparency", None)  # dropped, as the reference drops an alpha channel
    colours = image.convert("RGB")
    if coverage is not None and colours.getbbox() is None and len(set(coverage.getextrema())) > 1:
        raise ValueError("it is black but for its transparency")
    return colours


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats()) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = (
            "it is no image of a usual format" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise InputError(f"Cannot read {path}: {cause}. Save it as an 8-bit PNG, or remove it.") from error


@cache
def _formats() -> tuple[str, ...]:
    built = Image.registered_extensions().values()
    return tuple(name for name in _FORMATS if name in built)


def _center(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
