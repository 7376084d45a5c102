"""What a model's code can read from outside its layers. A copy or a trace keeps the values that it met."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certens.engine.snapshot import CONTAINERS, holds, is_dense, items_of

_LIBRARIES = {"torch", "torchvision", "numpy", "scipy", "certens", *sys.stdlib_module_names} - {"__main__"}
_MOST_OBJECTS = 20_000
_MOST_BYTES = 2**28


class Surroundings:
    """Objects, arrays, class attributes, closures and globals that can be reached from `roots`.

    They are only read. If there are too many to watch, as in a whole trainer, they count as changed.
    """

    def __init__(self, roots: Iterable[Any], known: set[int]) -> None:
        """`known` are the ids of what is watched already."""
        self._checks: list[Callable[[], bool]] = []
        self._bytes = 0
        waiting = list(roots)
        seen = dict.fromkeys(known)
        while waiting and len(seen) < len(known) + _MOST_OBJECTS:
            value = waiting.pop()
            if id(value) not in seen:
                seen[id(value)] = value  # which keeps its id from being used again
                waiting += self._watch(value)
        self._is_whole = not waiting and self._bytes <= _MOST_BYTES

    def is_current(self) -> bool:
        return self._is_whole and all(check() for check in self._checks)

    def _watch(self, value: Any) -> Iterable[Any]:
        """Remember one value, and return those that it leads to."""
        if isinstance(value, Tensor | np.ndarray):
            self._watch_numbers(value)
            return ()
        if isinstance(value, tuple):
            return value
        if isinstance(value, CONTAINERS):
            return self._watch_items(lambda: value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property | staticmethod | classmethod):
            return [getattr(value, "fget", None), getattr(value, "__func__", None)]
        if isinstance(value, FunctionType):
            return self._watch_items(partial(_read_by, value))
        if isinstance(value, type):
            own = [kind for kind in value.__mro__ if not _is_library(kind.__module__)]
            return self._watch_items(lambda: [item for kind in own for item in vars(kind).values()])
        if isinstance(value, ModuleType) or not hasattr(value, "__dict__") or _is_machinery(value):
            return ()
        return vars(value), type(value)

    def _watch_items(self, read: Callable[[], Any]) -> list[Any]:
        items = items_of(read())
        self._checks.append(lambda: holds(read(), items))
        return items

    def _watch_numbers(self, value: Tensor | np.ndarray) -> None:
        if isinstance(value, Tensor) and not is_dense(value):
            return
        self._bytes += value.nbytes
        if self._bytes > _MOST_BYTES:
            return
        if isinstance(value, Tensor):
            self._checks.append(partial(torch.equal, value, value.detach().clone()))
        else:
            self._checks.append(partial(np.array_equal, value, value.copy()))


def _read_by(function: FunctionType) -> list[Any]:
    """Its closure, its defaults and the globals that it names, in the user's other modules too."""
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            found.append(None)
    if _is_library(function.__globals__.get("__name__", "")):
        return found
    for name in _globals_of(function.__code__):
        value = function.__globals__.get(name)
        found.append(value)
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            found += [vars(value).get(attribute) for attribute in function.__code__.co_names]
    return found


@lru_cache(4096)
def _globals_of(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_named(code)))


def _named(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named(constant)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_machinery(value: Any) -> bool:
    """A logger leads to every other, and a compiler's objects to the whole of torch."""
    return type(value).__module__.startswith(("logging", "threading", "torch._", "torch.distributed"))
