"""A run's folder. Any number of processes share it without locks: every file has one writer."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from certens.errors import InputError
from certens.runs import records
from certens.runs.manifest import Manifest
from certens.runs.records import Records
from certens.storage import saving, whole_file

TABLES = ("certificates.csv", "regimes.csv")
_COUNTS_AT_ONCE = 2**20


class MalformedRecord(InputError):
    """A line with a good checksum that no certens wrote."""


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Manifest

    @staticmethod
    def find(folder: str | os.PathLike[str]) -> "Run | None":
        """The run in this folder, or None if one could be started there."""
        folder = Path(folder).expanduser()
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
    def with_records(folder: str | os.PathLike[str]) -> "Run":
        """The run in this folder, which must have finished an input."""
        run = Run.open(folder)
        if not next(run.finished(), None):
            raise InputError(f"The run in {folder} has not finished any input yet.")
        return run

    @staticmethod
    def start(folder: str | os.PathLike[str], manifest: Manifest) -> "Run":
        """Start a run, unless another process just has: then that one is returned."""
        with whole_file(Path(folder).expanduser() / "run.json", _unless_taken) as file:
            file.write(manifest.dumps().encode())
        return Run.open(folder)

    def request(self, indices: range) -> None:
        """Note that these inputs, from 0, belong to the run."""
        path = self.folder / "requests" / f"{len(indices)}-every-{indices.step}"
        with saving(path):
            path.touch()

    def requests(self) -> list[range]:
        names = (re.fullmatch(r"(\d+)-every-(0*[1-9]\d*)", p.name) for p in self.folder.glob("requests/*"))
        return [range(0, int(name[1]) * int(name[2]), int(name[2])) for name in names if name]

    def requested(self) -> set[int]:
        return set[int]().union(*self.requests())

    def done(self) -> set[int]:
        return {index for index, _ in self.finished()}

    def files(self) -> list[Path]:
        """The files of records, oldest first."""
        return sorted(self.folder.glob("tallies/*.jsonl"))

    def size(self) -> int:
        """The bytes of all records."""
        return sum(path.stat().st_size for path in self.files())

    def fingerprint(self) -> str:
        """A SHA-256 of all that the tables are made from: the manifest, and each file of records in turn."""
        digest = hashlib.sha256(self.manifest.dumps().encode())
        for path in self.files():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def lines(self) -> Iterator[bytes]:
        """Every stored line, the torn and the doubled too."""
        for path in self.files():
            with path.open("rb", buffering=2**20) as file:
                yield from file

    def finished(self) -> Iterator[tuple[int, bytes]]:
        """Each finished input's index and the line that counts: its first intact one."""
        seen = set()
        for line in self.lines():
            index = records.index_of(line)
            if index is not None and index not in seen and records.is_intact(line):
                seen.add(index)
                yield index, line

    def records(self, skip: Container[int] = (), *, proofs: bool = True) -> Iterator[Records]:
        """Each finished input once, in no order, a few at a time. `proofs` is that of `records.decode`."""
        rows = min(max(_COUNTS_AT_ONCE // (len(self.manifest.panel.names) * self.manifest.classes), 1), 512)
        lines = (line for index, line in self.finished() if index not in skip)
        while chunk := list(islice(lines, rows)):
            yield self._decode(chunk, proofs)

    def appender(self) -> Callable[[Records], None]:
        """A function that saves records for good. Its file is new, so no record ever follows a torn one."""
        path = self.folder / "tallies" / f"{time.time_ns()}-{secrets.token_hex(4)}.jsonl"
        with saving(path):
            path.touch(exist_ok=False)

        def append(finished: Records) -> None:
            with saving(path), path.open("ab") as file:
                file.write(records.encode(finished))
                file.flush()
                os.fsync(file.fileno())

        return append

    def gradient_path(self, index: int) -> Path:
        return self.folder / "gradients" / f"{index}.npy"

    def _decode(self, lines: list[bytes], proofs: bool) -> Records:
        try:
            return records.decode(lines, self.manifest, proofs=proofs)
        except (ValueError, LookupError, TypeError, OverflowError):
            for line in lines[:-1]:  # to find the one to blame
                self._decode([line], proofs)
            raise MalformedRecord(
                f"idx {records.index_of(lines[-1])}: its record in {self.folder / 'tallies'} is malformed. "
                "Delete the line, and certify again."
            ) from None


def _unless_taken(draft: Path, path: Path) -> None:
    # Unlike a rename, a hard link fails if the name is taken, and it is atomic on NFS too.
    with suppress(FileExistsError):
        os.link(draft, path)
