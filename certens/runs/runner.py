"""Making a run of certificates, or going on with one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from certens.certification.job import Job, Outcome
from certens.errors import InputError
from certens.runs import identity, records, tables
from certens.runs.attempt import Attempt
from certens.runs.loading import Loaded, load, read_threat
from certens.runs.settings import NO_GRADIENT, RunSettings
from certens.runs.specification import RunSpecification, check_settings
from certens.runs.store import Run
from certens.storage import whole_file

_QUICK_TABLES = 2**24  # bytes of records whose tables take well under a second


class Certifying(Attempt[RunSettings, Job, Run]):
    kind = Run

    def _make_job(self, settings: RunSettings) -> Job:
        return _job(self.loaded, settings)

    def _specify(self, settled: RunSettings) -> RunSpecification:
        return identity.specify_run(self.job, self.loaded, settled)

    def _sample(self) -> None:
        if self.progress:
            self.job.suggest_targets(len(self.todo))
        self.job.certify(
            self._read,
            self.todo,
            self._keep,
            self._withdraw,
            labels=self.loaded.dataset.labels,
            gradients=self.settings.keep_gradients,
            progress=self.progress,
        )

    def _keep(self, outcome: Outcome) -> None:
        summary = outcome.summary
        if outcome.gradient is not None:  # before the record, which says that the input is done
            for index, gradient in zip(summary.index, outcome.gradient, strict=True):
                with whole_file(self.store.gradient_path(index)) as file:
                    np.save(file, gradient)
        fields = records.encode(summary, outcome.certificates)
        self._save(summary.index, summary.samples.max(-1), outcome.forms, fields)


def certify_run(
    settings: RunSettings,
    *,
    loaded: Loaded | None = None,
    progress: bool = True,
    only: Sequence[int] | None = None,
    saved: Callable[[], object] = lambda: None,
) -> tuple[Run, tables.Tables | None]:
    """Certify what this shard, or else `only`, still lacks. Each input is saved as it finishes.

    Also returns the tables, unless other shards still have some of the settings' inputs to do.
    """
    attempt = Certifying(settings, Path(settings.out), loaded=loaded, only=only, progress=progress)
    run = attempt.store
    try:
        attempt.work(saved)
    except KeyboardInterrupt:
        if attempt.is_alone and run.size() < _QUICK_TABLES:
            tables.write(run)
        raise
    if attempt.is_last():
        return run, tables.write(run)
    if attempt.todo and run.has_tables():  # from a process that asked for fewer inputs
        tables.write(run)
    return run, None


def rehearse(settings: RunSettings, device: str) -> tuple[range, RunSettings]:
    """Make an attempt's checks on the CPU, for a run on this kind of device, and start nothing.

    Returns the inputs and the settings that the run would have, but for those that its first process chooses.
    """
    run, loaded = Run.find(settings.out), load(settings)
    form = settings.form if device == "cpu" or settings.form == "single" else None  # it may need the GPU
    if run:
        settings = replace(settings, **run.spec.settings.fixed() | settings.fixed())
    job = _job(loaded, replace(settings, precision=None, device="cpu", form=form))
    settled = replace(identity.settled(job, loaded, settings), device=device)
    if run:
        check_settings(run.spec.settings, settled, run.folder)
        identity.check_inputs(run, run.heads(), loaded)
    job.prepare(0)
    loaded.dataset.check_classes(job.classes)
    if run:
        spec = replace(identity.specify_run(job, loaded, settled), settings=settled)
        identity.check_specification(run, spec, loaded)
    return loaded.indices, settled


def _job(loaded: Loaded, settings: RunSettings) -> Job:
    threats: Any = [read_threat(threat) for threat in settings.threats]
    job = Job(loaded.members, loaded.examples, replace(settings, threats=threats))
    if settings.keep_gradients and not job.method.order:
        raise InputError(NO_GRADIENT)
    return job
