"""Inputs with channels last, for models that take them first. What is shaped like an input moves with it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from certens.certification.job import Outcome
from certens.certification.noises import read_deviations
from certens.maths.arrays import as_floats
from certens.maths.threats import Threat


def threats_channels_first(threats: Sequence[str | Threat], shape: Sequence[int]) -> list[str | Threat]:
    """`shape` is (height, width, channels). An array that fits only the model's layout is left in it."""
    return [_moved(threat, tuple(shape)) if isinstance(threat, Threat) else threat for threat in threats]


def deviations_channels_first(deviations: Any, shape: Sequence[int]) -> Any:
    values = read_deviations(deviations)
    with suppress(ValueError):
        return np.moveaxis(np.broadcast_to(values, (1, *shape))[0], -1, 0)
    return values


def gradient_channels_last(outcome: Outcome) -> Outcome:
    return (
        outcome
        if outcome.gradient is None
        else replace(outcome, gradient=np.moveaxis(outcome.gradient, -3, -1))
    )


def _moved(threat: Threat, shape: tuple[int, ...]) -> Threat:
    if threat.mask is not None:
        mask = as_floats(threat.mask)
        with suppress(ValueError):
            return replace(threat, mask=np.moveaxis(np.broadcast_to(mask, shape), -1, 0))
    elif threat.direction is not None:
        direction = as_floats(threat.direction)
        if direction.shape == (np.prod(shape),):
            direction = direction.reshape(shape)
        with suppress(ValueError):
            return replace(threat, direction=np.moveaxis(np.broadcast_to(direction, shape), -1, 0))
    elif threat.basis is not None and np.shape(threat.basis)[1:] in (shape, (np.prod(shape),)):
        return replace(threat, basis=np.moveaxis(as_floats(threat.basis).reshape(-1, *shape), -1, 1))
    return threat
