"""Running a caller's model so that nothing of theirs has changed afterwards."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from certens.engine.randomness import own_randomness
from certens.engine.snapshot import Snapshot


@contextmanager
def isolated(models: Sequence[nn.Module], snapshot: Snapshot, device: torch.device) -> Iterator[None]:
    """Evaluation mode, no gradients, no autocast and true float32, with all put back on the way out."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # what an engine keeps must be writable later
        stack.enter_context(torch.no_grad())
        stack.callback(snapshot.restore)
        stack.enter_context(_true_float32())
        gpus = {tensor.device for tensor in snapshot.tensors if tensor.is_cuda}
        for place in {device, torch.device("cpu"), *gpus}:
            stack.enter_context(own_randomness(place, 0))
            stack.enter_context(torch.autocast(place.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(_temporarily(torch.backends.cudnn, "benchmark", True))
        if "torch._dynamo" in sys.modules:  # a compiled model would compile again for each of our batches
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_gradients_aside(snapshot.tensors))
        for model in models:
            with suppress(NotImplementedError):  # an exported program's mode is fixed
                model.eval()
        for layer in snapshot.layers:
            if isinstance(layer, nn.parallel.DistributedDataParallel):
                layer.require_forward_param_sync = False  # its next call would wait for the other ranks
        yield


@contextmanager
def _gradients_aside(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A model that purifies its input may call `backward`, which would add to a training's gradients."""
    gradients = [(weight, weight.grad) for weight in tensors if weight.is_leaf]
    try:
        for weight, _ in gradients:
            weight.grad = None
        yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient


@contextmanager
def _true_float32() -> Iterator[None]:
    """No TF32 or bfloat16 behind float32's name.

    Torch has an old and a new set of flags for this, and reading an old one raises while they disagree. Its
    own code reads both, so we set the old ones, which carry over, and then whatever is left of the new.
    """
    backends: Any = torch.backends
    libraries = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    libraries += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before = [library.fp32_precision for library in libraries]
    try:
        with ExitStack() as stack:
            with suppress(RuntimeError):
                stack.enter_context(_temporarily(backends.cudnn, "allow_tf32", False))
            with suppress(RuntimeError):
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            for library in libraries:
                if library.fp32_precision not in ("ieee", "none"):
                    library.fp32_precision = "ieee"
            yield
    finally:
        for library, precision in zip(libraries, before, strict=True):
            for value in ("none", precision):  # it may have had its value from the global flag
                if library.fp32_precision != precision:
                    library.fp32_precision = value


def _temporarily(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    undo = ExitStack()
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
    return undo
