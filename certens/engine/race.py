"""Timing the forms and a few sizes of batch on the machine at hand, within a small share of the job."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from certens.engine.devices import is_out_of_memory
from certens.engine.faults import Caught
from certens.engine.forms.table import Form
from certens.engine.probe import repeated
from certens.engine.runner import Runner

_SHARE = 0.02  # of the job's time
_TRIAL = 4  # batches: about what it takes to check and time one challenger
_MARGIN = 0.97  # a challenger must take less than this share of the time, or noise would decide
_REMATCHES = 2


def race(runner: Runner, forms: Mapping[int, Sequence[Form]], largest_batch: int, samples: int) -> Runner:
    """The fastest runner that turns up. `forms` are those that each member may take."""
    if _SHARE * samples < _TRIAL * runner.batch:
        return runner
    contest = _Race(runner, samples)
    if contest.deadline == math.inf:  # sampling will meet the same trouble, and deal with it
        return runner
    # The plain model comes first, so that it is timed even if the race is cut short.
    contest.try_forms(forms, lambda form: not form.rewrites)
    contest.try_batches(largest_batch)
    contest.try_forms(forms, lambda form: form.rewrites)
    return contest.best


class _Race:
    def __init__(self, runner: Runner, samples: int) -> None:
        start = time.perf_counter()
        self.best = runner
        self._pace = {j: pace(runner, j) for j in runner.entries}
        self.deadline = start + _SHARE * samples * sum(self._pace.values())

    def try_forms(self, forms: Mapping[int, Sequence[Form]], wanted: Callable[[Form], bool]) -> None:
        """Members of one architecture race once: the others take the winner, if they pass in it."""
        winners: dict[str, Form] = {}
        for j, candidates in forms.items():
            member = self.best.checkers[j].member
            shapes = [weight.shape for weight in member.network.parameters()]
            architecture = f"{type(member.network)} {shapes}"
            if architecture in winners:
                winner = winners[architecture]
                if winner in candidates and self._is_new(j, winner):
                    self.best = _if_memory_allows(partial(self._in_form, j, winner)) or self.best
                    self._pace[j] = pace(self.best, j)
                continue
            twins = sum(type(each.member.network) is type(member.network) for each in self.best.checkers)
            for form in filter(wanted, candidates):
                if form.races and self._is_new(j, form) and self._has_time([j], twins * form.build_seconds):
                    self._duel(_if_memory_allows(partial(self._in_form, j, form)), [j])
            winners[architecture] = self.best.entries[j].form

    def try_batches(self, largest: int) -> None:
        """Halve the batch for as long as that is faster, or else double it."""
        members = list(self.best.entries)
        first = self.best.batch
        rebuilding = sum(entry.form.build_seconds for entry in self.best.entries.values())
        for factor in (0.5, 2):
            while 2 <= (batch := int(self.best.batch * factor)) <= largest:
                if not self._has_time(members, rebuilding, factor):
                    break
                if not self._duel(_if_memory_allows(partial(self._resized, batch)), members):
                    break
            if self.best.batch != first:
                return

    def _is_new(self, j: int, form: Form) -> bool:
        return form is not self.best.entries[j].form and form.name not in self.best.checkers[j].refused

    def _has_time(self, members: list[int], building: float, factor: float = 1) -> bool:
        trial = _TRIAL / 2 * factor * self.best.batch * sum(self._pace[j] for j in members)
        return time.perf_counter() + building + trial < self.deadline

    def _in_form(self, j: int, form: Form) -> Runner | None:
        entry = self.best.checkers[j].passing(form, self.best.batch)
        return None if entry is None else replace(self.best, entries={**self.best.entries, j: entry})

    def _resized(self, batch: int) -> Runner | None:
        entries = {}
        for j, entry in self.best.entries.items():
            resized = self.best.checkers[j].passing(entry.form, batch, entry.built)
            if resized is None:
                return None
            entries[j] = resized
        return replace(self.best, entries=entries, batch=batch)

    def _duel(self, challenger: Runner | None, members: list[int]) -> bool:
        """One that seems faster must stay so while the two take turns, as a machine's speed wanders."""
        if challenger is None:
            return False
        theirs = {j: pace(challenger, j) for j in members}

        def is_behind() -> bool:
            return sum(theirs.values()) >= _MARGIN * sum(self._pace[j] for j in members)

        for _ in range(_REMATCHES):
            if is_behind():
                return False
            for j in members:
                self._pace[j] = min(self._pace[j], pace(self.best, j))
                theirs[j] = min(theirs[j], pace(challenger, j))
        if is_behind():
            return False
        self.best = challenger
        self._pace.update(theirs)
        return True


def pace(runner: Runner, j: int) -> float:
    """One member's seconds for a sample, in a full batch. It is infinite if that fails."""
    batch = repeated(runner.checkers[j].member.probe.rows, runner.batch)
    _wait_for(batch.device)
    start = time.perf_counter()
    try:
        runner.scores([j], batch)
    except (Caught, RuntimeError):  # the plain model has not met a full batch before
        return math.inf
    _wait_for(batch.device)
    return (time.perf_counter() - start) / runner.batch


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _if_memory_allows(make: Callable[[], Runner | None]) -> Runner | None:
    try:
        return make()
    except RuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
