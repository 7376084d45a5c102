"""From a caller's models and data to what a job reads, as `runs.loading` does from the names of files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certens.certification.inputs import as_batch, as_labels, has_channels_last
from certens.certification.units import check_values, units_warning
from certens.console import note
from certens.data import Dataset
from certens.data.arrays import class_numbers
from certens.data.given import NAME, BatchDataset, PairDataset, is_batch
from certens.data.pairs import plain_label, two_columns
from certens.errors import InputError
from certens.runs.loading import Loaded, first_examples


@dataclass(frozen=True)
class Given:
    loaded: Loaded
    has_labels: bool
    last_shape: tuple[int, ...] | None  # an input's shape as it was given, if its channels were last


def receive(members: list[nn.Module], inputs: Any, labels: Any, skip: int, limit: int | None) -> Given:
    """Only a bare batch is checked whole. Of other data, no more than the first few inputs are read."""
    bare = is_batch(inputs)
    if labels is not None and not bare:
        raise InputError("labels= goes with a tensor of inputs. This data must bring its own labels.")
    dataset: Dataset
    if bare:
        dataset, has_labels, permuted = _of_batch(members, inputs, labels)
    elif isinstance(inputs, Dataset):
        dataset, has_labels, permuted = inputs, True, False
    elif (columns := two_columns(inputs)) and isinstance(columns[0], Tensor | np.ndarray):
        dataset, has_labels, permuted = _of_columns(members, *columns)
    else:
        dataset, has_labels, permuted = _of_pairs(members, inputs, limit and skip * limit)
    examples = first_examples(dataset)
    if not bare:
        check_values(examples, range(len(examples)), members)
        if warning := units_warning(examples, members):
            note(warning)
    loaded = Loaded(members, dataset, range(0, len(dataset), skip)[:limit], examples)
    return Given(loaded, has_labels, (*dataset.shape[1:], dataset.shape[0]) if permuted else None)


def _of_batch(members: Sequence[nn.Module], inputs: Any, labels: Any) -> tuple[Dataset, bool, bool]:
    batch = as_batch(inputs, members)
    numbers = None if labels is None else class_numbers(NAME, as_labels(labels, len(batch)), len(batch))
    return BatchDataset(batch, numbers), labels is not None, has_channels_last(np.shape(inputs), members)


def _of_columns(members: Sequence[nn.Module], inputs: Any, labels: Any) -> tuple[Dataset, bool, bool]:
    if inputs.ndim < 2 or 0 in inputs.shape:
        raise InputError(
            f"The inputs must be a batch of one or more, but have the shape {tuple(inputs.shape)}."
        )
    numbers = class_numbers(NAME, np.atleast_1d(plain_label(labels)), len(inputs))
    permuted = has_channels_last(inputs.shape, members)
    if isinstance(inputs, Tensor):
        inputs = torch.movedim(inputs.detach(), -1, 1) if permuted else inputs.detach()
    elif permuted:
        inputs = np.moveaxis(inputs, -1, 1)
    return BatchDataset(inputs, numbers), True, permuted


def _of_pairs(members: Sequence[nn.Module], data: Any, most: int | None) -> tuple[Dataset, bool, bool]:
    dataset = PairDataset(data, most)
    if has_channels_last((1, *dataset.shape), members):
        dataset.put_channels_first()
    first_examples(dataset)  # so that these are read twice, and a random transform shows before any work
    return dataset, dataset.has_labels, dataset.channels_last
