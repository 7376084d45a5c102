"""Adding a round's votes and noise into counts and sums, on the device and without waiting for it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from certens.maths.tally import Features
from certens.sampling.rounds import Batch, Piece, Round

_HELD_NUMBERS = 2**23  # a product of many rows at once repays the pass over a large matrix
_STRIP = 512
_SEGMENTS_AT_ONCE = 32  # in one product, whose cost for each row grows with their number


@dataclass(frozen=True)
class Projection:
    """`tally.Features`, on the device."""

    coordinates: Tensor
    basis: Tensor

    @staticmethod
    def of(features: Features, like: Tensor) -> "Projection":
        basis = torch.from_numpy(features.basis).to(like.device, like.dtype)
        return Projection(torch.from_numpy(features.coordinates).to(like.device), basis)

    def __len__(self) -> int:
        return len(self.coordinates) + len(self.basis)

    def __call__(self, noise: Tensor) -> Tensor:
        if len(self) == len(self.coordinates) == noise.shape[1]:
            return noise.clone()
        return torch.cat([noise.index_select(1, self.coordinates), noise @ self.basis.T], 1)


class Accumulator:
    """The arrays of a round's tallies: counts and sums for each segment, and second moments for each input.

    `counts` has one more class, for samples whose scores are not finite. Products are formed in the noise's
    own type, and added across batches in float64.
    """

    def __init__(
        self, samples: Round, counted: int, classes: int, top: Tensor, projection: Projection | None
    ) -> None:
        """The first segments keep sums. `top` is (those segments, classifiers): the pilot's classes."""
        self._samples, self._top, self._projection = samples, top, projection
        inputs = samples.inputs
        classifiers = top.shape[1]
        self.counts = inputs.new_zeros(len(samples.segments), counted, classes + 1, dtype=torch.int64)
        self.sums = inputs.new_zeros(len(top), classifiers + 1, inputs.shape[1:].numel(), dtype=torch.float64)
        self.moments: dict[int, Tensor] = {}  # by the input's place in the round
        self._voter = torch.arange(counted, device=inputs.device)[:, None]
        self._held: list[tuple[Tensor, Tensor]] = []  # rows of one input, on their way into its moments
        self._holder = 0  # that input's place in the round
        self._held_numbers = 0

    def add(self, batch: Batch, votes: Tensor, draws: Tensor | None) -> None:
        """`votes` is (counted, rows), with the classifiers first. Sums need the normal `draws`."""
        _, counted, classes = self.counts.shape
        cells = ((batch.segment * counted + self._voter) * classes + votes).flatten()
        self.counts.view(-1).scatter_add_(0, cells, torch.ones_like(cells))
        summed = [piece for piece in batch.pieces if piece.segment < len(self._top)]
        if not summed:
            return
        assert draws is not None
        rows = summed[-1].rows.stop
        noise = draws.flatten(1)
        missed = votes[: self._top.shape[1], :rows] != self._top.index_select(0, batch.segment[:rows]).T
        # A row for each classifier, which sums its misses' noise, and a row of ones, which sums all of it.
        weights = functional.pad(missed.to(noise.dtype), (0, 0, 0, 1), value=1.0)
        for start in range(0, len(summed), _SEGMENTS_AT_ONCE):
            self._add_sums(summed[start : start + _SEGMENTS_AT_ONCE], batch.segment, weights, noise)
        if self._projection is not None:
            features = self._projection(noise[:rows])
            for piece in summed:
                owner = self._samples.segments[piece.segment].owner
                self._hold(owner, features[piece.rows], missed[:, piece.rows])

    def flush(self) -> None:
        """Add the rows that were held back into the upper triangle of their input's second moments."""
        if not self._held:
            return
        features = torch.cat([rows for rows, _ in self._held])
        flags = torch.cat([missed for _, missed in self._held], 1)
        if self._holder not in self.moments:
            size = features.shape[1]
            self.moments[self._holder] = features.new_zeros(len(flags), size, size, dtype=torch.float64)
        for moments, missed in zip(self.moments[self._holder], flags, strict=True):
            # Picking out the misses saves work, but on a GPU the host would have to wait for their number.
            rows = features * missed[:, None] if features.is_cuda else features[missed]
            if not len(rows):
                continue
            for start in range(0, len(moments), _STRIP):
                strip = slice(start, start + _STRIP)
                moments[strip, start:].add_(rows[:, strip].T @ rows[:, start:])
        self._held, self._held_numbers = [], 0

    def _add_sums(self, pieces: list[Piece], segment: Tensor, weights: Tensor, noise: Tensor) -> None:
        """One product for all of these pieces: each has weights of its own, which are 0 outside its rows."""
        rows = slice(pieces[0].rows.start, pieces[-1].rows.stop)
        first, stop = pieces[0].segment, pieces[-1].segment + 1
        own = weights[None, :, rows]
        if stop - first > 1:
            own = own * (segment[rows] == torch.arange(first, stop, device=noise.device)[:, None, None])
        self.sums[first:stop].add_((own.flatten(0, 1) @ noise[rows]).view(stop - first, len(weights), -1))

    def _hold(self, owner: int, features: Tensor, missed: Tensor) -> None:
        if owner != self._holder or self._held_numbers >= _HELD_NUMBERS:
            self.flush()
        self._holder = owner
        self._held.append((features, missed))
        self._held_numbers += features.numel()
