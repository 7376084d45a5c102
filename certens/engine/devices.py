"""Where a job runs, and how large a batch suits that device."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from certens.errors import InputError

LARGEST_BATCH = 2**14


def choose_device(asked: str | torch.device | None, models: Sequence[nn.Module]) -> torch.device:
    """The device asked for; else the GPU that a model is on; else any GPU; else the CPU."""
    if asked is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        asked = gpu_of(models) or "cuda"
    kind, _, number = str(asked).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdigit():
        raise InputError(f"Unknown device {asked!r}. Use cpu, cuda or cuda:N.")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {asked}: torch sees {torch.cuda.device_count()} GPUs. Use cpu.")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def gpu_of(models: Sequence[nn.Module]) -> torch.device | None:
    return next((tensor.device for model in models for tensor in tensors_of(model) if tensor.is_cuda), None)


def tensors_of(model: nn.Module) -> Iterable[Tensor]:
    return chain(model.parameters(), model.buffers())


def batch_range(device: torch.device, activation: int, parameters: int, members: int) -> tuple[int, int]:
    """The batch that a race starts from, and the largest that it may try.

    `activation` is the bytes of one sample's largest tensor, and `parameters` the bytes of a model's weights.
    """
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # A layer holds about eight such tensors with its workspace, and each member's graph keeps a few.
        most = free / 2 / (6 + 2 * members)
        usual = min(2**29, most)
    else:
        # 2 MiB of activations for each thread stay in the cache, unless the weights need a batch to repay
        # their own trip from memory. Past 30 MB, glibc would fault each tensor in afresh.
        usual = max(2**21 * torch.get_num_threads(), min(parameters, 30e6))
        most = max(usual, 30e6)
    first, largest = (min(power_of_two(size / activation), LARGEST_BATCH) for size in (usual, most))
    return first, largest


def power_of_two(limit: float) -> int:
    """The largest one that is at most `limit`, or 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)


def keep_freed_memory() -> None:
    """glibc hands large blocks back, and faults them in again at the next layer, until a larger is freed."""
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def is_out_of_memory(error: BaseException) -> bool:
    """cuDNN reports a workspace that does not fit as the lack of an engine."""
    no_workspace = isinstance(error, RuntimeError) and "unable to find an engine" in str(error)
    return no_workspace or isinstance(error, torch.OutOfMemoryError)
