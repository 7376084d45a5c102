"""The Monte Carlo pass: inputs in, tallies out.

Work goes in rounds. In each, every active input takes its next stage (the pilot, or the samples up to its
next look), packed into full batches. The host waits for the device once a round: to audit it, to choose
classes, and to let finished inputs leave and new ones enter.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from certens.engine.audit import Audit
from certens.engine.devices import is_out_of_memory
from certens.engine.engine import Engine
from certens.engine.randomness import seed_globally
from certens.errors import InputError
from certens.maths.panel import Panel
from certens.maths.tally import Features, Tally
from certens.sampling.accumulator import Accumulator, Projection
from certens.sampling.noise import Buffers
from certens.sampling.rounds import Round, Segment
from certens.sampling.streams import Stream, input_key
from certens.sampling.votes import Voting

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
class _Active:
    """An input that is being sampled. Stage 0 is the pilot, and stage k the samples up to the k-th look."""

    x: Tensor
    key: int
    tally: Tally
    stage: int


class Sampler:
    """`keep` gets tallies as they finish, a few at a time, with the form in which each member ran."""

    def __init__(
        self,
        engine: Engine,
        panel: Panel,
        plan: Plan,
        keep: Callable[[list[Tally], tuple[str, ...]], object],
        progress: Callable[[int], object] = lambda rows: None,
    ) -> None:
        self._engine, self._panel, self._plan = engine, panel, plan
        self._keep, self._progress = keep, progress
        self._example = engine.runner.example
        self._projection = Projection.of(plan.features, self._example) if plan.features else None
        self._stages = [(0, plan.n0), *zip((0, *plan.looks), plan.looks, strict=False)]
        self._chance = np.random.default_rng(plan.seed)  # for the audits, and a model's own draws
        self._done: list[tuple[list[Tally], tuple[str, ...]]] = []

    def run(self, inputs: Iterable[tuple[int, Tensor]]) -> None:
        """Sample pairs of an index and an input. Raises `Caught` if an audit fails."""
        seed_globally(self._example.device, int(self._chance.integers(2**63)))
        waiting = iter(inputs)
        active: list[_Active] = []
        with ThreadPoolExecutor(max(torch.get_num_threads() - 1, 1)) as threads:
            while True:
                try:
                    active += self._admit(active, waiting)
                except InputError:  # a broken image must not cost the inputs that have just finished
                    self._hand_over()
                    raise
                if not active:
                    return self._hand_over()
                try:
                    active = self._round(active, threads)
                    continue
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                self._engine.shrink()  # outside the handler, whose traceback holds the batch

    def _hand_over(self) -> None:
        if self._done:
            self._keep(*self._done.pop())

    def _admit(self, active: list[_Active], waiting: Iterator[tuple[int, Tensor]]) -> list[_Active]:
        """As many new inputs as the round after this one has room for."""
        runner, plan = self._engine.runner, self._plan
        classifiers, size = len(self._panel.names), self._example.shape[1:].numel()
        numbers = size + classifiers * (2 * runner.classes + len(plan.features or ()) ** 2) + 512
        if plan.sums:
            numbers += 2 * (classifiers + 1) * size
        staying = [self._stages[each.stage + 1] for each in active if each.stage + 1 < len(self._stages)]
        rows = _BATCHES_A_ROUND * runner.batch - sum(stop - start for start, stop in staying)
        room = min(
            math.ceil(rows / max(plan.n0, plan.looks[0])),
            max(_BYTES_A_ROUND // (8 * numbers), 1) - len(staying),
        )

        blank = np.zeros((classifiers, runner.classes), dtype=np.int64)
        first_stage = 0 if plan.n0 else 1
        return [
            _Active(
                x, input_key(plan.seed, i), Tally(i, blank[:, 0], np.zeros(classifiers), blank), first_stage
            )
            for i, x in islice(waiting, max(room, 0))
        ]

    def _round(self, active: list[_Active], threads: Executor) -> list[_Active]:
        """Take each input's next stage. Returns those that go on. After an error, none has changed."""
        samples, total = self._lay_out(active)
        audit = Audit(self._engine.runner, len(samples), self._chance)
        batches = self._batches(samples, total, audit, threads)
        for _ in islice(batches, _QUEUED_BATCHES if self._example.is_cuda else 0):
            pass
        self._hand_over()
        for _ in batches:
            pass
        tallies = self._tallies(active, samples, total)
        audit.check()
        for each, tally in zip(active, tallies, strict=True):
            each.tally = tally
            each.stage += 1

        looking = [each for each in active if 1 < each.stage < len(self._stages)]
        verdicts = self._plan.finished([each.tally for each in looking]) if looking else []
        for each, finished in zip(looking, verdicts, strict=True):
            if finished:
                each.stage = len(self._stages)
        if done := [each.tally for each in active if each.stage == len(self._stages)]:
            self._done.append((done, self._engine.runner.forms))
        return [each for each in active if each.stage < len(self._stages)]

    def _lay_out(self, active: list[_Active]) -> tuple[Round, Accumulator]:
        """Inputs enter last, so the pilots follow all the segments that keep sums: one for each half."""
        runner, device, classifiers = self._engine.runner, self._example.device, len(self._panel.names)
        segments, tops = [], []
        for owner, each in enumerate(active):
            (start, stop), stream = self._stages[each.stage], Stream(each.key, pilot=each.stage == 0)
            if self._plan.sums and each.stage:
                segments += [
                    Segment(owner, stream, start, stop // 2),
                    Segment(owner, stream, stop // 2, stop),
                ]
                tops += [each.tally.top] * 2
            else:
                segments.append(Segment(owner, stream, start, stop))
        samples = Round(
            torch.stack([each.x for each in active]).to(device).contiguous(), segments, runner.batch
        )
        top = torch.from_numpy(np.array(tops, np.int64).reshape(-1, classifiers)).to(device)
        return samples, Accumulator(samples, classifiers, runner.classes, top, self._projection)

    def _batches(self, samples: Round, total: Accumulator, audit: Audit, threads: Executor) -> Iterator[None]:
        """Run the round, pausing after each batch. No batch waits for the device."""
        runner, mixture = self._engine.runner, "mixture" in self._panel.names
        voting = Voting(runner, self._panel)
        buffers = Buffers(self._example, runner.batch, self._plan.sigma, mixture, threads)
        for number, batch in enumerate(samples):
            buffers.fill(samples, batch)
            ballot = voting(buffers.noisy, buffers.draws, batch.rows)
            total.add(batch, ballot.votes, buffers.noise[: batch.rows].flatten(1))
            if audit.wants(number):
                inputs = [piece.rows for piece in batch.pieces]
                audit.hold(number, inputs, buffers.noisy, ballot.votes, ballot.scores, ballot.ran)
            self._progress(batch.rows)
            yield
        total.flush()

    def _tallies(self, active: list[_Active], samples: Round, total: Accumulator) -> list[Tally]:
        """Each input's tally, with this round's totals from the device."""
        firsts = np.flatnonzero(np.diff([segment.owner for segment in samples.segments], prepend=-1))
        every_count = np.add.reduceat(total.counts.cpu().numpy(), firsts)
        sums, tallies = total.sums.cpu().numpy(), []
        for owner, (each, first, counts) in enumerate(zip(active, firsts, every_count, strict=True)):
            if counts[:, -1].any():
                exact = self._engine.runner.precision in ("float32", "float64")
                remedy = "Check its weights" if exact else "Use float32"
                raise InputError(
                    f"A model gave scores that are not finite at input {each.tally.index}. {remedy}."
                )
            if each.stage == 0:
                tally = replace(each.tally, top=counts.argmax(-1), pilot_rate=counts.max(-1) / self._plan.n0)
            else:
                tally = replace(
                    each.tally,
                    counts=each.tally.counts + counts[:, :-1],
                    sums=sums[first : first + 2] if self._plan.sums else None,
                    moments=total.moments[owner].cpu().numpy() if self._projection else None,
                )
            tallies.append(tally)
        return tallies
