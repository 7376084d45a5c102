"""Faster forms of a member and of the whole step. None is trusted before it agrees with the plain model."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certens.sampling import folding, quantising
from certens.sampling.probe import agrees
from certens.sampling.votes import Member

Call = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_log = logging.getLogger(__name__)


def forms_for(device: torch.device, dtype: torch.dtype, *, fuse: bool = True) -> tuple[str, ...]:
    """The forms that need no compiler, fastest first."""
    if dtype == torch.int8:
        return ("quantised",)
    fuse &= device.type == "cuda" or dtype == torch.float32
    return (*["fused"] * fuse, "folded", "channels last", "plain" if dtype == torch.float32 else "autocast")


@dataclass(frozen=True)
class Original:
    """A member as it was given, and its scores on a probe batch with noise of this σ."""

    network: nn.Module
    probe: Tensor
    scores: Tensor
    sigma: float

    def first_that_agrees(self, forms: Sequence[str], dtype: torch.dtype) -> tuple[str, Member] | None:
        convolves = self.probe.ndim == 4 and any(isinstance(m, nn.Conv2d) for m in self.network.modules())
        for form in forms:
            if form == "plain":  # it may have noise of its own
                return form, Member(self.network)
            if convolves or form == "autocast":
                with attempt(form):
                    member = self._in_form(form, dtype)
                    if agrees(member(self.probe), self.scores, dtype):
                        return form, member
        return None

    def _in_form(self, form: str, dtype: torch.dtype) -> Member:
        dtype = dtype if dtype.is_floating_point else torch.float32
        if form in ("autocast", "channels last"):
            return Member(self.network, dtype, channels_last=form != "autocast")
        traced = folding.fold(self.network, dtype)
        if form != "folded":
            traced = folding.fuse(traced, self.probe, dtype)
        if form == "quantised":
            traced = quantising.quantise(
                traced, quantising.made_up_pictures(self.probe.shape[1:], self.sigma)
            )
        if form == "triton":
            from certens.sampling import stages  # torch brings Triton along only on Linux

            return stages.as_member(traced, dtype)
        return Member(traced, dtype, channels_last=True)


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
