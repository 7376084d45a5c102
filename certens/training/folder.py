"""A training's folder. Each checkpoint carries its specification and curve; curve.csv is made from those."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certens.errors import InputError
from certens.models import read_checkpoint
from certens.storage import whole_file
from certens.storage.specification import as_stored, check_format, damaged, from_stored
from certens.training.settings import TrainSpecification

Row = dict[str, float]

_ELSEWHERE = "Nothing was changed. Choose another --out."
_FORMAT = 2
_KEY = "certens_train"


@dataclass(frozen=True)
class Record:
    """What a checkpoint says of its training."""

    member: int
    spec: TrainSpecification
    curve: list[Row]

    def entry(self) -> dict[str, Any]:
        return {_KEY: {"format": _FORMAT, "member": self.member, **as_stored(self.spec), "curve": self.curve}}


@dataclass(frozen=True)
class Folder:
    path: Path

    def checkpoint(self, member: int) -> Path:
        return self.path / f"member-{member}.pth.tar"

    @property
    def curve(self) -> Path:
        return self.path / "curve.csv"

    def records(self, members: int) -> dict[int, Record]:
        """That of each member that has started. Refuses files that are not ours."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and --out is a folder.")
        found = {j: self._record(j) for j in range(members) if os.path.lexists(self.checkpoint(j))}
        if not found and os.path.lexists(self.curve):
            raise InputError(f"{self.curve} has no checkpoint of this training beside it. {_ELSEWHERE}")
        return found

    def write_curve(self, rows: list[Row]) -> None:
        lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
        with whole_file(self.curve) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())

    def _record(self, member: int) -> Record:
        path = self.checkpoint(member)
        try:
            record = read_checkpoint(path).get(_KEY)
        except InputError as error:
            raise InputError(f"{error}\nTraining cannot go on from it. {_ELSEWHERE}") from None
        if not isinstance(record, dict) or record.get("member") != member:
            raise InputError(f"{path} was not written there by certens train. {_ELSEWHERE}")
        try:
            number = record.get("format", 1)
            check_format(number, _FORMAT, path)
            if number == 1:
                record = _upgraded(record)
            curve = record["curve"]
        except (KeyError, TypeError) as error:
            raise damaged(path, error) from None
        stored = {name: value for name, value in record.items() if name not in ("format", "member", "curve")}
        return Record(member, from_stored(TrainSpecification, stored, path), curve)


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the number of classes in the place of the setting of that name."""
    return record | {
        "classes": record["settings"]["classes"],
        "settings": record["settings"] | {"classes": None},
    }
