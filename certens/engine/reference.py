"""The reference: the user's own module, called as it was given, on one sample at a time.

A batch, a copy, a trace and a captured graph are all forms of it, and are only ever compared with it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from certens.engine import randomness
from certens.engine.agreement import TOLERANCE, ScoreScale
from certens.engine.copies import Moved
from certens.engine.devices import is_out_of_memory, tensors_of
from certens.engine.probe import Probe
from certens.errors import InputError, first_line
from certens.models import Classifier, as_scores, check_scores

CHANGES = "its scores change from call to call, through a state or a random generator of its own"


class ModelRaised(InputError):
    """The model itself raised an error, which another type of input might avoid."""


@dataclass(frozen=True)
class Alone:
    """A batch to scores, by one call of the model for each sample."""

    model: Callable[[Tensor], Any]
    device: torch.device
    copies: int = 1  # two for a model whose `squeeze()` would drop a batch of one

    def __call__(self, batch: Tensor) -> Tensor:
        return torch.stack([self._scores(row) for row in batch.to(self.device)])

    def _scores(self, row: Tensor) -> Tensor:
        scores = as_scores(self.model(torch.stack([row] * self.copies)))
        if scores.ndim != 2 or len(scores) != self.copies or scores.shape[1] < 2:
            raise InputError(
                f"It must return scores of shape (batch, classes), but for a batch of {self.copies} it "
                f"returns the shape {tuple(scores.shape)}. Wrap it in a module that does."
            )
        return scores[0].clone() if scores.is_floating_point() else scores[0].float()


@dataclass(frozen=True)
class Reference:
    name: str
    model: nn.Module
    alone: Alone
    converted: bool  # its weights have another type than the inputs, and it runs only once they are cast
    scores: Tensor  # on the probe
    first: Tensor  # on its first row, with a fixed seed if it draws
    scale: ScoreScale
    tolerance: float  # of the coarsest number format that it computes in
    draws: bool  # from a global random generator

    @staticmethod
    def of(name: str, model: nn.Module, probe: Probe, home: torch.device) -> "Reference":
        """`home` is where the user keeps the inputs, and so where a model with no tensors is called."""
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
                raise dependent(name, "it has a batch norm without running statistics")
        device = next((tensor.device for tensor in tensors_of(model)), home)
        before = randomness.state(device)
        alone, converted, coarsest = _way_to_call(name, model, device, probe.rows[:1])
        warm = randomness.state(device)
        try:
            scores = alone(probe.rows).cpu()
        except Exception as error:
            raise _failure(name, probe.rows, error) from error
        if not scores.isfinite().all():
            raise InputError(f"{name} gives scores that are not finite. Check its weights and normalisation.")
        draws = randomness.state(device) != warm
        if not draws and warm[1:] != before[1:]:  # but for Python's, which a first import may move
            raise dependent(name, "it makes a random draw at its first call, and keeps that")
        if _may_be_a_probability(model, alone, probe.rows, scores):
            check_scores(alone, probe.rows[:2])
        first = _seeded(alone, probe) if draws else scores[:1]
        scale = ScoreScale.of(scores, probe.same_input)
        found = Reference(name, model, alone, converted, scores, first, scale, TOLERANCE[coarsest], draws)
        if not found.repeats(probe):
            raise dependent(name, CHANGES)
        return found

    def repeats(self, probe: Probe) -> bool:
        """Whether it still gives its first scores."""
        again = _seeded(self.alone, probe) if self.draws else self.alone(probe.rows[:1])
        return self.scale.error(again, self.first) <= self.tolerance


def _seeded(alone: Alone, probe: Probe) -> Tensor:
    with randomness.own_randomness(alone.device, 0):
        return alone(probe.rows[:1])


def dependent(name: str, how: str) -> InputError:
    return InputError(
        f"{name} cannot be certified: {how}, so its votes are not independent. "
        "Make it treat each sample on its own."
    )


def _way_to_call(
    name: str, model: nn.Module, device: torch.device, row: Tensor
) -> tuple[Alone, bool, torch.dtype]:
    """The first way that works, whether it casts the weights, and the coarsest type that it computes in."""
    differs = any(t.is_floating_point() and t.dtype != row.dtype for t in tensors_of(model))
    errors = []
    for converted in (False, True) if differs else (False,):
        call = Moved(model, None, row.dtype) if converted else model
        for copies in (1, 2):
            alone = Alone(call, device, copies)
            try:
                with _FloatTypes() as types:
                    alone(row)
            except Exception as error:
                errors.append(error)
            else:
                return alone, converted, max({row.dtype, *types.seen}, key=TOLERANCE.__getitem__)
    raise _failure(name, row, errors[-1]) from errors[-1]


def _may_be_a_probability(model: nn.Module, alone: Alone, rows: Tensor, scores: Tensor) -> bool:
    """Whether these scores may come from a single output that stays in [0, 1]."""
    if scores.shape[1] != 2 or scores[:, 0].any() or scores.min() < 0 or scores.max() > 1:
        return False
    output = alone.model(rows[[0] * alone.copies].to(alone.device))
    return isinstance(model, Classifier) or as_scores(output) is not output  # a Classifier has widened it


def _failure(name: str, batch: Tensor, error: Exception) -> InputError:
    if is_out_of_memory(error):
        return InputError(f"There is no memory left for {name} to take even one sample. Free some.")
    if isinstance(error, InputError):
        return InputError(f"{name}: {error}")
    return ModelRaised(f"{name} fails on inputs of shape {tuple(batch.shape[1:])}: {first_line(error)}")


class _FloatTypes(TorchFunctionMode):
    """Notes the floating-point types that are computed in."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point() and result.dtype in TOLERANCE:
            self.seen.add(result.dtype)
        return result
