"""Filling a batch: its draws, its samples under each noise, and the mixture's choice of a member."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cache

import torch
from torch import Tensor

from certens.maths.noises import Gaussian, Noise
from certens.sampling.rounds import Batch, Round
from certens.sampling.streams import Blocks


class Buffers:
    """One batch. Rows past its end keep older samples, which some forms run and nothing counts.

    Noises that take the same kind of draws share them. No bound needs the members to be independent.
    """

    def __init__(
        self, example: Tensor, rows: int, noises: Sequence[Noise], mixture: bool, threads: Executor
    ) -> None:
        shape, device = tuple(example.shape[1:]), example.device
        self.noisy = [example[:1].repeat(rows, *[1] * len(shape)) for _ in noises]
        kinds = {noise.draws for noise in noises} - {"passes"}
        self.draws = {kind: torch.empty_like(self.noisy[0]) for kind in kinds}
        self.choices = example.new_zeros(rows, dtype=torch.float64)
        self._noises = [(noise, noise.constants_like(example)) for noise in noises]
        self._blocks = {kind: Blocks(shape, device, threads, uniform=kind == "uniform") for kind in kinds}
        self._choosing = Blocks(None, device, uniform=True) if mixture else None
        self._at_once = example.is_cuda and example.dtype == torch.float32 and kernel_works(device)
        self._kernel_adds = self._at_once and list(noises) == [Gaussian(noises[0].sigma)]

    def fill(self, samples: Round, batch: Batch) -> None:
        if self._at_once:
            self._draw_at_once(samples, batch)
        else:
            self._draw(samples, batch)
        if not self._kernel_adds:
            self._apply(samples, batch)

    def _apply(self, samples: Round, batch: Batch) -> None:
        rows, first = batch.rows, samples.segments[batch.pieces[0].segment]
        if len(batch.pieces) == 1:
            clean = samples.inputs[first.owner]
        else:
            clean = samples.inputs.index_select(0, samples.owner.index_select(0, batch.segment))
        for j, (noise, constants) in enumerate(self._noises):
            draws = (
                self._passes(samples, batch) if noise.draws == "passes" else self.draws[noise.draws][:rows]
            )
            noisy = noise.apply(clean, draws, constants)
            if rows == len(self.choices):
                self.noisy[j] = noisy
            else:
                self.noisy[j][:rows] = noisy

    def _draw(self, samples: Round, batch: Batch) -> None:
        places = [(piece.rows, samples.segments[piece.segment].stream, piece.start) for piece in batch.pieces]
        for kind, blocks in self._blocks.items():
            blocks.fill([(self.draws[kind][rows], stream, start) for rows, stream, start in places])
        if self._choosing:
            self._choosing.fill([(self.choices[rows], stream, start) for rows, stream, start in places])

    def _draw_at_once(self, samples: Round, batch: Batch) -> None:
        """One launch for each kind of draws."""
        from certens.sampling import noise_kernel

        sigma, noisy = self._noises[0][0].sigma, self.noisy[0] if self._kernel_adds else None
        for kind, draws in self.draws.items():
            noise_kernel.fill(samples, batch, sigma, draws, noisy, self.choices, uniform=kind == "uniform")

    def _passes(self, samples: Round, batch: Batch) -> Tensor:
        """Each row's place among its input's samples."""
        places = torch.arange(batch.first, batch.first + batch.rows, device=self.choices.device)
        numbers = places + samples.shift.index_select(0, batch.segment)
        return numbers.to(self.noisy[0].dtype).view(-1, *[1] * (self.noisy[0].ndim - 1))


@cache
def kernel_works(device: torch.device) -> bool:
    """Whether Triton is here, and its kernel gives the numbers that the host computes for it."""
    try:
        from certens.sampling import noise_kernel

        noise_kernel.check(device)
    except Exception as error:  # it needs Linux, a C compiler and a recent GPU
        logging.getLogger(__name__).info("Noise comes from torch's generator: %s", error)
        return False
    return True
