"""Faster forms of the whole step. The engine trusts none before it agrees with the plain models."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

Call = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_log = logging.getLogger(__name__)


def compiled(step: nn.Module, noisy: Tensor, draws: Tensor) -> Call:
    """The step as one compiled graph, for batches of this size."""
    from torch._inductor import config

    call = torch.compile(step, fullgraph=True, dynamic=False)
    with config.patch(freezing=True):  # the weights are our own copy, and never change
        call(noisy, draws)
    return call


def captured(step: Call, noisy: Tensor, draws: Tensor) -> Call:
    """The step as one CUDA graph. It always reads these two tensors, and overwrites its last result."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(noisy, draws)
        # A capture that fails can leave the device unusable, so find a step that waits beforehand.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(noisy, draws)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a data loader may be pinning memory
        result = step(noisy, draws)

    def replay(noisy: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        graph.replay()
        return result

    replay.step = step  # type: ignore[attr-defined]  # the graph holds only the addresses of its weights
    return replay


@contextmanager
def attempt(name: str) -> Iterator[None]:
    """A fast path may fail in any way on a model that we have never seen. The job then goes on without it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _log.debug("The fast path %r is not possible: %s", name, error)
