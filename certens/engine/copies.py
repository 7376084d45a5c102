"""A model on another device or in another number format: as a copy, or as itself on borrowed tensors."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from certens.models.classifier import has_hooks


def private_copy(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy to rewrite. Its closures still point at the original, so only a check shows it is faithful."""
    model = unwrapped(model)
    # Weight normalisation leaves tensors with a history on its layers, which deepcopy refuses.
    loose = [
        value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)
    ]
    own = copy.deepcopy(model, {id(value): value.detach().clone() for value in loose})
    for parent in list(own.modules()):
        for name, child in parent.named_children():
            if unwrapped(child) is not child:
                setattr(parent, name, unwrapped(child))
    return own.to(device, dtype)


def unwrapped(model: nn.Module) -> nn.Module:
    """Without torch's own wrappers for compiling and parallelism, unless one was made to do something."""
    if has_hooks(model):
        return model
    if type(model) in (nn.DataParallel, nn.parallel.DistributedDataParallel) and is_untouched(model):
        return unwrapped(model.get_submodule("module"))
    if type(model).__name__ == "OptimizedModule":  # by name, as importing the compiler takes seconds
        return unwrapped(model.get_submodule("_orig_mod"))
    return model


def is_untouched(layer: nn.Module) -> bool:
    """Whether a call does just what the layer's class says."""
    return not has_hooks(layer) and "forward" not in vars(layer)


class Moved:
    """Calls the model itself. Its tensors that are elsewhere, or of another type, stand aside meanwhile.

    None keeps each tensor's own device or type. `torch.func.functional_call` refuses scripted models.
    """

    def __init__(self, model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
        self._model = model
        self._swaps: list[tuple[Any, str, Tensor]] = []
        for layer in model.modules():
            for held in (layer._parameters, layer._buffers):
                for name, own in held.items():
                    if own is not None:
                        moved = own.to(device, dtype if own.is_floating_point() else None)
                        if moved is not own:
                            self._swaps.append((held, name, moved))

    def __call__(self, batch: Tensor) -> Any:
        originals = [held[name] for held, name, _ in self._swaps]
        try:
            for held, name, moved in self._swaps:
                held[name] = moved
            return self._model(batch)
        finally:
            for (held, name, _), own in zip(self._swaps, originals, strict=True):
                held[name] = own
