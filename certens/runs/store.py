"""A run's folder. Any number of processes share it without locks: every file has one writer."""

import os
import re
import secrets
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from certens.certification.job import Outcome
from certens.certification.result import Result, assemble
from certens.errors import InputError
from certens.runs import records
from certens.runs.manifest import Manifest
from certens.runs.records import Records

TABLES = ("certificates.csv", "regimes.csv")
_COUNTS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Manifest

    @staticmethod
    def find(folder: str | os.PathLike[str]) -> "Run | None":
        """The run in this folder, or None if one could be started there."""
        folder = Path(folder)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and a run is a folder.")
        # Another shard may be starting the run right now. It writes run.json first, so we look for it last.
        strays = [name for name in (*TABLES, "tallies") if (folder / name).exists()]
        if (folder / "run.json").exists():
            return Run(folder, Manifest.loads((folder / "run.json").read_bytes(), folder / "run.json"))
        if strays:
            raise InputError(
                f"{folder} holds {strays[0]} but no run.json, so it is no run. Choose another folder."
            )
        return None

    @staticmethod
    def open(folder: str | os.PathLike[str]) -> "Run":
        if not (run := Run.find(folder)):
            raise InputError(f"There is no run in {folder}. Name the folder that was given as --out.")
        return run

    @staticmethod
    def start(folder: str | os.PathLike[str], manifest: Manifest) -> "Run":
        """Start a run, unless another process just has: then that one is returned."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        # Unlike a rename, a hard link fails if the name is taken, and it is atomic on NFS too.
        with suppress(FileExistsError), whole_file(Path(folder) / "run.json", os.link) as file:
            file.write(manifest.dumps().encode())
        return Run.open(folder)

    def request(self, indices: range) -> None:
        """Note that these inputs, from 0, belong to the run."""
        (self.folder / "requests").mkdir(exist_ok=True)
        (self.folder / "requests" / f"{len(indices)}-every-{indices.step}").touch()

    def requests(self) -> list[range]:
        names = (re.fullmatch(r"(\d+)-every-(\d+)", path.name) for path in self.folder.glob("requests/*"))
        return [range(0, int(name[1]) * int(name[2]), int(name[2])) for name in names if name]

    def requested(self) -> set[int]:
        return set[int]().union(*self.requests())

    def done(self) -> set[int]:
        return {index for index, _ in self._first_lines()}

    def lines(self) -> Iterator[bytes]:
        """Every stored line, the torn and the doubled too, oldest file first."""
        for path in sorted(self.folder.glob("tallies/*.jsonl")):
            with path.open("rb") as file:
                yield from file

    def records(self, skip: Container[int] = ()) -> Iterator[Records]:
        """Each finished input once, in no order, a few at a time."""
        rows = min(max(_COUNTS_AT_ONCE // (len(self.manifest.panel.names) * self.manifest.classes), 1), 512)
        lines = (line for index, line in self._first_lines() if index not in skip)
        while chunk := list(islice(lines, rows)):
            yield records.decode(chunk, self.manifest.classes)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Records], None]]:
        """A function that saves records for good. Its file is new, so no record ever follows a torn one."""
        (self.folder / "tallies").mkdir(exist_ok=True)
        with (self.folder / "tallies" / f"{time.time_ns()}-{secrets.token_hex(4)}.jsonl").open("xb") as file:

            def append(finished: Records) -> None:
                file.write(records.encode(finished))
                file.flush()
                os.fsync(file.fileno())

            yield append

    def gradient_path(self, index: int) -> Path:
        return self.folder / "gradients" / f"{index}.npy"

    def _first_lines(self) -> Iterator[tuple[int, bytes]]:
        seen = set()
        for line in self.lines():
            index = records.index_of(line)
            if index is not None and index not in seen and records.is_intact(line):
                seen.add(index)
                yield index, line


def load_run(folder: str | os.PathLike[str]) -> Result:
    """A stored run, as far as it got, as `certens.certify` returns it. `index` names its inputs."""
    run = Run.open(folder)
    if not run.done():
        raise InputError(f"The run in {folder} has not finished any input yet.")
    manifest, outcomes = run.manifest, []
    for part in run.records():
        paths = map(run.gradient_path, part.summary.index) if manifest.settings["keep_gradients"] else ()
        kept = [np.load(path, allow_pickle=False) for path in paths]
        outcomes.append(Outcome(part.summary, part.certificates, np.stack(kept) if kept else None))
    return assemble(
        outcomes, manifest.method, manifest.panel, manifest.settings["seed"], manifest.settings["precision"]
    )


@contextmanager
def whole_file(path: Path, publish: Callable[[Path, Path], object] = os.replace) -> Iterator[BinaryIO]:
    """A file that appears under its name complete, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
