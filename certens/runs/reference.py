"""A certification written as the log of Cohen et al.'s program (locuslab/smoothing)."""

import os
import time
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

from certens.certification.job import Job, Outcome
from certens.certification.smoothing import Fault
from certens.console import note
from certens.errors import InputError
from certens.runs.loading import load
from certens.runs.settings import RunSettings
from certens.runs.tables import DECIMALS, round_down
from certens.storage import saving

HEADER = b"idx\tlabel\tpredict\tradius\tcorrect\ttime\n"


def certify_to_log(settings: RunSettings) -> None:
    """Write a row to the file `settings.out` as each input finishes, with its ℓ2 radius rounded down."""
    path = Path(settings.out)
    _check_free(path)
    loaded = load(settings)
    job = Job(loaded.members, loaded.examples, settings)
    job.prepare(len(loaded.indices))
    loaded.dataset.check_classes(job.classes)
    note(f"The seed is {job.seed}.")
    _check_free(path)  # again, as loading takes a while
    clock = time.monotonic()

    def save(outcome: Outcome) -> None:
        nonlocal clock
        found, finished = outcome.certificates, outcome.summary.index
        now = time.monotonic()
        spent = timedelta(seconds=(now - clock) / len(finished))
        clock = now
        radii = round_down(found.radius[:, 0, 0])
        for index, predict, radius in zip(finished, found.prediction[:, 0], radii, strict=True):
            label = loaded.dataset.labels[index]
            row = index, label, predict, f"{radius:.{DECIMALS}f}", int(predict == label), spent
            log.add("\t".join(map(str, row)).encode() + b"\n")

    with saving(path):
        file = path.open("ab", buffering=0)
    with file:
        log = _Log(path, file)
        job.certify(loaded.inputs, loaded.indices, save, log.withdraw, progress=True)


class _Log:
    """A file, or a pipe. Of two jobs that start on one file, the first to finish an input keeps it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = len(HEADER)
        if not (path.is_file() and path.stat().st_size):
            self._write(HEADER)

    def add(self, row: bytes) -> None:
        if self._size == len(HEADER) and self._has_changed():
            raise InputError(f"Another program writes to {self._path} too. Choose another OUTFILE.")
        self._size += len(row)
        self._write(row)

    def withdraw(self, fault: Fault) -> None:
        """Take back every row."""
        if self._size == len(HEADER):
            return
        if not self._path.is_file() or self._has_changed():
            raise InputError(
                f"An audit withdrew the form {fault.form}: {fault.reason}.\n"
                f"The rows in {self._path} are void, and cannot be taken back."
            )
        self._file.truncate(len(HEADER))
        os.fsync(self._file.fileno())
        self._size = len(HEADER)

    def _has_changed(self) -> bool:
        return self._path.is_file() and self._path.stat().st_size != self._size

    def _write(self, line: bytes) -> None:
        with saving(self._path):
            while line:
                line = line[self._file.write(line) :]


def _check_free(path: Path) -> None:
    """Only an empty file, or our header without rows, may be written to."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. OUTFILE is the log to write, such as {path / 'log.tsv'}.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(HEADER) + 1) not in (b"", HEADER):
                raise InputError(f"{path} is not empty, and is left as it is. Choose another OUTFILE.")
