"""The global random generators of torch, NumPy and Python, from which a model may draw."""

# ruff: noqa: NPY002 (NumPy's legacy generator is the one that is global)

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def own_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators, and put their state back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    generators = _torch_generators(device)
    states = [generator.get_state() for generator in generators]
    try:
        seed_globally(device, seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def seed_globally(device: torch.device, seed: int) -> None:
    """Only where the state is put back afterwards. Unlike `torch.manual_seed`, it skips other GPUs."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators(device):
        generator.manual_seed(seed % 2**64)


def state(device: torch.device) -> tuple[object, ...]:
    """A value that any draw changes. Its first item is Python's part."""
    numpy: Any = np.random.get_state()
    torchs = [generator.get_state().numpy().tobytes() for generator in _torch_generators(device)]
    return random.getstate(), numpy[1].tobytes(), *numpy[2:], *torchs


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


class RowDraws(TorchDispatchMode):
    """Sees whether every draw inside it is torch's, with a row for each sample of the batch.

    With `spared`, the other rows all get the `extreme` of the draws. That sample's scores must not care.
    """

    def __init__(
        self,
        device: torch.device,
        rows: int,
        spared: int | None = None,
        extreme: Callable[[Tensor, int], Tensor] = torch.amin,
    ) -> None:
        super().__init__()
        self._device, self._rows, self._spared, self._extreme = device, rows, spared, extreme
        self._state = state(device)
        self._by_rows = True

    @property
    def by_rows(self) -> bool:
        return self._by_rows and state(self._device) == self._state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before = state(self._device)
        result = func(*args, **(kwargs or {}))
        if before != self._state:  # something else has drawn since torch last did
            self._by_rows = False
        self._state = state(self._device)
        if self._state != before:  # attention has the tag even with its dropout off
            for drawn in result if isinstance(result, tuple) else [result]:  # a GPU's dropout gives two
                if not (isinstance(drawn, Tensor) and drawn.ndim and len(drawn) == self._rows):
                    self._by_rows = False
                elif self._spared is not None:
                    drawn[[row for row in range(self._rows) if row != self._spared]] = self._extreme(drawn, 0)
        return result
