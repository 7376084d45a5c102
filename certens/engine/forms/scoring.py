"""What every form ends in: a network that gets its own copy of a batch, at the job's precision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from certens.models import as_scores

Call = Callable[[Tensor], Tensor]  # a batch, which stays as it is, to (batch, classes) scores

HALVES = (torch.float16, torch.bfloat16)


def storage_dtype(precision: torch.dtype) -> torch.dtype:
    """The type of a form's inputs and scores, and of the weights that it does not rewrite."""
    return torch.float64 if precision == torch.float64 else torch.float32


@dataclass(frozen=True)
class Scoring:
    network: Callable[[Tensor], Any]
    precision: torch.dtype
    classes: int
    layout: torch.memory_format = torch.contiguous_format
    only_reads: bool = False  # the network is known to leave its input alone, so it needs no copy

    def __call__(self, batch: Tensor) -> Tensor:
        dtype = storage_dtype(self.precision)
        own = batch.to(dtype) if self.only_reads else batch.to(dtype, memory_format=self.layout, copy=True)
        if self.precision not in HALVES:
            return as_scores(self.network(own)).to(dtype, copy=True)
        with torch.autocast(own.device.type, self.precision, cache_enabled=False), _ExactHead(self.classes):
            return as_scores(self.network(own)).to(dtype, copy=True)


class _ExactHead(TorchFunctionMode):
    """Keeps the linear layer that gives the scores in float32, so that half precision makes no ties."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.outputs = (1, classes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and len(args[1]) in self.outputs:
            with torch.autocast(args[0].device.type, enabled=False):
                exact: Any = [None if each is None else each.float() for each in args]
                return func(*exact, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
