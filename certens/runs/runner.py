"""Making a run, or going on with one."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from certens.certification.job import Job, labels_of
from certens.runs import tables
from certens.runs.loading import Loaded, load, note, read_threat
from certens.runs.manifest import describe, identity
from certens.runs.records import Records
from certens.runs.settings import RunSettings
from certens.runs.store import Run, whole_file
from certens.sampling.engine import Engine


@dataclass(frozen=True)
class Attempt:
    """One process's part in a run, with everything checked and nothing sampled yet."""

    run: Run
    loaded: Loaded
    job: Job
    engine: Engine


def certify_run(settings: RunSettings, *, progress: bool = True) -> tuple[Run, tables.Tables | None]:
    """Certify what this shard still lacks, saving each input as it finishes.

    Also returns the tables, which a shard writes only if it leaves the run complete.
    """
    shard, shards = settings.share()
    with attempt(settings, tell=progress) as started:
        run, done = started.run, started.run.done()
        mine = started.loaded.indices[shard::shards]
        todo = [index for index in mine if index not in done]
        if progress and len(todo) < len(mine):
            note(f"{len(mine) - len(todo)} of {len(mine)} inputs are done already.")
        try:
            if todo:
                _sample(started, todo, progress)
        except KeyboardInterrupt:
            if shards == 1:
                tables.write(run)
            raise
    # Every shard saves before it looks, so the last to finish finds the run complete.
    complete = shards == 1 or set(started.loaded.indices) <= run.done()
    return run, tables.write(run) if complete else None


@contextmanager
def attempt(settings: RunSettings, *, tell: bool = True) -> Iterator[Attempt]:
    """Check the settings, the files and the models against each other and against the run, and start it."""
    run = Run.find(settings.out)
    loaded = load(settings, tell=tell)
    threats: Any = [read_threat(threat) for threat in settings.threats]
    precision = settings.precision or (run.manifest.settings["precision"] if run else None)
    job = Job(
        loaded.members,
        loaded.examples,
        replace(settings, threats=threats, precision=precision, device=_device(settings)),
    )
    same = identity(job, loaded, settings) | ({} if settings.seed is None else {"seed": job.seed})
    if run:
        run.manifest.check_same(same, settings.out)
    with job.engine() as engine:
        loaded.dataset.check_classes(engine.classes)
        run = run or Run.start(settings.out, describe(job, engine, loaded, settings))
        run.manifest.check_same(same | {"precision": engine.precision}, settings.out)
        job.seed = run.manifest.settings["seed"]
        run.request(loaded.indices)
        yield Attempt(run, loaded, job, engine)


def _sample(started: Attempt, todo: list[int], progress: bool) -> None:
    run, loaded = started.run, started.loaded
    labels = {index: int(loaded.dataset.labels[index]) for index in todo}
    keep = run.manifest.settings["keep_gradients"]
    outcomes = started.job.outcomes(
        started.engine, loaded.inputs(todo), len(todo), labels=labels, gradients=keep, progress=progress
    )
    with run.appending() as append:
        clock = time.monotonic()
        for outcome in outcomes:
            summary = outcome.summary
            if outcome.gradient is not None:  # before the record, which says that the input is done
                for index, gradient in zip(summary.index, outcome.gradient, strict=True):
                    with whole_file(run.gradient_path(index)) as file:
                        np.save(file, gradient)
            last, clock = clock, time.monotonic()
            seconds = (clock - last) * summary.samples / summary.samples.sum()
            append(Records(summary, outcome.certificates, labels_of(summary, labels), seconds))


def _device(settings: RunSettings) -> str | None:
    """Under torchrun, each rank takes a GPU of its own."""
    if "LOCAL_RANK" in os.environ and settings.device in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return settings.device
