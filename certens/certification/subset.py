"""A fixed random subset of labelled data, read without disturbing the training that shares it."""

import copy
import heapq
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from certens.certification.inputs import as_labels
from certens.data import Dataset, to_float
from certens.engine.randomness import own_randomness
from certens.errors import InputError
from certens.maths.normal import Integers

T = TypeVar("T")

_LONGEST_STREAM = 50_000  # inputs, as many as ImageNet's validation set: a stream may never end
_INPUT_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_HOW = "Give (inputs, labels) as two tensors, or a data set or DataLoader of such pairs."


def subset(data: Any, size: int, seed: int, device: torch.device) -> tuple[Tensor, Integers]:
    """Up to `size` inputs, as a float32 batch on the CPU, and their labels. Each is as likely as any other.

    The choice depends on the seed and the data, and not on a loader's batches, shuffling or rank.
    """
    with _own_generators(device, seed), torch.no_grad():
        pairs = _chosen_pairs(data, size, seed)
    if not pairs:
        raise InputError("The validation data is empty. Give at least one labelled input.")
    if len({x.shape for x, _ in pairs}) > 1:
        raise InputError("The validation inputs differ in shape. Resize or crop them to one.")
    labels = as_labels([label for _, label in pairs], len(pairs))
    return torch.stack([x for x, _ in pairs]), labels


def _chosen_pairs(data: Any, size: int, seed: int) -> list[tuple[Tensor, Any]]:
    generator = np.random.default_rng(seed)

    def choose(population: Iterable[T]) -> list[T]:
        return heapq.nsmallest(size, population, key=lambda _: generator.random())

    if isinstance(data, Dataset):
        indices = choose(range(len(data)))
        return list(zip(data.images(indices), data.labels[indices], strict=True))
    if isinstance(data, Tensor | np.ndarray | str) or not (_is_indexed(data) or isinstance(data, Iterable)):
        raise InputError(f"The monitor needs inputs and their labels, not a {type(data).__name__}. {_HOW}")
    if isinstance(data, Mapping) or (isinstance(data, Sequence) and data and hasattr(data[0], "shape")):
        inputs, labels = _fields(data)
        labels = as_labels(labels, len(inputs))
        return [_owned(inputs[index], labels[index]) for index in choose(range(len(inputs)))]
    if isinstance(data, DataLoader):
        # A loader of our own, since iterating theirs would advance its generator and start its workers.
        options: dict[str, Any] = {"collate_fn": data.collate_fn, "generator": torch.Generator()}
        if isinstance(data.dataset, IterableDataset):
            data = DataLoader(data.dataset, data.batch_size, **options)
        elif data.batch_sampler is None:  # it is the data set or the sampler that makes the batches
            data = DataLoader(data.dataset, None, sampler=_visited(data.sampler, data.dataset), **options)
        else:
            indices = choose(sorted(set(_visited(data.batch_sampler, data.dataset, batched=True))))
            ours = DataLoader(data.dataset, data.batch_size or 64, sampler=indices, **options)
            return [pair for batch in ours for pair in _rows(*_fields(batch))]
    elif _is_indexed(data) and not (len(data) and isinstance(data, list | tuple) and _is_batch(data[0])):
        return [_owned(*_fields(data[index])) for index in choose(range(len(data)))]
    stream = (pair for item in data for pair in (_rows(*_fields(item)) if _is_batch(item) else _row(item)))
    return choose(islice(stream, _LONGEST_STREAM))


def _visited(sampler: Any, dataset: Any, *, batched: bool = False) -> Sequence[Any]:
    """The indices that the sampler of any rank may give. It is often what holds the validation split."""
    inner = getattr(sampler, "sampler", None) if batched else sampler
    if isinstance(inner, DistributedSampler):
        return range(len(dataset))
    if batched and type(sampler) is torch.utils.data.BatchSampler:  # its short last batch may be dropped
        return _visited(inner, dataset)
    own = copy.deepcopy(sampler, {id(dataset): dataset})
    indices = (index for batch in own for index in batch) if batched else own
    # A sampler may never end.
    found = islice(indices, max(len(dataset), _LONGEST_STREAM))
    return [index.tolist() if isinstance(index, Tensor) else index for index in found]


def _is_indexed(data: Any) -> bool:
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset)


def _is_batch(item: Any) -> bool:
    inputs, labels = _fields(item)
    return np.ndim(labels) > 0 and np.ndim(inputs) > 1 and len(labels) == len(inputs)


def _fields(item: Any) -> tuple[Any, Any]:
    """The input and the label of one item or batch."""
    if isinstance(item, Mapping):
        keys = [next((key for key in known if key in item), None) for known in (_INPUT_KEYS, _LABEL_KEYS)]
        if None not in keys:
            return item[keys[0]], item[keys[1]]
    elif isinstance(item, list | tuple) and len(item) >= 2:
        return item[0], item[1]
    raise InputError(f"Cannot find an input and its label in the validation data. {_HOW}")


def _row(item: Any) -> list[tuple[Tensor, Any]]:
    return [_owned(*_fields(item))]


def _rows(inputs: Any, labels: Any) -> list[tuple[Tensor, Any]]:
    return [_owned(x, label) for x, label in zip(inputs, labels, strict=True)]


def _owned(x: Any, label: Any) -> tuple[Tensor, Any]:
    """Copies, which neither keep their batch alive nor change with it."""
    if not isinstance(x, Tensor | np.ndarray):
        raise InputError(
            f"A validation input is a {type(x).__name__}, not a tensor. Give the data set a transform."
        )
    label = np.array(label.tolist() if isinstance(label, Tensor) else label)
    return to_float(x).to("cpu", copy=True), label.squeeze()


@contextmanager
def _own_generators(device: torch.device, seed: int) -> Iterator[None]:
    """Seed each global generator that a transform may draw from, and put its state back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    try:
        with own_randomness(device, seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
