"""Running a caller's model so that nothing of theirs has changed afterwards."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def isolated(models: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Evaluation mode, no gradients, no autocast and true float32, with all put back on the way out."""
    with ExitStack() as stack:
        # We run copies, but a copy's closures still point at the original's layers.
        for module in {
            module for model in models for module in model.modules() if hasattr(module, "training")
        }:
            stack.enter_context(_set(module, "training", False))
        stack.enter_context(own_randomness(device, 0))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_true_float32())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(_set(torch.backends.cudnn, "benchmark", True))
        yield


@contextmanager
def own_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators, for models that draw from them, and put their state back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        seed_globally(device, seed)
        yield


def seed_globally(device: torch.device, seed: int) -> None:
    """Only where the state is put back afterwards. Unlike `torch.manual_seed`, it skips other GPUs."""
    torch.default_generator.manual_seed(seed % 2**64)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed % 2**64)


def private_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """The model as it is now, in float32 on the device, with no wrapper for compiling or parallelism."""
    model = unwrapped(model)
    # Weight normalisation leaves tensors with a history on its layers, which deepcopy refuses.
    loose = [
        value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)
    ]
    try:
        own = copy.deepcopy(model, {id(value): value.detach().clone() for value in loose})
    except Exception:  # it holds a lock, an open file or the like
        return _Borrowed(model, device)
    for parent in list(own.modules()):
        for name, child in parent.named_children():
            if unwrapped(child) is not child:
                setattr(parent, name, unwrapped(child))
    with suppress(NotImplementedError):  # an exported program's mode is fixed
        own.eval()
    return own.to(device).float()


class _Borrowed(nn.Module):
    """The caller's own module, run on copies of its parameters and buffers."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        state = {
            name: value.detach().to(device, torch.float32 if value.is_floating_point() else None, copy=True)
            for name, value in (*model.named_parameters(), *model.named_buffers())
        }
        self.call = lambda batch: torch.func.functional_call(model, state, (batch,))

    def forward(self, batch: Tensor) -> Tensor:
        return self.call(batch)


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod") if isinstance(model._modules, dict) else None
    return model if compiled is None else unwrapped(compiled)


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
                stack.enter_context(_set(backends.cudnn, "allow_tf32", False))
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


def _set(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    undo = ExitStack()
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
    return undo
