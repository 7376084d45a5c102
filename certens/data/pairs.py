"""Inputs and their labels, from the forms in which PyTorch programs hold them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

from certens.errors import InputError

Pair = tuple[Any, Any]  # an input and its label, as the user's code gives them

_INPUT_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x", "data", "features")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_HOW = "Give (inputs, labels) as two tensors, or a data set or DataLoader of such pairs."


@dataclass(frozen=True)
class Indexed:
    """Pairs that can be read in any order."""

    count: int
    read: Callable[[int], Pair]


def pairs(data: Any, longest: int, unpack: Callable[[Any], Pair] | None = None) -> Indexed | Iterator[Pair]:
    """The pairs in two tensors, a data set, a `DataLoader`, or an iterable of pairs or batches.

    What has no indices is a stream, of at most `longest` pairs. A loader gives those that its sampler covers
    on any rank, in the data set's order, and neither its generator nor its workers are touched.
    `unpack` takes the place of `fields` for data with indices.
    """
    unpack = unpack or fields
    if isinstance(data, Tensor | np.ndarray | str) or not (_has_indices(data) or isinstance(data, Iterable)):
        raise InputError(f"Inputs and their labels are needed, not a {type(data).__name__}. {_HOW}")
    if found := two_columns(data):
        inputs, labels = found
        return Indexed(len(inputs), lambda index: (inputs[index], labels[index]))
    if isinstance(data, DataLoader):
        return _of_loader(data, longest, unpack)
    if _has_indices(data) and not (isinstance(data, list | tuple) and data and _is_batch(data[0])):
        return Indexed(len(data), lambda index: unpack(data[index]))
    return _stream(data, longest)


def two_columns(data: Any) -> Pair | None:
    """The inputs and as many labels, if the data is those two."""
    if not _is_two_columns(data):
        return None
    inputs, labels = fields(data)
    if np.ndim(labels) == 0 or len(labels) != len(inputs):
        raise InputError(f"Give {len(inputs)} integer labels, one an input, not {np.size(labels)}.")
    return inputs, labels


def columns(data: Any) -> Pair:
    """All the inputs and all the labels, of data that is in memory."""
    if isinstance(data, TensorDataset):
        data = data.tensors
    if _is_two_columns(data):
        return fields(data)
    inputs, labels = zip(*map(fields, data), strict=True)
    return inputs, labels


def fields(item: Any) -> Pair:
    """The input and the label of one item or batch."""
    if isinstance(item, Mapping):
        keys = [next((key for key in known if key in item), None) for known in (_INPUT_KEYS, _LABEL_KEYS)]
        if None not in keys:
            return item[keys[0]], item[keys[1]]
    elif isinstance(item, list | tuple) and len(item) >= 2:
        return item[0], item[1]
    raise InputError(f"Cannot find an input and its label in the data. {_HOW}")


def plain_label(label: Any) -> Any:
    """A copy as an array, without the dimension that a column of labels leaves."""
    return np.array(label.tolist() if isinstance(label, Tensor) else label).squeeze()


def _of_loader(
    loader: DataLoader[Any], longest: int, unpack: Callable[[Any], Pair]
) -> Indexed | Iterator[Pair]:
    dataset = loader.dataset
    options: dict[str, Any] = {"collate_fn": loader.collate_fn, "generator": torch.Generator()}
    if isinstance(dataset, IterableDataset):
        return _stream(DataLoader(dataset, loader.batch_size, **options), longest)
    if loader.batch_sampler is None:  # it is the data set or the sampler that makes the batches
        visited = _visited(loader.sampler, dataset, longest, batched=False)
        if visited and isinstance(visited[0], list | tuple):
            in_order = [[index] for index in sorted({int(index) for batch in visited for index in batch})]
        else:
            in_order = sorted(set(visited))
        return _stream(DataLoader(dataset, None, sampler=in_order, **options), longest)
    indices = sorted(set(_visited(loader.batch_sampler, dataset, longest, batched=True)))

    def read(position: int) -> Pair:
        (batch,) = DataLoader(dataset, sampler=[indices[position]], **options)
        inputs, labels = unpack(batch)
        return inputs[0], None if labels is None else labels[0]

    return Indexed(len(indices), read)


def _visited(sampler: Any, dataset: Any, longest: int, *, batched: bool) -> Sequence[Any]:
    """The indices that the sampler of any rank may give. It is often what holds the validation split."""
    inner = getattr(sampler, "sampler", None) if batched else sampler
    if isinstance(inner, DistributedSampler):
        return range(len(dataset))
    if batched and type(sampler) is BatchSampler:  # its short last batch may be dropped
        return _visited(inner, dataset, longest, batched=False)
    own = copy.deepcopy(sampler, {id(dataset): dataset})
    indices = (index for batch in own for index in batch) if batched else own
    found = islice(indices, max(len(dataset), longest))  # a sampler may never end
    return [index.tolist() if isinstance(index, Tensor) else index for index in found]


def _stream(items: Iterable[Any], longest: int) -> Iterator[Pair]:
    rows = (zip(*fields(item), strict=True) if _is_batch(item) else [fields(item)] for item in items)
    return islice((pair for each in rows for pair in each), longest)


def _has_indices(data: Any) -> bool:
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset)


def _is_two_columns(data: Any) -> bool:
    if isinstance(data, Mapping):
        return True
    return isinstance(data, Sequence) and len(data) > 0 and hasattr(data[0], "shape")


def _is_batch(item: Any) -> bool:
    inputs, labels = fields(item)
    return np.ndim(labels) > 0 and np.ndim(inputs) > 1 and len(labels) == len(inputs)
