"""A certification written as the log of Cohen et al.'s program (locuslab/smoothing)."""

import time
from datetime import timedelta
from pathlib import Path

from certens.certification.job import Job, Outcome
from certens.console import note
from certens.errors import InputError
from certens.runs.loading import load
from certens.runs.settings import RunSettings
from certens.runs.tables import DECIMALS, round_down

COLUMNS = ("idx", "label", "predict", "radius", "correct", "time")
_LONGEST_HEADER = 1000


def certify_to_log(settings: RunSettings) -> None:
    """Write a row to the file `settings.out` as each input finishes, with its ℓ2 radius rounded down."""
    path = Path(settings.out)
    _check_free(path)
    loaded = load(settings)
    job = Job(loaded.members, loaded.examples, settings)
    job.prepare(len(loaded.indices))
    loaded.dataset.check_classes(job.classes)
    note(f"The seed is {job.seed}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    _check_free(path)  # again, as loading takes a while
    clock = time.monotonic()

    def begin(*_: object) -> None:
        if path.is_file():
            log.truncate(0)
        print(*COLUMNS, sep="\t", file=log)

    def save(outcome: Outcome) -> None:
        nonlocal clock
        found, finished = outcome.certificates, outcome.summary.index
        last, clock = clock, time.monotonic()
        spent = timedelta(seconds=(clock - last) / len(finished))
        radii = round_down(found.radius[:, 0, 0])
        for index, predict, radius in zip(finished, found.prediction[:, 0], radii, strict=True):
            label = loaded.dataset.labels[index]
            row = index, label, predict, f"{radius:.{DECIMALS}f}", int(predict == label), spent
            print(*row, sep="\t", file=log)

    # Appending, even a job that started at the same moment loses no row.
    with path.open("a", buffering=1) as log:
        begin()
        job.certify(loaded.inputs, loaded.indices, save, withdraw=begin, progress=True)


def _check_free(path: Path) -> None:
    """Only an empty file, or a header without rows, may be written over."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. OUTFILE is the log to write, such as {path / 'log.tsv'}.")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(_LONGEST_HEADER)
        lines = start.strip().splitlines()
        header_only = len(lines) == 1 and lines[0].startswith(b"idx\t")
        if len(start) == _LONGEST_HEADER or (lines and not header_only):
            raise InputError(f"{path} already has rows, and is left as it is. Choose another OUTFILE.")
