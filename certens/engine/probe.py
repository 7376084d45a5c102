"""The noisy inputs on which models are examined and their forms are checked."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certens.maths.noises import Noise

_DRAWS = 3  # of noise for each input


@dataclass(frozen=True)
class Probe:
    rows: Tensor  # their number is prime, unlike a layer's sizes
    same_input: Tensor  # whether each row and the next differ only in their noise
    example: Tensor  # other noise, for building forms: one that ignores its input then fails on `rows`

    @staticmethod
    def around(inputs: Tensor, noise: Noise, device: torch.device) -> "Probe":
        """The noise is fixed, and none of a job's."""
        count = 5 if inputs[0].numel() > 2**15 else 13
        which = torch.arange(count + 2, device="cpu") // _DRAWS % len(inputs)
        clean = inputs.cpu()[which].contiguous()
        noisy = noise.sample(clean, torch.Generator().manual_seed(0)).to(device)
        return Probe(noisy[:count], which[:count].diff() == 0, noisy[count:])


def repeated(rows: Tensor, count: int, start: int = 0) -> Tensor:
    """`count` rows, going round and round from `start`."""
    return rows[torch.arange(start, start + count, device=rows.device) % len(rows)]
