"""The data set that a factory of the user's returns."""

import copy
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from certens.data import decoding
from certens.data.arrays import class_numbers
from certens.data.dataset import Dataset, to_float
from certens.data.pairs import Indexed, pairs, plain_label
from certens.errors import InputError
from certens.models import Preprocessing
from certens.models.factories import Factory


class BuiltDataset(Dataset):
    """Tensors and arrays are taken as they are, and PIL images as a folder's would be.

    Small PIL images that are all grey keep their one channel. Every item is read once for its label and its
    digest, and is checked against that whenever it is used.
    """

    def __init__(self, name: str, items: Indexed) -> None:
        self._items = items
        self._digests = []
        self._all_grey = True
        labels, sizes = [], []
        for index in range(items.count):
            x, label = self._item(name, index)
            self._digests.append(_digest(x))
            labels.append(plain_label(label))
            sizes.append(x.size if isinstance(x, Image.Image) else x.shape)
            if isinstance(x, Image.Image) and x.mode != "L":
                self._all_grey = False
        if any(label.ndim for label in labels):
            raise InputError(
                f"{name} has labels that are not single numbers. Give one class number for each."
            )
        first, _ = self._item(name, 0)
        self._treatment: decoding.Crop | Preprocessing | None = None
        if isinstance(first, Image.Image):
            self._treatment = decoding.choose_crop(sizes[:: math.ceil(len(sizes) / decoding.SIZE_SAMPLE)])
        elif len(set(sizes)) > 1:
            raise InputError(f"The inputs of {name} differ in shape. Resize, crop or pad them to one.")
        super().__init__(name, class_numbers(name, np.array(labels), items.count), ())
        self._describe()

    def prepared_by(self, preprocessing: Preprocessing | None) -> Dataset:
        if preprocessing is None or self._treatment != decoding.IMAGENET:
            return self
        other = copy.copy(self)
        other._treatment = preprocessing
        other._describe()
        return other

    def _describe(self) -> None:
        self.shape = next(self._read(iter([0]))).shape
        self._fingerprint = None
        treatment = self._treatment.description if self._treatment else f"of shape {self.shape}"
        self.notes = [f"{len(self)} inputs from {self.name}, {treatment}."]

    def _item(self, name: str, index: int) -> tuple[Any, Any]:
        try:
            x, label = self._items.read(index)
            if isinstance(x, Image.Image):
                return x if x.mode == "L" else decoding.rgb(x), label
            if not isinstance(x, Tensor | np.ndarray):
                raise TypeError(f"it is a {type(x).__name__}, and no tensor, array or PIL image")
            return to_float(x).detach().cpu().numpy(), label
        except Exception as error:  # the user's code can raise anything
            raise InputError(f"Cannot read item {index} of {name}: {error}") from error

    def _read(self, indices: Iterator[int]) -> Iterator[NDArray[Any]]:
        for index in indices:
            x, _ = self._item(self.name, index)
            if _digest(x) != self._digests[index]:
                raise InputError(
                    f"Item {index} of {self.name} differs each time that it is read, so a certificate "
                    "would be of no fixed input. Remove the data set's random transforms."
                )
            if self._treatment is None:
                yield x
            else:
                is_small = isinstance(self._treatment, decoding.Crop) and self._treatment != decoding.IMAGENET
                keep_grey = is_small and self._all_grey
                yield decoding.pixels(x if keep_grey else x.convert("RGB"), self._treatment)

    def _content(self) -> Iterator[bytes]:
        yield from self._digests
        if self._treatment is not None:
            yield self._treatment.description.encode()


def open_built(factory: Factory, split: str | None, default_split: str) -> Dataset:
    """The factory gets the split if it has a parameter `split`."""
    if factory.weights is not None:
        raise InputError(f"A data set has no weights. Leave out @{factory.weights}.")
    asks = factory.asks_for("split")
    chosen = split or default_split
    items = pairs(factory(split=chosen) if asks else factory(), longest=0)
    if not isinstance(items, Indexed) or not items.count:
        raise InputError(f"{factory.name} gives no inputs by index. Return a Dataset that has a length.")
    dataset = BuiltDataset(factory.name, items)
    given = chosen if asks else factory.argument("split")
    dataset.split = given if isinstance(given, str) else None
    return dataset


def _digest(x: Any) -> bytes:
    return hashlib.sha256(x.tobytes()).digest()
