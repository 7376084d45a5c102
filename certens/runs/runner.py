"""Making a run, or going on with one."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from certens.certification.job import Job, Outcome, labels_of
from certens.console import note
from certens.runs import tables
from certens.runs.identity import describe, identity
from certens.runs.loading import Loaded, load, read_threat
from certens.runs.records import Records
from certens.runs.settings import RunSettings
from certens.runs.store import Run
from certens.storage import whole_file

_QUICK_TABLES = 2**24  # bytes of records whose tables take well under a second


@dataclass(frozen=True)
class Attempt:
    """One process's part in a run, with everything checked and nothing sampled yet."""

    run: Run
    loaded: Loaded
    job: Job


def certify_run(
    settings: RunSettings,
    *,
    progress: bool = True,
    only: Sequence[int] | None = None,
    saved: Callable[[], object] = lambda: None,
) -> tuple[Run, tables.Tables | None]:
    """Certify what this shard, or else `only`, still lacks. Each input is saved as it finishes.

    Also returns the tables, unless other shards still have some of the settings' inputs to do.
    """
    shard, shards = settings.share()
    with attempt(settings, tell=progress) as started:
        run, done, asked = started.run, started.run.done(), started.loaded.indices
        mine = asked[shard::shards] if only is None else only
        alone, todo = len(mine) == len(asked), [index for index in mine if index not in done]
        if progress and len(todo) < len(mine):
            note(f"{len(mine) - len(todo)} of {len(mine)} inputs are done already.")
        try:
            if todo:
                _sample(started, todo, progress, saved)
        except KeyboardInterrupt:
            if alone and run.size() < _QUICK_TABLES:
                tables.write(run)
            raise
    # Every shard saves before it looks, so the last to finish finds the run complete.
    if alone or run.done().issuperset(asked):
        return run, tables.write(run)
    if todo and tables.exist(run):  # from a process that asked for fewer inputs
        tables.write(run)
    return run, None


@contextmanager
def attempt(settings: RunSettings, *, tell: bool = True) -> Iterator[Attempt]:
    """Check the settings, the files and the models against each other and against the run, and start it."""
    run = Run.find(settings.out)
    loaded = load(settings, tell=tell)
    precision = settings.precision or (run.manifest.settings["precision"] if run else None)
    job = _job(loaded, replace(settings, precision=precision, device=_device(settings)))
    same = identity(job, loaded, settings) | settings.fixed()
    if run:
        run.manifest.check_same(same, settings.out)
    job.prepare(len(loaded.indices))
    loaded.dataset.check_classes(job.classes)
    run = run or Run.start(settings.out, describe(job, loaded, settings))
    run.manifest.check_same(same | {"precision": job.precision}, settings.out)
    job.seed = run.manifest.settings["seed"]
    run.request(loaded.indices)
    yield Attempt(run, loaded, job)


def rehearse(settings: RunSettings, device: str) -> tuple[range, dict[str, Any]]:
    """Make `attempt`'s checks on the CPU, for a run on this kind of device, and write nothing.

    Returns the inputs and the settings that the run would have, but for those that its first process chooses.
    """
    run, loaded = Run.find(settings.out), load(settings)
    job = _job(loaded, replace(settings, precision=None, device="cpu"))
    same = identity(job, loaded, settings) | settings.fixed() | {"device": device}
    if run:
        run.manifest.check_same(same, settings.out)
    job.prepare(0)
    loaded.dataset.check_classes(job.classes)
    return loaded.indices, same


def _job(loaded: Loaded, settings: RunSettings) -> Job:
    threats: Any = [read_threat(threat) for threat in settings.threats]
    return Job(loaded.members, loaded.examples, replace(settings, threats=threats))


def _sample(started: Attempt, todo: list[int], progress: bool, saved: Callable[[], object]) -> None:
    run, loaded = started.run, started.loaded
    labels = {index: int(loaded.dataset.labels[index]) for index in todo}
    keep = run.manifest.settings["keep_gradients"]
    append, clock, first = run.appender(), time.monotonic(), True

    def save(outcome: Outcome) -> None:
        nonlocal clock, first
        summary = outcome.summary
        if first:
            tables.discard(run)
            first = False
        if outcome.gradient is not None:  # before the record, which says that the input is done
            for index, gradient in zip(summary.index, outcome.gradient, strict=True):
                with whole_file(run.gradient_path(index)) as file:
                    np.save(file, gradient)
        last, clock = clock, time.monotonic()
        seconds = (clock - last) * summary.samples / summary.samples.sum()
        append(Records(summary, outcome.certificates, labels_of(summary, labels), seconds))
        saved()

    started.job.certify(
        loaded.inputs, todo, save, lambda fault: None, labels=labels, gradients=keep, progress=progress
    )


def _device(settings: RunSettings) -> str | None:
    """Under torchrun, each rank takes a GPU of its own."""
    if "LOCAL_RANK" in os.environ and settings.device in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return settings.device
