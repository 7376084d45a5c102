"""Inputs held in memory, and the .npz and .pt files that they come from."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from certens.data.dataset import Dataset
from certens.data.pairs import columns
from certens.errors import InputError
from certens.models.pickles import read_pickle

_MAX_BYTES = 64 * 2**30
_SIGNED_WITHIN = 13  # the first inputs, which are searched for negative values
_ROUNDING = 1e-3
_HOW = "Write it with numpy.savez(path, images=..., labels=...), or inputs=... for what is no image."
_HOW_TORCH = "Save two tensors, with torch.save({'images': ..., 'labels': ...}, path)."


class ArrayDataset(Dataset):
    """`images` of shape (N, channels, height, width), or other inputs of shape (N, ...)."""

    def __init__(self, name: str, images: NDArray[Any], labels: ArrayLike) -> None:
        super().__init__(name, labels, images.shape[1:])
        self._images = images

    def _read(self, indices: Iterator[int]) -> Iterator[NDArray[Any]]:
        return (self._images[index] for index in indices)

    def _content(self) -> Iterator[bytes]:
        # Floats count by their first seven digits, so a file and its float32 copy are the same data.
        dtype = np.dtype(np.float32) if self._images.dtype.kind == "f" else self._images.dtype
        yield dtype.str.encode()
        yield from (image.astype(dtype, copy=False).tobytes() for image in self._images)


def open_npz(path: Path) -> ArrayDataset:
    """The `images` or `inputs` of a NumPy archive, and its `labels`. Nothing is unpickled."""
    arrays = _read_arrays(path)
    as_images = "images" in arrays
    inputs = arrays["images" if as_images else "inputs"]
    return from_arrays(str(path), inputs, arrays["labels"], as_images, arrays.get("layout"))


def open_tensors(path: Path) -> ArrayDataset:
    """Inputs and labels that `torch.save` wrote: a pair, a dict, a `TensorDataset` or a list of pairs."""
    content = read_pickle(path, _HOW_TORCH)
    try:
        inputs, labels = (_as_array(each) for each in columns(content))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{path} does not hold inputs of one shape and their labels. {_HOW_TORCH}") from None
    entries = content if isinstance(content, dict) else {}
    return from_arrays(str(path), inputs, labels, "inputs" not in entries, entries.get("layout"))


def from_arrays(
    name: str, inputs: NDArray[Any], labels: NDArray[Any], as_images: bool = True, layout: object = None
) -> ArrayDataset:
    """Checked in full. With `as_images`, what looks like images gets its channels first."""
    if inputs.ndim < 2 or not inputs.size:
        raise InputError(f"The inputs in {name} have shape {inputs.shape}. Save at least one, as (N, ...).")
    if inputs.dtype.kind == "f":
        inputs = inputs.astype(np.float64 if inputs.itemsize > 4 else np.float32, copy=False)
        axes = tuple(range(1, inputs.ndim))
        finite = np.maximum(-inputs.min(axes), inputs.max(axes)) <= np.finfo(np.float32).max
        if not finite.all():
            raise InputError(
                f"Image {finite.argmin()} of {name} has values that are not finite. Mend or drop it."
            )
    elif inputs.dtype != np.uint8:
        raise InputError(
            f"The inputs in {name} are {inputs.dtype}, whose scale is unknown. "
            "Save images as uint8 in 0–255, and anything else as floats in the units of σ."
        )
    if as_images:
        inputs = _channels_first(name, inputs, layout)
    return ArrayDataset(name, inputs, class_numbers(name, labels, len(inputs)))


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, list | tuple):
        return np.stack([_as_array(each) for each in values])
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).detach().numpy()
    return np.asarray(values)


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            if "labels" not in entries or not entries.keys() & {"images", "inputs"}:
                found = ", ".join(list(entries)[:5]) or "nothing"
                raise InputError(f"{path} needs arrays named images and labels, but has {found}. {_HOW}")
            for name in entries.keys() & {"images", "inputs", "labels", "layout"}:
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


def _channels_first(name: str, images: NDArray[Any], layout: object) -> NDArray[Any]:
    """Signed values are no image's, so only a shape that is evidently an image's is then changed."""
    signed = images.dtype.kind == "f" and images[:_SIGNED_WITHIN].min() < -_ROUNDING
    if images.ndim == 3 and not signed:
        return images[:, None]
    if images.ndim != 4:
        return images
    _, first, middle, last = images.shape
    if layout is not None:
        is_first, is_last = str(layout) == "NCHW", str(layout) == "NHWC"
    elif signed:
        is_last = last == 3 and first == middle != 3
        is_first = not is_last
    elif first in (1, 3) or last in (1, 3):
        is_first, is_last = first in (1, 3), last in (1, 3)
    else:  # other numbers of channels show only beside square images
        is_first, is_last = middle == last, first == middle
    if is_first == is_last:
        raise InputError(
            f"The images in {name} have shape {images.shape}, so their channels could be first or last. "
            "Say which, by saving layout='NCHW' or layout='NHWC' beside them."
        )
    return images if is_first else images.transpose(0, 3, 1, 2)


def class_numbers(path: str, labels: NDArray[Any], count: int) -> NDArray[Any]:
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
