"""Finding a network's tensors in whatever a training script wrapped round them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.models.normalization import Normalization
from certens.models.stored import layer_normalization

State = dict[str, Tensor]

_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_COUNTERS = {"num_batches_tracked", "n_averaged", "total_ops", "total_params"}
_MAX_VALUES = 2**32
# A loss's class weights and a metric's totals, which a Lightning module holds beside its network.
_OF_TRAINING = re.compile(r"(\w+_)?(loss|criterion|metrics?|acc|accuracy)(_\w+)?\.[\w.]+|class_weights?")


@dataclass(frozen=True)
class Unwrapped:
    """One network's tensors under their own names, and the normalisation layer saved with them, if any."""

    state: State
    normalization: Normalization | None


def find_state(checkpoint: Mapping[Any, Any]) -> tuple[State, list[str]]:
    """The state dict in a checkpoint, and the names of any others in it.

    The names that parallel and compiled wrappers add to a tensor's are removed.
    """
    found = dict(_states(checkpoint, (), levels=3))
    paths = list(found)
    level = 0
    while len(paths) > 1:
        entries = {_entry_at(path, level) for path in paths}
        usual = [entry for entry in (*_USUAL_ENTRIES, None) if entry in entries]
        if not usual and len(entries) > 1:
            raise InputError(f"It holds several sets of weights ({_some(entries)}). Save one of them alone.")
        if usual:
            paths = [path for path in paths if _entry_at(path, level) == usual[0]]
        level += 1
    if not paths:
        return {}, []
    others = [path for path in found if path != paths[0] and _is_network(found[path])]
    return found[paths[0]], [".".join(path) or "the top level" for path in others]


def without_training(state: State, wanted: Iterable[str] = ()) -> tuple[State, list[str]]:
    """The tensors apart from those of losses and metrics, and the names of these. `wanted` ones stay."""
    keep = tuple(wanted)
    dropped = [key for key in state if _OF_TRAINING.fullmatch(key) and not key.endswith(keep)]
    return {key: value for key, value in state.items() if key not in dropped}, dropped


def under_prefix(state: State, anchor: str) -> Unwrapped | None:
    """The tensors of the network that has one named `anchor`, or None if there is none.

    Tensors outside that network are refused, unless they are its normalisation or a copy of it: to drop them
    would be to certify another model than the one saved.
    """
    prefixes = [key.removesuffix(anchor) for key in state if key == anchor or key.endswith(f".{anchor}")]
    prefixes.sort(key=len)
    if not prefixes:
        return None
    inner, *copies = (
        {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        for prefix in prefixes[:8]
    )
    if not all(key in inner and torch.equal(inner[key], each[key]) for each in copies for key in each):
        raise InputError(f"It holds several networks ({_some(prefixes)}). Save each in a file of its own.")
    outer = {key: value for key, value in state.items() if not key.startswith(tuple(prefixes))}
    normalization, others = layer_normalization(outer)
    if others:
        raise InputError(
            f"It holds more than one network's weights ({_some(others)}). "
            "Name a factory for the whole model: package.module:function@FILE."
        )
    return Unwrapped(inner, normalization)


def fill_from_any_prefix(network: nn.Module, state: State) -> Normalization | None:
    """Fill a network from its tensors, under any prefix. Returns the normalisation saved beside them."""
    anchor = max(names(network), key=len, default="")  # no other tensor's name can end in the longest
    unwrapped = under_prefix(state, anchor) or Unwrapped(state, None)
    fill(network, unwrapped.state, assign=False)
    return unwrapped.normalization


def fill(network: nn.Module, state: State, *, assign: bool) -> None:
    """Give `network` exactly these tensors, or say how they differ from the ones it needs."""
    own = network.state_dict()
    wanted = {_without_wrappers(key): key for key in own if not _is_counter(key)}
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
    return [_without_wrappers(key) for key in network.state_dict() if not _is_counter(key)]


def _converted(name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    if value.is_meta or value.layout != torch.strided or value.is_floating_point() != dtype.is_floating_point:
        raise InputError(f"{name} is quantised, sparse or without data. Save ordinary weights.")
    return value.detach().to(dtype).contiguous()


def _states(
    entries: Mapping[Any, Any], path: tuple[str, ...], levels: int
) -> Iterator[tuple[tuple[str, ...], State]]:
    """Every state dict among the entries, at any level, with the keys that lead to it."""
    own = {key: value for key, value in entries.items() if isinstance(key, str) and torch.is_tensor(value)}
    if _is_network(own) or (own and len(own) == len(entries)):
        yield path, {_without_wrappers(key): value for key, value in own.items() if not _is_counter(key)}
    for key, value in entries.items():
        if levels and isinstance(value, Mapping) and "param_groups" not in value:
            yield from _states(value, (*path, str(key)), levels - 1)


def _entry_at(path: tuple[str, ...], level: int) -> str | None:
    return path[level] if level < len(path) else None


def _is_network(state: State) -> bool:
    return any("." in key or key == "weight" for key in state)


def _without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _is_counter(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTERS


def _some(keys: Iterable[object]) -> str:
    listed = sorted(map(str, keys))
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
