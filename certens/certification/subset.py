"""A fixed random subset of labelled data, read without disturbing the training that shares it."""

import heapq
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from certens.certification.inputs import as_labels
from certens.data import to_float
from certens.data.pairs import Indexed, Pair, pairs, plain_label
from certens.engine.randomness import own_randomness
from certens.errors import InputError
from certens.maths.arrays import Integers

T = TypeVar("T")

_LONGEST_STREAM = 50_000  # inputs, as many as ImageNet's validation set: a stream may never end


def subset(data: Any, size: int, seed: int, device: torch.device) -> tuple[Tensor, Integers]:
    """Up to `size` inputs, as a float batch on the CPU, and their labels. Each is as likely as any other.

    The choice depends on the seed and the data, and not on a loader's batches, shuffling or rank.
    """
    generator = np.random.default_rng(seed)

    def choose(population: Iterable[T]) -> list[T]:
        return heapq.nsmallest(size, population, key=lambda _: generator.random())

    with own_randomness(device, seed), torch.no_grad():
        found = pairs(data, _LONGEST_STREAM)
        if isinstance(found, Indexed):
            chosen = [_owned(found.read(index)) for index in choose(range(found.count))]
        else:
            chosen = choose(map(_owned, found))
    if not chosen:
        raise InputError("The validation data is empty. Give at least one labelled input.")
    if len({x.shape for x, _ in chosen}) > 1:
        raise InputError("The validation inputs differ in shape. Resize or crop them to one.")
    labels = as_labels([label for _, label in chosen], len(chosen))
    return torch.stack([x for x, _ in chosen]), labels


def _owned(pair: Pair) -> tuple[Tensor, Any]:
    """Copies, which neither keep their batch alive nor change with it."""
    x, label = pair
    if not isinstance(x, Tensor | np.ndarray):
        raise InputError(
            f"A validation input is a {type(x).__name__}, not a tensor. Give the data set a transform."
        )
    return to_float(x).to("cpu", copy=True), plain_label(label)
