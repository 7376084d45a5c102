"""The Monte Carlo pass: inputs in, tallies out.

Work goes in rounds. In each, every input in flight takes its next stage (the pilot, or the samples up to its
next look), packed into full batches. The host waits for the device once a round, to choose classes and to let
finished inputs leave and new ones enter.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from certens.errors import InputError
from certens.maths.tally import Features, Tally
from certens.sampling.accumulator import Accumulator, Projection
from certens.sampling.engine import Engine
from certens.sampling.isolation import seed_globally
from certens.sampling.noise import Source, Stream

_BATCHES_A_ROUND = 64
_BYTES_A_ROUND = 2**28
_QUEUED_BATCHES = 16  # keep a GPU busy while the host solves the last round's tallies


@dataclass(frozen=True)
class Plan:
    sigma: float
    seed: int
    n0: int
    looks: tuple[int, ...]  # cumulative sample counts, at which `finished` is asked
    sums: bool = False  # these two need a single look
    features: Features | None = None
    finished: Callable[[list[Tally]], Iterable[bool]] = lambda tallies: [False] * len(tallies)


@dataclass
class _Flight:
    """An input in flight. Stage 0 is the pilot, and stage k the samples up to the k-th look."""

    x: Tensor
    tally: Tally
    stage: int


@dataclass
class _Part:
    """The samples `start` to `stop` of one stream, and what they add up to."""

    x: Tensor
    stream: Stream
    start: int
    stop: int
    middle: int  # where the second half begins
    total: Accumulator = field(repr=False)


class Sampler:
    def __init__(
        self, engine: Engine, plan: Plan, progress: Callable[[int], object] = lambda rows: None
    ) -> None:
        self._engine, self._plan, self._progress = engine, plan, progress
        self._shape = tuple(engine.noisy.shape[1:])
        self._noise, self._draws = Source(self._shape, engine.device), Source(None, engine.device)
        self._projection = Projection.of(plan.features, engine.device) if plan.features else None
        self._stages = [(0, plan.n0), *zip((0, *plan.looks), plan.looks, strict=False)]

    def tallies(self, inputs: Iterable[tuple[int, Tensor]]) -> Iterator[list[Tally]]:
        """Tallies of (index, float32 input) pairs, a few at a time, as they finish."""
        seed_globally(self._engine.device, self._plan.seed)
        waiting = iter(inputs)
        flights: list[_Flight] = []
        done: list[Tally] = []
        while True:
            try:
                flights += self._admit(flights, waiting)
            except InputError:  # a broken image must not cost the inputs that have just finished
                if done:
                    yield done
                raise
            if not flights:
                break
            try:
                parts = [self._part(flight) for flight in flights]
                batches = self._batches(parts)
                for _ in islice(batches, _QUEUED_BATCHES if self._engine.device.type == "cuda" else 0):
                    pass
                if done:
                    yield done
                    done = []
                for _ in batches:
                    pass
            except torch.OutOfMemoryError:
                parts = []
            if parts:
                flights, done = self._land(flights, parts)
            else:  # outside the handler, whose traceback holds the batch. The round starts again.
                self._engine.shrink()
            del parts
        if done:
            yield done

    def _admit(self, flights: list[_Flight], waiting: Iterator[tuple[int, Tensor]]) -> list[_Flight]:
        """As many new inputs as the round after this one has room for."""
        engine, plan = self._engine, self._plan
        classifiers, size = len(engine.panel.names), math.prod(self._shape)
        numbers = size + classifiers * (engine.classes + len(plan.features or ()) ** 2) + 512
        numbers += 2 * (classifiers + 1) * size * plan.sums
        staying = [self._stages[f.stage + 1] for f in flights if f.stage + 1 < len(self._stages)]
        rows = _BATCHES_A_ROUND * engine.batch - sum(stop - start for start, stop in staying)
        room = min(
            math.ceil(rows / max(plan.n0, plan.looks[0])),
            max(_BYTES_A_ROUND // (8 * numbers), 1) - len(staying),
        )

        blank = np.zeros((classifiers, engine.classes), dtype=np.int64)
        return [
            _Flight(
                x.to(engine.device), Tally(index, blank[:, 0], np.zeros(classifiers), blank), int(not plan.n0)
            )
            for index, x in islice(waiting, max(room, 0))
        ]

    def _part(self, flight: _Flight) -> _Part:
        engine, plan, (start, stop) = self._engine, self._plan, self._stages[flight.stage]
        top = torch.from_numpy(flight.tally.top).to(engine.device) if plan.sums and flight.stage else None
        total = Accumulator(len(engine.panel.names), engine.classes, flight.x, top, self._projection)
        stream = Stream.of(plan.seed, flight.tally.index, pilot=flight.stage == 0)
        return _Part(flight.x, stream, start, stop, stop if top is None else stop // 2, total)

    def _batches(self, parts: list[_Part]) -> Iterator[None]:
        """Run the parts' samples, pausing after each batch. Nothing in here waits for the device."""
        engine = self._engine
        noise = torch.empty_like(engine.noisy)
        for pieces in _pack(parts, engine.batch):
            for part, start, rows in pieces:
                self._noise.fill(noise[rows], part.stream, start)
                torch.add(part.x, noise[rows], alpha=self._plan.sigma, out=engine.noisy[rows])
                if "mixture" in engine.panel.names:
                    self._draws.fill(engine.draws[rows], part.stream, start)
            votes = engine.votes(rows.stop)
            for part, start, rows in pieces:
                count = rows.stop - rows.start
                part.total.add(votes[:, rows], noise[rows].reshape(count, -1), int(start >= part.middle))
                if start + count == part.stop:
                    part.total.flush()
            self._progress(rows.stop)
            yield

    def _land(self, flights: list[_Flight], parts: list[_Part]) -> tuple[list[_Flight], list[Tally]]:
        """Bring a round's totals to the host. Returns the inputs that go on, and the finished tallies."""
        every_count = _host(torch.stack([part.total.counts for part in parts]))
        for flight, part, counts in zip(flights, parts, every_count, strict=True):
            if counts[:, -1].any():
                remedy = "Check its weights" if self._engine.precision == "float32" else "Use float32"
                raise InputError(
                    f"A model gave scores that are not finite at input {flight.tally.index}. {remedy}."
                )
            if flight.stage == 0:
                flight.tally = replace(
                    flight.tally, top=counts.argmax(-1), pilot_rate=counts.max(-1) / part.stop
                )
            else:
                sums, moments = (
                    None if t is None else _host(t) for t in (part.total.sums, part.total.moments)
                )
                flight.tally = replace(
                    flight.tally, counts=flight.tally.counts + counts[:, :-1], sums=sums, moments=moments
                )
            flight.stage += 1

        looking = [flight for flight in flights if 1 < flight.stage < len(self._stages)]
        verdicts = self._plan.finished([flight.tally for flight in looking]) if looking else []
        for flight, finished in zip(looking, verdicts, strict=True):
            if finished:
                flight.stage = len(self._stages)
        going = [flight for flight in flights if flight.stage < len(self._stages)]
        return going, [flight.tally for flight in flights if flight.stage == len(self._stages)]


def _pack(parts: list[_Part], batch: int) -> Iterator[list[tuple[_Part, int, slice]]]:
    """Batches as lists of (part, first sample, rows of the batch). No piece spans both halves."""
    pieces, filled = [], 0
    for part in parts:
        start = part.start
        while start < part.stop:
            count = min((part.middle if start < part.middle else part.stop) - start, batch - filled)
            pieces.append((part, start, slice(filled, filled + count)))
            start, filled = start + count, filled + count
            if filled == batch:
                yield pieces
                pieces, filled = [], 0
    if pieces:
        yield pieces


def _host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
