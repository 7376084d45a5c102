"""What a probe batch tells of a model: whether it can be certified at all, and how large it is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from certens.errors import InputError
from certens.sampling.isolation import own_randomness
from certens.sampling.votes import Member

# How far scores may stray from the plain float32 model's, as a share of the largest.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.15, torch.int8: 0.25}


@dataclass(frozen=True)
class Profile:
    scores: Tensor  # of the plain model on the probe batch
    largest_activation: int  # numbers, for one sample
    parameters: int


def examine(name: str, network: nn.Module, batch: Tensor) -> Profile:
    """Run the plain model, and refuse it unless its votes on different samples are independent."""
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            raise _mixes(name, "it has a batch norm without running statistics")

    def run(rows: Tensor, seed: int = 0) -> Tensor:
        with own_randomness(batch.device, seed):
            return Member(network)(rows)

    try:
        with _Largest(len(batch)) as largest:
            scores = run(batch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} fails on inputs of shape {tuple(batch.shape[1:])}: {reason}") from error
    if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != len(batch) or scores.shape[1] < 2:
        got = (
            f"the shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        )
        raise InputError(
            f"{name} must return scores of shape (batch, classes), with two classes or more, but for a batch "
            f"of {len(batch)} it returns {got}. Wrap it in a module that does."
        )
    if not scores.isfinite().all():
        raise InputError(f"{name} gives scores that are not finite. Check its weights and its normalisation.")

    # A row keeps its place among its copies, so that a layer with noise of its own draws the same for it.
    # One row could be the very one that sets the batch's maximum, so we try two.
    for row in (0, -1):
        copies = batch[row].expand_as(batch)
        alone = run(copies)
        if not agrees(alone[row], scores[row]):
            raise _mixes(name, "a sample's scores change with the others in its batch")
    if agrees(alone, alone[0].expand_as(alone)) and not agrees(run(copies, seed=1), alone):
        raise _mixes(name, "it makes one random draw for a whole batch")
    return Profile(
        scores.float(), max(largest.numbers, batch[0].numel()), sum(map(torch.numel, network.parameters()))
    )


def agrees(scores: Tensor, plain: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """False for scores that are not finite."""
    scores, plain = scores.float(), plain.float()
    return scores.shape == plain.shape and bool(
        (scores - plain).abs().max() <= _TOLERANCE[dtype] * plain.abs().max()
    )


def _mixes(name: str, how: str) -> InputError:
    return InputError(
        f"{name} cannot be certified: {how}, so its votes are not independent. "
        "Make it treat each sample on its own."
    )


class _Largest(TorchFunctionMode):
    """Notes the largest tensor that grows with the batch."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.numbers = rows, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim and result.shape[0] % self.rows == 0:
            self.numbers = max(self.numbers, result.numel() // self.rows)
        return result
