"""What some models hold, so that it can be put back after they ran, and a change can be noticed."""

import operator
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from certens.engine.devices import tensors_of
from certens.errors import InputError

CONTAINERS = (dict, list, set, deque)


class Snapshot:
    """The attributes of every layer, the dicts, lists and sets among them, and the values of their tensors.

    `others` count by identity alone: they may be a trainer or a logger, which are not ours to rewind.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.layers = [layer for model in models for layer in model.modules()]
        self.tensors = [tensor for model in models for tensor in tensors_of(model)]
        # A scripted layer keeps its mode and its tensors outside its Python attributes.
        self._modes = [(layer, layer.training) for layer in self.layers if hasattr(layer, "training")]
        waiting: list[Any] = [*self.layers, *self.tensors]
        self._containers: list[tuple[Any, list[Any]]] = []
        self._values: list[_Values] = []
        self.others: list[Any] = []
        self.known: set[int] = set()  # the ids of all but those
        while waiting:
            value = waiting.pop()
            if id(value) not in self.known:
                self.known.add(id(value))
                waiting += self._note(value)
        self.known -= set(map(id, self.others))

    def is_current(self) -> bool:
        return (
            all(layer.training == mode for layer, mode in self._modes)
            and all(holds(container, items) for container, items in self._containers)
            and all(each.is_current() for each in self._values)
        )

    def restore(self) -> None:
        for layer, mode in self._modes:
            if layer.training != mode:
                layer.training = mode
        for container, items in self._containers:
            if not holds(container, items):
                _refill(container, items)
        for each in self._values:
            each.restore()

    def _note(self, value: Any) -> Sequence[Any]:
        """Remember one value, and return those that it holds."""
        if isinstance(value, nn.Module):
            return [vars(value), type(value)]
        if isinstance(value, tuple):
            return value
        if isinstance(value, CONTAINERS):
            items = items_of(value)
            self._containers.append((value, items))
            return items
        if nn.parameter.is_lazy(value):
            raise InputError("A model has a lazy layer with no weights yet. Load its weights first.")
        if is_dense(value):
            self._values.append(_Values(value))
        else:
            self.others.append(value)
        return ()


class _Values:
    """One tensor's memory, and a copy of it. A change through `.data` leaves no other trace."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._memory, self._copy = tensor, tensor.data, tensor.data.clone()

    def is_current(self) -> bool:
        return self._tensor.is_set_to(self._memory) and torch.equal(self._memory, self._copy)

    def restore(self) -> None:
        if not self._tensor.is_set_to(self._memory):
            self._tensor.data = self._memory
        if not torch.equal(self._memory, self._copy) and not self._memory.is_inference():
            self._memory.copy_(self._copy)


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor, with values to copy and compare."""
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return plain and not (value.is_meta or value.is_quantized or value.is_nested)


def items_of(container: Any) -> list[Any]:
    """Of a dict, its keys and then its values."""
    return list(chain(container, container.values()) if isinstance(container, dict) else container)


def holds(container: Any, items: list[Any]) -> bool:
    if not container:
        return not items
    now = items_of(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
