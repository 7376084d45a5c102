"""The processes that torchrun starts, each with a device of its own."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
from torch import distributed

from certens.certification.ranks import Ranks
from certens.engine.devices import choose_device
from certens.errors import InputError, first_line


@contextmanager
def joined(asked_device: str | None) -> Iterator[tuple[Ranks, torch.device]]:
    """This process among those of the training. Without torchrun it is alone."""
    device = choose_device(asked_device, [])
    # A cluster may set RANK and WORLD_SIZE for its own ends.
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(), device
        return
    on_gpu = device.type == "cuda"
    if on_gpu:
        device = _own_gpu(asked_device, int(os.environ["LOCAL_RANK"]))
    _let_the_group_end()
    with torch.cuda.device(device.index if on_gpu else -1):
        try:
            distributed.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
        except (ValueError, distributed.DistError) as error:
            raise InputError(
                f"The processes cannot meet: {first_line(error)}\n"
                "Start them with torchrun, or unset LOCAL_RANK to train in one."
            ) from None
        try:
            yield Ranks.of(None, device), device
        finally:
            distributed.destroy_process_group()


def _let_the_group_end() -> None:
    """A group's threads live until its last reference goes, and can abort a Python that is shutting down.

    Torch's module would keep the group in its default arguments if it were imported later, as it is by an
    optimiser. A DDP wrapper keeps it in a cycle.
    """
    import_module("torch.distributed.nn")
    atexit.register(gc.collect)


def _own_gpu(asked: str | None, local_rank: int) -> torch.device:
    if asked not in (None, "cuda"):
        raise InputError(f"Every process would use {asked}. Give --device cuda, and each takes its own GPU.")
    if local_rank >= (count := torch.cuda.device_count()):
        raise InputError(f"Each process needs a GPU, and torch sees {count}. Start that many on a machine.")
    return torch.device("cuda", local_rank)
