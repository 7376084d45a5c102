"""Callers' numbers, checked and turned into float64."""

from typing import Any

import numpy as np

from certens.errors import InputError
from certens.maths.arrays import Floats, as_floats


def finite(values: Any, name: str) -> Floats:
    """A float64 array of its own, from a number, a tensor, an array, or lists of them."""
    if isinstance(values, list | tuple) and len(values) and not np.isscalar(values[0]):
        rows = [finite(row, name) for row in values]
        if len({row.shape for row in rows}) > 1:
            raise InputError(f"The rows of {name} differ in shape. Give them all the same dimension.")
        return np.stack(rows)
    try:
        array = np.array(as_floats(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected numbers for {name}: give a tensor, an array or a list.") from error
    if not np.isfinite(array).all():
        raise InputError(f"There is NaN or infinity in {name}. Give finite numbers.")
    return array


def number(value: Any, name: str, *, positive: bool = False) -> float:
    """One finite number that is at least 0, or above 0 if it must be `positive`."""
    array = finite(value, name)
    if array.ndim or array < 0 or (positive and array == 0):
        raise InputError(
            f"Give one number {'above' if positive else 'of at least'} 0 for {name}, not {array}."
        )
    return float(array)


def vectors(values: Any, dimension: int, name: str) -> Floats:
    """One vector or a batch, of shape (..., dimension). In one dimension a bare number will do."""
    array = np.atleast_1d(finite(values, name))
    if array.shape[-1] != dimension:
        raise InputError(
            f"The sets have dimension {dimension}, but {name} has shape {array.shape}. "
            f"Flatten it to ({dimension},), or to (batch, {dimension})."
        )
    return array


def both_orders(constants: Floats) -> Floats:
    """Class-difference constants (..., classes, classes), each pair with the larger of its two entries.

    Score i less score j and its negative have one Lipschitz constant, so a triangle says it all.
    """
    if constants.min() < 0:
        raise InputError("A Lipschitz constant is negative. Give constants of at least 0.")
    return np.maximum(constants, constants.swapaxes(-1, -2))


def unbatched(values: Any, like: Floats) -> Any:
    """One result for each of the vectors `like`: a plain Python value for a single vector."""
    return values.reshape(like.shape[:-1]) if like.ndim > 1 else values.item()
