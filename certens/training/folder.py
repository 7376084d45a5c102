"""A training's folder. Each checkpoint carries its settings and its curve; curve.csv is made from those."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certens.errors import InputError
from certens.models import read_checkpoint
from certens.storage import whole_file

Row = dict[str, float]

_ELSEWHERE = "Nothing was changed. Choose another --out."


@dataclass(frozen=True)
class Folder:
    path: Path

    def checkpoint(self, member: int) -> Path:
        return self.path / f"member-{member}.pth.tar"

    @property
    def curve(self) -> Path:
        return self.path / "curve.csv"

    def records(self, members: int) -> dict[int, dict[str, Any]]:
        """The `settings` and `curve` of each member that has started. Refuses files that are not ours."""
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

    def _record(self, member: int) -> dict[str, Any]:
        path = self.checkpoint(member)
        try:
            record = read_checkpoint(path).get("certens_train")
        except InputError as error:
            raise InputError(f"{error}\nTraining cannot go on from it. {_ELSEWHERE}") from None
        if not isinstance(record, dict) or record.get("member") != member:
            raise InputError(f"{path} was not written there by certens train. {_ELSEWHERE}")
        return record
