"""A whole batch's noise in one launch on a GPU, however many inputs share the batch.

Each pair of numbers is Philox-4×32-10 (Salmon et al. 2011) of its place, under its input's key, through the
transform of Box and Muller. The radius takes 64 bits, so the tail reaches 9.4σ. A uniform number takes 24.
"""

import math
from itertools import product

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from certens.sampling.rounds import Batch, Round, Segment
from certens.sampling.streams import Stream

_PAIRS = 256  # for each program


def fill(
    samples: Round,
    batch: Batch,
    sigma: float,
    noise: Tensor,
    noisy: Tensor | None,
    draws: Tensor,
    *,
    uniform: bool = False,
) -> None:
    """Write `noise` and the mixture's `draws` and, if it is given, the inputs plus σ times the noise."""
    size, adds = math.prod(noise.shape[1:]), noisy is not None
    table = samples.shift, samples.owner, samples.key, samples.pilot
    buffers = samples.inputs, noise, noisy if adds else noise, draws
    _fill[(batch.rows, triton.cdiv(size, 2 * _PAIRS))](
        batch.segment, *table, *buffers, batch.first, sigma, size, PAIRS=_PAIRS, UNIFORM=uniform, ADDS=adds
    )


@triton.jit(do_not_specialize=["first"])
def _fill(
    segments: tl.tensor,
    shifts: tl.tensor,
    owners: tl.tensor,
    keys: tl.tensor,
    pilots: tl.tensor,
    inputs: tl.tensor,
    noise: tl.tensor,
    noisy: tl.tensor,
    draws: tl.tensor,
    first: tl.tensor,
    sigma: tl.tensor,
    size: tl.tensor,
    PAIRS: tl.constexpr,
    UNIFORM: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    segment = tl.load(segments + row)
    key, pair = tl.load(keys + segment), tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)
    zero = tl.zeros([PAIRS], tl.uint32)
    sample = zero + (first + row + tl.load(shifts + segment)).to(tl.uint32)
    pilot = zero + tl.load(pilots + segment).to(tl.uint32)

    high, low, turn, _ = tl.philox(key, pair.to(tl.uint32), sample, pilot, zero)
    if UNIFORM:
        values = tl.interleave((high >> 8).to(tl.float32), (turn >> 8).to(tl.float32)) * 2.0**-24
    else:
        uniform = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
        radius = tl.sqrt(tl.maximum(-2 * tl.log(uniform), 0.0))
        angle = ((turn.to(tl.float32) + 0.5) * 2.0**-32 - 0.5) * 6.283185307179586
        values = tl.interleave(radius * tl.cos(angle), radius * tl.sin(angle))

    place = tl.program_id(1) * 2 * PAIRS + tl.arange(0, 2 * PAIRS)
    tl.store(noise + row * size + place, values, place < size)
    if ADDS:
        clean = tl.load(inputs + tl.load(owners + segment) * size + place, place < size)
        tl.store(noisy + row * size + place, clean + sigma * values, place < size)
    if tl.program_id(1) == 0:
        high, low, _, _ = tl.philox(key, zero, sample, pilot, zero + 1)
        bits = (high >> 11).to(tl.float64) * 4294967296.0 + low.to(tl.float64)
        tl.store(draws + row + pair, bits * 2.0**-53, pair == 0)


def check(device: torch.device) -> None:
    """Raises unless the kernel gives the host's numbers, for rows of several inputs and streams."""
    size, sigma = 2 * _PAIRS + 5, 0.25
    inputs = torch.linspace(-1, 1, 2 * size, dtype=torch.float32, device=device).view(2, size)
    segments = [Segment(1, Stream(2**64 - 12345, False), 70_000, 70_004), Segment(0, Stream(99, True), 0, 3)]
    samples = Round(inputs, segments, 5)
    noise, noisy, draws = inputs.new_zeros(5, size), inputs.new_zeros(5, size), inputs.new_zeros(5).double()
    for batch, uniform in product(samples, (False, True)):
        fill(samples, batch, sigma, noise, None if uniform else noisy, draws, uniform=uniform)
        for piece in batch.pieces:
            segment, rows = segments[piece.segment], piece.rows
            numbers = np.arange(rows.stop - rows.start) + piece.start
            values, choices = map(
                torch.from_numpy, on_the_host(segment.stream, numbers, size, uniform=uniform)
            )
            torch.testing.assert_close(
                noise[rows].cpu().double(), values, rtol=0, atol=0 if uniform else 1e-4
            )
            torch.testing.assert_close(draws[rows].cpu(), choices, rtol=0, atol=0)
            if not uniform:
                torch.testing.assert_close(noisy[rows], inputs[segment.owner] + sigma * noise[rows])


def on_the_host(
    stream: Stream, samples: np.ndarray, size: int, *, uniform: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The noise and the mixture's draws of these samples, in float64."""
    pairs = np.arange(math.ceil(size / 2))
    high, low, turn, _ = philox(stream.key, pairs, samples[:, None], stream.pilot, 0)
    radius = np.sqrt(-2 * np.log((high + (low + 0.5) / 2**32) / 2**32))
    angle = 2 * np.pi * ((turn + 0.5) / 2**32 - 0.5)
    both = (
        [(high >> 8) / 2**24, (turn >> 8) / 2**24]
        if uniform
        else [radius * np.cos(angle), radius * np.sin(angle)]
    )
    values = np.stack(both, -1).reshape(len(samples), -1)
    high, low, _, _ = philox(stream.key, 0, samples, stream.pilot, 1)
    return values[:, :size], ((high >> 11) * 2.0**32 + low) / 2**53


def philox(key: int, *counter: np.ndarray | int) -> list[np.ndarray]:
    """Four 32-bit words from four."""
    words: list[np.ndarray] = [word.astype(np.uint64) for word in np.broadcast_arrays(*counter)]
    a, b, c, d = words
    mask = 2**32 - 1
    for step in range(10):
        low_key, high_key = (key + step * 0x9E3779B9) & mask, ((key >> 32) + step * 0xBB67AE85) & mask
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low_key, second & mask, (first >> 32) ^ d ^ high_key, first & mask
    return [a, b, c, d]
