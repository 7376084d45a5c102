"""How far a run has got, while other processes work on it."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from certens.runs import records
from certens.runs.store import Run
from certens.runs.submissions import QueuedJob, live_jobs

_QUIET_SECONDS = 60  # or three inputs' time: a process that has saved nothing for longer is taken for dead


@dataclass(frozen=True)
class Progress:
    run: Run | None  # None until the first of its jobs starts
    done: int
    missing: list[int]
    seconds_each: float | None  # one process's time for an input, so far
    working: int  # processes that saved an input lately
    jobs: list[QueuedJob]


def progress(folder: Path) -> Progress:
    run = Run.find(folder)
    seconds = {index: records.seconds_of(line) for index, line in run.finished()} if run else {}
    jobs = live_jobs(folder)
    if not jobs:
        run = Run.open(folder)
    requested = (run.requested() if run else set()).union(*(job.inputs for job in jobs))
    each = sum(seconds.values()) / len(seconds) if seconds else None
    lately = time.time() - max(_QUIET_SECONDS, 3 * (each or 0))
    working = sum(path.stat().st_mtime > lately for path in run.files()) if run else 0
    return Progress(run, len(seconds), sorted(requested - seconds.keys()), each, working, jobs)


@dataclass
class Follower:
    """`Run.done` for asking often: it reads only what is new, and the run need not have started."""

    folder: Path
    _read: dict[Path, int] = field(default_factory=dict)
    _done: set[int] = field(default_factory=set)

    def done(self) -> set[int]:
        run = Run.find(self.folder)
        for path in run.files() if run else ():
            with path.open("rb") as file:
                file.seek(self._read.setdefault(path, 0))
                for line in file:
                    if (index := records.index_of(line)) is not None and records.is_intact(line):
                        self._done.add(index)
                    if not line.endswith(b"\n"):  # it may be half written
                        break
                    self._read[path] += len(line)
        return self._done
