"""The Monte Carlo pass: inputs in, tallies out.

Work goes in rounds. In each, every active input takes its next stage (the pilot, or the samples up to its
next look), packed into full batches with the inputs that need the same members. The host waits for the device
after each such group: to audit it, to choose classes, and to let finished inputs leave and new ones enter.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor

from certens.engine import needs
from certens.engine.audit import Audit
from certens.engine.devices import is_out_of_memory
from certens.engine.engine import Engine
from certens.engine.randomness import seed_globally
from certens.errors import InputError
from certens.maths.arrays import Marks
from certens.maths.noises import Noise
from certens.maths.tally import Features, Tally
from certens.maths.voters import Voters
from certens.sampling.accumulator import Accumulator, Projection
from certens.sampling.noise import Buffers
from certens.sampling.rounds import Round, Segment
from certens.sampling.streams import Stream, input_key
from certens.sampling.votes import Voting, counted_names

_BATCHES_A_ROUND = 64
_BYTES_A_ROUND = 2**28
_QUEUED_BATCHES = 16  # keep a GPU busy while the host solves the last round's tallies


@dataclass(frozen=True)
class Plan:
    noises: tuple[Noise, ...]  # one for all members, or one for each
    seed: int
    n0: int
    looks: tuple[int, ...]  # cumulative sample counts
    sums: bool = False
    features: Features | None = None
    # Asked at each look but the last: which of the live (inputs, classifiers) may stop.
    finished: Callable[[list[Tally], Marks], Marks] = lambda tallies, live: ~live


@dataclass
class _Active:
    """An input that is being sampled. Stage 0 is the pilot, and stage k the samples up to the k-th look."""

    x: Tensor
    key: int
    tally: Tally
    stage: int
    live: Marks  # the classifiers that go on


class Sampler:
    """`keep` gets tallies as they finish, a few at a time, with the form in which each member ran."""

    def __init__(
        self,
        engine: Engine,
        voters: Voters,
        plan: Plan,
        keep: Callable[[list[Tally], tuple[str, ...]], object],
        progress: Callable[[int], object] = lambda rows: None,
    ) -> None:
        self._engine, self._voters, self._plan = engine, voters, plan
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
                for members, group in self._groups(active).items():
                    while not self._took_stage(group, members, threads):
                        self._engine.shrink()  # outside the handler, whose traceback holds the batch
                active = self._going_on(active)

    def _hand_over(self) -> None:
        if self._done:
            self._keep(*self._done.pop())

    def _admit(self, active: list[_Active], waiting: Iterator[tuple[int, Tensor]]) -> list[_Active]:
        """As many new inputs as the round after this one has room for."""
        runner, plan = self._engine.runner, self._plan
        classifiers = len(self._voters.names)
        size = self._example.shape[1:].numel()
        features = len(plan.features) if plan.features else 0
        numbers = size + classifiers * (2 * runner.classes + features**2) + 512  # that one input holds
        if plan.sums:
            numbers += 4 * (classifiers + 1) * size
        staying = [self._stages[each.stage + 1] for each in active if each.stage + 1 < len(self._stages)]
        rows = _BATCHES_A_ROUND * runner.batch - sum(stop - start for start, stop in staying)
        room = min(
            math.ceil(rows / max(plan.n0, plan.looks[0])),
            max(_BYTES_A_ROUND // (8 * numbers), 1) - len(staying),
        )

        blank = np.zeros((classifiers, runner.classes), dtype=np.int64)
        first_stage = 0 if plan.n0 else 1
        keeps_input = any(noise.caps_needed for noise in plan.noises)
        admitted = []
        for index, x in islice(waiting, max(room, 0)):
            clean = x.cpu().numpy().ravel() if keeps_input else None
            tally = Tally(index, blank[:, 0], np.zeros(classifiers), blank, clean=clean)
            live = np.ones(classifiers, bool)
            admitted.append(_Active(x, input_key(plan.seed, index), tally, first_stage, live))
        return admitted

    def _groups(self, active: list[_Active]) -> dict[frozenset[int], list[_Active]]:
        """The inputs, by the members that their unfinished classifiers need."""
        groups = defaultdict(list)
        for each in active:
            groups[needs.needed_by(compress(self._voters.names, each.live), self._voters)].append(each)
        return groups

    def _took_stage(self, group: list[_Active], members: frozenset[int], threads: Executor) -> bool:
        """Take each input's next stage. False, with none of them changed, if memory ran out."""
        try:
            samples, accumulator = self._lay_out(group)
            audit = Audit(self._engine.runner, len(samples), self._chance)
            batches = self._batches(samples, members, accumulator, audit, threads)
            for _ in islice(batches, _QUEUED_BATCHES if self._example.is_cuda else 0):
                pass
            self._hand_over()
            for _ in batches:
                pass
            tallies = self._tallies(group, samples, accumulator)
            audit.check()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        for each, tally in zip(group, tallies, strict=True):
            each.tally = tally
            each.stage += 1
        return True

    def _going_on(self, active: list[_Active]) -> list[_Active]:
        """Look at the inputs, and set aside those whose classifiers have all stopped."""
        if looking := [each for each in active if 1 < each.stage < len(self._stages)]:
            live = np.stack([each.live for each in looking])
            live &= ~self._plan.finished([each.tally for each in looking], live)
            for each, own in zip(looking, live, strict=True):
                each.live = own
                if not own.any():
                    each.stage = len(self._stages)
        if done := [each.tally for each in active if each.stage == len(self._stages)]:
            self._done.append((done, self._engine.runner.forms))
        return [each for each in active if each.stage < len(self._stages)]

    def _lay_out(self, active: list[_Active]) -> tuple[Round, Accumulator]:
        """Inputs enter last, so the pilots follow all the segments that keep sums: one for each half."""
        runner = self._engine.runner
        device = self._example.device
        segments, tops = [], []
        for owner, each in enumerate(active):
            start, stop = self._stages[each.stage]
            stream = Stream(each.key, pilot=each.stage == 0)
            if self._plan.sums and not stream.pilot:
                middle = start + stop // 2 - start // 2
                segments += [Segment(owner, stream, start, middle), Segment(owner, stream, middle, stop)]
                tops += [each.tally.top] * 2
            else:
                segments.append(Segment(owner, stream, start, stop))
        inputs = torch.stack([each.x for each in active]).to(device).contiguous()
        samples = Round(inputs, segments, runner.batch)
        top = torch.from_numpy(np.array(tops, np.int64).reshape(-1, len(self._voters.names))).to(device)
        return samples, Accumulator(
            samples, len(counted_names(self._voters)), runner.classes, top, self._projection
        )

    def _batches(
        self,
        samples: Round,
        members: frozenset[int],
        accumulator: Accumulator,
        audit: Audit,
        threads: Executor,
    ) -> Iterator[None]:
        """Run the round, pausing after each batch. Only `Voting` may wait for the device."""
        runner, noises = self._engine.runner, self._plan.noises
        voting = Voting(runner, self._voters, members, exact=noises[0].is_exact)
        rows = runner.rows_to_run(min(samples.samples, runner.batch))
        buffers = Buffers(self._example, rows, noises, "mixture" in self._voters.names, threads)
        for number, batch in enumerate(samples):
            buffers.fill(samples, batch)
            ballot = voting(buffers.noisy, buffers.mixture_draws, batch.rows)
            accumulator.add(batch, ballot.votes, buffers.draws.get("normal"))
            if audit.wants(number):
                inputs = [piece.rows for piece in batch.pieces]
                audit.hold(number, inputs, buffers.noisy, ballot.votes, ballot.scores, ballot.ran)
            self._progress(batch.rows)
            yield
        accumulator.flush()

    def _tallies(self, active: list[_Active], samples: Round, accumulator: Accumulator) -> list[Tally]:
        """Each input's tally, with this round's totals from the device."""
        firsts = np.flatnonzero(np.diff([segment.owner for segment in samples.segments], prepend=-1))
        every_count = np.add.reduceat(accumulator.counts.cpu().numpy(), firsts)
        sums = accumulator.sums.cpu().numpy()
        names = self._voters.names
        tallies = []
        for owner, (each, first, votes) in enumerate(zip(active, firsts, every_count, strict=True)):
            if votes[:, -1].any():
                full_precision = self._engine.runner.precision in ("float32", "float64")
                remedy = "Check its weights" if full_precision else "Use float32"
                raise InputError(
                    f"A model gave scores that are not finite at input {each.tally.index}. {remedy}."
                )
            counts, members = votes[: len(names), :-1], votes[len(names) :, :-1]
            if each.stage == 0:
                rate = counts.max(-1) / self._plan.n0
                tallies.append(replace(each.tally, top=counts.argmax(-1), pilot_rate=rate))
                continue
            more = replace(each.tally, counts=counts, member_counts=members if len(members) else None)
            if self._plan.sums:
                own = sums[first : first + 2].swapaxes(0, 1)
                more = replace(more, miss_sums=own[:-1], noise_sums=np.broadcast_to(own[-1], own[:-1].shape))
            if self._projection:
                more = replace(more, moments=accumulator.moments[owner].cpu().numpy())
            tallies.append(each.tally.plus(more, each.live, "mixture" in compress(names, each.live)))
        return tallies
