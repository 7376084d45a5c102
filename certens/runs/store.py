"""A folder of records, shared without locks: a process appends to its own file, and writes others whole."""

import os
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, ClassVar, Generic, Self
from urllib.parse import quote

import msgspec

from certens.errors import InputError
from certens.runs import manifest, records
from certens.runs.lines import Head, is_intact, read_head, sealed
from certens.runs.manifest import Manifest, Spec
from certens.runs.records import Records
from certens.runs.specification import RunSpecification
from certens.storage import saving, write_once
from certens.storage.specification import damaged

TABLES = ("certificates.csv", "regimes.csv")
SEAL = "tables.seal"
_OUR_NAMES = (*TABLES, SEAL, "tallies", "gradients", "withdrawn", "models.json")
_COUNTS_AT_ONCE = 2**20

Append = Callable[[Iterable[tuple[Head, dict[str, Any]]]], None]  # each record's head, and its other fields


class BadRecord(InputError):
    """A line with a good checksum that is no record of this run."""


@dataclass(frozen=True)
class Withdrawal:
    """An audit's `Fault`, as it is stored."""

    member: int
    form: str
    reason: str

    def voids(self, forms: Sequence[str] | None) -> bool:
        """Whether a record that ran in these forms is void. One that names none may have used any."""
        if not forms or self.form == "single":
            return True
        if self.form == "plain":  # the model itself fails on a batch, and so may any faster form of it
            return forms[self.member] != "single"
        return forms[self.member] == self.form

    def __str__(self) -> str:
        return f"member{self.member} as {self.form}: {' '.join(self.reason.split())}"


