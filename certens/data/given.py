"""The inputs that a Python program hands over. None is read before it is needed, and none is kept."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from certens.data.arrays import ArrayDataset
from certens.data.dataset import Dataset, to_float
from certens.data.pairs import Indexed, Pair, fields, pairs, plain_label
from certens.errors import InputError

NAME = "the data"
NO_LABEL = -1

_LONGEST_STREAM = 10**6  # inputs
_HASHED = 16  # inputs


def is_batch(data: Any) -> bool:
    """Whether this is inputs alone, in memory: a tensor, an array, or a list that stacks to one."""
    if not isinstance(data, list | tuple):
        return hasattr(data, "__array__") or np.isscalar(data)
    if any(isinstance(each, Mapping) for each in data[:1]):
        return False
    try:
        return len({(np.shape(each), getattr(each, "dtype", None)) for each in data}) <= 1
    except (ValueError, TypeError, RuntimeError):  # an input beside its label
        return False


class BatchDataset(ArrayDataset):
    """A tensor on any device, or an array, which may be mapped from a file. It is never copied whole."""

    def __init__(self, inputs: Any, labels: NDArray[np.int64] | None) -> None:
        super().__init__(NAME, inputs, np.full(len(inputs), NO_LABEL) if labels is None else labels)
        self.shape = tuple(self.shape)

    def _content(self) -> Iterator[bytes]:
        """The bytes that a file of these inputs would give."""
        for index, x in enumerate(self._images):
            values = _as_in_a_file(x)
            if index == 0:
                yield values.dtype.str.encode()
            yield values.tobytes()


class PairDataset(Dataset):
    """A data set, a `DataLoader`, or an iterable that gives the same pairs each time it is gone through.

    `labels` has an input's label once that input has been read. A stream has no length of its own, so it
    is gone through once to be counted, as far as `most` inputs. `channels_last` inputs are permuted.
    """

    def __init__(self, data: Any, most: int | None = None) -> None:
        if isinstance(data, Iterator):
            raise InputError(
                "An iterator can be read only once, and an audit or a resume reads inputs again. "
                "Give the Dataset or the DataLoader itself."
            )
        self._data = data
        self.channels_last = False
        found = pairs(data, longest=0, unpack=_optional_label)
        self._indexed = found if isinstance(found, Indexed) else None
        count = self._indexed.count if self._indexed else self._count(most)
        if not count:
            raise InputError("The data is empty. Give at least one input.")
        super().__init__(NAME, np.full(count, NO_LABEL), ())
        self._classes: int | None = None
        self._digests: dict[int, bytes] = {}  # of each input that has been read, with its label
        x, label = next(self._pairs(iter([0])))
        self.has_labels = label is not None
        self.shape = self._given_shape = tuple(_as_input(0, x).shape)

    def put_channels_first(self) -> None:
        self.channels_last = True
        self.shape = (self._given_shape[-1], *self._given_shape[:-1])

    def fingerprint(self) -> str:
        """Of a few inputs and their labels. A run compares each input that it has finished by itself."""
        if self._fingerprint is None:
            self._fingerprint = hashlib.sha256(b"".join(self._content())).hexdigest()
        return self._fingerprint

    def check_classes(self, count: int) -> None:
        """The labels that are still to be read are checked when they are."""
        self._classes = count
        super().check_classes(count)

    def _read(self, indices: Iterator[int]) -> Iterator[Any]:
        wanted = list(indices)
        for index, (given, label) in zip(wanted, self._pairs(iter(wanted)), strict=True):
            x = _as_input(index, given)
            if x.shape != self._given_shape:
                raise InputError(
                    f"Input {index} has the shape {tuple(x.shape)}, but the first has {self._given_shape}. "
                    "Resize, crop or pad them to one."
                )
            number = self._class_number(index, label) if self.has_labels else NO_LABEL
            digest = hashlib.sha256(x.numpy().data).digest()[:8] + number.to_bytes(8, "little", signed=True)
            if self._digests.setdefault(index, digest) != digest:
                raise InputError(
                    f"Input {index} differs each time that it is read, so a certificate would be of no fixed "
                    "input.\nRemove the data's random transforms, and any shuffling within a stream."
                )
            self.labels[index] = number
            yield x.movedim(-1, 0) if self.channels_last else x

    def _content(self) -> Iterator[bytes]:
        if self._indexed:
            count = len(self)
            chosen = np.linspace(0, len(self) - 1, _HASHED).astype(int).tolist()
        else:
            count = 0  # a stream's count depends on the limit
            chosen = list(range(min(len(self), _HASHED)))
        yield f"{count} {self.shape}\n".encode()
        for index, _ in zip(chosen, self.images(chosen), strict=True):
            yield self._digests[index]

    def _pairs(self, indices: Iterator[int]) -> Iterator[Pair]:
        if self._indexed:
            yield from map(self._indexed.read, indices)
            return
        stream, place = self._stream(len(self)), 0
        for index in indices:
            if index < place:
                stream, place = self._stream(len(self)), 0
            pair = next(islice(stream, index - place, None), None)
            if pair is None:
                raise InputError(
                    f"The data ended before input {index} when it was read again. "
                    "Give data that can be gone through more than once."
                )
            place = index + 1
            yield pair

    def _stream(self, longest: int) -> Iterator[Pair]:
        found = pairs(self._data, longest)
        assert not isinstance(found, Indexed)
        return found

    def _count(self, most: int | None) -> int:
        count = sum(1 for _ in self._stream(max(most, _HASHED) if most else _LONGEST_STREAM + 1))
        if not most and count > _LONGEST_STREAM:
            raise InputError(f"The data has no end within {_LONGEST_STREAM:,} inputs. Give a limit.")
        return count

    def _class_number(self, index: int, label: Any) -> int:
        number = plain_label(label)
        if number.ndim or number.dtype.kind not in "buif" or not 0 <= number < 2**53 or number % 1:
            raise InputError(f"Label {index} is {str(label)[:40]}. Give class numbers, counted from 0.")
        if self._classes is not None and number >= self._classes:
            raise InputError(
                f"Label {index} is {number}, but the model's classes are 0 to {self._classes - 1}. "
                "Use the data that the model was trained for."
            )
        return int(number)


def _optional_label(item: Any) -> Pair:
    if isinstance(item, list | tuple) and len(item) == 1:
        return item[0], None
    return (item, None) if isinstance(item, Tensor | np.ndarray) else fields(item)


def _as_input(index: int, x: Any) -> Tensor:
    """A copy, which neither keeps its batch alive nor changes with it."""
    if not isinstance(x, Tensor | np.ndarray):
        raise InputError(
            f"Input {index} is a {type(x).__name__}, not a tensor. "
            "Give the data set a transform, such as torchvision.transforms.ToTensor()."
        )
    if not x.ndim or 0 in x.shape:
        raise InputError(f"Input {index} has the shape {tuple(x.shape)}. Give each input one value or more.")
    return to_float(x).detach().to("cpu", copy=True).contiguous()


def _as_in_a_file(x: Any) -> NDArray[Any]:
    """uint8 stays, and any other type becomes float32."""
    if str(x.dtype).endswith("uint8"):
        return np.asarray(x.cpu() if isinstance(x, Tensor) else x)
    return to_float(x).float().cpu().numpy()
