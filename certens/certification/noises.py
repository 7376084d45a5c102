"""Which noise each member is smoothed with: the one that was asked for, or that it was trained with."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from certens.engine.copies import unwrapped
from certens.errors import InputError, counted
from certens.maths import noises
from certens.maths.arrays import Floats, as_floats
from certens.maths.noises import Noise
from certens.models import Classifier
from certens.settings import Sampling


def noise_settings(sigma: Any, noise: Any) -> dict[str, Any]:
    """From Python's keywords, where a list has an entry for each member and a tensor for each coordinate."""
    found: dict[str, Any] = {}
    if noise is not None:
        found["member_noise" if isinstance(noise, list | tuple) else "noise"] = noise
    if sigma is None:
        return found
    is_list = isinstance(sigma, list | tuple)
    sizes = list(sigma) if is_list else [sigma]
    if not all(isinstance(each, Real | list | tuple) or hasattr(each, "shape") for each in sizes):
        raise InputError(f"sigma is a number, a tensor, or a list with one for each member, not {sigma!r}.")
    if any(map(np.ndim, sizes)):
        found["deviations"] = sizes
    elif is_list:
        found["member_sigma"] = list(map(float, sizes))
    else:
        found["sigma"] = float(sigma)
    return found


def choose_noises(
    settings: Sampling, members: Sequence[nn.Module], shape: tuple[int, ...]
) -> tuple[Noise, ...]:
    """One noise for all members, or one for each if they differ."""
    count = len(members)
    names = [choose_name(settings.noise, members)] if settings.member_noise is None else settings.member_noise
    if settings.deviations is not None:
        sizes = [_deviations(each, shape) for each in settings.deviations]
    elif settings.member_sigma is not None:
        sizes = list(map(np.array, settings.member_sigma))
    else:
        sizes = [np.array(choose_sigma(settings.sigma, members))]
    for what, given in (("noise", names), ("sigma", sizes)):
        if len(given) not in (1, count):
            raise InputError(
                f"A list gives each member its own {what}, but there are {len(given)} for "
                f"{counted(count, 'member')}.\nFor a deviation for each coordinate or channel, give a tensor."
            )
    found = []
    for j in range(max(len(names), len(sizes))):
        size = sizes[j % len(sizes)]
        noise = noises.named(names[j % len(names)], size.max())
        found.append(noise.for_inputs(shape, size if size.min() < size.max() else None))
    if all(noise == found[0] for noise in found):
        return (found[0],)
    if any(noise.is_exact for noise in found):
        raise InputError("Under split-exact all members take the same passes. Give them one noise and sigma.")
    return tuple(found)


def choose_sigma(asked: float | None, members: Sequence[nn.Module]) -> float:
    if asked is not None:
        return float(asked)
    recorded = _recorded("sigma", members)
    if len(known := sorted(recorded - {None})) > 1:
        raise InputError(
            f"The models were trained with σ = {' and '.join(f'{each:g}' for each in known)}.\n"
            "Give one sigma (--sigma), or one for each member (--member-sigma)."
        )
    if len(recorded) > 1 or not (sigma := recorded.pop()):
        raise InputError("Give sigma (--sigma), the deviation of the noise: not every model records one.")
    return sigma


def choose_name(asked: str | None, members: Sequence[nn.Module]) -> str:
    if asked is not None:
        return asked
    recorded = _recorded("noise", members) - {None}
    if recorded == {noises.Split.name, noises.SplitExact.name}:  # which train alike
        return noises.Split.name
    if len(recorded) > 1:
        raise InputError(
            f"The models were trained with {' and '.join(sorted(recorded))} noise.\n"
            "Give one noise (--noise), or one for each member (--member-noise)."
        )
    return recorded.pop() if recorded else "gaussian"


def read_deviations(given: Any) -> Floats:
    return read_array(str(given), "deviations") if isinstance(given, str | Path) else as_floats(given)


def read_array(path: str, what: str) -> Floats:
    try:
        with Path(path).expanduser().open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False).astype(np.float64)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read the {what} {path}: {error}\nSave one array there with numpy.save."
        ) from None


def _recorded(name: str, members: Sequence[nn.Module]) -> set[Any]:
    return {getattr(each, name) if isinstance(each, Classifier) else None for each in map(unwrapped, members)}


def _deviations(given: Any, shape: tuple[int, ...]) -> Floats:
    values = read_deviations(given)
    if not ((values > 0) & (values < np.inf)).all():
        raise InputError("Every deviation must be positive and finite.")
    try:
        return np.broadcast_to(values, (1, *shape))[0]
    except ValueError:
        for_channels = (shape[0], *[1] * (len(shape) - 1))
        raise InputError(
            f"Deviations of shape {values.shape} do not fit one input, of shape {shape}.\n"
            f"One for each channel has the shape {for_channels}. A sigma for each input certifies nothing."
        ) from None
