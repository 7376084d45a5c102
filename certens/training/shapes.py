"""The demo's data: small colour pictures of four shapes, drawn in code."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from certens.data.arrays import ArrayDataset, open_npz
from certens.errors import InputError
from certens.maths.arrays import Integers
from certens.storage import whole_file

SHAPES = ("disc", "ring", "cross", "bars")
SIDE = 12


def draw(count: int, seed: int) -> tuple[NDArray[np.uint8], Integers]:
    """Images (count, SIDE, SIDE, 3) and their labels, which index `SHAPES`.

    Place, size, tilt and colours are random, and say nothing of the class. Some shapes are faint enough
    for noise to hide them.
    """
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % len(SHAPES)

    def between(low: float, high: float, channels: int = 1) -> NDArray[np.float64]:
        return generator.uniform(low, high, (count, 1, 1, channels))

    steps = np.linspace(-1, 1, SIDE)
    plane = steps[:, None, None] * 1j + steps[:, None]
    centre = between(-0.2, 0.2) + 1j * between(-0.2, 0.2)
    point = (plane - centre) * np.exp(1j * between(-0.3, 0.3)) / between(0.65, 0.9)
    x, y, r = abs(point.real), abs(point.imag), abs(point)
    # How far each pixel lies outside each shape.
    outside = np.stack(
        [
            r - 0.75,
            abs(r - 0.8) - 0.22,
            np.maximum(np.minimum(x, y) - 0.25, np.maximum(x, y) - 1),
            np.maximum(abs(y - 0.55) - 0.22, x - 1),
        ]
    )[labels, np.arange(count)]
    cover = np.clip(0.5 - outside * SIDE / 2.5, 0, 1)

    background = between(0.1, 0.45, 3) + between(-0.08, 0.08, 3) * plane.real
    hue = between(0.1, 1, 3)
    paint = between(0.15, 0.65) * hue / np.linalg.norm(hue, axis=-1, keepdims=True)
    return (np.clip(background + cover * paint, 0, 1) * 255).round().astype(np.uint8), labels


def save(path: Path, count: int, seed: int) -> None:
    """Write the pictures as an .npz, unless they are there already. No other file is overwritten."""
    images, labels = draw(count, seed)
    if not os.path.lexists(path):
        with whole_file(path) as file:
            np.savez(file, images=images, labels=labels)
        return
    ours = ArrayDataset(str(path), images.transpose(0, 3, 1, 2), labels)
    with suppress(InputError):
        if open_npz(path).fingerprint() == ours.fingerprint():
            return
    raise InputError(f"{path} is not this demo's file, and is left as it is. Choose another --out.")
