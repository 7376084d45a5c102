"""Filling a batch: its noise, its noisy inputs and the mixture's draws."""

import logging
from concurrent.futures import Executor
from functools import cache

import torch
from torch import Tensor

from certens.errors import InputError
from certens.sampling.rounds import Batch, Round
from certens.sampling.streams import Blocks

_FINEST = 256  # steps of the number format within one σ, at least


class Buffers:
    """One batch. Rows past its end keep older samples, which some forms run and nothing counts."""

    def __init__(self, example: Tensor, rows: int, sigma: float, mixture: bool, threads: Executor) -> None:
        self.noisy = example[:1].repeat(rows, *[1] * (example.ndim - 1))
        self.noise = torch.empty_like(self.noisy)
        self.draws = example.new_zeros(rows, dtype=torch.float64)
        self._sigma = sigma
        self._normal = Blocks(tuple(example.shape[1:]), example.device, threads)
        self._uniform = Blocks(None, example.device) if mixture else None
        self._at_once = example.is_cuda and example.dtype == torch.float32 and kernel_works(example.device)

    def fill(self, samples: Round, batch: Batch) -> None:
        if self._at_once:
            from certens.sampling import noise_kernel

            noise_kernel.fill(samples, batch, self._sigma, self.noise, self.noisy, self.draws)
            return
        places = [(piece.rows, samples.segments[piece.segment], piece.start) for piece in batch.pieces]
        self._normal.fill([(self.noise[rows], segment.stream, start) for rows, segment, start in places])
        if self._uniform:
            self._uniform.fill([(self.draws[rows], segment.stream, start) for rows, segment, start in places])
        for rows, segment, _ in places:
            torch.add(
                samples.inputs[segment.owner], self.noise[rows], alpha=self._sigma, out=self.noisy[rows]
            )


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


def check_digits(index: int, x: Tensor, sigma: float) -> None:
    """Refuse noise that would be lost, or coarsened, when it is added to this input."""
    size = float(x.abs().max())
    if sigma < (least := _FINEST * torch.finfo(x.dtype).eps * size):
        name = str(x.dtype).removeprefix("torch.")
        remedy = "Give the inputs as float64, or centre them" if name == "float32" else "Centre the inputs"
        raise InputError(
            f"Input {index} reaches {size:.3g}, where {name} would round away noise of sigma={sigma:g}.\n"
            f"{remedy}, or use a sigma of at least {1.01 * least:.3g}."
        )
