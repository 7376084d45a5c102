"""Random streams that depend only on the seed, the input's index and the kind of device."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from certens.engine.devices import power_of_two

# Numbers and rows in a block, at most. Changing them changes every seeded result.
_BLOCK = {"cpu": (2**16, 2**10), "cuda": (2**22, 2**14)}
_STRIDE = 0x9E3779B97F4A7C15  # odd, so its first 2³² multiples differ even in their low 32 bits
_TAIL = 4.5  # deviations. torch's float32 normals grow coarse beyond this, and end near 5.8.
_REPAYS_A_THREAD = 2**18  # numbers: drawing fewer takes no longer than waking a thread


@dataclass(frozen=True)
class Stream:
    """Names the pilot or the estimation sample of one input."""

    key: int
    pilot: bool


def input_key(seed: int, index: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(index,)).generate_state(1, np.uint64)[0])


@dataclass(frozen=True)
class _Cut:
    """The rows of one block from `offset` on, and where they go."""

    seed: int
    offset: int
    out: Tensor


class Blocks:
    """Standard normal or uniform rows of one shape or, with no shape, the numbers for the mixture's draws.

    Rows come in blocks of a fixed size, each from its own seed, so any range of them can be drawn whatever
    the batch and on any thread. No two blocks of one input share a seed, though torch's CPU generator keeps
    only 32 bits.
    """

    def __init__(
        self,
        shape: tuple[int, ...] | None,
        device: torch.device,
        threads: Executor | None = None,
        *,
        uniform: bool = False,
    ) -> None:
        numbers, most_rows = _BLOCK[device.type]
        self._uniform, self._threads = uniform, threads
        self._for_mixture = shape is None
        self._shape = shape or ()
        self._rows = min(power_of_two(numbers / math.prod(self._shape)), most_rows)
        count = torch.get_num_threads() if threads and device.type == "cpu" else 1
        self._generators = [torch.Generator(device) for _ in range(count)]
        self._held: dict[int, Tensor] = {}  # the block that the last batch began, by its seed

    def fill(self, pieces: Sequence[tuple[Tensor, Stream, int]]) -> None:
        """For each (out, stream, start), write the stream's rows from `start` on into contiguous `out`."""
        cuts = [cut for piece in pieces for cut in self._cuts(*piece)]
        numbers = len(cuts) * self._rows * math.prod(self._shape)
        count = max(min(len(self._generators), len(cuts), numbers // _REPAYS_A_THREAD), 1)
        shares = [(cuts[k::count], self._generators[k], cuts[-1]) for k in range(count)]
        others = [self._threads.submit(self._write, *share) for share in shares[1:] if self._threads]
        held = self._write(*shares[0])
        for other in others:
            held |= other.result()
        self._held = held  # only now, as the other threads read the old one

    def _cuts(self, out: Tensor, stream: Stream, start: int) -> list[_Cut]:
        # An input has four streams, whose blocks take turns among its seeds.
        turn = (2 if self._for_mixture else 0) + (1 if stream.pilot else 0)
        cuts = []
        filled = 0
        while filled < len(out):
            block, offset = divmod(start + filled, self._rows)
            count = min(self._rows - offset, len(out) - filled)
            seed = (stream.key + _STRIDE * (4 * block + turn)) % 2**64
            cuts.append(_Cut(seed, offset, out[filled : filled + count]))
            filled += count
        return cuts

    def _write(self, cuts: list[_Cut], generator: torch.Generator, last: _Cut) -> dict[int, Tensor]:
        """Returns the batch's last block, if the next batch is likely to want the rest of it."""
        held = {}
        for cut in cuts:
            if len(cut.out) == self._rows:
                self._draw(cut.out, generator.manual_seed(cut.seed))
                continue
            block = self._held.get(cut.seed)
            if block is None:
                block = cut.out.new_empty(self._rows, *self._shape)
                self._draw(block, generator.manual_seed(cut.seed))
            rows = block[cut.offset : cut.offset + len(cut.out)]
            if rows.is_cpu:  # torch would start a team of threads from each of ours
                np.copyto(cut.out.numpy(), rows.numpy())
            else:
                cut.out.copy_(rows)
            if cut is last:
                held[cut.seed] = block
        return held

    def _draw(self, block: Tensor, generator: torch.Generator) -> None:
        if self._uniform:
            block.uniform_(generator=generator)
        elif block.dtype == torch.float64:
            block.normal_(generator=generator)
        elif block.is_cpu:
            _redraw_tail(block.normal_(generator=generator).view(-1).numpy(), generator)
        else:  # looking for the rare values of the tail would make the host wait
            block.copy_(torch.empty_like(block, dtype=torch.float64).normal_(generator=generator))


def _redraw_tail(values: np.ndarray, generator: torch.Generator) -> None:
    """Replace each value in the tail by a float64 draw from that same tail."""
    if values.max() > _TAIL or values.min() < -_TAIL:
        far = np.flatnonzero(np.abs(values) > _TAIL)
        uniform = torch.rand(len(far), generator=generator, dtype=torch.float64, device="cpu").numpy()
        values[far] = np.copysign(special.ndtri((1 - uniform) * special.ndtr(-_TAIL)), values[far])
