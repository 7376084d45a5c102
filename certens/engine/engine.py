"""What is kept of some models between calls: that they were examined, and the forms that won."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from certens.engine import choosing
from certens.engine.choosing import Hint, Request
from certens.engine.devices import keep_freed_memory
from certens.engine.faults import Fault
from certens.engine.isolation import isolated
from certens.engine.member import examine
from certens.engine.runner import Runner
from certens.engine.snapshot import Snapshot
from certens.engine.surroundings import Surroundings
from certens.errors import InputError
from certens.models import at_noises

_GROWTH = 4  # an engine races again once it has been asked for this many times the samples


class Engine:
    """Use it inside `session`. A runner serves only while the models and the request stay as they were."""

    def __init__(self, models: Sequence[nn.Module], *, kept: bool = False) -> None:
        """One that is `kept` serves several jobs, between which anything may change."""
        self.models, self._kept = models, kept
        self._snapshot: Snapshot | None = None
        self._surroundings: Surroundings | None = None  # as the last job left them
        self._request: Request | None = None
        self._runner: Runner | None = None
        self._hint: Hint | None = None
        self._faults: list[Fault] = []
        self._served = self._raced_for = 0  # samples
        self._from_earlier_job = False

    def __getstate__(self) -> dict[str, object]:
        """A copy starts afresh, as forms cannot be copied, and would be those of other weights."""
        return vars(Engine(self.models, kept=self._kept))

    @contextmanager
    def session(self, device: torch.device) -> Iterator[None]:
        """The models may run inside this block. They and torch are as they were afterwards."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = self._runner = None  # which frees their memory first
            self._snapshot = Snapshot(self.models)
        elif self._surroundings and not self._surroundings.is_current():
            self._runner = None
        with isolated(self.models, self._snapshot, device):
            yield

    @property
    def runner(self) -> Runner:
        assert self._runner is not None, "prepare comes first"
        return self._runner

    def prepare(self, request: Request, examples: Tensor, samples: int, avoid: Sequence[Fault] = ()) -> None:
        """Get a runner ready for a job of about this many samples, on inputs like these."""
        if request != self._request:
            self._request = request
            self._runner = self._hint = None
            self._served = self._raced_for = 0
        if request.device.type == "cpu":
            keep_freed_memory()
        for fault in avoid:
            self.distrust(fault)
        samples += self._served
        if self._runner is None:
            self._surroundings = None
            if self._from_earlier_job and self._faults:  # which were about other weights or settings
                self._faults, self._hint = [], None
            self._from_earlier_job = False
            self._keep(self._examined(request, examples, samples))
        self._keep(choosing.refit(self.runner, request, self._faults, self._hint))
        if samples >= _GROWTH * self._raced_for:
            self._keep(choosing.fastest(self.runner, request, self._faults, samples, self._raced_for))
            self._raced_for = samples

    def end_job(self, samples: int) -> None:
        """A job has ended after about this many samples, or has failed with none."""
        self._served += samples
        self._from_earlier_job = True
        if not samples:
            self._runner = None
        elif self._kept and self._snapshot and self._surroundings is None:
            self._surroundings = Surroundings(self._snapshot.others, self._snapshot.known)

    def distrust(self, fault: Fault) -> None:
        """The next `prepare` moves that member to a safer form, at the same precision."""
        if self._from_earlier_job:  # something outside the model may have changed since it was examined
            self._runner = None
        elif fault not in self._faults:
            self._faults.append(fault)
            if self._runner:
                others = {j: entry for j, entry in self._runner.entries.items() if j != fault.member}
                self._runner = replace(self._runner, entries=others)

    def shrink(self) -> None:
        """Halve the batch, after the device ran out of memory. The precision stays."""
        assert self._request is not None
        self._runner = choosing.halved(self.runner)  # which frees its graphs first
        self._keep(choosing.refit(self._runner, self._request, self._faults, self._hint))

    def _examined(self, request: Request, examples: Tensor, samples: int) -> Runner:
        models = at_noises(self.models, request.noises)
        batched = request.form != "single"
        members = examine(models, request.noises, examples.to(request.dtype), request.device, batched=batched)
        classes = [member.classes for member in members]
        if len(set(classes)) > 1:
            raise InputError(f"The members have {classes} classes. An ensemble needs the same in each.")
        return choosing.first_runner(members, request, self._faults, samples, self._hint)

    def _keep(self, runner: Runner) -> None:
        self._runner = runner
        self._hint = Hint(runner.forms, runner.batch)
