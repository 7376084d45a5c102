"""A call as one CUDA graph, which the host launches in microseconds."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from certens.console import note
from certens.errors import first_line


class Captured:
    """For batches of `example`'s size, which it keeps as its own buffer."""

    def __init__(self, call: Callable[[Tensor], Tensor], example: Tensor) -> None:
        self._call = call  # the graph holds only the addresses of its weights
        self._input = example
        self._graph = torch.cuda.CUDAGraph()
        stream, current = _stream(example.device), torch.cuda.current_stream()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):  # which is left even if the capture's own exit raises
                call(example)
                if _waits(call, example):  # found beforehand, as a failed capture is hard to recover from
                    raise ValueError("the model waits for the GPU")
                self._output = self._capture(stream)
        finally:
            current.wait_stream(stream)

    def __call__(self, batch: Tensor) -> Tensor:
        self._input.copy_(batch)
        self._graph.replay()
        return self._output.clone()

    def _capture(self, stream: torch.cuda.Stream) -> Tensor:
        try:
            # Errors are for this thread alone, as a data loader may be pinning memory in another.
            with (
                _spare_generator(self._input.device),
                torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
            ):
                return self._call(self._input)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            note(f'A CUDA graph could not be captured: {first_line(error)}\nform="plain" tries no capture.')
            raise


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own stream for captures is on the first GPU, and each new one keeps a workspace for good."""
    return torch.cuda.Stream(device)


def _waits(call: Callable[[Tensor], Tensor], batch: Tensor) -> bool:
    """The mode holds for the whole process, so it must only warn: an error could hit another thread."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as raised:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call(batch)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in raised)


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture that fails leaves the generator's state unusable, so it gets a copy."""
    generator = torch.cuda.default_generators[device.index]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)
