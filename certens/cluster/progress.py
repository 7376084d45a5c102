"""How far a run has got, while other processes work on it."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from certens.cluster.submissions import QueuedJob, live_jobs
from certens.runs.store import Run, Withdrawal

_QUIET_SECONDS = 60  # or three inputs' time: a process that has saved nothing for longer is taken for dead


@dataclass(frozen=True)
class Progress:
    run: Run | None  # None until the first of its jobs starts
    done: int
    missing: list[int]
    forms: Counter[tuple[str, ...] | None]  # how many of the finished inputs ran in each
    seconds_each: float | None  # one process's time for an input, so far
    working: int  # processes that saved an input lately
    jobs: list[QueuedJob]


def progress(folder: Path) -> Progress:
    run = Run.find(folder)
    heads = run.heads() if run else []
    jobs = live_jobs(folder)
    if not jobs:
        run = Run.open(folder)
    requested = set[int]().union(*(run.requests() if run else ()), *(job.inputs for job in jobs))
    missing = sorted(requested.difference(head.idx for head in heads))
    each = sum(head.seconds for head in heads) / len(heads) if heads else None
    lately = time.time() - max(_QUIET_SECONDS, 3 * (each or 0))
    working = sum(path.stat().st_mtime > lately for path in run.files()) if run else 0
    return Progress(run, len(heads), missing, Counter(head.forms for head in heads), each, working, jobs)


@dataclass
class Follower:
    """`Run.done` for asking often: it reads only what is new, and the run need not have started."""

    folder: Path
    withdrawals: list[Withdrawal] = field(default_factory=list)
    _read: dict[Path, int] = field(default_factory=dict)
    _done: set[int] = field(default_factory=set)

    def done(self) -> set[int]:
        if run := Run.find(self.folder):
            if (withdrawals := run.withdrawals()) != self.withdrawals:
                self.withdrawals, self._read, self._done = withdrawals, {}, set()
            self._done.update(head.idx for head, _ in run.standing(self._new_lines(run)))
        return self._done

    def _new_lines(self, run: Run) -> Iterator[bytes]:
        for path in run.files():
            with path.open("rb") as file:
                file.seek(self._read.setdefault(path, 0))
                for line in file:
                    yield line
                    if not line.endswith(b"\n"):  # it may be half written
                        break
                    self._read[path] += len(line)
