"""A training's folder. A member's last checkpoint says all: curve.csv and its best are made from that."""

import io
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from certens.errors import InputError
from certens.models import read_checkpoint
from certens.storage import whole_file
from certens.storage.specification import as_stored, check_format, damaged, from_stored
from certens.training.objective import with_loss_settled
from certens.training.settings import TrainSpecification

Epoch = dict[str, float]  # a row of curve.csv

_ELSEWHERE = "Nothing was changed. Choose another --out."
_FORMAT = 3
_KEY = "certens_train"
_FOR_RESUMING = ("optimizer", "scaler")


@dataclass(frozen=True)
class Record:
    """What a checkpoint says of its training. `monitor` is that one's state, which formats 1 and 2 lack."""

    member: int
    spec: TrainSpecification
    curve: list[Epoch]
    monitor: dict[str, Any] | None

    @property
    def is_best(self) -> bool:
        return self.curve[-1].get("best_call") == len(self.curve)

    def entry(self) -> dict[str, Any]:
        progress = {"curve": self.curve, "monitor": self.monitor}
        return {_KEY: {"format": _FORMAT, "member": self.member, **as_stored(self.spec), **progress}}


@dataclass(frozen=True)
class Folder:
    path: Path

    def checkpoint(self, member: int) -> Path:
        return self.path / f"member-{member}.pth.tar"

    def best(self, member: int) -> Path:
        """`member-*` must not match it."""
        return self.path / f"best-{member}.pth.tar"

    @property
    def curve(self) -> Path:
        return self.path / "curve.csv"

    def records(self, members: int) -> dict[int, Record]:
        """That of each member that has started. Refuses files that are not ours."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and --out is a folder.")
        found = {j: _record(path, j) for j in range(members) if os.path.lexists(path := self.checkpoint(j))}
        if not found and os.path.lexists(self.curve):
            raise InputError(f"{self.curve} has no checkpoint of this training beside it. {_ELSEWHERE}")
        for j in range(members):
            if os.path.lexists(path := self.best(j)) and (
                j not in found or _record(path, j).spec != found[j].spec
            ):
                raise InputError(f"{path} has no checkpoint of its training beside it. {_ELSEWHERE}")
        return found

    def write_curve(self, rows: list[Epoch]) -> None:
        """Rows of an older format have fewer columns."""
        columns = list(dict.fromkeys(name for row in rows for name in row))
        lines = [",".join(columns), *(",".join(str(row.get(name, "")) for name in columns) for row in rows)]
        with whole_file(self.curve) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())

    def keep_if_best(self, record: Record) -> None:
        """Copy the last checkpoint, which has this record. After a kill, the next attempt does so."""
        path = self.best(record.member)
        if not record.is_best or (path.exists() and _record(path, record.member).curve == record.curve):
            return
        last = read_checkpoint(self.checkpoint(record.member))
        buffer = io.BytesIO()  # torch would turn a full disk into a RuntimeError that does not say so
        torch.save({name: value for name, value in last.items() if name not in _FOR_RESUMING}, buffer)
        with whole_file(path) as file:
            file.write(buffer.getbuffer())


def _record(path: Path, member: int) -> Record:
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
    own = ("format", "member", "curve", "monitor")
    spec = from_stored(TrainSpecification, {k: value for k, value in record.items() if k not in own}, path)
    # Formats 1 and 2 name no loss. `out` says only which file this is.
    settings = replace(with_loss_settled(spec.settings), out=str(path.parent))
    return Record(member, replace(spec, settings=settings), curve, record.get("monitor"))


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the number of classes in the place of the setting of that name."""
    return record | {
        "classes": record["settings"]["classes"],
        "settings": record["settings"] | {"classes": None},
    }
