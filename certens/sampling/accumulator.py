"""Adding one input's votes and noise into counts and sums, on the device and without waiting for it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from certens.maths.tally import Features

_HELD_NUMBERS = 2**23  # a product of many rows at once repays the pass over a large matrix
_STRIP = 512


@dataclass(frozen=True)
class Projection:
    """`tally.Features`, on the device."""

    coordinates: Tensor
    basis: Tensor

    @staticmethod
    def of(features: Features, device: torch.device) -> "Projection":
        basis = torch.from_numpy(features.basis).to(device, torch.float32)
        return Projection(torch.from_numpy(features.coordinates).to(device), basis)

    def __len__(self) -> int:
        return len(self.coordinates) + len(self.basis)

    def __call__(self, noise: Tensor) -> Tensor:
        if len(self) == len(self.coordinates) == noise.shape[1]:
            return noise.clone()
        return torch.cat([noise.index_select(1, self.coordinates), noise @ self.basis.T], 1)


class Accumulator:
    """The arrays of a `Tally`. `counts` has one more class, for samples whose scores are not finite.

    Products are formed in float32 and added across batches in float64.
    """

    def __init__(
        self, classifiers: int, classes: int, x: Tensor, top: Tensor | None, projection: Projection | None
    ) -> None:
        """With `top`, the class of each classifier, it keeps sums; with a projection, second moments too."""
        self._top, self._projection = top, projection
        self._held: list[tuple[Tensor, Tensor]] = []
        self._held_numbers = 0
        self.counts = x.new_zeros(classifiers, classes + 1, dtype=torch.int64)
        self.sums = self.moments = None
        if top is not None:
            self.sums = x.new_zeros(2, classifiers + 1, x.numel(), dtype=torch.float64)
            if projection is not None:
                self.moments = x.new_zeros(classifiers, len(projection), len(projection), dtype=torch.float64)

    def add(self, votes: Tensor, noise: Tensor, half: int) -> None:
        """`votes` is (classifiers, rows) and `noise` (rows, d)."""
        self.counts.scatter_add_(1, votes, torch.ones_like(votes))
        if self.sums is None or self._top is None:
            return
        missed = votes != self._top[:, None]
        self.sums[half].add_(functional.pad(missed.float(), (0, 0, 0, 1), value=1.0) @ noise)
        if self._projection is not None:
            self._held.append((self._projection(noise), missed))
            self._held_numbers += len(noise) * len(self._projection)
            if self._held_numbers >= _HELD_NUMBERS:
                self.flush()

    def flush(self) -> None:
        """Add the rows that were held back into the upper triangle of the second moments."""
        if self.moments is None or not self._held:
            return
        features = torch.cat([rows for rows, _ in self._held])
        for moments, missed in zip(
            self.moments, torch.cat([flags for _, flags in self._held], 1), strict=True
        ):
            # Picking out the misses saves work, but on a GPU the host would have to wait for their number.
            rows = features * missed[:, None] if features.is_cuda else features[missed]
            for start in range(0, len(moments) if len(rows) else 0, _STRIP):
                strip = slice(start, start + _STRIP)
                moments[strip, start:].add_(rows[:, strip].T @ rows[:, start:])
        self._held, self._held_numbers = [], 0