@dataclass(frozen=True)
class Store(ABC, Generic[Spec]):
    """All that certifying and predicting share. Tables are made from the records, and can be made again."""

    kind: ClassVar[Any]  # the class of its specification

    folder: Path
    manifest: Manifest[Spec]

    @property
    def spec(self) -> Spec:
        return self.manifest.spec

    @classmethod
    def find(cls, folder: str | os.PathLike[str]) -> Self | None:
        """The run in this folder, or None if one could be started there."""
        folder = Path(folder).expanduser()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and a run is a folder.")
        # Another shard may be starting the run right now. It writes run.json first, so we look for it last.
        strays = [name for name in _OUR_NAMES if os.path.lexists(folder / name)]
        if (folder / "run.json").exists():
            return cls(folder, manifest.read(folder / "run.json", cls.kind))
        if strays:
            raise InputError(
                f"{folder} holds {strays[0]} but no run.json, so it is no run. Choose another folder."
            )
        return None

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        run = cls.find(folder)
        if run is None:
            raise InputError(f"There is no run in {folder}. Name the folder that was given as --out.")
        return run

    @classmethod
    def with_records(cls, folder: str | os.PathLike[str]) -> Self:
        """The run in this folder, which must have finished an input."""
        run = cls.open(folder)
        if not next(run.finished(), None):
            cause = ", or an audit has withdrawn them all" if run.withdrawals() else ""
            raise InputError(f"The run in {folder} has not finished any input yet{cause}.")
        return run

    @classmethod
    def start(cls, folder: str | os.PathLike[str], spec: Spec, origin: dict[str, Any]) -> Self:
        """Start a run, unless another process just has: then that one is returned."""
        write_once(Path(folder).expanduser() / "run.json", manifest.encode(spec, origin))
        return cls.open(folder)

    def request(self, indices: range) -> None:
        """Note that these inputs, from 0, belong to the run."""
        path = self.folder / "requests" / f"{len(indices)}-every-{indices.step}"
        with saving(path):
            path.touch()

    def requests(self) -> list[range]:
        pattern = re.compile(r"(0*[1-9]\d*)-every-(0*[1-9]\d*)")
        names = (pattern.fullmatch(path.name) for path in self.folder.glob("requests/*"))
        return [range(0, int(name[1]) * int(name[2]), int(name[2])) for name in names if name]

    def withdraw(self, withdrawal: Withdrawal) -> None:
        """Void every record that this form has touched, or ever will, whichever process wrote it."""
        self.discard_tables()  # so that no kill leaves them beside the withdrawal
        name = f"member{withdrawal.member}-{quote(withdrawal.form, safe='')}.json"
        write_once(self.folder / "withdrawn" / name, msgspec.json.encode(withdrawal) + b"\n")
        self.discard_tables()  # which another process may have written meanwhile

    def withdrawals(self) -> list[Withdrawal]:
        found = []
        for path in sorted(self.folder.glob("withdrawn/member*.json")):
            try:
                withdrawal = msgspec.json.decode(path.read_bytes(), type=Withdrawal)
                if not 0 <= withdrawal.member < len(self.spec.voters.members):
                    raise ValueError(f"the run has no member {withdrawal.member}")
            except (msgspec.DecodeError, ValueError) as error:
                raise damaged(path, error) from None
            found.append(withdrawal)
        return found

    def files(self) -> list[Path]:
        """The files of records, oldest first."""
        return sorted(self.folder.glob("tallies/*.jsonl"))

    def size(self) -> int:
        """The bytes of all records."""
        return sum(path.stat().st_size for path in self.files())

    def lines(self) -> Iterator[bytes]:
        """Every stored line, the torn, the doubled and the void too."""
        for path in self.files():
            with path.open("rb", buffering=2**20) as file:
                yield from file

    def standing(self, lines: Iterable[bytes]) -> Iterator[tuple[Head, bytes]]:
        """Those of the lines that are intact and not withdrawn."""
        withdrawals = self.withdrawals()
        for line in filter(is_intact, lines):
            head = self._head(line)
            if not any(withdrawal.voids(head.forms) for withdrawal in withdrawals):
                yield head, line

    def finished(self) -> Iterator[tuple[Head, bytes]]:
        """Each finished input's line that counts: its first that stands."""
        seen = set()
        for head, line in self.standing(self.lines()):
            if head.idx not in seen:
                seen.add(head.idx)
                yield head, line

    def heads(self) -> list[Head]:
        return [head for head, _ in self.finished()]

    def done(self) -> set[int]:
        return {head.idx for head, _ in self.finished()}

    def appender(self) -> Append:
        """A function that saves records for good. Its file is new, so no record ever follows a torn one."""
        path = self.folder / "tallies" / f"{time.time_ns()}-{secrets.token_hex(4)}.jsonl"
        with saving(path):
            path.touch(exist_ok=False)
        stamp = {"specification": self.manifest.digest}

        def append(finished: Iterable[tuple[Head, dict[str, Any]]]) -> None:
            lines = [sealed(msgspec.structs.asdict(head) | stamp | rest) for head, rest in finished]
            with saving(path), path.open("ab") as file:
                file.write(b"".join(lines))
                file.flush()
                os.fsync(file.fileno())

        return append

    def overtaken(self, shown: set[int], withdrawals: list[Withdrawal]) -> bool:
        """Whether tables that were just written, of these inputs and after these withdrawals, are stale."""
        if self.withdrawals() != withdrawals:
            self.discard_tables()
            return True
        # A shard that ended meanwhile may have written longer tables, which these have replaced.
        longer = [request for request in self.requests() if not shown.issuperset(request)]
        return bool(longer) and any(map(self.done().issuperset, longer))

    @abstractmethod
    def has_tables(self) -> bool: ...

    @abstractmethod
    def discard_tables(self) -> None:
        """Before records are added or withdrawn, so that no kill leaves tables that disagree with them."""

    def malformed(self, which: str) -> BadRecord:
        return BadRecord(
            f"{which} record in {self.folder / 'tallies'} is malformed. Delete the line, and run again."
        )

    def _head(self, line: bytes) -> Head:
        try:
            head = read_head(line)
        except msgspec.DecodeError:
            raise self.malformed(f"{line[:30]!r}: this") from None
        is_from_format_1 = head.specification is None and self.manifest.format == 1
        if head.specification != self.manifest.digest and not is_from_format_1:
            raise BadRecord(
                f"idx {head.idx}: its record was made under other settings than those in "
                f"{self.folder / 'run.json'}.\nRestore that file, or remove the records of another run."
            )
        if head.forms and len(head.forms) != len(self.spec.settings.checkpoints):
            raise self.malformed(f"idx {head.idx}: its")
        return head


class Run(Store[RunSpecification]):
    """The folder of `certens certify`."""

    kind = RunSpecification

    def records(self, skip: Container[int] = (), *, proofs: bool = True) -> Iterator[Records]:
        """Each finished input once, in no order, a few at a time that ran in the same forms.

        `proofs` is that of `records.decode`.
        """
        rows = min(max(_COUNTS_AT_ONCE // (len(self.spec.voters.names) * self.spec.classes), 1), 512)
        wanted = ((head, line) for head, line in self.finished() if head.idx not in skip)
        for _, lines in groupby(wanted, lambda pair: pair[0].forms):
            while chunk := list(islice(lines, rows)):
                yield self._decode(chunk, proofs)

    def gradient_path(self, index: int) -> Path:
        return self.folder / "gradients" / f"{index}.npy"

    def has_tables(self) -> bool:
        return any((self.folder / name).exists() for name in TABLES)

    def discard_tables(self) -> None:
        for name in (*TABLES, SEAL):
            (self.folder / name).unlink(missing_ok=True)

    def _decode(self, lines: list[tuple[Head, bytes]], proofs: bool) -> Records:
        try:
            return records.decode(lines, self.spec, proofs=proofs)
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, OverflowError):
            for line in lines[:-1]:  # to find the one to blame
                self._decode([line], proofs)
            raise self.malformed(f"idx {lines[-1][0].idx}: its") from None
