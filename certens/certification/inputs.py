"""Checking what a caller hands over, before any long work."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from certens.certification.units import check_values, units_warning
from certens.console import note
from certens.data import to_float
from certens.engine.copies import unwrapped
from certens.errors import InputError
from certens.maths.arrays import Integers
from certens.models import Classifier

Models = nn.Module | Sequence[nn.Module]


def as_members(models: Models) -> list[nn.Module]:
    """A `ModuleList` is a list of members, unless it has been made into a model."""
    listed = isinstance(models, nn.ModuleList) and models.forward.__name__ == nn.Module.forward.__name__
    given: Any = models
    members = list(given) if listed or isinstance(models, Sequence) else [given]
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise InputError(
            "Give an nn.Module or a list of them. For a checkpoint, use certens.load_model(path)."
        )
    return members


def as_batch(inputs: Any, members: Sequence[nn.Module], *, warn: bool = True) -> Tensor:
    """A checked batch. Bytes stay bytes until they are used; loaded models' images get channels first."""
    batch = inputs.detach() if isinstance(inputs, Tensor) else to_float(inputs)
    if batch.ndim < 2 or not batch.numel():
        raise InputError(
            f"The inputs must be a batch of one or more, but have the shape {tuple(batch.shape)}."
        )
    if has_channels_last(batch.shape, members):
        batch = batch.permute(0, 3, 1, 2)
    rows = max(2**22 // batch[0].numel(), 1)
    for start in range(0, len(batch), rows):
        check_values(to_float(batch[start : start + rows]), range(start, start + rows), members)
    if warn and (warning := units_warning(batch[:rows], members)):
        note(warning)
    return batch


def has_channels_last(shape: Sequence[int], members: Sequence[nn.Module]) -> bool:
    """Whether a batch of this shape is of colour images that must be permuted for the loaded models."""
    loaded = map(unwrapped, members)
    channels = {len(member.normalization.mean) if isinstance(member, Classifier) else 0 for member in loaded}
    return channels == {3} and len(shape) == 4 and shape[1] != 3 and shape[3] == 3


def as_labels(labels: Any, count: int) -> Integers:
    found = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if found.shape != (count,) or found.dtype.kind not in "iu":
        raise InputError(f"Give {count} integer labels, one an input, not {found.dtype} {found.shape}.")
    return found.astype(np.int64)


def reader(batch: Tensor) -> Callable[[Sequence[int]], Iterator[Tensor]]:
    return lambda indices: (to_float(batch[index]) for index in indices)
