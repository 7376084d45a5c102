"""Images held in memory, and the .npz files that they come from."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from certens.data.dataset import Dataset
from certens.errors import InputError

_MAX_BYTES = 64 * 2**30
_HOW = "Write it with numpy.savez(path, images=..., labels=...)."


class ArrayDataset(Dataset):
    """`images` of shape (N, channels, height, width), or (N, features)."""

    def __init__(self, name: str, images: NDArray[Any], labels: ArrayLike) -> None:
        super().__init__(name, labels, images.shape[1:])
        self._images = images

    def _read(self, indices: Iterator[int]) -> Iterator[NDArray[Any]]:
        return (self._images[index] for index in indices)

    def _content(self) -> Iterator[bytes]:
        yield self._images.dtype.str.encode()
        yield from (image.tobytes() for image in self._images)


def open_npz(path: Path) -> ArrayDataset:
    """The `images` and `labels` of a NumPy archive, checked in full. Nothing is unpickled."""
    arrays = _read_arrays(path)
    images = _channels_first(path, arrays["images"], arrays.get("layout"))
    if images.dtype.kind == "f":
        with np.errstate(over="ignore"):
            images = images.astype(np.float32, copy=False)
        axes = tuple(range(1, images.ndim))
        finite = np.isfinite(images.min(axes)) & np.isfinite(images.max(axes))
        if not finite.all():
            raise InputError(
                f"Image {finite.argmin()} of {path} has values that are not finite. Mend or drop it."
            )
    elif images.dtype != np.uint8:
        raise InputError(
            f"The images in {path} are {images.dtype}, whose scale is unknown. "
            "Save them as uint8 in 0–255, or as floats in [0, 1]."
        )
    return ArrayDataset(str(path), images, _labels(path, arrays["labels"], len(images)))


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            if not {"images", "labels"} <= entries.keys():
                found = ", ".join(list(entries)[:5]) or "nothing"
                raise InputError(f"{path} needs arrays named images and labels, but has {found}. {_HOW}")
            for name in entries.keys() & {"images", "labels", "layout"}:
                if entries[name].file_size > _MAX_BYTES:
                    raise InputError(f"{path} unpacks to over 64 GiB. Split it, or use a folder of images.")
                with archive.open(entries[name]) as file:
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Split it, or use a folder of images.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading those could run code. "
                "Save arrays of numbers, with all images of one size."
            ) from None
        raise InputError(f"{path} is not an .npz file, or is truncated or damaged. {_HOW}") from error
    return arrays


def _channels_first(path: Path, images: NDArray[Any], layout: NDArray[Any] | None) -> NDArray[Any]:
    if not 2 <= images.ndim <= 4 or not images.size:
        raise InputError(
            f"The images in {path} have shape {images.shape}. "
            "Save at least one, as (N, height, width, channels) or (N, channels, height, width)."
        )
    if images.ndim < 4:
        return images[:, None] if images.ndim == 3 else images
    _, first, middle, last = images.shape
    if layout is not None:
        is_first, is_last = str(layout) == "NCHW", str(layout) == "NHWC"
    elif first in (1, 3) or last in (1, 3):
        is_first, is_last = first in (1, 3), last in (1, 3)
    else:  # other numbers of channels show only beside square images
        is_first, is_last = middle == last, first == middle
    if is_first == is_last:
        raise InputError(
            f"The images in {path} have shape {images.shape}, so their channels could be first or last. "
            "Say which, by saving layout='NCHW' or layout='NHWC' beside them."
        )
    return images if is_first else images.transpose(0, 3, 1, 2)


def _labels(path: Path, labels: NDArray[Any], count: int) -> NDArray[Any]:
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{path} has {count} images, but labels of shape {labels.shape}. Save one class number for each."
        )
    if labels.dtype.kind not in "buif":
        raise InputError(f"The labels in {path} are {labels.dtype}. Save class numbers, counted from 0.")
    numbers = labels.reshape(count).astype(np.float64)
    valid = (numbers >= 0) & (numbers < 2**53) & (numbers == numbers.round())
    if not valid.all():
        index = valid.argmin()
        raise InputError(
            f"Label {index} of {path} is {numbers[index]:g}. Save class numbers, counted from 0."
        )
    return numbers
