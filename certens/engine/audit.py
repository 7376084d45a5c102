"""A few of a round's real samples, through the reference, before the round's votes are kept."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certens.engine import randomness
from certens.engine.agreement import TOLERANCE, describe
from certens.engine.faults import Caught, Fault
from certens.engine.reference import CHANGES, Alone
from certens.engine.runner import DRAWS, Runner

_SHARE = 0.01  # of a round's time, once its first two samples are audited
_MOST_BATCHES = 32
SLACK = 2.5  # on the probe's tolerance, since the worst of thousands of samples rounds worse


@dataclass(frozen=True)
class _Pair:
    """Two samples, each member's scores on them, and whether those are its own."""

    noisy: Sequence[Tensor]  # under one noise for all members, or under each one's
    scores: Mapping[int, Tensor]
    ran: Mapping[int, Tensor]  # only for the members that a consensus can skip


class Audit:
    """Of one round. It holds a pair of samples from the last batch, and from some others at random."""

    def __init__(self, runner: Runner, batches: int, chance: np.random.Generator) -> None:
        self._runner, self._chance, self._start = runner, chance, time.perf_counter()
        earlier = chance.choice(batches - 1, min(batches, _MOST_BATCHES) - 1, replace=False)
        self._pairs: dict[int, _Pair | None] = dict.fromkeys([batches - 1, *earlier.tolist()])

    def wants(self, batch: int) -> bool:
        return batch in self._pairs

    def hold(
        self,
        batch: int,
        inputs: list[slice],
        noisy: Sequence[Tensor],
        votes: Tensor,
        scores: Mapping[int, Tensor],
        ran: Mapping[int, Tensor],
    ) -> None:
        """Keep a sample, and one of the same input with other votes if there is one. It waits for nothing.

        `inputs` are the rows of each input in the batch.
        """
        first = int(self._chance.integers(inputs[-1].stop))
        own = next(rows for rows in inputs if first < rows.stop)
        count = own.stop - own.start
        turn = int(self._chance.integers(count))
        differs = (votes[:, own] != votes[:, first, None]).any(0)
        second = (differs.roll(-turn).byte().argmax() + turn) % count + own.start
        rows = torch.stack([torch.full_like(second, first), second])
        picked = ({j: each.index_select(0, rows) for j, each in part.items()} for part in (scores, ran))
        self._pairs[batch] = _Pair([each.index_select(0, rows) for each in noisy], *picked)

    def check(self) -> None:
        """Raises `Caught` on a disagreement. The device must have finished the round."""
        now = time.perf_counter()
        deadline = now + _SHARE * (now - self._start)
        audited = [j for j in self._runner.entries if not self._runner.checkers[j].member.reference.draws]
        for j in self._runner.entries:
            self._check_state(j)
        for pair in filter(None, self._pairs.values()):
            for j in audited:
                if j in pair.scores:
                    self._check_samples(j, pair)
            if time.perf_counter() > deadline:
                break

    def _check_state(self, j: int) -> None:
        """A form that is the user's own module shares its state with the reference, and drifts with it."""
        member, form = self._runner.checkers[j].member, self._runner.entries[j].form
        if not form.rewrites and not member.reference.repeats(member.probe):
            raise Caught(Fault(j, form.name, CHANGES))

    def _check_samples(self, j: int, pair: _Pair) -> None:
        checker, entry = self._runner.checkers[j], self._runner.entries[j]
        reference, noisy, scores = checker.member.reference, pair.noisy[j % len(pair.noisy)], pair.scores[j]
        if j in pair.ran:
            noisy, scores = noisy[pair.ran[j]], scores[pair.ran[j]]
        if not len(noisy):
            return
        alone, tolerance = reference.alone, checker.tolerance
        if checker.precision == torch.int8:
            # It is a classifier of its own. Rounding in its float layers can move a few bytes by one step.
            noisy = noisy if checker.denoise is None else checker.denoise(noisy)
            alone, tolerance = Alone(entry.built, noisy.device, alone.copies), TOLERANCE[torch.float16]
        before = randomness.state(alone.device)
        expected = alone(noisy)
        if randomness.state(alone.device) != before:
            if entry.form.name != "single":
                raise Caught(Fault(j, entry.form.name, DRAWS))
        elif (error := reference.scale.widened_by(expected).error(scores, expected)) > SLACK * tolerance:
            raise Caught(Fault(j, entry.form.name, describe(error)))
