"""Finding a network's tensors in whatever a training script wrapped round them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.models.classifier import NORMALIZATIONS, Normalization

State = dict[str, Tensor]

_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_COUNTERS = {"num_batches_tracked", "n_averaged", "total_ops", "total_params"}
_MAX_VALUES = 2**32
_MEAN = re.compile(r"(.*[._])?(means?|mu)")
_STD = re.compile(r"(.*[._])?(stds?|sds?|sigma)")


@dataclass(frozen=True)
class Weights:
    """One network's tensors under their own names, and the normalisation layer saved with them, if any."""

    state: State
    normalization: Normalization | None


def find_state(checkpoint: Mapping[Any, Any], levels: int = 3) -> State:
    """The state dict in a checkpoint, without the names that parallel and compiled wrappers add."""
    nested = {key: value for key, value in checkpoint.items() if isinstance(value, Mapping) and levels}
    for key in _USUAL_ENTRIES:
        if key in nested and (state := find_state(nested[key], levels - 1)):
            return state
    own = {key: value for key, value in checkpoint.items() if isinstance(key, str) and torch.is_tensor(value)}
    if any("." in key or key == "weight" for key in own) or (own and len(own) == len(checkpoint)):
        return {_unwrapped(key): value for key, value in own.items() if not _is_counter(key)}
    found = {
        key: state
        for key, value in nested.items()
        if "param_groups" not in value and (state := find_state(value, levels - 1))
    }
    if len(found) > 1:
        raise InputError(f"It holds several sets of weights ({_some(found)}). Save the one to certify alone.")
    return next(iter(found.values()), {})


def under_prefix(state: State, anchor: str) -> Weights | None:
    """The tensors of the network that has one named `anchor`, or None if there is none.

    Tensors outside that network are refused, unless they are its normalisation or a copy of it: to drop them
    would be to certify another model than the one saved.
    """
    prefixes = sorted(
        (key.removesuffix(anchor) for key in state if f".{key}".endswith(f".{anchor}")), key=len
    )
    if not prefixes:
        return None
    inner, *copies = (
        {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        for prefix in prefixes[:8]
    )
    if not all(key in inner and torch.equal(inner[key], each[key]) for each in copies for key in each):
        raise InputError(f"It holds several networks ({_some(prefixes)}). Save each in a file of its own.")
    outer = {key: value for key, value in state.items() if not key.startswith(tuple(prefixes))}
    return Weights(inner, _normalization_layer(outer))


def fill(network: nn.Module, state: State, *, assign: bool) -> None:
    """Give `network` exactly these tensors, or say how they differ from the ones it needs."""
    own = network.state_dict()
    wanted = {_unwrapped(key): key for key in own if not _is_counter(key)}
    if missing := wanted.keys() - state.keys():
        raise InputError(f"It lacks {_some(missing)}.")
    if extra := state.keys() - wanted.keys():
        raise InputError(f"The network has no place for {_some(extra)}.")
    for name, key in wanted.items():
        if state[name].shape != own[key].shape:
            raise InputError(f"{name} has shape {tuple(state[name].shape)}, not {tuple(own[key].shape)}.")
    if sum(value.numel() for value in own.values() if value.is_meta) > _MAX_VALUES:
        raise InputError("It has over 4 billion weights.")
    filled = {
        key: torch.zeros(value.shape, dtype=value.dtype) for key, value in own.items() if _is_counter(key)
    }
    filled |= {key: _converted(name, state[name], own[key].dtype) for name, key in wanted.items()}
    network.load_state_dict(filled, assign=assign)


def names(network: nn.Module) -> list[str]:
    """The names of a network's tensors, as `find_state` would give them."""
    return [_unwrapped(key) for key in network.state_dict() if not _is_counter(key)]


def _converted(name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    if value.is_meta or value.layout != torch.strided or value.is_floating_point() != dtype.is_floating_point:
        raise InputError(f"{name} is quantised, sparse or without data. Save ordinary weights.")
    return value.detach().to(dtype).contiguous()


def _normalization_layer(state: State) -> Normalization | None:
    means, stds = (
        {tuple(value.flatten().tolist()) for key, value in state.items() if kind.fullmatch(key)}
        for kind in (_MEAN, _STD)
    )
    others = [key for key in state if not (_MEAN.fullmatch(key) or _STD.fullmatch(key))]
    if others or len(means) > 1 or len(stds) > len(means):
        raise InputError(
            f"It holds more than one network's weights ({_some(others or state)}). "
            "Name a factory for the whole model: package.module:function@FILE."
        )
    if not means:
        return None
    mean = means.pop()
    stored = Normalization("custom", mean, stds.pop() if stds else (1.0,) * len(mean))
    for known in NORMALIZATIONS.values():
        if torch.tensor([known.mean, known.std]).equal(torch.tensor([stored.mean, stored.std])):
            return known
    return stored


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _is_counter(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTERS


def _some(keys: Iterable[object]) -> str:
    listed = sorted(map(str, keys))
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
