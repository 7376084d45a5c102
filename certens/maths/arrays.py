"""The kinds of array that the mathematics works on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Marks = NDArray[np.bool_]
Labels = NDArray[np.str_]


def as_floats(values: Any) -> Floats:
    """A float64 array from a list, an array or a tensor on any device."""
    if hasattr(values, "detach"):  # a tensor, which is told without the seconds that importing torch takes
        values = values.detach().cpu().double().numpy()
    return np.asarray(values, dtype=np.float64)
