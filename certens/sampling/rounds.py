"""The samples of one round, laid end to end and cut into batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certens.sampling.streams import Stream


@dataclass(frozen=True)
class Segment:
    """The samples `start` to `stop` of one stream. `owner` is its input's place in the round."""

    owner: int
    stream: Stream
    start: int
    stop: int


@dataclass(frozen=True)
class Piece:
    """The part of a segment, from its sample `start` on, that lies in some rows of a batch."""

    segment: int
    start: int
    rows: slice


@dataclass(frozen=True)
class Batch:
    first: int  # its first row's place in the round
    pieces: list[Piece]
    segment: Tensor  # of each row, on the device

    @property
    def rows(self) -> int:
        return self.pieces[-1].rows.stop


class Round:
    """All that the device needs of a round goes there at once, so that no batch waits for a copy."""

    def __init__(self, inputs: Tensor, segments: Sequence[Segment], batch: int) -> None:
        self.inputs, self.segments, self._batch = inputs, segments, batch
        ends = np.cumsum([each.stop - each.start for each in segments])
        self.samples = int(ends[-1])
        columns = [
            ends,
            [each.stop for each in segments] - ends,  # from a row's place in the round to its sample
            [each.owner for each in segments],
            np.array([each.stream.key for each in segments], np.uint64).view(np.int64),
            [each.stream.pilot for each in segments],
        ]
        table = torch.from_numpy(np.array(columns, np.int64)).to(inputs.device)
        self._ends, self.shift, self.owner, self.key, self.pilot = table.unbind()

    def __len__(self) -> int:
        """The number of batches."""
        return math.ceil(self.samples / self._batch)

    def __iter__(self) -> Iterator[Batch]:
        pieces: list[Piece] = []
        first = filled = 0
        for number, segment in enumerate(self.segments):
            start = segment.start
            while start < segment.stop:
                count = min(segment.stop - start, self._batch - filled)
                pieces.append(Piece(number, start, slice(filled, filled + count)))
                start += count
                filled += count
                if filled == self._batch or first + filled == self.samples:
                    places = torch.arange(first, first + filled, device=self.inputs.device)
                    yield Batch(first, pieces, torch.searchsorted(self._ends, places, right=True))
                    first += filled
                    pieces, filled = [], 0
