"""Random streams that depend only on the seed, the input's index and the kind of device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Numbers and rows in a block, at most. Changing them changes every seeded result.
_BLOCK = {"cpu": (2**16, 2**10), "cuda": (2**22, 2**14)}
_STRIDE = 0x9E3779B97F4A7C15  # odd, so its first 2³² multiples differ even in their low 32 bits


@dataclass(frozen=True)
class Stream:
    """Names the pilot or the estimation sample of one input."""

    key: int
    pilot: bool

    @staticmethod
    def of(seed: int, index: int, *, pilot: bool) -> "Stream":
        key = np.random.SeedSequence(seed, spawn_key=(index,)).generate_state(1, np.uint64)
        return Stream(int(key[0]), pilot)


class Source:
    """Standard normal rows of one shape or, with no shape, uniform numbers for the mixture's draws.

    Rows come in blocks of a fixed size, each from its own seed, so any range of them can be drawn whatever
    the batch. No two blocks of one input share a seed, though torch's CPU generator keeps only 32 bits.
    """

    def __init__(self, shape: tuple[int, ...] | None, device: torch.device) -> None:
        numbers, most_rows = _BLOCK[device.type]
        self._uniform = shape is None
        self._rows = min(power_of_two(numbers / math.prod(shape or ())), most_rows)
        dtype = torch.float64 if self._uniform else torch.float32
        self._block = torch.empty(self._rows, *shape or (), dtype=dtype, device=device)
        self._generator = torch.Generator(device)
        self._held: int | None = None

    def fill(self, out: Tensor, stream: Stream, start: int) -> None:
        """Write the stream's rows from `start` on into `out`, which is contiguous."""
        filled = 0
        while filled < len(out):
            block, offset = divmod(start + filled, self._rows)
            count = min(self._rows - offset, len(out) - filled)
            seed = (stream.key + _STRIDE * (4 * block + 2 * self._uniform + stream.pilot)) % 2**64
            if count == self._rows:
                self._draw(out[filled : filled + count], seed)
            else:  # the rest of this block is likely to be wanted next
                if seed != self._held:
                    self._draw(self._block, seed)
                    self._held = seed
                out[filled : filled + count] = self._block[offset : offset + count]
            filled += count

    def _draw(self, block: Tensor, seed: int) -> None:
        draw = block.uniform_ if self._uniform else block.normal_
        draw(generator=self._generator.manual_seed(seed))


def power_of_two(limit: float) -> int:
    """The largest one that is at most `limit`, or 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)
