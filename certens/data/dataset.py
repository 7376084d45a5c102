"""What every source of images provides."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from certens.errors import InputError
from certens.models import Preprocessing


def to_float(images: Tensor | ArrayLike) -> Tensor:
    """Images as float32, or as float64 if their type has more digits. uint8 is scaled to [0, 1]."""
    if not isinstance(images, Tensor):
        array = np.asarray(images)
        if array.dtype.kind not in "buif":
            raise InputError(f"Images must be uint8 or floating point, not {array.dtype}.")
        # torch takes no array that is read-only, reversed or in another byte order.
        images = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    if images.is_complex():
        raise InputError(f"Images must be uint8 or floating point, not {images.dtype}.")
    if images.dtype == torch.uint8:
        return images.float() / 255
    return images.float() if images.dtype == torch.float32 or images.element_size() < 4 else images.double()


class Dataset(ABC):
    """Inputs of one `shape`, channels first, with int64 `labels`. `notes` is what a user should be told.

    `split` is the name of the split that was read, or None if the source has none.
    """

    def __init__(
        self, name: str, labels: ArrayLike, shape: tuple[int, ...], notes: Iterable[str] = ()
    ) -> None:
        self.name = name
        self.labels: NDArray[np.int64] = np.asarray(labels, np.int64)
        self.shape = shape
        self.notes = list(notes)
        self.split: str | None = None
        self._fingerprint: str | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        (image,) = self.images([index])
        return image, int(self.labels[index])

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        return zip(self.images(range(len(self))), self.labels.tolist(), strict=True)

    @property
    def class_count(self) -> int:
        """How many classes a model that is trained on these images has."""
        return int(self.labels.max()) + 1

    def images(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """The images at `indices`, in that order, each a float tensor of `shape` that the caller owns."""
        return map(to_float, self._read(map(self._checked, indices)))

    def prepared_by(self, preprocessing: Preprocessing | None) -> "Dataset":
        """This data set, with any photographs scaled and cropped as a model wants. Other inputs stay."""
        return self

    def fingerprint(self) -> str:
        """A SHA-256 of the images and labels, which does not depend on where they are kept."""
        if self._fingerprint is None:
            digest = hashlib.sha256(f"{len(self)} {self.shape}\n".encode())
            digest.update(self.labels.astype("<i8").tobytes())
            for part in self._content():
                digest.update(part)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def check_classes(self, count: int) -> None:
        """Raise `InputError` if the labels cannot be those of a model with `count` classes."""
        if self.labels.max() >= count:
            raise InputError(
                f"{self.name} has labels from {self.labels.min()} to {self.labels.max()}, but the model's "
                f"{count} classes are 0 to {count - 1}. Use the data that the model was trained for."
            )

    def _checked(self, index: int) -> int:
        if not 0 <= operator.index(index) < len(self):
            raise InputError(f"{self.name} has images 0 to {len(self) - 1}, and no image {index}.")
        return int(index)

    @abstractmethod
    def _read(self, indices: Iterator[int]) -> Iterator[NDArray[np.generic]]:
        """The images as stored, uint8 or floating point, channels first."""

    @abstractmethod
    def _content(self) -> Iterator[bytes]:
        """The bytes that identify the images."""
